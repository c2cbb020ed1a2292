"""Domains and penalties as terms of an interior-point method."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from o2bjax import _numerics as nx
from o2bjax.domains import Ball, CappedSimplex, L1Ball, Simplex
from o2bjax.solver.inner._cones import Cones
from o2bjax.solver.inner._maxima import Maxima
from o2bjax.solver.problem import Space, Vector

_HALF_SPACES_A_DIMENSION = 20  # Older half-spaces around a user's own domain are dropped, to keep the problems small.


class _Norms(NamedTuple):
    """Groups of coordinates, as rows, whose norms are each bounded by a variable of their own.

    Attributes:
        strengths: What the penalty charges for each norm, or None if their sum is limited to `radius` instead.
    """

    members: np.ndarray
    strengths: Vector | None
    radius: float = np.inf


class Terms(NamedTuple):
    """The domain and the norms of the penalty, for points `centre + basis @ z[:k]`. The rest of z bounds norms.

    Attributes:
        linear: The cost of each entry of z.
        norm_slope: Reads the slope of the penalty's norms from the terms' present multipliers.
    """

    terms: list[Maxima | Cones]
    linear: Vector
    norm_slope: Callable[[], Vector]


class Structure:
    """The shapes of the penalty and of the common domains. Any other domain is learned as half-spaces around it.

    Attributes:
        is_held: The coordinates that stay as they are, because the domain fixes them or the search does.
    """

    def __init__(self, space: Space) -> None:
        self._space, self._lower, self._upper = space, space.lower.copy(), space.upper.copy()
        self._balls: list[tuple[np.ndarray, Vector, float]] = []
        self._norms = [_Norms(members, strengths) for members, strengths in space.groups if members.shape[1] > 1]
        self._entries = [(members[:, 0], strengths) for members, strengths in space.groups if members.shape[1] == 1]
        self._half_spaces: list[tuple[Vector, float]] = []
        self._is_unknown = np.zeros(space.size, bool)
        self.is_held, self._sums = self._lower == self._upper, []
        # The types are compared exactly, because a subclass may describe another set.
        for domain, places, like in space.coupled:
            if type(domain) in (Simplex, CappedSimplex):
                self._lower[places], self._upper[places] = 0, getattr(domain, "cap", np.inf)
                self._sums.append(np.isin(np.arange(space.size), places))
            elif type(domain) is Ball:
                middle = nx.broadcast_like(0.0 if domain.center is None else domain.center, like)
                self._balls.append((places, space.flatten(middle), float(domain.radius)))
            elif type(domain) is L1Ball:
                self._norms.append(_Norms(places[:, None], None, float(domain.radius)))
            else:
                self._is_unknown[places] = True

    def equations(self) -> np.ndarray:
        """Rows whose product with a step must be 0."""
        return np.vstack([np.eye(len(self.is_held))[self.is_held], *self._sums])

    def excludes(self, point: Vector, tolerance: float) -> bool:
        """Learns a half-space that shuts out `point`, if that is further than `tolerance` outside an unknown domain."""
        if not self._is_unknown.any():
            return False
        nearest = self._space.project(point)
        normal = np.where(self._is_unknown, point - nearest, 0)
        if not np.linalg.norm(normal) > tolerance:
            return False
        kept = self._half_spaces[-_HALF_SPACES_A_DIMENSION * len(point) :]
        self._half_spaces = [*kept, (normal, float(normal @ nearest))]
        return True

    def terms(self, centre: Vector, basis: np.ndarray, unit: float) -> Terms:
        """The terms for an objective that is measured in `unit`."""
        extra = sum(len(norms.members) for norms in self._norms)
        rows, linear = np.pad(basis, [(0, 0), (0, extra)]), np.zeros(basis.shape[1] + extra)
        terms: list[Maxima | Cones] = []
        readers: list[tuple[np.ndarray, Callable[[], np.ndarray]]] = []

        for places, strengths in self._entries:
            # An absolute value is the larger of two planes.
            signed = np.outer(strengths, [1, -1])
            term = Maxima(signed * centre[places, None] / unit, signed[..., None] * rows[places, None] / unit)
            terms.append(term)
            readers.append((places, lambda term=term, signed=signed: (term.dual * signed).sum(axis=1)))  # type: ignore[misc]

        has_lower, has_upper = (np.isfinite(end) & ~self.is_held for end in (self._lower, self._upper))
        inequalities = [
            (-rows[has_lower], (centre - self._lower)[has_lower]),
            (rows[has_upper], (self._upper - centre)[has_upper]),
            *((normal[None] @ rows, [limit - normal @ centre]) for normal, limit in self._half_spaces),
        ]
        first = basis.shape[1]
        for members, costs, radius in self._norms:
            own, first = first + np.arange(len(members)), first + len(members)
            # Each bound is its group's norm at the centre, plus a variable that is scaled like the group.
            sizes, scales = np.linalg.norm(centre[members], axis=1), np.linalg.norm(basis[members], axis=2).max(axis=1)
            bounds = np.zeros((len(members), len(linear)))
            bounds[np.arange(len(members)), own] = np.where(scales > 0, scales, 1)
            cones = Cones(
                -np.concatenate([bounds[:, None], rows[members]], axis=1), np.column_stack([sizes, centre[members]])
            )
            terms.append(cones)
            if costs is None:
                inequalities.append((bounds.sum(axis=0)[None], [radius - sizes.sum()]))
            else:
                linear += costs @ bounds / unit
                readers.append((members, lambda cones=cones: -unit * cones.dual[:, 1:] / cones.lengths[:, None]))  # type: ignore[misc]
        matrix, offsets = (np.concatenate(part) for part in zip(*inequalities, strict=True))
        if len(offsets):
            terms.append(Cones(matrix[:, None], offsets[:, None]))
        for places, middle, radius in self._balls:
            terms.append(
                Cones(-np.pad(rows[places], [(1, 0), (0, 0)])[None], np.append(radius, centre[places] - middle)[None])
            )

        def norm_slope() -> Vector:
            slope = np.zeros(len(centre))
            for places, read in readers:
                slope[places] = read()
            return slope

        return Terms(terms, linear, norm_slope)
