"""How much rounding can have changed a sum over the rounds."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree

ROUNDINGS = 8
"""A term is taken to be wrong by at most this many times its size times the machine epsilon."""


class Sizes(NamedTuple):
    """Sums of absolute values. Rounding is relative to these, which can be far larger than the sums with signs.

    Attributes:
        scalars: `Σ |α g| · (|x| + |x0|)`, and the sizes of any other numbers that are added up.
        grad: `Σ |α g|` for each coordinate.
    """

    scalars: Array
    grad: PyTree

    @classmethod
    def of_round(cls, weighted_grad: PyTree, x: PyTree, x0: PyTree, others: ArrayLike = 0.0) -> "Sizes":
        # A term that underflows is lost whole, and no smaller size would allow for that.
        least = jnp.finfo(nx.wide_dtype(x0)).tiny / jnp.finfo(nx.wide_dtype(x0)).eps
        grad = jax.tree.map(lambda size: size + float(least), nx.absolute(weighted_grad))
        return cls(_reach(grad, x, x0) + others + float(least), grad)

    def against(self, u: PyTree, x0: PyTree, grad_sum: PyTree) -> Array:
        """The size of all the terms in a linear function, with the slope `grad_sum`, that is read at u."""
        # A checkpoint from version 0.1.0 has no sizes, so after resuming from one the signed sum may be the larger.
        return self.scalars + _reach(jax.tree.map(jnp.maximum, self.grad, nx.absolute(grad_sum)), u, x0)


def _reach(grad: PyTree, x: PyTree, x0: PyTree) -> Array:
    return nx.dot(grad, nx.add_scaled(nx.absolute(x0), 1, nx.absolute(x)))
