"""Runs a per-coordinate method on a few coordinates at a time, at no cost for the others."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from o2bjax._numerics import PERIOD
from o2bjax._settings import PyTree, Settings, static
from o2bjax.conversions import Interpolated, Method
from o2bjax.weights import FromFunction


class Coordinates(NamedTuple):
    """A method's state and other numbers kept for each coordinate, for all the coordinates or for a few."""

    state: Any
    extras: PyTree
    averaged_to: Array | None = None
    """The total weight when each coordinate's average was last brought up to date."""


class PackedState(Settings):
    """`Coordinates` with each coordinate's numbers side by side, so that a visit touches one cache line.

    Attributes:
        cells: Shape `(coordinates + 1, leaves, outputs)`. The last row takes the visits of padding.
        shared: The scalar leaves, which all coordinates share, with None in the place of the others.
    """

    cells: Array
    shared: list[Array | None]
    structure: Any = static()

    @classmethod
    def pack(cls, state: Any, extras: PyTree) -> "PackedState":
        """Takes a state whose average is up to date, and extras that broadcast to its points."""
        shape = state.average.anchor.shape
        extras, total = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, shape), (extras, state.average.total.value))
        own, shared, structure = _split(Coordinates(state, extras, total))
        return cls(jnp.pad(_stacked(own), ((0, 1), (0, 0), (0, 0)), constant_values=1), shared, structure)

    def opened(self, method: Method, own: Sequence[Array]) -> Coordinates:
        """Rebuilds `Coordinates` from the per-coordinate leaves `own`, and brings their lazy averages up to date."""
        columns = iter(own)
        leaves = [next(columns) if leaf is None else leaf for leaf in self.shared]
        state, extras, averaged_to = jax.tree.unflatten(self.structure, leaves)
        # An unvisited coordinate stood still, so one weighted term stands for all the rounds that it missed.
        total = state.average.total
        missed = total.value - averaged_to
        average = state.average.add(method.learner.iterate(state.learner), missed)
        return Coordinates(state._replace(average=average._replace(total=total)), extras)

    def unpack(self, method: Method) -> Coordinates:
        return self.opened(method, jnp.unstack(self.cells[:-1], axis=1))

    def read(self, method: Method, indices: Array) -> Coordinates:
        return self.opened(method, jnp.unstack(self.cells.at[indices].get(mode="promise_in_bounds"), axis=1))

    @staticmethod
    def closed(state: Any, extras: PyTree) -> tuple[list[Array], list[Array | None]]:
        """Undoes `opened`, and gives the shared leaves too."""
        total = jnp.broadcast_to(state.average.total.value, state.average.anchor.shape)
        return _split(Coordinates(state, extras, total))[:2]

    def recentred(self, method: Method) -> "PackedState":
        assert isinstance(method, Interpolated)
        state, extras, _ = self.unpack(method)
        return PackedState.pack(method.recentring(state)(state), extras)

    def write(self, indices: Array, state: Any, extras: PyTree) -> "PackedState":
        own, shared = self.closed(state, extras)
        return PackedState(self.cells.at[indices].set(_stacked(own), mode="promise_in_bounds"), shared, self.structure)


def _split(coordinates: Coordinates) -> tuple[list[Array], list[Array | None], Any]:
    leaves, structure = jax.tree.flatten(coordinates)
    own = [leaf.astype(jnp.float32) for leaf in leaves if leaf.ndim]
    return own, [None if leaf.ndim else leaf for leaf in leaves], structure


def _stacked(own: Sequence[Array]) -> Array:
    """`jnp.stack` on the second axis, which XLA's CPU back end would do one number at a time."""
    cells = own[0][:, None]
    for place, leaf in enumerate(own[1:], 1):
        cells = jnp.where(jnp.arange(len(own))[:, None] == place, leaf[:, None], cells)
    return cells


def require_sparse_updates(method: Method) -> None:
    if type(method) is not Interpolated or not method.learner.coordinatewise:
        raise ValueError(
            "sparse data and partial_fit need a per-coordinate learner with no domain, such as AdaGrad or OGD, "
            f"inside classic, anytime or schedule_free; got method={method!r}"
        )


def run_sparsely(
    method: Method,
    run: Callable[[PackedState, PyTree, Array, Array], tuple[PackedState, PyTree]],
    table: PackedState,
    rest: PyTree,
    steps: Array,
) -> tuple[PackedState, PyTree]:
    """Calls `run(table, rest, first, last)` to cover `range(steps)`, pausing to recentre the average.

    Recentring touches every coordinate, so it is done only when the weights are rescaled, at powers of two.
    """
    if isinstance(getattr(method, "weights", None), FromFunction):  # These weights are never rescaled.
        return run(table, rest, jnp.zeros_like(steps), steps)

    def leg(carry: tuple[PackedState, PyTree, Array]) -> tuple[PackedState, PyTree, Array]:
        table, rest, done = carry
        step = table.unpack(method).state.step
        # The next power of two overflows near the end of the count's range, and then there is no pause.
        pause = jnp.maximum(1 << (jnp.iinfo(step.dtype).bits - jax.lax.clz(step)), PERIOD)
        length = jnp.minimum(steps - done, jnp.where(pause > step, pause - step, steps))
        table, rest = run(table, rest, done, done + length)
        return (
            jax.lax.cond(step + length == pause, lambda t: t.recentred(method), lambda t: t, table),
            rest,
            done + length,
        )

    return jax.lax.while_loop(lambda carry: carry[2] < steps, leg, (table, rest, jnp.zeros_like(steps)))[:2]
