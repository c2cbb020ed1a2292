"""Lets a derivative pass through an Optax optimiser where a gradient is exactly 0."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree, is_traced
from o2bjax.tracing import reinterpreted, with_derivative


def with_finite_roots(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """`function(*arguments)`, in whose derivative the square root has the slope 0 at 0, and not an infinite one.

    Adam's `g/(√(g²) + eps)` has the slope `1/eps` at 0, but the chain rule multiplies 0 by infinity there.
    """
    return with_derivative(function, _guarded_jvp, *arguments) if is_traced(arguments) else function(*arguments)


def _guarded_jvp(function: Callable[..., PyTree], primals: Any, tangents: Any) -> Any:
    with nx.promoting():
        return jax.jvp(functools.partial(reinterpreted, function, _guard_root), primals, tangents)


def _guard_root(name: str, apply: Callable[..., Any], operands: list[Any]) -> Any:
    return (nx.sqrt if name == "sqrt" else apply)(*operands)
