"""Arithmetic in a config, such as `1 / (D * sqrt(T))`. It is parsed and walked, never executed."""

import ast
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from o2bjax._settings import Settings, static
from o2bjax.experiments.config._spelling import suggestion

Variables: TypeAlias = Mapping[str, Callable[[], float]]
"""A formula's variables. Each is computed only when it is used, because some need a solver."""

ROUND = "t"
_MAX_LENGTH = 200  # A longer formula could nest deeply enough to exhaust Python's stack.
_CHECKED_ROUNDS = 1000  # Checking a schedule at every round of a long run would take as long as the run.
_ROUNDING = 1e-12  # A schedule that ends at 0 may miss it by this share of its first value.
_OPERATORS = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.Pow: "power",
    ast.USub: "negative",
}
_FUNCTIONS = {("sqrt", 1): "sqrt", ("log", 1): "log", ("exp", 1): "exp", ("min", 2): "minimum", ("max", 2): "maximum"}
_GRAMMAR = "numbers, variables, + - * / **, sqrt(a), log(a), exp(a), min(a, b) and max(a, b)"


class Schedule(Settings):
    """A formula of the round t. Its other variables are leaves, so one compilation serves all their values.

    Attributes:
        shift: What to add to the argument to get t. Optax-style schedules count from 0.
    """

    text: str = static()
    values: dict[str, float]
    shift: int = static()

    def __call__(self, count: ArrayLike) -> Array:
        values = {**self.values, ROUND: jnp.asarray(count, float) + self.shift}
        return _walk(_parse(self.text), values.__getitem__, jnp)


def evaluate(text: str, variables: Variables, shift: int = 1) -> float | Schedule:
    """The formula's value, or a schedule if it mentions the round."""
    values = {ROUND: 1.0}
    mentioned = set()

    def look_up(name: str) -> float:
        mentioned.add(name)
        if name not in values:
            if name not in variables:
                raise ValueError(f"unknown variable {name!r} in {text!r}. {suggestion(name, [ROUND, *variables])}")
            values[name] = float(variables[name]())
        return values[name]

    with np.errstate(all="ignore"):
        first = float(_walk(_parse(text), look_up, np))
    if not np.isfinite(first):
        known = ", ".join(f"{name} = {values[name]:g}" for name in sorted(mentioned))
        raise ValueError(f"{text!r} comes to {first}" + (f" with {known}" if known else ""))
    del values[ROUND]
    if ROUND not in mentioned:
        return first
    _require_usable(text, values, variables["T"]() if "T" in variables else 1)
    return Schedule(text, values, shift)


def _require_usable(text: str, values: dict[str, float], horizon: float) -> None:
    """Refuses a schedule that is negative or not finite at sampled rounds. Faults between them fail the run itself."""
    rounds = np.unique(np.rint([np.geomspace(1, horizon, _CHECKED_ROUNDS), np.linspace(1, horizon, _CHECKED_ROUNDS)]))
    with np.errstate(all="ignore"):
        sizes = _walk(_parse(text), {**values, ROUND: rounds}.__getitem__, np)
    if (faults := ~np.isfinite(sizes) | (sizes < -_ROUNDING * abs(sizes[0]))).any():
        first = faults.argmax()
        raise ValueError(f"{text!r} is {'negative' if sizes[first] < 0 else sizes[first]} at t = {rounds[first]:,.0f}")


def _parse(text: str) -> ast.expr:
    if len(text) > _MAX_LENGTH:
        raise ValueError(f"a formula may have at most {_MAX_LENGTH} characters")
    try:
        return ast.parse(text.strip().replace("^", "**"), mode="eval").body
    except SyntaxError:
        raise ValueError(f"{text!r} is not a number or a formula of {_GRAMMAR}") from None


def _walk(node: ast.expr, look_up: Callable[[str], Any], xp: Any) -> Any:
    match node:
        case ast.Constant(int() | float() as number):
            return float(number)
        case ast.Name(name):
            return look_up(name)
        case ast.UnaryOp(operator, operand) if type(operator) in _OPERATORS:
            function, operands = _OPERATORS[type(operator)], [operand]
        case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
            function, operands = _OPERATORS[type(operator)], [left, right]
        case ast.Call(ast.Name(name), operands, []) if (name, len(operands)) in _FUNCTIONS:
            function = _FUNCTIONS[name, len(operands)]
        case _:
            raise ValueError(f"a formula cannot hold {ast.unparse(node)!r}, only {_GRAMMAR}")
    return getattr(xp, function)(*(_walk(operand, look_up, xp) for operand in operands))
