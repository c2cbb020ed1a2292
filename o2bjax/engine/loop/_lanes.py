"""Vectorises a step's sums and dot products on the CPU, where XLA would add one element at a time."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from o2bjax.tracing import bind, can_walk_jaxprs, walk

_LANES = 16  # This many float32 numbers fill the widest vector register.
_MOST_SLICES = 64  # Each slice is an operation to compile, so a long vector gets wider slices and not more of them.
_LENGTHS = range(4, 1 << 14)  # Longer vectors are bound by memory, and gain nothing.


def _fold(combine: Callable[[Array, Array], Array], neutral: float, vector: Array) -> Array:
    """Combines equal slices of `vector` pairwise, which leaves a short vector with the same reduction."""
    # XLA does not vectorise a short loop, but a tree of additions still has less latency than a chain.
    lanes = 1 if len(vector) <= 2 * _LANES else _LANES * -(-len(vector) // (_LANES * _MOST_SLICES))
    whole, rest = divmod(len(vector), lanes)
    parts = [jax.lax.slice_in_dim(vector, i * lanes, (i + 1) * lanes) for i in range(whole)]
    if rest:
        parts.append(jnp.where(np.arange(lanes) >= lanes - rest, vector[-lanes:], neutral))
    while len(parts) > 1:
        parts = [*map(combine, parts[::2], parts[1::2]), *parts[len(parts) // 2 * 2 :]]
    return parts[0]


_IN_LANES: dict[str, Callable[..., Array]] = {
    "dot_general": lambda a, b: _fold(jax.lax.add, 0.0, a * b).sum(),
    "reduce_sum": lambda a: _fold(jax.lax.add, 0.0, a).sum(),
    "reduce_max": lambda a: _fold(jax.lax.max, -np.inf, a).max(),
}


def _reduces_vectors(equation: Any) -> bool:
    if equation.primitive.name not in _IN_LANES:
        return False
    result, operands = equation.outvars[0].aval, [variable.aval for variable in equation.invars]
    alike = all(a.ndim == 1 and a.size in _LENGTHS and a.dtype == result.dtype for a in operands)
    sharded = any(any(a.sharding.spec) for a in operands)
    return alike and not sharded and result.ndim == 0 and result.dtype in (jnp.float32, jnp.float64)


def evaluate_in_lanes(jaxpr: Any, constants: Sequence[Any], *arguments: Any) -> list[Any]:
    """Like `jax.core.eval_jaxpr`, but on a CPU it reduces vectors by `_fold`. Only the order of additions changes."""
    if not can_walk_jaxprs():
        return jax.core.eval_jaxpr(jaxpr, constants, *arguments)

    def apply(equation: Any, operands: list[Array]) -> list[Array]:
        if not _reduces_vectors(equation):
            return bind(equation, *operands)
        folded, original = _IN_LANES[equation.primitive.name], functools.partial(bind, equation)
        return jax.lax.platform_dependent(*operands, cpu=lambda *vectors: [folded(*vectors)], default=original)

    return walk(jaxpr, arguments, apply, constants=constants)
