"""Makes several small runs at once on a CPU, each in a lane of the vector registers.

`vmap` puts the runs on the first axis of what it computes, where XLA does not vectorise over them. Here every value of
a step has them on its last axis.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from o2bjax._settings import PyTree
from o2bjax.engine.loop._backend import KERNEL_PRIMITIVES
from o2bjax.tracing import CALLS, bind, can_walk_jaxprs, equations, inner_jaxprs, walk

_FIRST_THAT_GAINS = (0, 12)  # An older XLA dispatches each operation of such a step by itself.
_WIDEST = 32  # A step with a larger value than this fills the registers by itself.
_ENTRYWISE = frozenset(
    """abs add add_any and atan2 clamp div eq exp expm1 ge gt is_finite le log log1p logistic lt max min mul ne neg
    not or pow rem select_n sign sqrt square sub xor""".split()  # noqa: SIM905
)


def _is_call(equation: Any) -> bool:
    return equation.primitive.name in CALLS or bool(equation.params.get("branches_platforms"))


def gains_from_lanes(step: Any, others: Any) -> bool:
    """Whether the jaxpr `step` has only small values and no control flow, and it and `others` can be batched."""

    def is_small_and_branchless(equation: Any) -> bool:
        is_branchless = _is_call(equation) or not inner_jaxprs(equation)
        return is_branchless and all(out.aval.size <= _WIDEST for out in equation.outvars)

    names = {equation.primitive.name for jaxpr in (step, others) for equation in equations(jaxpr, "cpu")}
    is_known = can_walk_jaxprs() and names <= KERNEL_PRIMITIVES | {"optimization_barrier"}
    is_supported = is_known and jax.__version_info__ >= _FIRST_THAT_GAINS
    return is_supported and all(map(is_small_and_branchless, equations(step, "cpu")))


class _EachRun(NamedTuple):
    """A value that differs between the runs, which are on its last axis."""

    array: Array


def _broadcast_over_runs(value: Any, shape: tuple[int, ...], runs: int) -> Array:
    array = value.array if isinstance(value, _EachRun) else jnp.asarray(value)[..., None]
    return jnp.broadcast_to(array, (*shape, runs))


def _computed_once(value: Any, runs: int) -> Any:
    """Puts a barrier on a per-run scalar, which XLA would otherwise recompute for each entry that it multiplies."""
    is_number = isinstance(value, _EachRun) and value.array.size == runs
    return jax.lax.optimization_barrier(value) if is_number else value


def _apply(equation: Any, operands: list[Any], runs: int) -> list[Any]:
    name = equation.primitive.name
    if _is_call(equation):
        arguments = operands[1:] if name == "cond" else operands
        return _evaluate(inner_jaxprs(equation, "cpu")[0], arguments, runs)

    axes = [-1 if isinstance(each, _EachRun) else None for each in operands]
    if not any(axes):
        return bind(equation, *operands)
    shape = equation.outvars[0].aval.shape
    if name in ("broadcast_in_dim", *_ENTRYWISE) and equation.outvars[0].aval.size > 1:
        operands = [_computed_once(each, runs) for each in operands]
    if name in _ENTRYWISE:
        return [_EachRun(*bind(equation, *(_broadcast_over_runs(each, shape, runs) for each in operands)))]
    if name == "squeeze" or (name == "reshape" and equation.params["dimensions"] is None):
        return [_EachRun(operands[0].array.reshape(*shape, runs))]
    arrays = (each.array if isinstance(each, _EachRun) else each for each in operands)
    results = jax.vmap(functools.partial(bind, equation), axes, -1)(*arrays)
    if name == "dynamic_slice" and axes[0] is None:
        # Each run reads its own row. Without the barrier, XLA would keep the rows' layout and transpose all the rest.
        results = [jax.lax.optimization_barrier(results[0].ravel()).reshape(*shape, runs)]
    return list(map(_EachRun, results))


def _evaluate(jaxpr: Any, arguments: Sequence[Any], runs: int) -> list[Any]:
    return walk(jaxpr, arguments, functools.partial(_apply, runs=runs))


def with_runs_in_lanes(loop: Callable[..., PyTree], body: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`loop(carry, low, high, captured)`, which repeats `body(captured, i, carry)`, with a faster form under `vmap`.

    All the runs must have the same `low` and `high`.
    """
    alone = jax.custom_batching.custom_vmap(loop)

    @alone.def_vmap
    def together(runs: int, differs: list[PyTree], carry: PyTree, low: Array, high: Array, captured: PyTree) -> Any:
        def of_one_run(is_batched: bool, leaf: Array) -> Any:
            return jax.eval_shape(lambda leaf: leaf[0], leaf) if is_batched else leaf

        def runs_last(is_batched: bool, leaf: Array) -> Any:
            return _EachRun(jnp.moveaxis(leaf, 0, -1)) if is_batched else leaf

        examples = jax.tree.map(of_one_run, (differs[3], False, differs[0]), (captured, low, carry))
        traced, (like, structure) = jax.make_jaxpr(body)(*examples), jax.tree.flatten(examples[2])

        def carried(values: Any) -> list[Array]:
            return [_broadcast_over_runs(each, leaf.shape, runs) for each, leaf in zip(values, like, strict=True)]

        def step(i: Array, leaves: list[Array]) -> list[Array]:
            return carried(_evaluate(traced, [*fixed, i, *map(_EachRun, leaves)], runs))

        first = carried(map(runs_last, jax.tree.leaves(differs[0]), jax.tree.leaves(carry)))
        fixed = list(map(runs_last, differs[3], captured))
        last = jax.lax.fori_loop(low, high, step, first)
        result = jax.tree.unflatten(structure, [jnp.moveaxis(leaf, -1, 0) for leaf in last])
        return result, jax.tree.map(lambda _: True, result)

    return alone
