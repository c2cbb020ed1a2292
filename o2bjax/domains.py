"""Closed convex sets of pytrees. Norms and sums run over all the leaves of a point together."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree, Scalar, Settings, is_traced

__all__ = ["Ball", "Box", "Domain", "L1Ball", "Product", "Simplex", "Unconstrained"]

_MEMBERSHIP_ROUNDING = 1e-5  # A point that was rounded or projected may lie outside by this share of its norm.
_MOST_AXES = 1 << 10  # Testing a set along every axis would take a time that is quadratic in the dimension.
_FAR = 1e15  # A move this long stands for an infinite one, and its square still fits float32.


class Domain(Settings, abc.ABC):
    """A closed convex set."""

    @property
    def bounded(self) -> bool:
        """Whether the set has a finite diameter."""
        return True

    @property
    def separable(self) -> bool:
        """Whether the set is a product of intervals, so that each coordinate is constrained alone."""
        return False

    @abc.abstractmethod
    def project(self, x: PyTree) -> PyTree:
        """The point of the set that is nearest to `x` in the Euclidean norm."""

    @abc.abstractmethod
    def diameter(self, like: PyTree) -> Array:
        """The largest distance between two points of the set that are shaped like `like`."""

    @abc.abstractmethod
    def extreme_point(self, direction: PyTree) -> PyTree:
        """A point `u` of the set that maximises `⟨direction, u⟩`. It is infinite if there is none."""

    def support(self, direction: PyTree) -> Array:
        """The largest value of `⟨direction, u⟩` over the set."""
        return nx.dot(direction, self.extreme_point(direction))

    def contains(self, x: PyTree) -> Array:
        """Whether `x` is in the set, as far as float32 can tell."""
        x = nx.widen(x)
        return nx.norm(nx.subtract(self.project(x), x)) <= _MEMBERSHIP_ROUNDING * nx.norm(x)

    def encloses(self, other: "Domain", like: PyTree) -> bool:
        """Whether the set holds `other`, for points shaped like `like`. It tests extreme points, on the host."""
        with jax.core.eval_context():
            return bool(_encloses(self, other, jax.tree.map(lambda leaf: np.zeros(jnp.shape(leaf), np.float32), like)))

    def sides(self, like: PyTree) -> PyTree:
        """The length of each coordinate's interval, for a separable set."""
        raise TypeError(f"{type(self).__name__} is not a product of intervals")


class Ball(Domain):
    """The Euclidean ball `|x − center| ≤ radius`.

    Attributes:
        radius: A positive number.
        center: A number, or a pytree shaped like the points.
    """

    radius: Scalar = 1.0
    center: PyTree = None

    def __post_init__(self) -> None:
        self._require_positive("radius")
        if self.center is not None:
            self._require("center", np.isfinite, "finite")

    def _shift(self, x: PyTree, sign: int) -> PyTree:
        return x if self.center is None else nx.add_scaled(x, sign, nx.broadcast_like(self.center, x))

    def project(self, x: PyTree) -> PyTree:
        x = nx.widen(x)
        offset = self._shift(x, -1)
        length = nx.norm(offset)
        inside = length <= _one_radius(self)
        # Dividing first keeps radius / length from underflowing.
        divisor = jnp.where(inside, 1, length)
        nearest = self._shift(jax.tree.map(lambda leaf: leaf / divisor * self.radius, offset), 1)
        return jax.tree.map(lambda a, b: jnp.where(inside, a, b).astype(a.dtype), x, nearest)

    def diameter(self, like: PyTree) -> Array:
        return 2 * jnp.asarray(_one_radius(self))

    def extreme_point(self, direction: PyTree) -> PyTree:
        return self._shift(nx.scale(nx.divide(self.radius, nx.norm(direction)), direction), 1)


class Box(Domain):
    """The box `lower ≤ x ≤ upper`.

    Attributes:
        lower: A number, or a pytree of numbers or arrays that matches the points. It may be `-inf`.
        upper: Likewise. It may be `inf`.
    """

    lower: PyTree = -1.0
    upper: PyTree = 1.0
    # Noted while the ends are still numbers, because under `jit` they cannot be inspected.
    _finite: bool = dataclasses.field(default=True, init=False, repr=False, metadata={"static": True})

    def __post_init__(self) -> None:
        self._require("lower", lambda value: value < np.inf, "a number below infinity")
        self._require("upper", lambda value: value > -np.inf, "a number above minus infinity")
        self._set("_finite", all(is_traced(end) or np.isfinite(end).all() for end in jax.tree.leaves(self)))
        if not is_traced(self):
            finer = max(self.lower, self.upper, key=_count_nodes)
            lower, upper = (jax.tree.leaves(nx.match_prefix(end, finer)) for end in (self.lower, self.upper))
            if any(np.any(np.asarray(a) > np.asarray(b)) for a, b in zip(lower, upper, strict=True)):
                raise ValueError(f"Box is empty: lower ({self.lower}) exceeds upper ({self.upper})")

    @property
    def bounded(self) -> bool:
        return self._finite

    @property
    def separable(self) -> bool:
        return True

    def _map(self, function: Callable[[Array, Array, Array], Array], x: PyTree) -> PyTree:
        x = nx.widen(x)
        return jax.tree.map(function, x, nx.broadcast_like(self.lower, x), nx.broadcast_like(self.upper, x))

    def project(self, x: PyTree) -> PyTree:
        return self._map(jnp.clip, x)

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


class L1Ball(Domain):
    """The set `Σ|x_i| ≤ radius`."""

    radius: Scalar = 1.0

    def __post_init__(self) -> None:
        self._require_positive("radius")

    def project(self, x: PyTree) -> PyTree:
        flat, unravel = ravel_pytree(nx.widen(x))
        shrunk = jnp.sign(flat) * _project_on_simplex(jnp.abs(flat), _one_radius(self))
        return unravel(jnp.where(jnp.abs(flat).sum() <= self.radius, flat, shrunk).astype(flat.dtype))

    def diameter(self, like: PyTree) -> Array:
        return 2 * jnp.asarray(_one_radius(self))

    def extreme_point(self, direction: PyTree) -> PyTree:
        flat, unravel = ravel_pytree(nx.widen(direction))
        corner = jax.nn.one_hot(jnp.argmax(jnp.abs(flat)), flat.size) * jnp.sign(flat) * self.radius
        return unravel(corner.astype(flat.dtype))


class Simplex(Domain):
    """The probability simplex: non-negative entries that add up to 1."""

    def project(self, x: PyTree) -> PyTree:
        flat, unravel = ravel_pytree(nx.widen(x))
        return unravel(_project_on_simplex(flat, 1.0))

    def diameter(self, like: PyTree) -> Array:
        return jnp.sqrt(2.0 if ravel_pytree(like)[0].size > 1 else 0.0)

    def extreme_point(self, direction: PyTree) -> PyTree:
        flat, unravel = ravel_pytree(nx.widen(direction))
        return unravel(jax.nn.one_hot(jnp.argmax(flat), flat.size, dtype=flat.dtype))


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

    def sides(self, like: PyTree) -> PyTree:
        return self._each("sides", like)

    def diameter(self, like: PyTree) -> Array:
        return nx.norm(self._each("diameter", like))

    def extreme_point(self, direction: PyTree) -> PyTree:
        return self._each("extreme_point", direction)


@jax.jit
def _encloses(large: Domain, small: Domain, like: PyTree) -> Array:
    """Tests the extreme points of `small` along the axes, along the diagonal, and away from the middle of `large`."""
    zeros, unravel = ravel_pytree(like)

    def farthest(domain: Domain, direction: Array) -> PyTree:
        if domain.bounded:
            return domain.extreme_point(unravel(direction))
        return domain.project(unravel(_FAR * direction))

    def holds_both_ends(direction: Array) -> Array:
        return large.contains(farthest(small, direction)) & large.contains(farthest(small, -direction))

    def middle(domain: Domain) -> Array:
        return sum(ravel_pytree(farthest(domain, zeros + sign))[0] for sign in (-1, 1)) / 2  # type: ignore[return-value]

    away = middle(small) - middle(large)
    axes = np.linspace(0, zeros.size - 1, min(zeros.size, _MOST_AXES)).astype(int)
    along_axes = jax.lax.map(lambda axis: holds_both_ends(zeros.at[axis].set(1)), axes)
    others = jnp.stack([zeros + 1, jnp.where(away == 0, _FAR**-1, away), jnp.where(away < 0, -1, zeros + 1)])
    return along_axes.all() & jax.lax.map(holds_both_ends, others).all()


def _one_radius(domain: Ball | L1Ball) -> Scalar:
    """The radius. It is checked on use, since a stack of domains that `vmap` will take apart holds an array."""
    if jnp.ndim(domain.radius):
        raise ValueError(
            f"{type(domain).__name__}: radius must be one number, got the shape {jnp.shape(domain.radius)}"
        )
    return domain.radius


def _is_domain(node: Any) -> bool:
    return isinstance(node, Domain)


def _count_nodes(tree: PyTree) -> int:
    structure: Any = jax.tree.structure(tree)
    return structure.num_nodes


def _project_on_simplex(x: Array, total: Scalar) -> Array:
    """Lowers all the entries by one threshold, and cuts them off at 0."""
    x = x - jax.lax.stop_gradient(x.max())  # This keeps huge entries from swallowing `total`.

    def threshold(kept: Array) -> Array:
        return (jnp.where(kept, x, 0).sum() - total) / kept.sum(dtype=x.dtype)

    def drop(masks: tuple[Array, Array]) -> tuple[Array, Array]:
        _, kept = masks
        return kept, kept & (x > threshold(kept))

    def kept_after_passes() -> Array:
        """Michelot (1986): raise the threshold until it stops dropping entries. On a CPU that beats a sort."""
        start = jnp.zeros_like(x, bool), x > -total
        return jax.lax.while_loop(lambda masks: jnp.any(masks[0] != masks[1]), drop, start)[1]

    def kept_by_sorting() -> Array:
        """Held, Wolfe and Crowder (1974). An accelerator would wait for the host after each of Michelot's passes."""
        excess = jnp.cumsum(jnp.sort(x, descending=True)) - total
        return x > jnp.max(excess / jnp.arange(1, len(x) + 1, dtype=x.dtype))

    kept = jax.lax.platform_dependent(cpu=kept_after_passes, default=kept_by_sorting)
    return jnp.maximum(x - threshold(kept), 0).astype(x.dtype)
