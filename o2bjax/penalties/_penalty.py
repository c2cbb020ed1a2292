"""The penalties, as functions of a whole pytree."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree, Settings, is_traced, static
from o2bjax.domains import Axis, require_axis
from o2bjax.penalties._leaf import LeafPenalty


class Minorant(NamedTuple):
    """A plane below a penalty, which touches it at `point`.

    Attributes:
        slope: The plane's slope.
        norm_slope: The part of that slope which comes from the norms, and not from the squares.
    """

    point: PyTree
    slope: PyTree
    norm_slope: PyTree


class Penalty(Settings, abc.ABC):
    """A convex function ψ of the point, which is added to the mean loss. This is the base of the built-in ones."""

    @abc.abstractmethod
    def on_leaves(self, x: PyTree) -> list[LeafPenalty]:
        """What the penalty is on each leaf of `x`, whose leaves must be arrays of floats."""

    @property
    def makes_zeros(self) -> bool:
        """Whether the penalty has a kink at 0, so that a minimiser may have exact zeros."""
        return True

    @property
    def is_strongly_convex(self) -> bool:
        """Whether it curves along every coordinate. Strengths that are traced are taken to be positive."""
        return False

    def map(self, function: Callable[..., Any], x: PyTree, *others: PyTree) -> PyTree:
        """`function(leaf penalty, leaf, *other leaves)` on each leaf of `x`."""
        x = nx.widen(x)
        leaves, structure = jax.tree.flatten(x)
        rest = (jax.tree.leaves(nx.cast_like(other, x)) for other in others)
        return jax.tree.unflatten(structure, list(map(function, self.on_leaves(x), leaves, *rest)))

    def value(self, x: PyTree) -> Array:
        """ψ(x)."""
        return nx.sum_all(self.map(LeafPenalty.value, x))

    def prox(self, x: PyTree, step_size: PyTree = 1.0) -> PyTree:
        """The proximal map: the u that minimises `ψ(u) + |u − x|²/(2 step_size)`."""
        return self.map(LeafPenalty.prox, x, nx.broadcast_like(step_size, nx.widen(x)))

    def strong_convexity(self, like: PyTree) -> Array:
        """The least curvature along any coordinate of points shaped like `like`."""
        return -nx.max_all(self.map(lambda leaf, _: -leaf.l2, like))

    def minorant(self, x: PyTree, grad: PyTree, step_size: PyTree = None) -> Minorant:
        """The tangent that cancels most of `grad`: at `x`, or where a proximal gradient step from `x` would land."""
        x = nx.widen(x)
        if step_size is None:
            point, wanted = x, nx.scale(-1, grad)
        else:
            steps = nx.broadcast_like(step_size, x)
            steps = self.map(lambda leaf, step: jnp.broadcast_to(leaf.group_steps(step), step.shape), steps)
            moved = self.map(lambda _, x, g, step: x - step * g, x, grad, steps)
            # At 0 this cancels the gradient exactly. AdaGrad would blow any rounding error up to a full step.
            wanted = self.map(lambda _, x, g, step: nx.divide(x, step) - g, x, grad, steps)
            point = self.prox(moved, steps)
        return self.with_norm_slope(point, self.map(LeafPenalty.norm_slope, point, wanted))

    def with_norm_slope(self, point: PyTree, norm_slope: PyTree) -> Minorant:
        """The plane that has the given subgradient for the norm terms, and is tangent to the L2 terms at `point`."""
        return Minorant(point, self.map(lambda leaf, x, s: s + leaf.l2 * x, point, norm_slope), norm_slope)

    def height_above(self, plane: Minorant, x: PyTree) -> Array:
        """How far ψ(x) is above the plane. It is added up group by group, where the large terms cancel."""

        def height(leaf: LeafPenalty, x: Array, point: Array, slope: Array) -> Array:
            of_norms = jnp.maximum(leaf.l1 * leaf.norms(x) - leaf.sums(slope * x), 0)
            return of_norms.sum() + jnp.sum(leaf.l2 * (x - point) ** 2) / 2

        return nx.sum_all(self.map(height, x, plane.point, plane.norm_slope))

    def _spread(self, strength: PyTree, like: PyTree) -> list[Array]:
        """A strength for each entry of each leaf of `like`."""
        try:
            return jax.tree.leaves(nx.broadcast_like(strength, like))
        except ValueError:
            found, wanted = jax.tree.map(np.shape, (strength, like))
            name = type(self).__name__
            raise ValueError(f"{name}: a strength must be a number or match the shapes {wanted}, got {found}") from None

    def _entrywise(self, l1: PyTree, l2: PyTree, x: PyTree) -> list[LeafPenalty]:
        return list(map(LeafPenalty, self._spread(l1, x), self._spread(l2, x)))


def _is_positive(strength: PyTree) -> bool:
    return all(is_traced(leaf) or np.all(np.asarray(leaf) > 0) for leaf in jax.tree.leaves(strength))


class L1(Penalty):
    """The lasso's penalty, `strength × Σ|x_i|`."""

    strength: PyTree

    def __post_init__(self) -> None:
        self._require_non_negative("strength")

    def on_leaves(self, x: PyTree) -> list[LeafPenalty]:
        return self._entrywise(self.strength, 0.0, x)


class L2(Penalty):
    """The ridge penalty, `(strength/2) Σ x_i²`."""

    strength: PyTree

    def __post_init__(self) -> None:
        self._require_non_negative("strength")

    def on_leaves(self, x: PyTree) -> list[LeafPenalty]:
        return self._entrywise(0.0, self.strength, x)

    @property
    def makes_zeros(self) -> bool:
        return False

    @property
    def is_strongly_convex(self) -> bool:
        return _is_positive(self.strength)


class ElasticNet(Penalty):
    """`l1 Σ|x_i| + (l2/2) Σ x_i²` (Zou and Hastie 2005)."""

    l1: PyTree
    l2: PyTree

    def __post_init__(self) -> None:
        self._require_non_negative("l1", "l2")

    def on_leaves(self, x: PyTree) -> list[LeafPenalty]:
        return self._entrywise(self.l1, self.l2, x)

    @property
    def is_strongly_convex(self) -> bool:
        return _is_positive(self.l2)


class GroupL1(Penalty):
    """The group lasso (Yuan and Lin 2006): `strength` times the sum of the groups' Euclidean norms.

    Attributes:
        strength: A number, or one for each group.
        axis: The axis or axes along which each norm is taken, as in `jnp.linalg.norm`. With 1, each row of a matrix
            is a group. By default each leaf is one.
    """

    strength: PyTree
    axis: Axis = static(default=None)

    def __post_init__(self) -> None:
        self._require_non_negative("strength")
        require_axis(self, self.axis)

    def _axes(self, leaf: Array) -> tuple[int, ...]:
        try:
            return np.lib.array_utils.normalize_axis_tuple(
                range(leaf.ndim) if self.axis is None else self.axis, leaf.ndim
            )
        except np.exceptions.AxisError:
            raise ValueError(
                f"GroupL1: a leaf of shape {leaf.shape} has no axis {self.axis}. "
                'Choose the leaves to penalise, as in penalty={"weights": GroupL1(...), "bias": None}.'
            ) from None

    def on_leaves(self, x: PyTree) -> list[LeafPenalty]:
        strengths = self._spread(self.strength, jax.tree.map(lambda leaf: leaf.sum(self._axes(leaf)), x))
        return [
            LeafPenalty(jnp.expand_dims(strength, self._axes(leaf)), jnp.zeros_like(leaf), self._axes(leaf))
            for strength, leaf in zip(strengths, jax.tree.leaves(x), strict=True)
        ]


class Convex(Penalty):
    """Any convex function of the point, such as total variation. Only `solve` and `certify` take it.

    Attributes:
        g: It gives one number. In a pytree of penalties it is given its own part of the point.
    """

    g: Callable[[PyTree], Array]

    def __post_init__(self) -> None:
        if not callable(self.g):
            raise TypeError(f"Convex: g must be a function of the point, got {self.g!r}")

    def value(self, x: PyTree) -> Array:
        value = jnp.asarray(self.g(x))
        if value.shape:
            raise TypeError(f"Convex: g must return one number, got the shape {value.shape}. Add up its entries.")
        return value

    def on_leaves(self, x: PyTree) -> list[LeafPenalty]:
        raise TypeError("Convex has no proximal map, so only solve and certify take it. Elsewhere, add it to the loss.")


class _ByPart(Penalty):
    """A pytree of penalties, each of which stands for a leaf or a subtree of the point."""

    parts: PyTree

    def _paired(self, x: PyTree) -> list[tuple[Penalty, PyTree]]:
        try:
            return nx.paired(self.parts, x, _is_penalty)
        except ValueError:
            raise ValueError(
                f"penalty must have a penalty or None for each part of the point, {jax.tree.map(np.shape, x)}; "
                f"got {self.parts}"
            ) from None

    def on_leaves(self, x: PyTree) -> list[LeafPenalty]:
        return [leaf for part, subtree in self._paired(x) for leaf in part.on_leaves(subtree)]

    def value(self, x: PyTree) -> Array:
        return nx.sum_all([part.value(subtree) for part, subtree in self._paired(x)])

    @property
    def makes_zeros(self) -> bool:
        return any(part.makes_zeros for part in jax.tree.leaves(self.parts, _is_penalty))

    @property
    def is_strongly_convex(self) -> bool:
        return all(part.is_strongly_convex for part in jax.tree.leaves(self.parts, _is_penalty))


class _Free(Penalty):
    """No penalty, for a part of the point that is left out."""

    def on_leaves(self, x: PyTree) -> list[LeafPenalty]:
        return self._entrywise(0.0, 0.0, x)

    @property
    def makes_zeros(self) -> bool:
        return False


def _is_penalty(node: Any) -> bool:
    return isinstance(node, Penalty)


def split_convex(penalty: Penalty | None) -> tuple[Penalty | None, Penalty | None]:
    """A penalty as the sum of one with a proximal map and one of `Convex` parts. Either may be None."""
    if not isinstance(penalty, _ByPart):
        return (None, penalty) if isinstance(penalty, Convex) else (penalty, None)

    def only(is_convex: bool) -> Penalty | None:
        parts, structure = jax.tree.flatten(penalty.parts, _is_penalty)
        is_kept = [isinstance(part, Convex) == is_convex for part in parts]
        kept = (part if is_chosen else _Free() for part, is_chosen in zip(parts, is_kept, strict=True))
        return _ByPart(jax.tree.unflatten(structure, kept)) if any(is_kept) else None

    return only(False), only(True)


def as_penalty(penalty: PyTree) -> Penalty | None:
    """What the user passed as `penalty=`, as one penalty on the whole point."""
    if penalty is None or _is_penalty(penalty):
        return penalty

    def checked(part: Any) -> Penalty:
        if part is not None and not _is_penalty(part):
            raise TypeError(f"penalty must come from o2bjax.penalties, such as L1(0.001); got {part!r}")
        return part or _Free()

    return _ByPart(jax.tree.map(checked, penalty, is_leaf=lambda node: node is None or isinstance(node, Settings)))
