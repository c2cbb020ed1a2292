"""Reads from a trace whether a function is affine, piecewise linear, or a weighted sum of non-smooth terms."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from o2bjax.tracing._jaxprs import can_walk_jaxprs, needed_equations
from o2bjax.tracing._rewriting import reinterpreted

_KINKS = {"abs": 1, "max": 1, "min": -1, "sqrt": 0}  # A term is concave if its weight has the other sign.


def _depends(function: Callable[..., Any], *arguments: Any) -> bool:
    """Whether the result may depend on the first argument."""
    if not can_walk_jaxprs():
        return True
    # Inlining the calls of `jit` shows which of their operands are really used.
    traced = jax.make_jaxpr(lambda *each: reinterpreted(function, _unchanged, *each))(*arguments)
    used = [*traced.outvars, *(atom for equation in needed_equations(traced) for atom in equation.invars)]
    return any(atom is traced.invars[0] for atom in used)


def _unchanged(name: str, operation: Callable[..., Any], operands: list[Any]) -> Any:
    return operation(*operands)


def has_constant_derivative(function: Callable[[Array], Array], like: Array) -> bool:
    """Whether the traced gradient never reads the point, which shows that the function is affine."""
    return not _depends(lambda x, cotangent: jax.vjp(function, x)[1](cotangent), like, jax.eval_shape(function, like))


def has_curvature(function: Callable[[Array], Array], like: Array) -> bool:
    """Whether the traced Hessian-vector product reads the vector. For a piecewise linear function it does not."""
    return _depends(lambda direction, x: jax.jvp(jax.grad(function), (x,), (direction,))[1], like, like)


def as_terms(function: Callable[[Array], Array], like: Array) -> Callable[[Array], Array]:
    """Splits the scalar `function` into a vector of terms that add up to it.

    Each absolute value, maximum, minimum or square root with a constant weight gets an entry, and the remainder gets
    one. A cutting-plane model needs two cuts for each absolute value on its own, but 2ⁿ for a sum of n.
    """

    signs: dict[int, int] = {}

    def shifted(x: Array, shifts: list[Array] | None) -> tuple[Array, list[Array]]:
        kinks: list[Array] = []

        def rule(name: str, operation: Callable[..., Any], operands: list[Any]) -> Any:
            result = operation(*operands)
            if name not in _KINKS or not jnp.issubdtype(result.dtype, jnp.floating) or result.size < 2:
                return result
            signs[len(kinks)] = _KINKS[name]
            kinks.append(result)
            return result if shifts is None else result + shifts[len(kinks) - 1]

        return reinterpreted(function, rule, x), kinks

    def weights_and_kinks(x: Array) -> tuple[list[Array], list[Array]]:
        zeros = jax.tree.map(jnp.zeros_like, shifted(x, None)[1])
        return jax.grad(shifted, 1, has_aux=True)(x, zeros)  # type: ignore[no-any-return]

    def terms(x: Array) -> Array:
        weights, kinks = weights_and_kinks(x)
        # The rest is computed without the kinks, since subtracting them would leave their rounding in it.
        rest = shifted(x, [-kink for kink in kinks])[0]
        found = [rest[None]]
        for shape in dict.fromkeys(kink.shape for kink in kinks):
            places = [place for place, kink in enumerate(kinks) if kink.shape == shape]
            alike = jnp.stack([weights[place] * kinks[place] for place in places])
            # A concave term may be convex in sum with the others at its index, so those share their mean.
            is_concave = jnp.stack([signs[place] * weights[place] < 0 for place in places]).any(axis=0)
            found.append(jnp.where(is_concave, alike.mean(axis=0), alike).ravel())
        return jnp.concatenate(found)

    if _depends(lambda x: weights_and_kinks(x)[0], like):
        return lambda x: function(x)[None]
    return terms
