"""Grids of methods, and the settings in which their members differ."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from o2bjax._settings import Settings
from o2bjax.conversions import Method
from o2bjax.tracing import is_users_class

Path = tuple[str, ...]

# The ready-made optimisers and `from_optax` keep a user's arguments in fields with these other names.
_AS_WRITTEN = {"rate": "learning_rate", "tx": "optimiser"}


def flatten_grid(grid: Any, kind: str = "methods") -> tuple[list[Any], tuple[int, ...]]:
    """The methods or the oracles of a grid in order, and its shape."""
    if not isinstance(grid, list | tuple):
        return [grid], ()
    parts = [flatten_grid(part, kind) for part in grid]
    if len({shape for _, shape in parts}) != 1:
        raise ValueError(f"a grid of {kind} must be a non-empty list, and nested lists must have equal lengths")
    methods = [method for part, _ in parts for method in part]
    for other in methods:
        if isinstance(other, Method if kind == "methods" else object) and (
            difference := next(_differences_in_kind(methods[0], other), None)
        ):
            raise ValueError(
                f"the {kind} of a grid may differ only in their numbers, but {difference}. Sweep each kind on its own."
            )
    return methods, (len(parts), *parts[0][1])


def _parts(node: Any) -> dict[str, Any] | None:
    """The children of `node` by name, or None if it is a leaf."""
    if isinstance(node, Settings):
        fields = [field.name for field in dataclasses.fields(node) if field.init]  # type: ignore[arg-type]
        if is_users_class(node):
            return {name: getattr(node, name) for name in fields}
        parts = {_AS_WRITTEN.get(name, name): getattr(node, name) for name in fields}
        return parts | parts.pop("numbers", {}) | parts.pop("fixed", {})
    if isinstance(node, jax.tree_util.Partial):
        return {"function": node.func} | {str(place): each for place, each in enumerate(node.args)} | node.keywords
    if type(node) in (list, tuple):
        return {str(place): each for place, each in enumerate(node)}
    return {str(name): each for name, each in node.items()} if isinstance(node, dict) else None


def _is_number(node: Any) -> bool:
    return isinstance(node, int | float | np.generic | np.ndarray | jax.Array) and not isinstance(node, bool)


def _described(node: Any) -> str:
    if isinstance(node, Settings):
        return repr(node).partition("(")[0]
    if _is_number(node) and np.ndim(node):
        return f"an array of shape {np.shape(node)}"
    if hasattr(node, "init") and hasattr(node, "update"):
        return "a finished Optax optimiser"
    return f"the function {getattr(node, '__name__', '')}".rstrip() if callable(node) else repr(node)


def _differences_in_kind(first: Any, second: Any, path: Path = ()) -> Iterator[str]:
    """Describes each difference that keeps the two from sharing a compiled program, the most deeply nested first."""
    (ours, layout), (theirs, other_layout) = jax.tree.flatten(first), jax.tree.flatten(second)
    if layout == other_layout and list(map(np.shape, ours)) == list(map(np.shape, theirs)):  # type: ignore[operator]
        return
    parts, other_parts = _parts(first), _parts(second)
    is_one_kind = type(first) is type(second) and (bool(path) or _described(first) == _described(second))
    if is_one_kind and parts is not None and other_parts is not None:
        for name in parts | other_parts:
            one, other = parts.get(name), other_parts.get(name)
            if _parts(one) is not None or any(one is leaf for leaf in ours):
                yield from _differences_in_kind(one, other, (*path, name))
            elif one is not other and (_is_number(one) != _is_number(other) or one != other):
                yield _sentence((*path, name), one, other)
    yield _sentence(path, first, second)


def _sentence(path: Path, first: Any, second: Any) -> str:
    name, one, other = ".".join(path) or "the method", _described(first), _described(second)
    if one == "a finished Optax optimiser":
        return (
            f"each {name} is built anew; give from_optax the function that builds it and that function's numbers, "
            "as in from_optax(optax.adam, learning_rate=...)"
        )
    if one == other:
        return f"each has another {name} ({one}); bind a function's numbers with jax.tree_util.Partial"
    return f"{name} is {one} in one and {other} in another"


def varied_settings(methods: list[Any]) -> list[dict[str, Any]]:
    """For each method of a grid, the numbers that vary over the grid, under their shortest unambiguous names."""
    numbers = [dict(_numbers(method, ())) for method in methods]
    varied = [path for path, value in numbers[0].items() if not all(np.array_equal(value, n[path]) for n in numbers)]
    columns = {path: [np.asarray(each[path]).tolist() for each in numbers] for path in varied}
    # One argument, such as a warm-up length, may be stored in two fields, and is listed only once.
    distinct = [a for a in varied if next(b for b in varied if b[-1] == a[-1] and columns[b] == columns[a]) == a]

    def name(path: Path) -> str:
        ends = (path[-length:] for length in range(1, len(path) + 1))
        return ".".join(next((end for end in ends if sum(p[-len(end) :] == end for p in distinct) == 1), path))

    return [{name(path): columns[path][place] for path in distinct} for place in range(len(methods))]


def _numbers(node: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if _is_number(node):
        yield path, node
    for name, part in (_parts(node) or {}).items():
        yield from _numbers(part, (*path, name))
