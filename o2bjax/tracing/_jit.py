"""`jax.jit` for programs that hold a user's code, with a bounded cache that is keyed by their `Code`."""

import contextvars
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from o2bjax._settings import Settings
from o2bjax.tracing._code import Code, is_users_function

_KEPT_PROGRAMS = 128  # A run takes two or three of these, and each holds about a megabyte of compiled code.
# The solver's programs take about a thousand memory mappings each, and Linux kills a process that needs over 65,530.
_KEPT_LARGE_PROGRAMS = 20
# JAX's caches would keep the user's functions alive, so `jax.jit` gets only the leaves, and the structure goes here.
_structure = contextvars.ContextVar[Any]("structure")


@dataclasses.dataclass(frozen=True)
class _Signature:
    """The cache key: a call without its arrays, and with a `Code` in place of the user's functions."""

    function: Callable[..., Any]
    statics: tuple[tuple[int, Any], ...]
    compiler_options: tuple[tuple[str, Any], ...]
    shapes: tuple[Any, ...]
    outline: Any = dataclasses.field(hash=False)


def _outline(structure: Any, codes: list[Code]) -> Any:
    """`structure` as nested tuples, without the user's functions. It adds each `Code` in it to `codes`."""
    if (node := structure.node_data()) is None:
        return None
    kind, fixed = node
    if kind is Code:
        codes.append(fixed)
    elif kind is jax.tree_util.Partial:
        fixed = None if is_users_function(function := getattr(fixed, "fun", fixed)) else function
    elif issubclass(kind, Settings):
        fixed = fixed[0], [(name, _without_functions(value)) for name, value in fixed[1]]
    return kind, fixed, [_outline(child, codes) for child in structure.children()]


def _without_functions(value: Any) -> Any:
    leaves, structure = jax.tree.flatten(value, callable)
    return structure, [... if is_users_function(leaf) else leaf for leaf in leaves]


def _jitted(signature: _Signature) -> Any:
    def run(*leaves: Any) -> Any:
        arguments = jax.tree.unflatten(_structure.get(), leaves)
        for place, value in signature.statics:
            arguments.insert(place, value)
        return signature.function(*arguments)

    run.__name__ = run.__qualname__ = signature.function.__name__
    return jax.jit(run, compiler_options=dict(signature.compiler_options) or None)


# JAX frees what it has compiled for a function once that function is dropped from these caches.
_kept, _kept_large = (functools.lru_cache(size)(_jitted) for size in (_KEPT_PROGRAMS, _KEPT_LARGE_PROGRAMS))


def jit_by_code(
    function: Callable[..., Any], static_argnums: tuple[int, ...] = (), is_large: bool = False, **compiler_options: Any
) -> Any:
    """Like `jax.jit`, for a function among whose arguments is a `Code` that covers all the user's code in them.

    The result has the method `trace`, whose compiled program takes the leaves of the arguments that are not static.
    With `is_large` it uses a smaller cache, in which each set of argument shapes takes an entry.
    """

    @functools.wraps(function)
    def call(*arguments: Any, only_trace: bool = False) -> Any:
        statics, codes = tuple((place, arguments[place]) for place in static_argnums), list[Code]()
        leaves, structure = jax.tree.flatten([each for at, each in enumerate(arguments) if at not in static_argnums])
        shapes = tuple(getattr(leaf, "shape", ()) for leaf in leaves) if is_large else ()
        signature = _Signature(function, statics, tuple(compiler_options.items()), shapes, _outline(structure, codes))
        is_reusable = bool(codes) and not any(code.is_traced for code in codes)
        jitted = ((_kept_large if is_large else _kept) if is_reusable else _jitted)(signature)
        earlier = _structure.set(structure)
        try:
            return (jitted.trace if only_trace else jitted)(*leaves)
        finally:
            _structure.reset(earlier)

    call.trace = functools.partial(call, only_trace=True)  # type: ignore[attr-defined]
    return call
