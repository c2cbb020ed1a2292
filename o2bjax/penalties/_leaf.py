"""The common form of the built-in penalties on one array. Without groups, `value` keeps NumPy arrays in NumPy."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from o2bjax import _numerics as nx


class LeafPenalty(NamedTuple):
    """`Σ l1 |group| + Σ l2 x²/2`, where `|group|` is the Euclidean norm of a group of entries.

    Attributes:
        l1: One strength for each group, shaped like the array with length 1 along `axes`.
        l2: One strength for each entry. It is 0 if groups have several entries.
        axes: The axes along which a group extends. With none, each entry is a group.
    """

    l1: Any
    l2: Any
    axes: tuple[int, ...] = ()

    def sums(self, x: Array) -> Array:
        """The sum over each group."""
        return x.sum(self.axes, keepdims=True)

    def norms(self, x: Array) -> Array:
        if not self.axes:
            return abs(x)
        largest = self._largest(x)
        return largest * nx.sqrt(self.sums(nx.divide(x, largest) ** 2))

    def _largest(self, x: Array) -> Array:
        return jax.lax.stop_gradient(jnp.abs(x)).max(self.axes, keepdims=True, initial=0)

    def _directions(self, x: Array) -> Array:
        """Each group divided by its norm. It is rescaled first, or the derivative would square a tiny norm to NaN."""
        if not self.axes:
            return jnp.sign(x)
        scaled = nx.divide(x, self._largest(x))
        return nx.divide(scaled, nx.sqrt(self.sums(scaled**2)))

    def value(self, x: Array) -> Array:
        return (self.l1 * self.norms(x)).sum() + (self.l2 * x * x).sum() / 2

    def group_steps(self, step: Array) -> Array:
        """The shortest step of each group. The proximal map has a closed form only if a group shares one step."""
        return step.min(self.axes, keepdims=True, initial=jnp.inf)

    def prox(self, x: Array, step: Array) -> Array:
        step, norms = self.group_steps(step), self.norms(x)
        shrunk = self._directions(x) * jnp.maximum(norms - step * self.l1, 0)
        # Where there is no kink, a group at 0 must keep its derivative, which the division would drop.
        return jnp.where((norms == 0) & (self.l1 == 0), x, shrunk) / (1 + step * self.l2)

    def clipped(self, slope: Array) -> Array:
        """The projection of `slope` on the subdifferential of the norms at 0, where each group has `|group| ≤ l1`."""
        norms = self.norms(slope)
        return jnp.where((norms > self.l1) | (self.l1 == 0), self.l1 * self._directions(slope), slope)

    def norm_slope(self, x: Array, wanted: Array) -> Array:
        """A subgradient of the norms at `x`. Where a group is 0 it is the one nearest to `wanted`."""
        norms = self.norms(x)
        return jnp.where(norms > 0, self.l1 * self._directions(x), self.clipped(wanted))
