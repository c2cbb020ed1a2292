"""The one scan. Every loop over steps in the library is a call of `scan`."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, TypeAlias, TypeVar, get_args

import jax
import jax.extend.core
import jax.numpy as jnp
from jax import Array

from o2bjax._numerics import PERIOD, row_of
from o2bjax._settings import PyTree
from o2bjax.engine.loop._across_runs import with_runs_in_lanes
from o2bjax.engine.loop._backend import as_one_kernel, hoist_closure
from o2bjax.engine.loop._host import usable_devices
from o2bjax.engine.loop._prefetch import STEPS_AHEAD, after_prefetching, worth_prefetching
from o2bjax.engine.loop._strides import in_strides, kept_if, power_of_two, stride_length
from o2bjax.engine.loop.kernel import in_gpu_kernel
from o2bjax.tracing import jvp_of_perturbed

Carry = TypeVar("Carry")
Loop: TypeAlias = Literal["auto", "cpu", "accelerator", "kernel"]

_BLOCK_BYTES = 1 << 20  # The tickets that are drawn at once must stay in the cache.
_SHARED_BLOCK_BYTES = 1 << 26  # Runs that are made side by side share this much for their tickets.
_SHORTEST_SHARED_BLOCK = 16  # In a shorter block, an accelerator would mostly wait for the host.


def checked_loop(loop: Loop) -> Loop:
    """`loop`, with "auto" decided if the program can only be run on a CPU, which saves tracing both kinds."""
    if loop not in get_args(Loop):
        raise ValueError(f"loop must be one of {get_args(Loop)}, got {loop!r}")
    return "cpu" if loop == "auto" and not under_transformation() and usable_devices()[0].platform == "cpu" else loop


def scan(
    step: Callable[[Carry, PyTree], Carry],
    carry: Carry,
    start: Array,
    stop: Array,
    *,
    draw: Callable[[Array], PyTree],
    settle: Callable[[Carry], Carry] = lambda carry: carry,
    max_steps: int | None = None,
    period: int | None = None,
    refresh: Callable[[Carry], Carry] = lambda carry: carry,
    loop: Loop = "cpu",
    side_by_side: int = 1,
    in_lanes: bool = False,
    keep_if: Callable[[Array, Carry, Carry], Carry] = kept_if,
    tables: PyTree = None,
) -> Carry:
    """Applies `step` for each t in `range(start, stop)`, a block at a time.

    Blocks lie on a fixed grid that divides `PERIOD`, so where a run stops and resumes changes no bit of it.

    Args:
        step: Takes the carry and the ticket of step t.
        carry: Any pytree.
        start: The number of steps already made.
        stop: The number of steps made on return. Like `start` it may be traced, so one program serves any length.
        draw: Gives the tickets of a block of steps, with a leading axis.
        settle: Runs after each block that made a step.
        max_steps: A bound on `stop − start`. Reverse-mode differentiation needs it.
        period: If given, `refresh` runs before each step whose number is a multiple of it.
        refresh: Work that is too large to sit in the step, such as a pass over the data.
        loop: The hardware for which to shape the loop within a block. "auto" leaves it to the compiler's target.
            "kernel" makes each block one GPU kernel.
        side_by_side: How many runs `vmap` will make at once. The blocks shrink so that all their tickets fit.
        in_lanes: Whether those runs are a team on a CPU, which has the same `start` and `stop`.
        keep_if: `keep_if(in_range, new, old)` picks the carry, to undo an accelerator's steps outside the range.
        tables: Arrays of which each step reads one random row, whose number is the first leaf of its ticket.
    """
    longest = min(max_steps or PERIOD, period or PERIOD)
    size = _block_size(draw, start, longest, side_by_side)
    is_one_plain_run = loop == "cpu" and side_by_side == 1 and not in_lanes and max_steps is None
    prefetched = worth_prefetching(tables) if is_one_plain_run else []

    def block(carry: Carry, first: Array, low: Array, high: Array) -> Carry:
        tickets = draw(first + jnp.arange(size))

        def body(i: Array, carry: Carry) -> Carry:
            return step(carry, row_of(tickets, i))

        def part(carry: Carry, offset: Array, low: Array, high: Array) -> Carry:
            low, high = offset + low, offset + high
            for table in prefetched:
                low = after_prefetching(table, jax.tree.leaves(tickets)[0], low, high)
            return _inner_loop(body, carry, low, high, size, loop, in_lanes, keep_if)

        if prefetched:
            return settle(_over_grid(part, carry, low, high, STEPS_AHEAD, None))
        return settle(_inner_loop(body, carry, low, high, size, loop, in_lanes, keep_if))

    if period is None:
        return _over_grid(block, carry, start, stop, size, max_steps)

    def one_period(carry: Carry, first: Array, low: Array, high: Array) -> Carry:
        carry = jax.lax.cond(low == 0, refresh, lambda carry: carry, carry)
        return _over_grid(block, carry, first + low, first + high, size, max_steps and min(max_steps, period))

    return _over_grid(one_period, carry, start, stop, period, max_steps)


def _over_grid(
    visit: Callable[[Carry, Array, Array, Array], Carry],
    carry: Carry,
    start: Array,
    stop: Array,
    size: int,
    max_steps: int | None,
) -> Carry:
    """Cuts the steps at the multiples of `size`. `visit` gets a cell's first step and the offsets to run between."""

    def cell(number: Array, carry: Carry) -> Carry:
        first = number * size
        return visit(carry, first, jnp.maximum(start - first, 0), jnp.minimum(stop - first, size))

    begin = start // size
    end = jnp.where(stop > start, (stop - 1) // size + 1, begin)
    if max_steps is None:
        return jax.lax.fori_loop(begin, end, cell, carry)
    # Recomputing each cell on the way back stores one carry a cell and not one a step.
    return _masked_loop(jax.checkpoint(cell, prevent_cse=False), carry, begin, end, max_steps // size + 2)


def under_transformation() -> bool:
    """Whether the caller is being traced, and so may be differentiated later."""
    with jax.core.eval_context():
        top_level = jax.extend.core.get_opaque_trace_state()
    return bool(jax.extend.core.get_opaque_trace_state() != top_level)


def _block_size(draw: Callable[[Array], PyTree], start: Array, longest: int, side_by_side: int) -> int:
    tickets = jax.eval_shape(lambda: draw(jnp.reshape(start, 1)))
    ticket_bytes = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tickets))
    share = max(_SHARED_BLOCK_BYTES // side_by_side, _SHORTEST_SHARED_BLOCK * ticket_bytes)
    return power_of_two(min(_BLOCK_BYTES, share) // max(ticket_bytes, 1), min(PERIOD, 2 * longest))


def _masked_loop(body: Callable[[Array, Carry], Carry], carry: Carry, low: Array, high: Array, turns: int) -> Carry:
    """`fori_loop` padded with idle iterations to the fixed length `turns`, so reverse mode can differentiate it."""

    def turn(offset: Array, carry: Carry) -> Carry:
        return jax.lax.cond(low + offset < high, body, lambda _, carry: carry, low + offset, carry)

    return jax.lax.fori_loop(0, turns, turn, carry)


def _inner_loop(
    body: Callable[[Array, Carry], Carry],
    carry: Carry,
    low: Array,
    high: Array,
    size: int,
    loop: Loop,
    in_lanes: bool,
    keep_if: Callable[[Array, Carry, Carry], Carry],
) -> Carry:
    """`fori_loop` in the form that suits the hardware. It turns into the masked loop only when it is differentiated."""
    closed_body, captured, jaxpr = hoist_closure(body, low, carry)

    @as_one_kernel
    def on_cpu(carry: Carry, low: Array, high: Array, captured: list[Array]) -> Carry:
        return jax.lax.fori_loop(low, high, functools.partial(closed_body, captured), carry)

    if in_lanes:
        on_cpu = with_runs_in_lanes(on_cpu, closed_body)

    def on_accelerator(carry: Carry, low: Array, high: Array, captured: list[Array]) -> Carry:
        length = min(stride_length(jaxpr), size)
        return in_strides(functools.partial(closed_body, captured), carry, low, high, length, keep_if)

    def plain(*arguments: Any) -> Carry:
        if loop == "kernel":
            # If the step changes the carry's types, JAX will promote the carry and trace again, so no kernel is needed.
            types = [
                [(each.aval.shape, each.aval.dtype) for each in part] for part in (jaxpr.invars[1:], jaxpr.outvars)
            ]
            return in_gpu_kernel(jaxpr, *arguments) if types[0] == types[1] else on_cpu(*arguments)
        if loop == "auto":
            return jax.lax.platform_dependent(*arguments, cpu=on_cpu, default=on_accelerator)
        return (on_cpu if loop == "cpu" else on_accelerator)(*arguments)

    def masked(carry: Carry, low: Array, high: Array, captured: list[Array]) -> Carry:
        return _masked_loop(functools.partial(closed_body, captured), carry, low, high, size)

    differentiable = jax.custom_jvp(plain)
    differentiable.defjvp(functools.partial(jvp_of_perturbed, jax.jvp, masked), symbolic_zeros=True)
    return differentiable(carry, low, high, captured)
