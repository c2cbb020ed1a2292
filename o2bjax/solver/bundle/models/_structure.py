"""A domain and the norms of a penalty, as terms of a subproblem."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from o2bjax.domains import Ball, L1Ball, PositiveSemidefinite
from o2bjax.solver.bundle._state import Plane
from o2bjax.solver.bundle._subproblem import Part
from o2bjax.solver.interior import Cones, Kinks, Semidefinite
from o2bjax.solver.problem import Space

_HALF_SPACES_A_DIMENSION = 10  # Older half-spaces around a user's own domain are dropped, to keep the problems small.
_WALL_PRICE = 30  # Leaving an unbounded domain's half-space costs this many times what the objective could gain.
_LEAST_COST = 1e-9  # The epigraph variable of a group's norm costs at least this, or it could grow without limit.


class HalfSpaces(NamedTuple):
    """`normals @ u ≤ limits` holds throughout a domain that is known only by its projections. The newest is first."""

    normals: Array
    limits: Array

    @classmethod
    def none(cls, space: Space) -> "HalfSpaces":
        count = _HALF_SPACES_A_DIMENSION * int(is_unknown(space).sum())
        return cls(jnp.zeros((count, space.size)), jnp.zeros(count))

    def excluding(self, space: Space, point: Array) -> tuple["HalfSpaces", Array]:
        """Adds a half-space that cuts off `point` if it is outside the domain. It also returns the distance."""
        nearest = space.project(point)
        distance = jnp.linalg.norm(outward := (point - nearest) * is_unknown(space))
        normal, nearest = space.supporting(nearest, outward)
        length = jnp.linalg.norm(normal := normal * is_unknown(space))
        # If the point was outside by rounding alone, the normal may be nothing but rounding too.
        newest, is_true = (normal / length, normal @ nearest / length), length > distance / 2
        shifted = (
            jnp.where(is_true, jnp.concatenate([new[None], old[:-1]]), old)
            for new, old in zip(newest, self, strict=True)
        )
        return HalfSpaces(*shifted), distance


def is_unknown(space: Space) -> np.ndarray:
    """The coordinates of the domain's factors that are known only by their projections."""
    return space.of_factors(lambda domain: type(domain) not in (Ball, L1Ball, PositiveSemidefinite))


class Structure(NamedTuple):
    """The terms for the domain and the penalty. The unknowns are the move, then an epigraph variable for each norm.

    Attributes:
        of_penalty: The parts that come from the penalty's groups. The first row of `intervals` comes from it too.
        walls: The constraints of the domain's unbounded factors, which a proof aggregates as it does cuts.
        costs: The coefficient of each epigraph variable in the objective.
        scales: How far each is likely to move.
    """

    intervals: list[Part]
    of_penalty: list[Part]
    of_domain: list[Part]
    walls: list[Part]
    costs: Array
    scales: Array

    @classmethod
    def of(
        cls, space: Space, half_spaces: HalfSpaces, centre: Array, reach: Array, unit: Array, steepness: Array
    ) -> "Structure":
        """`reach` is how far each coordinate is likely to move, and `unit` is that of the objective.

        `steepness` is how far the objective falls over such a move, in that unit.
        """
        kinds = Ball, L1Ball, PositiveSemidefinite
        balls, l1_balls, matrices = ([each for each in space.factors if type(each.domain) is kind] for kind in kinds)
        normed = [*space.groups, *(each.members.reshape(-1, 1) for each in l1_balls)]
        ends = space.size + np.cumsum([0, *map(len, normed)])
        identity, cones, scales = jnp.eye(ends[-1]), [], [jnp.zeros(0)]
        for members, first in zip(normed, ends, strict=False):
            places = np.column_stack([first + np.arange(len(members)), members])
            offsets = jnp.column_stack([jnp.linalg.norm(centre[members], axis=1), centre[members]])
            cones.append(Part(Cones(len(members)), offsets, identity[places]))
            scales.append(reach[members].max(axis=1))
        strengths = jnp.concatenate([jnp.zeros(0), *(space.l1[members[:, 0]] for members in space.groups)])
        scale = jnp.concatenate(scales)
        scale = jnp.where(scale > 0, scale, 1)
        costs = (
            jnp.zeros_like(scale)
            .at[: len(strengths)]
            .set(jnp.maximum(strengths / unit, _LEAST_COST / scale[: len(strengths)]))
        )

        of_domain = cones[len(space.groups) :]
        for (ball, members, _), first in zip(l1_balls, ends[len(space.groups) :], strict=False):
            sums = identity[first + np.arange(members.size).reshape(members.shape)].sum(axis=1)
            of_domain.append(_at_most(jnp.abs(centre[members]).sum(axis=1) - ball.radius, sums))
        for ball, members, middles in balls:
            offsets = jnp.column_stack([jnp.full(len(members), ball.radius), centre[members] - middles])
            of_domain.append(Part(Cones(len(members)), offsets, jnp.pad(identity[members], [(0, 0), (1, 0), (0, 0)])))
        walls = []
        for _, members, _ in matrices:
            rows = (identity[members] + identity[members.mT]) / 2
            walls.append(Part(Semidefinite(members[..., 0].size), space.symmetrised(centre)[members], rows))
        if len(half_spaces.limits):
            normals, is_open = half_spaces.normals, (is_unknown(space) & space.is_open).any()
            # Opposite half-spaces may leave no interior, so an unbounded domain's are exact penalties, not constraints.
            price = _WALL_PRICE * steepness / jnp.linalg.norm(normals * reach, axis=1) if is_open else np.inf
            (walls if is_open else of_domain).append(_at_most(normals @ centre - half_spaces.limits, normals, price))
        return cls(_intervals(space, centre, unit), cones[: len(space.groups)], of_domain, walls, costs, scale)

    @property
    def parts(self) -> list[Part]:
        return [*self.intervals, *self.of_penalty, *self.of_domain, *self.walls]

    def wall(self, slopes: list[Array], size: int) -> Plane:
        """The `walls` weighted by their multipliers, which are the last items of `slopes`."""
        plane = Plane(jnp.zeros(()), jnp.zeros(size), jnp.zeros(size))
        for part, own in zip(self.walls[::-1], slopes[::-1], strict=False):
            sizes = part._replace(matrix=jnp.abs(part.matrix)).pull(jnp.abs(own), part.matrix.shape[-1])[:size]
            plane = plane.plus(Plane(jnp.sum(own * part.offsets), part.pull(own, part.matrix.shape[-1])[:size], sizes))
        return plane


def _at_most(offsets: Array, matrix: Array, price: Array | float = np.inf) -> Part:
    """`offsets + matrix @ move ≤ 0`, for the rows of the matrix that are not 0."""
    return Part(Kinks(jnp.zeros_like(offsets), jnp.where(matrix.any(axis=1), price, 0)), offsets, matrix)


def _intervals(space: Space, centre: Array, unit: Array) -> list[Part]:
    """The absolute values and the two bounds of the coordinates, as the rows of one term."""
    rows = []
    if space.has_norms:
        strengths = (
            space.l1 * ~np.isin(np.arange(space.size), np.concatenate([[], *map(np.ravel, space.groups)])) / unit
        )
        rows.append((-strengths, strengths, centre))
    if space.has_bounds:
        for end, sign in (space.lower, -1), (space.upper, 1):
            is_used = jnp.isfinite(end) & (space.lower < space.upper)
            slope = jnp.where(is_used, sign * np.inf, 0)
            rows.append((jnp.minimum(slope, 0), jnp.maximum(slope, 0), jnp.where(is_used, centre - end, 0)))
    if not rows:
        return []
    low, high, offsets = map(jnp.stack, zip(*rows, strict=True))
    return [Part(Kinks(low, high), offsets, None)]
