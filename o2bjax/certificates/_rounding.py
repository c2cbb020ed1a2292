"""How much rounding can have changed a sum over the rounds, or a value of the loss."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree
from o2bjax.tracing import reinterpreted

ROUNDINGS = 8
"""A term is taken to be wrong by at most this many times its size times the machine epsilon."""

_SUMS = frozenset({"add", "add_any", "sub", "reduce_sum", "cumsum", "dot_general", "conv_general_dilated"})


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
        # A term that underflows is lost entirely, so every size is at least `tiny / eps` to cover that error.
        least = jnp.finfo(nx.wide_dtype(x0)).tiny / jnp.finfo(nx.wide_dtype(x0)).eps
        grad = jax.tree.map(lambda size: size + float(least), nx.absolute(weighted_grad))
        return cls(_reach(grad, x, x0) + others + float(least), grad)

    def against(self, u: PyTree, x0: PyTree, grad_sum: PyTree) -> Array:
        """The size of all the terms in a linear function, with the slope `grad_sum`, that is read at u."""
        # A checkpoint from version 0.1.0 has no sizes, so after resuming from one the signed sum may be the larger.
        return self.scalars + _reach(jax.tree.map(jnp.maximum, self.grad, nx.absolute(grad_sum)), u, x0)


def _reach(grad: PyTree, x: PyTree, x0: PyTree) -> Array:
    return nx.dot(grad, nx.add_scaled(nx.absolute(x0), 1, nx.absolute(x)))


def with_inner_size(function: Callable[[PyTree], tuple[Array, Any]], x: PyTree) -> tuple[Any, PyTree, Array]:
    """`jax.value_and_grad(function, has_aux=True)(x)`, and the size of the terms in the sums on the way.

    A small value may be a difference of large terms, and its rounding is relative to those. Each term is weighted by
    the value's derivative in it, so the size times epsilon bounds the rounding to first order (Linnainmaa 1976).
    """

    def metered(x: PyTree, meter: Array) -> tuple[Array, Any]:
        # Values that do not depend on x are skipped, as they may lack a derivative. Holding arrays keeps ids unique.
        varying = {id(leaf): leaf for leaf in jax.tree.leaves(x)}

        def rule(name: str, apply: Callable[..., Any], operands: list[Any]) -> Any:
            if name == "stop_gradient" or not any(id(operand) in varying for operand in operands):
                return apply(*operands)
            if name in _SUMS:
                operands = [_counted(each, meter) if _is_float(each) else each for each in operands]
            result = apply(*operands)
            varying.update({id(leaf): leaf for leaf in jax.tree.leaves(result) if _is_float(leaf)})
            return result

        return reinterpreted(function, rule, x)

    values, (grad, size) = jax.value_and_grad(metered, (0, 1), has_aux=True)(x, jnp.zeros((), nx.wide_dtype(x)))
    return values, grad, size


def _is_float(value: Any) -> bool:
    return bool(jnp.issubdtype(jax.typeof(value).dtype, jnp.floating))


@jax.custom_vjp
def _counted(term: Array, meter: Array) -> Array:
    """The identity on `term`. Its backward pass adds `Σ|cotangent × term|` to the gradient of `meter`."""
    return term


def _count(saved: tuple[Array, Array], slope: Array) -> tuple[Array, Array]:
    term, meter = saved
    sizes = jnp.abs(slope * term)
    return slope, jnp.where(jnp.isfinite(sizes), sizes, 0).sum(dtype=meter.dtype)


_counted.defvjp(lambda term, meter: (term, (term, meter)), _count)
