"""A jaxpr interpreter, shared by everything that rewrites a step. Each caller supplies the rule for an equation."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.extend.core

# Rewriting a step rests on JAX's internals, so it is done only under the releases that it was written for.
_KNOWN_RELEASES = frozenset({(0, 10), (0, 11), (0, 12)})
CALLS = frozenset({"jit", "closed_call", "custom_jvp_call", "custom_vjp_call"})
"""The primitives that do nothing but evaluate their inner jaxpr."""


def can_walk_jaxprs() -> bool:
    is_known = jax.__version_info__[:2] in _KNOWN_RELEASES
    if not is_known:
        warnings.warn(
            f"This o2bjax was not written for jax {jax.__version__}, so its fast loops are off, "
            "as are some checks of rounding and derivatives. Upgrade o2bjax.",
            stacklevel=1,
        )
    return is_known


def walk(
    jaxpr: Any,
    arguments: Sequence[Any],
    apply: Callable[[Any, list[Any]], Sequence[Any]],
    *,
    constants: Sequence[Any] | None = None,
    lift: Callable[[Any, Any], Any] = lambda constant, aval: constant,
) -> list[Any]:
    """Evaluates `jaxpr` on values of any kind.

    Args:
        jaxpr: What to evaluate. Equations that change neither its results nor the outside world are skipped.
        arguments: Its inputs.
        apply: Gives the results of an equation from its operands.
        constants: Values to use in place of the arrays that `jaxpr` has captured.
        lift: Turns a literal or a captured array, with its abstract value, into a value of the caller's kind.
    """
    if constants is None:
        constants = [lift(jaxpr.consts[place], variable.aval) for place, variable in enumerate(jaxpr.constvars)]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read(atom: Any) -> Any:
        return lift(atom.val, atom.aval) if isinstance(atom, jax.extend.core.Literal) else values[atom]

    for equation in needed_equations(jaxpr):
        values.update(zip(equation.outvars, apply(equation, list(map(read, equation.invars))), strict=True))
    return list(map(read, jaxpr.outvars))


def needed_equations(jaxpr: Any) -> list[Any]:
    """The equations on which a result depends, or that have an effect."""
    read, kept = set(map(id, jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        if equation.effects or not read.isdisjoint(map(id, equation.outvars)):
            read.update(map(id, equation.invars))
            kept.append(equation)
    return kept[::-1]


def bind(equation: Any, *operands: Any) -> list[Any]:
    """The results of `equation` itself on these arrays."""
    primitive = equation.primitive
    with equation.ctx.manager:
        result = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return list(result) if primitive.multiple_results else [result]


def inner_jaxprs(equation: Any, platform: str | None = None) -> list[Any]:
    """The jaxprs inside an equation, or only those that `platform` would run."""
    parts = [part for value in equation.params.values() for part in (value if isinstance(value, tuple) else [value])]
    inner = [part for part in parts if hasattr(part, "eqns")]
    if platform and (platforms := equation.params.get("branches_platforms")):
        return [each for each, names in zip(inner, platforms, strict=True) if platform in (names or [platform])][:1]
    return inner


def equations(jaxpr: Any, platform: str | None = None) -> Iterator[Any]:
    """Every equation of `jaxpr` and of its `inner_jaxprs`."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in inner_jaxprs(equation, platform):
            yield from equations(inner, platform)
