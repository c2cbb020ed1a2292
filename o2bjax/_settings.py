"""The base class of learners, domains, weights and methods: frozen dataclasses that are pytrees."""

import dataclasses
import numbers
from collections.abc import Callable, Iterable
from typing import Any, Self, TypeAlias, dataclass_transform

import jax
import numpy as np

PyTree: TypeAlias = Any
Scalar: TypeAlias = float | jax.Array


def static(*, default: Any = dataclasses.MISSING) -> Any:
    """Declares a setting that shapes the compiled program, and so is no leaf: `delay: int = static(default=3)`.

    Such a setting stays a Python value under `jit`, so it can size an array. It must be hashable, and cannot be swept.

    Examples:
        >>> import jax, o2bjax as o2b
        >>> class Restarting(o2b.learners.OGD):
        ...     period: int = o2b.static(default=100)
        >>> jax.tree.leaves(Restarting(0.5))
        [0.5]
    """
    return dataclasses.field(default=default, metadata={"static": True})


def is_traced(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def require_count(name: str, value: Any, minimum: int = 1) -> int:
    """Returns `value` as a Python integer, or says why it is not a usable count."""
    if is_traced(value):
        raise TypeError(f"{name} shapes the loop, so it cannot be traced; mark it as static")
    if isinstance(value, bool) or np.ndim(value) or np.asarray(value).dtype.kind not in "iuf":
        raise TypeError(f"{name} must be a whole number, got {value!r}")
    if not np.isfinite(value) or value != int(value) or value < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, got {value!r}")
    return int(value)


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field, static))
class Settings:
    """Immutable settings whose numbers are pytree leaves, so one compilation serves every value.

    Plain functions and fields declared with `static` belong to the tree's structure instead.
    """

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, repr=False)(cls)
        jax.tree_util.register_pytree_with_keys(cls, cls._flatten, cls._unflatten)

    def __post_init__(self) -> None:
        """Checks what the user passed. Unflattening skips it."""

    def __repr__(self) -> str:
        fields = (field.name for field in dataclasses.fields(self) if field.repr)  # type: ignore[arg-type]
        return f"{self._title}({', '.join(f'{name}={getattr(self, name)!r}' for name in fields)})"

    @property
    def _title(self) -> str:
        """The name in `repr` and in errors. A private class gives the name of the public function that makes it."""
        return type(self).__name__

    def replace(self, **changes: Any) -> Self:
        """Returns a copy with some fields changed."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]

    def _flatten(self) -> tuple[list[tuple[Any, Any]], tuple[Any, Any]]:
        children, fixed = {}, {}
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            value = getattr(self, field.name)
            is_function = callable(value) and not isinstance(value, Settings | jax.tree_util.Partial)
            if is_function or field.metadata.get("static"):
                fixed[field.name] = value
            else:
                children[field.name] = value
        keyed = [(jax.tree_util.GetAttrKey(name), value) for name, value in children.items()]
        return keyed, (tuple(children), tuple(fixed.items()))

    @classmethod
    def _unflatten(cls, structure: Any, children: Iterable[Any]) -> Self:
        names, fixed = structure
        self = object.__new__(cls)
        vars(self).update(fixed, **dict(zip(names, children, strict=True)))
        return self

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def _require(self, name: str, condition: Callable[[np.ndarray], Any], wanted: str) -> None:
        """Checks a numeric field, and makes its plain numbers floats so that 1 and 0.5 compile alike."""

        def checked(leaf: Any) -> Any:
            if is_traced(leaf):
                return leaf
            problem = f"{self._title}: {name} must be {wanted}, got {leaf!r}"
            if not isinstance(leaf, numbers.Real | np.ndarray | jax.Array):
                raise TypeError(problem)
            if not np.all(condition(np.asarray(leaf, np.float64))):
                raise ValueError(problem)
            return leaf if getattr(leaf, "ndim", 0) else float(leaf)

        self._set(name, jax.tree.map(checked, getattr(self, name), is_leaf=lambda leaf: leaf is None))

    def _require_positive(self, *names: str) -> None:
        for name in names:
            self._require(name, lambda value: (value > 0) & np.isfinite(value), "positive and finite")

    def _require_non_negative(self, *names: str) -> None:
        for name in names:
            self._require(name, lambda value: (value >= 0) & np.isfinite(value), "at least 0 and finite")

    def _require_type(self, name: str, kind: type, example: str) -> None:
        value = getattr(self, name)
        if not isinstance(value, kind):
            raise TypeError(f"{self._title}: {name} must be {example}, got {value!r}")
