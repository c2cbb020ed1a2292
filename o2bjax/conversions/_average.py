"""The weighted running average, accurate in float32 over any number of steps."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree

_CHEAP_TO_COPY = 1 << 14  # Up to this many elements, a copy costs less than breaking up the loop's kernel.


class Average(NamedTuple):
    """The mean `anchor + deviation / total`.

    A step only adds to `deviation`. Moving the anchor to the mean now and then keeps `deviation` small, and
    leaves in it whatever the anchor's rounding lost: a compensated sum at the price of a plain one.
    """

    anchor: PyTree
    deviation: PyTree
    total: nx.CompensatedSum

    @classmethod
    def empty(cls, x: PyTree) -> "Average":
        return cls(nx.widen(x), nx.zeros_like(x), nx.CompensatedSum.zero(dtype=nx.wide_dtype(x)))

    def add(self, x: PyTree, weight: ArrayLike) -> "Average":
        deviation = nx.add_scaled(self.deviation, weight, nx.subtract(x, self.anchor))
        return Average(self.anchor, deviation, self.total.add(weight))

    def mean(self, fallback: PyTree) -> PyTree:
        """The weighted mean, or `fallback` while no weight has been added."""
        mean = nx.add_scaled(self.anchor, nx.divide(1, self.total.value), self.deviation)
        return nx.select(self.total.value == 0, fallback, mean)

    def recentre(self, unit_ratio: ArrayLike = 1.0) -> "Average":
        """The same mean with the anchor moved to it, and all weights multiplied by `unit_ratio`."""
        shift = computed_first(nx.subtract(self.mean(self.anchor), self.anchor))
        deviation = nx.add_scaled(self.deviation, -self.total.value, shift)
        return Average(nx.add_scaled(self.anchor, 1, shift), deviation, self.total).rescaled(unit_ratio)

    def rescaled(self, unit_ratio: ArrayLike) -> "Average":
        """The same mean with all weights multiplied by `unit_ratio`."""
        weighted = self.deviation, self.total
        return Average(self.anchor, *nx.cast_like(nx.scale(unit_ratio, weighted), weighted))


def is_cheap_to_copy(tree: PyTree) -> bool:
    return all(jnp.size(leaf) <= _CHEAP_TO_COPY for leaf in jax.tree.leaves(tree))


def computed_first(tree: PyTree) -> PyTree:
    """`tree` unchanged, but complete before anything reads it.

    XLA's CPU back end copies an array that is both read and overwritten in a step, unless it is told the order.
    Small arrays are left alone: copying them is cheap, and their loop has to stay one kernel.
    """
    if is_cheap_to_copy(tree):
        return tree
    return jax.lax.platform_dependent(tree, cpu=jax.lax.optimization_barrier, default=lambda tree: tree)
