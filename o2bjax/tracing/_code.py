"""Identifies a user's function by its trace. Its Python identity is not enough, since a global may have changed."""

import dataclasses
import enum
import hashlib
import inspect
import operator
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
import optax

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree, Settings
from o2bjax.tracing._jaxprs import equations, inner_jaxprs

Call: TypeAlias = tuple[Any, ...]
"""The call `function(part, *others)` as the tuple `(function, part, *others)`, where `part` holds the user's code."""

_LIBRARIES = "o2bjax", "optax"
_NOT_CODE = type, Settings, jax.sharding.Mesh, jax.sharding.AbstractMesh
_FOLDERS_OF_KNOWN_RULES = tuple(
    f"{folder}{os.sep}" for folder in (Path(__file__).parents[1], Path(jax.__file__).parent / "_src" / "lax")
)
# An operation's name and placement are not hashed, so a run can resume with renamed functions or on other devices.
_INCIDENTAL = re.compile(r"name|.*(sharding|layout|mesh|device).*")
_LARGEST_READ = 1 << 16  # A JAX array of more bytes is compared by identity, to avoid copying it off its device.


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Code:
    """The operations and constants that a user's functions traced to. Equal codes make the same program.

    Attributes:
        is_traced: Whether the calls captured values of an enclosing transformation, and so are valid only in it.
    """

    tokens: tuple[Any, ...] = dataclasses.field(default=(), hash=False, repr=False)
    is_traced: bool = False

    @property
    def digest(self) -> str | None:
        """A storable hash of the operations and the constants, or None if the trace failed or held a tracer."""
        if any(type(token) is object for token in self.tokens):
            return None
        return hashlib.sha256(repr(list(map(_portable, self.tokens))).encode()).hexdigest()


class Operation(NamedTuple):
    """An equation of a jaxpr, without its operands and its inner jaxprs."""

    name: str
    params: dict[str, Any]
    results: list[Any]

    @property
    def text(self) -> str:
        """A description that is the same in every process."""
        params = {name: value for name, value in self.params.items() if not _INCIDENTAL.fullmatch(name)}
        results = [f"{getattr(aval, 'dtype', '')}{getattr(aval, 'shape', '')}" for aval in self.results]
        return f"{self.name}{_stable_text(params)}{results}"


def _stable_text(parameter: Any) -> str:
    if isinstance(parameter, dict):
        return str(sorted((str(name), _stable_text(value)) for name, value in parameter.items()))
    if isinstance(parameter, tuple | list):
        return str([_stable_text(each) for each in parameter])
    if isinstance(parameter, np.ndarray):
        return repr(_summary(parameter))
    if dataclasses.is_dataclass(parameter) and not callable(parameter):
        return _stable_text({field.name: getattr(parameter, field.name) for field in dataclasses.fields(parameter)})
    is_plain = isinstance(parameter, int | float | complex | str | None | np.dtype | np.generic | enum.Enum)
    return repr(parameter) if is_plain else type(parameter).__name__


def releases() -> str:
    """The releases under which two digests of code can be compared. Others may trace the same function differently."""
    from o2bjax import __version__

    return f"o2bjax {__version__}, jax {jax.__version__}, optax {optax.__version__}"


class _AsSettings(Settings):
    """Wraps `part` so that it flattens as it does in a program, with numbers as leaves and functions as static data."""

    part: Any


class _Identity:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.value is other.value


class _HostArray:
    """A captured NumPy array. A cached program refers to it, so changing it in place makes that program stale."""

    def __init__(self, array: np.ndarray) -> None:
        self.array, self.summary = array, _summary(array)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _HostArray) or self.summary != other.summary:
            return False
        is_one_array = self.array.__array_interface__ == other.array.__array_interface__
        return is_one_array or _summary(self.array) == _summary(other.array) == self.summary

    def __repr__(self) -> str:
        return repr(self.summary)


def is_users_class(part: Any) -> bool:
    return isinstance(part, Settings) and not type(part).__module__.startswith("o2bjax.")


def is_users_function(part: Any) -> bool:
    """Whether `part` can be called, and may compute something else the next time."""
    if inspect.isfunction(part):
        return bool(part.__closure__) or part.__globals__.get("__name__", "").partition(".")[0] not in _LIBRARIES
    is_operator = inspect.isbuiltin(part) and part.__module__ == operator.pos.__module__
    return (callable(part) or hasattr(part, "update")) and not is_operator and not isinstance(part, _NOT_CODE)


def users_code(part: PyTree, declared: Any = None) -> Iterator[tuple[Any, Any]]:
    """The outermost functions and settings in `part` that a user wrote, each with its field's declared type."""
    for leaf in jax.tree.leaves(part, lambda node: isinstance(node, Settings) or callable(node)):
        if is_users_class(leaf) or is_users_function(leaf):
            yield leaf, declared
        elif isinstance(leaf, Settings) and not any(isinstance(value, Code) for value in vars(leaf).values()):
            for field in dataclasses.fields(leaf):  # type: ignore[arg-type]
                yield from users_code(getattr(leaf, field.name), field.type)


def traced(function: Callable[..., Any], part: Any, *others: PyTree) -> tuple[Any, PyTree]:
    """The jaxpr of a call, and the shapes of its results."""
    leaves, structure = jax.tree.flatten((_AsSettings(part), others))

    def run(*leaves: Any) -> Any:
        """A new function on every call keeps JAX from reusing a trace made when the globals held other numbers."""
        held, others = jax.tree.unflatten(structure, leaves)
        return function(held.part, *others)

    return jax.make_jaxpr(run, return_shape=True)(*leaves)  # type: ignore[no-any-return]


def tokens(function: Callable[..., Any], part: Any, *others: PyTree) -> list[Any]:
    """All that decides what a call computes: its results' structure, operations, variables' numbers and constants."""

    def pulled_back(part: Any, first: PyTree, *rest: PyTree) -> PyTree:
        def floats(first: PyTree) -> list[Any]:
            leaves = map(jnp.asarray, jax.tree.leaves(function(part, first, *rest)))
            return [leaf for leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.floating)]

        results, pull_back = jax.vjp(floats, first)
        return pull_back(results)

    jaxpr, results = traced(function, part, *others)
    found = [jax.tree.structure(results), *_tokens(jaxpr)]
    # A user's rule for a derivative shows only in a differentiated trace, which takes three times as long to make.
    if any(_has_rule(equation) and not _known_rule(equation) for equation in equations(jaxpr)):
        found += _tokens(traced(pulled_back, part, *others)[0])
    return found


def _has_rule(equation: Any) -> bool:
    return bool(equation.primitive.name.startswith("custom_") and inner_jaxprs(equation))


def _known_rule(equation: Any) -> str | None:
    """The name of the equation's rule for its derivative, if o2bjax or JAX defines it, so it cannot change."""
    rule = getattr(equation.params.get("jvp_jaxpr_fun"), "debug_info", None)
    return rule.func_name if rule and str(rule.func_filename).startswith(_FOLDERS_OF_KNOWN_RULES) else None


def _tokens(jaxpr: Any) -> Iterator[Any]:
    # Variables are numbered in order of appearance, because JAX's names for them differ between traces.
    numbers = {variable: number for number, variable in enumerate((*jaxpr.constvars, *jaxpr.invars))}

    def token(atom: Any) -> Any:
        return np.asarray(atom.val) if isinstance(atom, jax.extend.core.Literal) else numbers[atom]

    yield from getattr(jaxpr, "consts", ())
    for equation in jaxpr.eqns:
        params = {key: value for key, value in equation.params.items() if not _holds_jaxprs(value)}
        params.pop("policy", None)  # What `jax.checkpoint` keeps changes no result.
        if _has_rule(equation):
            params = {"rule": _known_rule(equation)}  # The rule itself is a new object in every trace.
        yield Operation(equation.primitive.name, params, [variable.aval for variable in equation.outvars])
        yield from map(token, equation.invars)
        numbers |= {variable: len(numbers) + offset for offset, variable in enumerate(equation.outvars)}
        for each in inner_jaxprs(equation):
            yield from _tokens(each)
    yield from map(token, jaxpr.outvars)


def _holds_jaxprs(param: Any) -> bool:
    return any(hasattr(part, "eqns") for part in (param if isinstance(param, tuple) else [param]))


def code_of(calls: Iterable[Call]) -> Code:
    """Traces the `calls` that hold a user's code. If one fails or captures a tracer, the result equals no other."""
    found: list[Any] = []
    for function, part, *others in calls:
        if any(users_code(part)):
            try:
                found += tokens(function, part, *others)
            except Exception:  # Running the program raises this again, with a message that names the cause.
                return Code((object(),))
    if any(isinstance(token, jax.core.Tracer) for token in found):
        return Code((object(),), is_traced=True)
    return Code(tuple(map(_comparable, found)))


def _comparable(token: Any) -> Any:
    if isinstance(token, int | Operation | jax.tree_util.PyTreeDef):
        return token
    if nx.is_key(token):
        return token.dtype, _comparable(jax.random.key_data(token))
    if isinstance(token, jax.Ref) or (isinstance(token, jax.Array) and not _is_cheap_to_read(token)):
        return _Identity(token)
    return _summary(token) if isinstance(token, jax.Array) or not np.ndim(token) else _HostArray(np.asarray(token))


def _portable(token: Any) -> Any:
    """The part of a token that is the same in every process."""
    if isinstance(token, Operation):
        return token.text
    if isinstance(token, _Identity) and isinstance(token.value, jax.Array) and token.value.is_fully_addressable:
        return _summary(token.value)
    return token if isinstance(token, int | tuple | _HostArray) else None


def _summary(array: Any) -> tuple[Any, ...]:
    array = np.asarray(array, order="C")
    return array.dtype, array.shape, hashlib.sha256(array.reshape(-1).view(np.uint8)).digest()


def _is_cheap_to_read(array: jax.Array) -> bool:
    return array.nbytes <= _LARGEST_READ and array.is_fully_addressable
