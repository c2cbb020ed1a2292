"""Changes how a function is computed or differentiated, for one that may hold a user's code or that of Optax."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.extend.core
from jax.custom_derivatives import SymbolicZero

from o2bjax._settings import PyTree

Rule: TypeAlias = Callable[[str, Callable[..., Any], list[Any]], Any]
"""Computes an operation from the name of its primitive, the function that JAX would apply, and the operands."""

# Applying a traced operation anew rests on JAX's internals, so a later release than this runs the function as it is.
_LAST_KNOWN_RELEASE = 0, 12


def reinterpreted(function: Callable[..., PyTree], rule: Rule, *arguments: PyTree) -> PyTree:
    """`function(*arguments)` with `rule` computing each operation. It looks inside `jit`, but not inside a loop."""
    if jax.__version_info__[:2] > _LAST_KNOWN_RELEASE:
        return function(*arguments)
    traced, structure = _traced(function, arguments)
    return jax.tree.unflatten(structure, _evaluate(traced, rule, jax.tree.leaves(arguments)))


def with_derivative(function: Callable[..., PyTree], jvp: Callable[..., Any], *arguments: PyTree) -> PyTree:
    """`function(*arguments)`, differentiated by `jvp`, which is called as `jax.jvp` is.

    Unlike `jax.custom_jvp`, it sees the traced numbers in the function's closure too.
    """
    traced, structure = _traced(function, arguments)
    jaxpr, count = _bare(traced), len(traced.consts)

    def plain(*values: Any) -> list[Any]:
        return jax.core.eval_jaxpr(jaxpr, values[:count], *values[count:])

    def differentiate(values: Any, tangents: Any) -> Any:
        moving = {place: tangent for place, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)}

        def of_moving(chosen: dict[int, Any]) -> list[Any]:
            return plain(*(chosen.get(place, value) for place, value in enumerate(values)))

        return jvp(of_moving, ({place: values[place] for place in moving},), (moving,))

    differentiable = jax.custom_jvp(plain)
    differentiable.defjvp(differentiate, symbolic_zeros=True)
    return jax.tree.unflatten(structure, differentiable(*traced.consts, *jax.tree.leaves(arguments)))


def _traced(function: Callable[..., PyTree], arguments: Sequence[PyTree]) -> tuple[Any, Any]:
    """The jaxpr of a call, with what the function captures, and the structure of its result."""
    # The lambda keeps JAX from reusing a trace made when the function's globals held other numbers.
    traced, shapes = jax.make_jaxpr(lambda *arguments: function(*arguments), return_shape=True)(*arguments)
    return traced, jax.tree.structure(shapes)


def _bare(traced: Any) -> Any:
    """Earlier releases of JAX wrap a jaxpr to give it its constants."""
    return traced if hasattr(traced, "outvars") else traced.jaxpr


def _evaluate(traced: Any, rule: Rule, arguments: Sequence[Any]) -> list[Any]:
    jaxpr = _bare(traced)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*traced.consts, *arguments], strict=True))

    def read(variable: Any) -> Any:
        return variable.val if isinstance(variable, jax.extend.core.Literal) else values[variable]

    for equation in jaxpr.eqns:
        primitive, operands = equation.primitive, [read(variable) for variable in equation.invars]
        with equation.ctx.manager:
            if primitive.name == "jit":
                result = _evaluate(equation.params["jaxpr"], rule, operands)
            else:
                result = rule(primitive.name, functools.partial(_apply, equation), operands)
        values.update(zip(equation.outvars, result if primitive.multiple_results else [result], strict=True))
    return [read(variable) for variable in jaxpr.outvars]


def _apply(equation: Any, *operands: Any) -> Any:
    primitive = equation.primitive
    result = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return list(result) if primitive.multiple_results else result  # Some primitives have a container of their own.
