"""Products of intervals, and products of any domains."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree, is_traced
from o2bjax.domains._base import MEMBERSHIP_ROUNDING, Domain


class Box(Domain):
    """The box `lower ≤ x ≤ upper`.

    Attributes:
        lower: A number, or a pytree of numbers or arrays that matches the points. It may be `-inf`.
        upper: Likewise. It may be `inf`.
    """

    lower: PyTree = -1.0
    upper: PyTree = 1.0
    # This is recorded at construction, because under `jit` the bounds are traced and cannot be inspected.
    _finite: bool = dataclasses.field(default=True, init=False, repr=False, metadata={"static": True})

    def __post_init__(self) -> None:
        self._require("lower", lambda value: value < np.inf, "a number below infinity")
        self._require("upper", lambda value: value > -np.inf, "a number above minus infinity")
        self._set("_finite", all(is_traced(end) or np.isfinite(end).all() for end in jax.tree.leaves(self)))
        if not is_traced(self) and _exceeds(self.lower, self.upper):
            raise ValueError(f"Box is empty: lower ({self.lower}) exceeds upper ({self.upper})")

    @property
    def bounded(self) -> bool:
        return self._finite

    @property
    def separable(self) -> bool:
        return True

    def _map(self, function: Callable[[Array, Array, Array], Array], x: PyTree) -> PyTree:
        x = nx.widen(x)
        return jax.tree.map(function, x, self._spread("lower", x), self._spread("upper", x))

    def project(self, x: PyTree) -> PyTree:
        return self._map(jnp.clip, x)

    def contains(self, x: PyTree) -> Array:
        # Each entry has its own tolerance, so that a large entry cannot hide a small one that is outside.
        x = nx.widen(x)
        least = jnp.minimum(nx.norm(x), 1)
        excess = jax.tree.map(
            lambda a, b: abs(a - b) - MEMBERSHIP_ROUNDING * jnp.maximum(abs(a), least), x, self.project(x)
        )
        return nx.max_all(excess) <= 0

    def sides(self, like: PyTree) -> PyTree:
        return self._map(lambda _, lower, upper: upper - lower, like)

    def diameter(self, like: PyTree) -> Array:
        return nx.norm(self.sides(like))

    def extreme_point(self, direction: PyTree) -> PyTree:
        def end(sign: Array, lower: Array, upper: Array) -> Array:
            return jnp.where(sign > 0, upper, jnp.where(sign < 0, lower, jnp.clip(0, lower, upper)))

        return self._map(end, direction)


class Unconstrained(Domain):
    """All of space: the domain of a learner that is given none."""

    @property
    def bounded(self) -> bool:
        return False

    @property
    def separable(self) -> bool:
        return True

    def project(self, x: PyTree) -> PyTree:
        return x

    def sides(self, like: PyTree) -> PyTree:
        return Box(-np.inf, np.inf).sides(like)

    def diameter(self, like: PyTree) -> Array:
        return jnp.asarray(jnp.inf)

    def extreme_point(self, direction: PyTree) -> PyTree:
        return Box(-np.inf, np.inf).extreme_point(direction)


class Product(Domain):
    """One domain for each part of a point, as in `Product({"weights": Ball(2.0), "bias": None})`.

    Attributes:
        domains: A pytree of domains, each standing for a leaf or a subtree. `None` leaves that part free.
    """

    domains: PyTree

    def __post_init__(self) -> None:
        def checked(part: Any) -> Domain:
            if part is not None and not _is_domain(part):
                raise TypeError(f"Product: domains must hold a domain or None for each part, got {part!r}")
            return part or Unconstrained()

        self._set("domains", jax.tree.map(checked, self.domains, is_leaf=lambda p: p is None or _is_domain(p)))

    @property
    def bounded(self) -> bool:
        return all(part.bounded for part in jax.tree.leaves(self.domains, _is_domain))

    @property
    def separable(self) -> bool:
        return all(part.separable for part in jax.tree.leaves(self.domains, _is_domain))

    def _each(self, method: str, x: PyTree) -> PyTree:
        return jax.tree.map(lambda part, sub: getattr(part, method)(sub), self.domains, x, is_leaf=_is_domain)

    def project(self, x: PyTree) -> PyTree:
        return self._each("project", x)

    def contains(self, x: PyTree) -> Array:
        return jnp.all(jnp.array(jax.tree.leaves(self._each("contains", x))))

    def check_start(self, x0: PyTree) -> None:
        try:
            pairs = nx.paired(self.domains, x0, _is_domain)
        except ValueError:
            raise ValueError(
                "Product: domains must have a domain or None for each part of the point, "
                f"{jax.tree.map(jnp.shape, x0)}; got {self.domains}"
            ) from None
        for part, block in pairs:
            part.check_start(block)

    def sides(self, like: PyTree) -> PyTree:
        return self._each("sides", like)

    def diameter(self, like: PyTree) -> Array:
        return nx.norm(self._each("diameter", like))

    def extreme_point(self, direction: PyTree) -> PyTree:
        return self._each("extreme_point", direction)

    def support(self, direction: PyTree) -> Array:
        return nx.sum_all(self._each("support", direction))


def _is_domain(node: Any) -> bool:
    return isinstance(node, Domain)


def _exceeds(lower: PyTree, upper: PyTree) -> bool:
    """Whether any entry of a box's lower end is above the matching entry of its upper end."""
    if _is_array_like(lower) and _is_array_like(upper) and np.shape(lower) == np.shape(upper):
        return bool(np.any(np.asarray(lower) > np.asarray(upper)))
    # One end may be a number that stands for a whole subtree of the other.
    finer = max(lower, upper, key=_count_nodes)
    lows, highs = (jax.tree.leaves(nx.match_prefix(end, finer)) for end in (lower, upper))
    return any(np.any(np.asarray(low) > np.asarray(high)) for low, high in zip(lows, highs, strict=True))


def _is_array_like(end: PyTree) -> bool:
    """Whether it is an array, or a list of numbers that may stand for one."""
    if isinstance(end, list | tuple):
        return all(isinstance(entry, float) for entry in end)
    return isinstance(end, np.ndarray | jax.Array)


def _count_nodes(tree: PyTree) -> int:
    structure: Any = jax.tree.structure(tree)
    return structure.num_nodes
