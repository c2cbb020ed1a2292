"""Changes how a function is computed or differentiated without editing it, since it may be a user's or Optax's."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
from jax.custom_derivatives import SymbolicZero

from o2bjax._settings import PyTree
from o2bjax.tracing._jaxprs import bind, can_walk_jaxprs, walk

Rule: TypeAlias = Callable[[str, Callable[..., Any], list[Any]], Any]
"""Computes an operation from the name of its primitive, the function that JAX would apply, and the operands."""


def reinterpreted(function: Callable[..., PyTree], rule: Rule, *arguments: PyTree) -> PyTree:
    """`function(*arguments)` with `rule` computing each operation. It looks inside `jit`, but not inside a loop."""
    if not can_walk_jaxprs():
        return function(*arguments)
    traced, structure = _traced(function, arguments)
    return jax.tree.unflatten(structure, _evaluate(traced, rule, jax.tree.leaves(arguments)))


def with_derivative(function: Callable[..., PyTree], jvp: Callable[..., Any], *arguments: PyTree) -> PyTree:
    """`function(*arguments)`, differentiated by `jvp`, which is called as `jax.jvp` is.

    Unlike `jax.custom_jvp`, it sees the traced numbers in the function's closure too.
    """
    traced, structure = _traced(function, arguments)
    count = len(traced.consts)

    def plain(*values: Any) -> list[Any]:
        return jax.core.eval_jaxpr(traced, values[:count], *values[count:])

    differentiable = jax.custom_jvp(plain)
    differentiable.defjvp(functools.partial(jvp_of_perturbed, jvp, plain), symbolic_zeros=True)
    return jax.tree.unflatten(structure, differentiable(*traced.consts, *jax.tree.leaves(arguments)))


def jvp_of_perturbed(jvp: Callable[..., Any], function: Callable[..., PyTree], primals: Any, tangents: Any) -> Any:
    """`jvp` in only the leaves whose tangents are not symbolic zeros, so that the data gets no tangent of its size."""
    values, structure = jax.tree.flatten(primals)
    moving = {place: each for place, each in enumerate(jax.tree.leaves(tangents)) if not isinstance(each, SymbolicZero)}

    def of_moving(chosen: dict[int, Any]) -> PyTree:
        return function(*jax.tree.unflatten(structure, [chosen.get(place, each) for place, each in enumerate(values)]))

    return jvp(of_moving, ({place: values[place] for place in moving},), (moving,))


def _traced(function: Callable[..., PyTree], arguments: Sequence[PyTree]) -> tuple[Any, Any]:
    """The jaxpr of a call, with what the function captures, and the structure of its result."""
    # The lambda keeps JAX from reusing a trace made when the function's globals held other numbers.
    traced, shapes = jax.make_jaxpr(lambda *arguments: function(*arguments), return_shape=True)(*arguments)
    return traced, jax.tree.structure(shapes)


def _evaluate(traced: Any, rule: Rule, arguments: Sequence[Any]) -> list[Any]:
    def apply(equation: Any, operands: list[Any]) -> list[Any]:
        primitive = equation.primitive
        if primitive.name == "jit":
            return _evaluate(equation.params["jaxpr"], rule, operands)
        if primitive.multiple_results:
            return list(rule(primitive.name, functools.partial(bind, equation), operands))
        return [rule(primitive.name, lambda *operands: bind(equation, *operands)[0], operands)]

    return walk(traced, arguments, apply)
