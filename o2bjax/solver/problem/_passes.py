"""Passes over the table. Each gives the objective at a point, and a tangent for each block of rows."""

import collections
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from o2bjax._settings import PyTree
from o2bjax.solver.problem._space import FlatLoss, Vector
from o2bjax.solver.problem._table import RowTable
from o2bjax.tracing import jit_by_code, resolution

_CHUNK_BYTES = 1 << 22  # A chunk is read three times, so it should stay in the cache.
_RUNS_A_CHUNK = 16  # A block's rows are split into runs short enough that a chunk holds about this many or more.
# A jitter must survive the rounding of the point and of the loss, and yet be too small to loosen a proof.
_JITTER_ROUNDINGS = 32  # It moves a coordinate by about this many of its own roundings.
_JITTER_POWER = 0.6  # It also moves it by the machine epsilon to this power, in the coordinate's units.
_IN_FLIGHT = 4  # The next chunks are copied while this many are being worked on, which also bounds their memory.


class Cuts(NamedTuple):
    """What a pass found. The blocks' functions add up to the mean loss, and every array has one row a block.

    Attributes:
        centre_values: Each block's value at the common point.
        points: Where each block's tangent was taken.
        values: Its value there.
        slopes: Its gradient there.
        sizes: The sum of the absolute values of the losses in that value, to which its rounding is relative.
    """

    centre_values: Vector
    points: np.ndarray
    values: Vector
    slopes: np.ndarray
    sizes: Vector

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(array).all() for array in self)


class Passes:
    """Deals the rows into blocks, a run of neighbours at a time, and evaluates each block at its own point.

    Attributes:
        blocks: The number of blocks, which is near the one that was asked for.
        epsilon: The machine epsilon of the coarsest arithmetic in the loss.
    """

    def __init__(self, loss: FlatLoss, table: RowTable, dimension: int, blocks: int) -> None:
        self.loss, self.table = loss, table
        chunk_rows = max(_CHUNK_BYTES // table.row_bytes, 1)
        runs_a_block = -(-table.count // (blocks * max(chunk_rows // _RUNS_A_CHUNK, 1)))
        self._run_rows = -(-table.count // (blocks * runs_a_block))
        blocks = min(blocks, -(-table.count // self._run_rows))
        # The blocks are rounded up to fill whole chunks, so that each chunk adds to one slice of them.
        chunks = -(-blocks * self._run_rows // chunk_rows)
        self._runs = -(-blocks // chunks)
        self.blocks = self._runs * -(-blocks // self._runs)
        self.epsilon = _epsilon(loss, dimension, table.blank_row)

    def _first_chunk(self) -> tuple[PyTree, int]:
        return next(self.table.chunks(self._runs * self._run_rows))

    def cuts(self, centre: Vector, points: np.ndarray) -> Cuts:
        """Makes a pass, with a row of `points` for each block."""
        sums, pending = np.zeros((self.blocks, 3 + len(centre))), collections.deque[tuple[slice, Array]]()

        def collect(leave: int) -> None:
            while len(pending) > leave:
                blocks, found = pending.popleft()
                sums[blocks] += np.asarray(found)

        for number, (chunk, real) in enumerate(self.table.chunks(self._runs * self._run_rows)):
            first = number * self._runs % self.blocks
            blocks = slice(first, first + self._runs)
            pending.append((blocks, _run_sums(self.loss, self._run_rows, chunk, real, centre, points[blocks])))
            collect(_IN_FLIGHT)
        collect(0)
        return _as_cuts(self.table.total(sums) / self.table.count, points)

    def jitter(self, x: Vector, units: Vector | float, noise: np.ndarray) -> np.ndarray:
        """Moves that step off any kink at `x`, where automatic differentiation need not give a subgradient."""
        return noise * (_JITTER_ROUNDINGS * self.epsilon * np.abs(x) + self.epsilon**_JITTER_POWER * units)

    @property
    def trial_blocks(self) -> int:
        return self._runs

    def trial_cuts(self, centre: Vector, points: np.ndarray) -> Cuts:
        """Like `cuts`, but quick: on the first chunk alone, which makes `trial_blocks` blocks."""
        sums = _run_sums(self.loss, self._run_rows, *self._first_chunk(), centre, points)
        return _as_cuts(self.table.total(np.asarray(sums)) / self.table.count, points)


def _as_cuts(sums: np.ndarray, points: np.ndarray) -> Cuts:
    return Cuts(sums[:, 0], points, sums[:, 1], sums[:, 3:], sums[:, 2])


@functools.partial(jit_by_code, static_argnums=(1,))
def _run_sums(loss: FlatLoss, run_rows: int, chunk: PyTree, real: Array, centre: Array, points: Array) -> Array:
    """For each run of rows: its loss at the centre, and its loss, absolute loss and gradient at its own point."""
    is_real = jnp.arange(len(points) * run_rows).reshape(-1, run_rows) < real
    runs = jax.tree.map(lambda leaf: leaf.reshape(len(points), run_rows, *leaf.shape[1:]), chunk)

    def total(x: Array, rows: PyTree, is_real: Array) -> tuple[Array, Array]:
        losses = jnp.where(is_real, jax.vmap(loss, (None, 0), axis_size=run_rows)(x, rows), 0)
        return losses.sum(), jnp.abs(losses).sum()

    with jax.default_matmul_precision("highest"):
        at_centre, _ = jax.vmap(total, (None, 0, 0))(centre, runs, is_real)
        (values, sizes), slopes = jax.vmap(jax.value_and_grad(total, has_aux=True))(points, runs, is_real)
    return jnp.column_stack([at_centre, values, sizes, slopes])


def _epsilon(loss: FlatLoss, dimension: int, example: PyTree) -> float:
    epsilon = float(_traced_epsilon(loss, np.zeros(dimension), example))
    if epsilon > np.finfo(np.float32).eps:
        raise ValueError(
            "a proof needs float32 arithmetic or better, but the loss rounds its point to a narrower type or asks for "
            "products of less than the highest precision"
        )
    return epsilon


@jit_by_code
def _traced_epsilon(loss: FlatLoss, x: Array, example: PyTree) -> float:
    """The loss's `resolution`. It is jitted so that a second call with the same loss traces nothing."""
    return resolution(lambda x: loss(x, example), x)
