"""Sets of probabilities."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree, Scalar, is_traced, static
from o2bjax.domains._base import Domain
from o2bjax.domains._slices import Axis, on_vector, require_axis, slice_sizes

_CAP_ROUNDING = 1e-6  # A cap of 1/n may have been rounded down by this share.


class Simplex(Domain):
    """The probability simplex: non-negative entries that add up to 1.

    Attributes:
        axis: If given, the entries of each leaf add up to 1 along this axis, or tuple of axes. With `axis=1`, each row
            of a matrix does.
    """

    axis: Axis = static(default=None)

    def __post_init__(self) -> None:
        require_axis(self, self.axis)

    def project(self, x: PyTree) -> PyTree:
        return on_vector(lambda vector: project_on_simplex(vector, 1.0), x, self.axis)

    def diameter(self, like: PyTree) -> Array:
        return jnp.sqrt(2.0 * sum(count for count, length in slice_sizes(like, self.axis) if length > 1))

    def extreme_point(self, direction: PyTree) -> PyTree:
        return on_vector(lambda vector: jax.nn.one_hot(jnp.argmax(vector), vector.size), direction, self.axis)


class CappedSimplex(Domain):
    """Probabilities of at most `cap` each. With `cap=1/k`, the largest weighted mean is that of the top k numbers.

    Attributes:
        cap: At least one over the number of entries.
        axis: If given, each leaf has one such set for each of its slices along this axis, or tuple of axes.
    """

    cap: Scalar
    axis: Axis = static(default=None)

    def __post_init__(self) -> None:
        self._require("cap", lambda cap: (cap > 0) & (cap <= 1), "above 0 and at most 1")
        require_axis(self, self.axis)

    def _has_room(self, length: int) -> Any:
        return self.cap * length >= 1 - _CAP_ROUNDING

    def check_start(self, x0: PyTree) -> None:
        for _, length in slice_sizes(x0, self.axis):
            if not is_traced(self) and not self._has_room(length):
                raise ValueError(f"CappedSimplex is empty: {length} entries of at most {self.cap:g} cannot add up to 1")

    def _vertex(self, length: int, dtype: Any) -> Array:
        """The point that fills the entries up to the cap, from the first. It is NaN if the set is empty."""
        cap = jnp.asarray(self.cap, dtype)
        return jnp.where(self._has_room(length), jnp.clip(1 - cap * jnp.arange(length, dtype=dtype), 0, cap), jnp.nan)

    def project(self, x: PyTree) -> PyTree:
        def lowered_and_clipped(vector: Array) -> Array:
            cap, vertex = jnp.asarray(self.cap, vector.dtype), self._vertex(len(vector), vector.dtype)
            # The threshold is within `cap` of the last entry that a vertex fills, so huge entries can be clipped.
            pivot = jax.lax.stop_gradient(jnp.sort(vector, descending=True)[jnp.sum(vertex > 0) - 1])
            vector = jnp.clip(vector - pivot, -2 * cap, 2 * cap) + 0 * vertex  # An empty set's vertex is NaN.
            # As the threshold falls, the total grows at a rate that changes wherever an entry starts or stops rising.
            knots, signs = jnp.append(vector, vector - cap), jnp.repeat(jnp.array([1, -1], vector.dtype), len(vector))
            order = jnp.argsort(knots, descending=True)
            knots, rates = knots[order], jnp.cumsum(signs[order])
            totals = jnp.cumulative_sum(rates[:-1] * -jnp.diff(knots), include_initial=True)
            last = jnp.sum(totals < 1) - 1
            return jnp.clip(vector - knots[last] + nx.divide(1 - totals[last], rates[last]), 0, cap)

        return on_vector(lowered_and_clipped, x, self.axis)

    def diameter(self, like: PyTree) -> Array:
        vertices = [(count, self._vertex(length, float)) for count, length in slice_sizes(like, self.axis)]
        return nx.norm([count**0.5 * (vertex - vertex[::-1]) for count, vertex in vertices])

    def extreme_point(self, direction: PyTree) -> PyTree:
        def filled(vector: Array) -> Array:
            return self._vertex(len(vector), vector.dtype)[jnp.argsort(jnp.argsort(vector, descending=True))]

        return on_vector(filled, direction, self.axis)


def project_on_simplex(x: Array, total: Scalar) -> Array:
    """Lowers all the entries by one threshold, and cuts them off at 0."""
    x = x - jax.lax.stop_gradient(x.max())  # Otherwise `total` would be lost to rounding beside huge entries.

    def threshold(kept: Array) -> Array:
        return (jnp.where(kept, x, 0).sum() - total) / kept.sum(dtype=x.dtype)

    def drop(masks: tuple[Array, Array]) -> tuple[Array, Array]:
        _, kept = masks
        return kept, kept & (x > threshold(kept))

    def kept_after_passes() -> Array:
        """Michelot (1986): raise the threshold until it stops dropping entries. On a CPU that beats a sort."""
        start = jnp.zeros_like(x, bool), x > -total
        return jax.lax.while_loop(lambda masks: jnp.any(masks[0] != masks[1]), drop, start)[1]

    def kept_by_sorting() -> Array:
        """Held, Wolfe and Crowder (1974). An accelerator would wait for the host after each of Michelot's passes."""
        excess = jnp.cumsum(jnp.sort(x, descending=True)) - total
        return x > jnp.max(excess / jnp.arange(1, len(x) + 1, dtype=x.dtype))

    kept = jax.lax.platform_dependent(cpu=kept_after_passes, default=kept_by_sorting)
    return jnp.maximum(x - threshold(kept), 0).astype(x.dtype)
