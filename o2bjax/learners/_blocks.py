"""One rule for both forms of a learner: applied to the whole point, or to each coordinate alone."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree
from o2bjax.domains import Domain


class Blocks(NamedTuple):
    """The few operations in which the two forms differ.

    A rule sees one block. That is either the whole pytree, whose norm is one number, or a single leaf,
    whose "norms" and "inner products" are elementwise.
    """

    per_coordinate: bool

    def map(self, rule: Callable[..., Any], point: PyTree, *others: Any) -> Any:
        """Applies `rule` to each block of `point` and to the matching parts of `others`."""
        return jax.tree.map(rule, point, *others) if self.per_coordinate else rule(point, *others)

    def norm(self, block: PyTree) -> Array:
        return jnp.abs(block) if self.per_coordinate else nx.norm(block)

    def dot(self, block: PyTree, other: PyTree) -> Array:
        return block * other if self.per_coordinate else nx.dot(block, other)

    def full(self, block: PyTree, value: ArrayLike) -> Array:
        """A copy of `value` in the shape and dtype of the block's norm."""
        # Adding to zeros like the block keeps its sharding, which broadcasting would drop.
        zeros = nx.zeros_like(block) if self.per_coordinate else jnp.zeros((), nx.wide_dtype(block))
        return zeros + jnp.asarray(value, zeros.dtype)

    def running_sum(self, block: PyTree, first: float = 0.0) -> nx.CompensatedSum:
        """A sum that starts at `first`, in the shape of the block's norm."""
        return nx.CompensatedSum(self.full(block, first), self.full(block, 0))

    def spread(self, setting: PyTree, point: PyTree) -> PyTree:
        """A setting with one value for each block."""
        return nx.broadcast_like(setting, point) if self.per_coordinate else setting

    def diameters(self, domain: Domain, point: PyTree) -> PyTree:
        return domain.sides(point) if self.per_coordinate else domain.diameter(point)


def divided(block: PyTree, divisor: Array) -> PyTree:
    """`block / divisor`, or 0 where the divisor is 0."""
    return jax.tree.map(lambda leaf: nx.divide(leaf, divisor).astype(leaf.dtype), block)
