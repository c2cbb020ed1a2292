"""The loop for accelerators, which synchronise with the host at every branch and every iteration of a `while` loop.

The spare steps of a stride are computed before they are undone, so a `jax.debug.print` in the loss sees them.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from o2bjax._settings import PyTree
from o2bjax.tracing import equations

_LONGEST_STRIDE = 128  # A run wastes up to this many steps wherever it stops, as it does at each record.
_STRIDE_ELEMENTS = 1 << 27  # Computing this many numbers takes an accelerator far longer than one wait for the host.
_UNROLLED_STEPS = 8  # Each unrolled step is compiled anew.
_UNROLLED_OPERATIONS = 2048  # A longer step gains nothing from unrolling, and would be slow to compile.


def stride_length(jaxpr: Any) -> int:
    """How many steps to make between synchronisations with the host: a power of two, small if `jaxpr` is costly."""
    elements = sum(getattr(out.aval, "size", 0) for equation in equations(jaxpr) for out in equation.outvars)
    return power_of_two(_STRIDE_ELEMENTS // max(elements, 1), _LONGEST_STRIDE)


def kept_if(in_range: Array, new: PyTree, old: PyTree) -> PyTree:
    return jax.tree.map(lambda now, before: now if now is before else jnp.where(in_range, now, before), new, old)


def in_strides(
    body: Callable[[Array, PyTree], PyTree],
    carry: PyTree,
    low: Array,
    high: Array,
    length: int,
    keep_if: Callable[[Array, PyTree, PyTree], PyTree],
) -> PyTree:
    """`fori_loop(low, high, body, carry)` in unrolled strides of fixed length. Steps outside the range are undone.

    Strides start at the multiples of `length`, so a step runs the same code wherever the run was resumed.
    """
    if length == 1:
        return jax.lax.fori_loop(low, high, body, carry)

    @jax.jit
    def turn(index: Array, carry: PyTree, low: Array, high: Array) -> PyTree:
        return keep_if((index >= low) & (index < high), body(index, carry), carry)

    operations = sum(1 for _ in equations(turn.trace(low, carry, low, high).jaxpr))
    unroll = power_of_two(_UNROLLED_OPERATIONS // operations, min(_UNROLLED_STEPS, length // 2))

    def stride(number: Array, carry: PyTree) -> PyTree:
        return jax.lax.fori_loop(
            0, length, lambda offset, carry: turn(number * length + offset, carry, low, high), carry, unroll=unroll
        )

    return jax.lax.fori_loop(low // length, (high + length - 1) // length, stride, carry)


def power_of_two(wanted: int, most: int) -> int:
    """The largest power of two that exceeds neither number, and at least 1."""
    return 1 << max(min(wanted, most).bit_length() - 1, 0)
