"""Back-end tuning: making XLA's CPU runtime treat a loop of small steps as a single kernel."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.xla_metadata import set_xla_metadata

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree
from o2bjax.engine.loop._lanes import evaluate_in_lanes
from o2bjax.tracing import equations

# The hint below is undocumented, and compilation fails on a scatter, a sort or a library call.
# So it is given only to programs made of primitives that are known to work.
KERNEL_PRIMITIVES = frozenset(
    """abs add add_any and argmax argmin atan2 broadcast_in_dim cbrt ceil clamp closed_call clz concatenate cond
    convert_element_type copy cos custom_jvp_call custom_vjp_call div dot_general dynamic_slice dynamic_update_slice
    eq erf exp exp2 expm1 floor gather ge gt integer_pow iota is_finite jit le log log1p logistic lt max min mul ne
    neg not or pad pow reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum rem reshape rev round rsqrt
    scan select_n shift_left shift_right_arithmetic shift_right_logical sign sin slice split sqrt square squeeze
    platform_index stack stop_gradient sub tanh transpose unstack while xor""".split()  # noqa: SIM905
)
# Past this many elements in one operation, XLA may call a library.
_LARGEST_KERNEL_OPERATION = 4095
_LARGE_CONSTANT = 256  # XLA may fold a constant with this many elements into the kernel.


def hoist_closure(function: Callable[..., PyTree], *examples: PyTree) -> tuple[Callable[..., PyTree], list[Any], Any]:
    """Closure conversion: traces `function` once, and makes the arrays that it captured its first argument.

    It returns the new function, those arrays, and the jaxpr.
    """
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*examples)
    structure = jax.tree.structure(shapes)

    def explicit(captured: list[Any], *arguments: PyTree) -> PyTree:
        return jax.tree.unflatten(structure, evaluate_in_lanes(jaxpr, captured, *jax.tree.leaves(arguments)))

    return explicit, list(jaxpr.consts), jaxpr


def as_one_kernel(loop: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`loop(carry, low, high, captured)` with the same results, but without a dispatch for every operation.

    `loop` must capture no traced value, and `low` is never negative. From jax 0.12 on, XLA does this by itself.
    """
    if jax.__version_info__ >= (0, 12):
        return loop

    @jax.jit
    def kernel(carry: PyTree, low: Array, high: Array, captured: PyTree) -> PyTree:
        # XLA aborts on a kernel with an argument that it has optimised away, so each gets an opaque use.
        leaves = [leaf for leaf in jax.tree.leaves((carry, captured)) if leaf.size]
        leaves = [jax.random.key_data(a) if nx.is_key(a) else a for a in leaves]
        never = sum((leaf[(0,) * leaf.ndim] == jnp.zeros((), leaf.dtype)).astype(high.dtype) for leaf in leaves)
        return loop(carry, low, jnp.where(low < 0, never, high), captured)

    def hinted(carry: PyTree, low: Array, high: Array, captured: PyTree) -> PyTree:
        # A large constant would be folded into the kernel, and its opaque use with it.
        captured = jax.tree.map(lambda a: a if a.size < _LARGE_CONSTANT else jax.lax.optimization_barrier(a), captured)
        return set_xla_metadata(kernel(carry, low, high, captured), xla_cpu_small_call="true", inlineable="false")

    @jax.custom_batching.custom_vmap
    def tuned(*arguments: PyTree) -> PyTree:
        plain = jax.jit(loop)
        if not all(map(_fits_in_kernel, equations(plain.trace(*arguments).jaxpr, "cpu"))):
            return plain(*arguments)
        return jax.lax.platform_dependent(*arguments, cpu=hinted, default=plain)

    @tuned.def_vmap
    def batched(size: int, is_batched: list[PyTree], *arguments: PyTree) -> tuple[PyTree, PyTree]:
        # Batching changes the primitives, so the batched loop has to be checked again.
        axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(is_batched))
        result = as_one_kernel(jax.vmap(loop, axes, axis_size=size))(*arguments)
        return result, jax.tree.map(lambda _: True, result)

    return tuned


def _fits_in_kernel(equation: Any) -> bool:
    name = equation.primitive.name
    if name not in KERNEL_PRIMITIVES:
        return False
    if name in ("dynamic_update_slice", "while", "jit", "cond", "scan", "closed_call"):
        return True
    operands = [variable.aval for variable in equation.invars]
    work = max((output.aval.size for output in equation.outvars), default=0)
    if name == "dot_general":
        contracted, batched = equation.params["dimension_numbers"]
        depth, count = (math.prod(operands[0].shape[axis] for axis in axes[0]) for axes in (contracted, batched))
        if depth > 1 and all(operand.size > depth * count for operand in operands):
            return False  # A product of two matrices, however small, becomes a library call.
        work *= depth
    elif name.startswith(("reduce_", "arg")):
        work = operands[0].size
    return work <= _LARGEST_KERNEL_OPERATION
