"""Points as flat float64 vectors, with the domain and the penalty as functions of them."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree, Settings, static
from o2bjax.domains import Ball, CappedSimplex, Domain, L1Ball, PositiveSemidefinite, Product, Simplex, Unconstrained
from o2bjax.penalties import LeafPenalty, Penalty

_SHAPED = Ball, CappedSimplex, L1Ball, Simplex


class Shapes(Settings):
    """How a flat vector is cut into the leaves of a point.

    Attributes:
        is_narrow: For each leaf, whether the answer has it in float32.
    """

    structure: Any = static()
    shapes: tuple[tuple[int, ...], ...] = static()
    is_narrow: tuple[bool, ...] = static()

    @classmethod
    def of(cls, x: PyTree) -> "Shapes":
        leaves, structure = jax.tree.flatten(x)
        is_narrow = (np.dtype(getattr(leaf, "dtype", float)).itemsize < 8 for leaf in leaves)
        return cls(structure, tuple(map(np.shape, leaves)), tuple(is_narrow))

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    @staticmethod
    def flatten(x: PyTree) -> Any:
        leaves = jax.tree.leaves(x)
        xp = nx.namespace(*leaves)
        return xp.concatenate([xp.asarray(leaf, float).ravel() for leaf in leaves])

    def unflatten(self, flat: Any) -> PyTree:
        ends = np.cumsum([math.prod(shape) for shape in self.shapes]).tolist()
        leaves = (
            flat[end - math.prod(shape) : end].reshape(shape) for shape, end in zip(self.shapes, ends, strict=True)
        )
        return self.structure.unflatten(leaves)


class Factor(NamedTuple):
    """A factor of the domain that is not a product of intervals.

    Attributes:
        members: The places of its coordinates in the flat vector, with a row for each slice that has a set of its own.
        centres: The centres of balls, shaped like `members`.
    """

    domain: Any
    members: np.ndarray
    centres: Any


class Space:
    """The set that a point lives in, and the penalty on it. It holds traced arrays.

    Attributes:
        lower: Each coordinate's least value under a product of intervals or a simplex, and otherwise −∞.
        upper: Likewise its greatest.
        has_bounds: Whether any of those may be finite.
        widths: A bound on how far each coordinate can move in the domain.
        is_coupled: The coordinates of the factors that are not products of intervals.
        sums: For each simplex, a row that marks its coordinates.
        is_curved: The coupled coordinates that are in no simplex.
        is_open: The coupled coordinates whose factor is unbounded.
        mirrored: Each coordinate's place after the symmetric matrices have been transposed.
        l1: The strength of the penalty on the norm of each coordinate's group.
        l2: The strength of the penalty on its square.
        groups: For each leaf whose penalty has groups of several coordinates, their places as rows.
        is_unbounded: The coordinates that neither the domain nor an L2 penalty confines.
    """

    def __init__(self, shapes: Shapes, domain: Domain, penalty: Penalty | None) -> None:
        self.shapes, self.domain, self.penalty, self.size = shapes, domain, penalty, shapes.size
        zeros, places = shapes.unflatten(jnp.zeros(self.size)), shapes.unflatten(np.arange(self.size))
        self.lower: Any = np.full(self.size, -np.inf)
        self.upper: Any = np.full(self.size, np.inf)
        self.factors: list[Factor] = []
        self.has_bounds, self.sums = False, np.zeros((0, self.size))
        self.is_coupled, self.is_curved, self.is_open = np.zeros((3, self.size), bool)
        self.mirrored = np.arange(self.size)
        diameters = jnp.full(self.size, np.inf)
        for part, where in _parts(domain, places):
            self._add(part, where)
            if part.bounded and not part.separable:
                like = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape), where)
                diameters = diameters.at[shapes.flatten(where).astype(int)].set(part.diameter(like))
        self.widths = jnp.minimum(self.upper - self.lower, diameters)
        self.has_norms = penalty is not None and penalty.makes_zeros
        self.l1 = self.l2 = jnp.zeros(self.size)
        self.groups: list[np.ndarray] = []
        if penalty is not None:
            pairs = list(zip(penalty.on_leaves(zeros), jax.tree.leaves(places), strict=True))
            self.l1 = shapes.flatten([jnp.broadcast_to(leaf.l1, where.shape) for leaf, where in pairs])
            self.l2 = shapes.flatten([leaf.l2 for leaf, _ in pairs])
            self.groups = [rows for leaf, where in pairs if (rows := _slices(where, leaf.axes)).shape[1] > 1]
        self.is_unbounded = jnp.isinf(self.widths) & (self.l2 == 0)

    def _add(self, part: Any, where: PyTree) -> None:
        # The types are compared exactly, because a subclass may describe another set.
        if type(part) is Unconstrained:
            return
        like = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape), where)
        members = self.shapes.flatten(where).astype(int)[None]
        if part.separable:
            ends = (part.extreme_point(jax.tree.map(lambda leaf, sign=sign: leaf + sign, like)) for sign in (-1, 1))
            return self._limit(members[0], *map(self.shapes.flatten, ends))
        self.is_coupled[members], self.is_open[members] = True, not part.bounded
        if type(part) is PositiveSemidefinite:
            for leaf in jax.tree.leaves(where):
                self.is_curved[leaf], self.mirrored[leaf] = True, leaf.mT
                self.factors.append(Factor(part, leaf.reshape(-1, *leaf.shape[-2:]), None))
            return
        centre = getattr(part, "center", None) if type(part) is Ball else None
        centres = self.shapes.flatten(like if centre is None else nx.broadcast_like(centre, like))
        centres = jnp.zeros(self.size).at[members[0]].set(centres)
        is_sliced = type(part) in _SHAPED and part.axis is not None
        for rows in [_slices(leaf, part.axis) for leaf in jax.tree.leaves(where)] if is_sliced else [members]:
            if type(part) in (Simplex, CappedSimplex):
                self._limit(rows, 0.0, getattr(part, "cap", np.inf))
                self.sums = np.vstack([self.sums, *(np.isin(np.arange(self.size), row) for row in rows)])
            else:
                self.is_curved[rows] = True
                self.factors.append(Factor(part, rows, centres[rows]))

    def _limit(self, places: np.ndarray, lower: Any, upper: Any) -> None:
        self.lower = jnp.asarray(self.lower).at[places].set(lower)
        self.upper = jnp.asarray(self.upper).at[places].set(upper)
        self.has_bounds = True

    @property
    def is_free(self) -> bool:
        """Whether the domain is all of space."""
        return not self.has_bounds and not self.factors

    @property
    def is_unlimited(self) -> Array:
        """The coordinates with no bound and no penalty."""
        return self.is_unbounded & (self.l1 == 0) & jnp.isinf(self.lower) & jnp.isinf(self.upper) & ~self.is_open  # type: ignore[no-any-return]

    def _on_leaves(self, function: Callable[..., PyTree], *vectors: Array) -> Array:
        return self.shapes.flatten(function(*map(self.shapes.unflatten, vectors)))  # type: ignore[no-any-return]

    def project(self, x: Array) -> Array:
        return self._on_leaves(self.domain.project, x)

    def supporting(self, point: Array, normal: Array) -> tuple[Array, Array]:
        """A normal of the domain and the point at which it touches, from guesses at both.

        The guessed point is moved well outside and projected, since a short move would have only a few true digits.
        """
        length = nx.divide(jnp.linalg.norm(point), jnp.linalg.norm(normal)) + ~point.any()
        outside = point + length * normal
        nearest = self.project(outside)
        return jnp.where(normal.any(), nx.divide(outside - nearest, length), 0), nearest

    def symmetrised(self, x: Array) -> Array:
        """`x` with the mean of each symmetric matrix and its transpose. The first axis runs over the coordinates."""
        return x if (self.mirrored == np.arange(self.size)).all() else (x + x[self.mirrored]) / 2

    def extreme_point(self, direction: Array) -> Array:
        return self._on_leaves(self.domain.extreme_point, direction)

    def penalty_at(self, x: Array) -> Array:
        return jnp.zeros(()) if self.penalty is None else self.penalty.value(self.shapes.unflatten(x))

    def clipped(self, slope: Array) -> Array:
        """Projects a slope on the dual ball of the penalty's norms."""
        if self.penalty is None or not self.has_norms:
            return jnp.zeros_like(slope)
        return self.shapes.flatten(self.penalty.map(LeafPenalty.clipped, self.shapes.unflatten(slope)))  # type: ignore[no-any-return]

    def shrunk(self, x: Array, steps: Array) -> Array:
        """The proximal map of the penalty's norms. A group must have one step."""
        slope = self.clipped(x / steps)
        return jnp.where((slope == x / steps) & (self.l1 > 0), 0, x - steps * slope)

    def uniform_where_coupled(self, steps: Array) -> Array:
        """`steps`, with one common value, the least, in each penalty group and over all the coupled coordinates."""
        for members in self.groups:
            steps = steps.at[members].set(steps[members].min(axis=1, keepdims=True))
        return jnp.where(self.is_coupled, steps.min(where=self.is_coupled, initial=np.inf), steps)

    def snapped(self, x: Array, stepped: Array) -> Array:
        """`x`, replaced by the projection of `stepped` where that is 0, on a bound, or in a simplex or an L1 ball.

        The rest is left alone, because the multipliers of a curved set are too inexact for a step.
        """
        stepped = self.project(stepped)
        is_round = self.of_factors(lambda domain: type(domain) is not L1Ball)
        is_taken = (stepped == 0) | (stepped == self.lower) | (stepped == self.upper) | (self.is_coupled & ~is_round)
        return jnp.where(is_taken, stepped, x)

    def of_factors(self, is_chosen: Callable[[Domain], bool]) -> np.ndarray:
        """Marks the coordinates of the chosen factors."""
        places = [factor.members.ravel() for factor in self.factors if is_chosen(factor.domain)]
        return np.isin(np.arange(self.size), np.concatenate([[], *places]))

    def around(self, x: Array, moves: Array) -> Array:
        """`x` plus each of `moves` where there is room, and otherwise a point inside the domain and off its faces."""
        if self.has_bounds:
            # A blocked move is reversed. Projecting so many points on a simplex would cost more than a pass.
            below, above = (x - self.lower) / 2, (self.upper - x) / 2
            is_blocked = jnp.where(moves > 0, (moves > above) & (above < below), (moves < -below) & (below < above))
            moves = jnp.clip(jnp.where(is_blocked, -moves, moves), -below, above)
        if len(self.sums):
            # What a move adds to a sum is taken from its coordinates, in proportion to the room that they have.
            excess = moves @ self.sums.T @ self.sums
            room = jnp.where(excess > 0, x + moves, jnp.minimum(self.upper, 1) - x - moves) * self.sums.any(axis=0)
            moves -= excess * nx.divide(room, room @ self.sums.T @ self.sums)
        if not self.factors:
            return x + moves
        # With room on both sides this is `x + moves`. At a face, one of the two points still leads inward.
        ahead, behind = jnp.vectorize(self.project, signature="(d)->(d)")(x + jnp.stack([2 * moves, -2 * moves]))
        return jnp.where(self.is_curved, (3 * ahead + behind) / 4, x + moves)

    def representable(self, x: Array) -> Array:
        """`x` rounded to the dtypes of the answer, and inward where the nearest number is outside the domain."""
        is_narrow = np.repeat(self.shapes.is_narrow, list(map(math.prod, self.shapes.shapes)))
        if not is_narrow.any():
            return x
        # XLA would drop a plain cast there and back.
        rounded = jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=23)
        inside = jnp.clip(rounded, self.lower, self.upper)
        inside = jnp.where(self.is_curved, self.project(rounded), inside) if self.factors else inside
        inward = jnp.where(inside == rounded, rounded, jnp.sign(inside - rounded) * np.inf)
        rounded = jnp.nextafter(rounded.astype(np.float32), inward.astype(np.float32))
        return jnp.where(is_narrow, rounded, x)


def _parts(domain: Domain, places: PyTree) -> Iterator[tuple[Domain, PyTree]]:
    """The factors of a product of domains, each with its part of `places`."""
    if isinstance(domain, Product):
        for factor, subtree in nx.paired(domain.domains, places, lambda node: isinstance(node, Domain)):
            yield from _parts(factor, subtree)
    elif jax.tree.leaves(places):
        yield domain, places


def _slices(places: np.ndarray, axis: int | tuple[int, ...]) -> np.ndarray:
    """The places as a matrix, with a row for each slice along `axis`."""
    axes = np.atleast_1d(axis).astype(int).tolist()
    return np.moveaxis(places, axes, range(-len(axes), 0)).reshape(
        -1, math.prod(places.shape[each] for each in axes) or 1
    )
