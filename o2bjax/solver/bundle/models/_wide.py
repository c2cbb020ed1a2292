"""The model of any objective in too many dimensions for a matrix.

Its metric is diagonal, and a subproblem is solved for the multipliers of the cuts, of which there are few.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from o2bjax import _numerics as nx
from o2bjax.solver.bundle._bound import is_cancelled
from o2bjax.solver.bundle._cutting_planes import CuttingPlanes
from o2bjax.solver.bundle._prices import cost, with_multipliers
from o2bjax.solver.bundle._sizes import MOST_UNBOUNDED
from o2bjax.solver.bundle._state import Mixture, Plane, Probe
from o2bjax.solver.bundle._subproblem import ACCURACY, Subproblem, Target, cholesky
from o2bjax.solver.bundle.models._base import BundleModel
from o2bjax.solver.bundle.models._scales import Scales

_LEAST_WEIGHT = 1e-12  # A subproblem starts with this weight on the cuts that the last one did not use.
_PROOF_DAMPING = 1e-5  # A proof's subproblem keeps this share of the damping, so that its point stays finite.
_PROOF_DAMPING_AT_KINKS = 0.1  # With no L2 penalty it keeps this share, or Newton's method would not solve it.
_MOST_NEWTON_STEPS = 12  # Any weights give a true bound, so a slow subproblem is cut short.
_STEP_LENGTHS = 0.25 ** np.arange(6)  # A Newton step is tried at these lengths, since it may cross kinks.
_DYKSTRA_STEPS = 30  # Dykstra's method makes this many iterations, since it may converge slowly.
_CANCELLED = 1e-13  # This share of the diagonal keeps a matrix definite after a simplex's sum is projected out.
_ACTIVE_SHARE = 0.01  # A coordinate on a kink or a bound has this weight in the dual Hessian, since it may leave it.


class WideMetric(NamedTuple):
    """The shape of the objective near the best point."""

    scale: Array
    units: Array
    measured_at: Array
    damping: Array

    @property
    def is_smooth(self) -> bool:
        return False


class WideModel(BundleModel):
    """A bundle model with a diagonal metric. It takes no cuts at random points, which would be too few to help."""

    patience = 160

    @property
    def _is_plain(self) -> bool:
        """Whether the dual is quadratic, so that one Newton step solves it."""
        return self.space.is_free and not self.space.has_norms

    def init(self) -> WideMetric:
        return WideMetric(jnp.ones(()), jnp.zeros(self.space.size), np.inf * jnp.ones(()), jnp.ones(()))

    def measured(self, metric: WideMetric, best: Probe) -> WideMetric:
        scales = Scales.at(best, self.lagrangian)
        return metric._replace(scale=scales.loss, units=scales.loss / scales.sizes, measured_at=best.value)

    def minimise(
        self, metric: WideMetric, planes: CuttingPlanes, unit: Array, wanted: Array, target: Target
    ) -> tuple[Mixture, WideMetric, Array]:
        """Newton's method on the dual, in which the cuts' multipliers fix the point through the proximal map."""
        space, centre, lagrangian = self.space, planes.best.point, self.lagrangian
        rows = jnp.concatenate([cuts.slopes.reshape(-1, space.size) for cuts in planes.cuts])
        offsets = _flat(planes.offsets(target.is_proof))
        kept = jnp.where(space.l2 > 0, _PROOF_DAMPING, _PROOF_DAMPING_AT_KINKS)
        damping = jnp.where(target.is_proof, kept, 1) * metric.damping
        steps = space.uniform_where_coupled(metric.units / metric.scale * metric.units / damping)
        # For a proof the cuts must cancel along the free coordinates, which are then unknowns of their own.
        is_free = space.is_unlimited & target.is_proof
        free = jnp.nonzero(is_free, size=MOST_UNBOUNDED, fill_value=0)[0]
        of_free = rows[:, free] * jnp.sqrt((steps * damping)[free] / unit) * (np.arange(len(free)) < is_free.sum())

        def by_function(by_cut: Array) -> list[Array]:
            pieces = jnp.split(by_cut, np.cumsum([each.size for each in planes.heights])[:-1])
            return [own.reshape(*each.shape, *own.shape[1:]) for own, each in zip(pieces, planes.heights, strict=True)]

        def cancels(duals: list[Array]) -> Array:
            plane = planes.plane(*planes.mixed(duals))
            return is_cancelled(space, plane._replace(slope=plane.slope * is_free))

        def response(duals: Array) -> tuple[Array, Array, Array]:
            """The minimiser for given multipliers, the slope of the norms there, and how far the dual is below F."""
            slope = jnp.where(is_free, 0, duals @ rows)
            u, norm_slope = self._joint_prox(centre - steps * slope, steps)
            of_move = (slope + (u - centre) / steps / 2) @ (u - centre) + space.penalty_at(u) - space.penalty_at(centre)
            return u, norm_slope, -duals @ offsets - of_move

        def newton(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            duals, (u, _, shortfall), number, _ = carry
            is_stuck = ((u == 0) & (space.l1 > 0)) | (u == space.lower) | (u == space.upper)
            # This is how far each coordinate moves for a unit of slope.
            give = jnp.where(is_free, 0, jnp.where(is_stuck, _ACTIVE_SHARE, 1) * steps / (1 + steps * space.l2))
            moves = rows * give
            if len(space.sums):
                # On a simplex, what one coordinate gains the others lose.
                moves -= (moves @ space.sums.T / (space.sums @ give)) @ space.sums * give
            tops = by_function((offsets + rows @ (u - centre + duals @ moves)) / unit)
            tops[: lagrangian.objectives] = [each - each.max(axis=0) for each in tops[: lagrangian.objectives]]
            slopes = jnp.column_stack(
                [
                    cholesky(
                        moves @ rows.T / unit, _CANCELLED * jnp.square(rows) @ give / unit * bool(len(space.sums))
                    ),
                    of_free,
                ]
            )
            is_held = np.arange(slopes.shape[1]) < len(rows)
            subproblem = Subproblem(
                planes.parts(tops, by_function(slopes)),
                jnp.eye(len(is_held)),
                jnp.zeros(len(is_held)),
                jnp.diag(is_held.astype(float)),
                _PROOF_DAMPING**2,
                lambda z, move, arguments, _: jnp.minimum(-arguments[0].max(axis=0).sum(), 1) * ~target.is_proof,
                cancels,
                True,
            )
            solved = zip(subproblem.parts, subproblem.solve(target)[1], strict=True)
            lengths = jnp.where(shortfall < np.inf, _STEP_LENGTHS[: 1 if self._is_plain else None], 1)[:, None]
            tried = duals + lengths * (_flat([part.term.slopes(pairs) for part, pairs in solved]) - duals)
            found = jax.vmap(response)(tried)
            tried, found = nx.row_of((tried, found), found[2].argmin())
            gains = shortfall - found[2] > ACCURACY * jnp.maximum(found[2], ACCURACY * unit) / 2
            # Near the end the point must also be feasible, which needs a more accurate solution than its value does.
            is_outside = (
                jnp.any(planes.violations_at(found[0]) > lagrangian.tolerances(planes.best) / 2) & ~target.is_proof
            )
            gains |= is_outside & (found[2] < jnp.minimum(shortfall, wanted))
            return *nx.select(found[2] < shortfall, (tried, found), carry[:2]), number + 1, gains

        # It starts from the last multipliers. Those prove nothing, since they do not cancel along the free coordinates.
        last = [jnp.where(cuts.weights > 1, _LEAST_WEIGHT, cuts.weights + _LEAST_WEIGHT) for cuts in planes.cuts]
        factors = lagrangian.by_block(jnp.clip(planes.prices.multipliers, -planes.prices.prices, planes.prices.prices))
        duals = _flat([own / own.sum(axis=0) * factor for own, factor in zip(last, factors, strict=True)])
        u, norm_slope, shortfall = response(duals)
        start = duals, (u, norm_slope, jnp.where(target.is_proof | self._is_plain, np.inf, shortfall)), 0, True
        most = 1 if self._is_plain else _MOST_NEWTON_STEPS
        duals, (u, norm_slope, shortfall), *_ = jax.lax.while_loop(
            lambda carry: carry[-1] & (carry[-2] < most), newton, start
        )
        weights, multipliers = planes.mixed(by_function(duals))
        promise = planes.fall(by_function(offsets + rows @ (u - centre)), multipliers, target.is_proof, 1.0)
        promise += space.penalty_at(centre) - space.penalty_at(u)
        # With inexact multipliers, only the dual shows what is left to gain.
        promise = jnp.maximum(
            promise, shortfall + cost(lagrangian, with_multipliers(planes.prices, multipliers), planes.best.excesses)
        )
        normal = ((centre - u) / steps - duals @ rows - norm_slope - space.l2 * u) * (not space.is_free)
        wall = Plane(jnp.zeros(()), 0 * u, 0 * u)
        if space.is_open.any():
            outward, touch = space.supporting(u, normal * space.is_open)
            outward *= space.is_open
            wall = Plane(outward @ (centre - touch), outward, jnp.abs(outward))
        return Mixture(u, weights, multipliers, norm_slope, normal, wall, promise, u - centre), metric, jnp.array(False)

    def _joint_prox(self, x: Array, steps: Array) -> tuple[Array, Array]:
        """The proximal map of the penalty and the domain together, and the slope of the penalty's norms there.

        Dykstra's (1983) method takes them in turn. One turn is exact for absolute values in a box.
        """
        space = self.space
        x, steps = x / (1 + steps * space.l2), steps / (1 + steps * space.l2)

        def turn(_: Any, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            outside = carry[2]
            shrunk = space.shrunk(x - outside, steps)
            u = space.project(shrunk + outside)
            return u, space.clipped((x - outside) / steps), outside + shrunk - u

        is_exact = not space.has_norms or space.is_free or not (space.groups or space.is_coupled.any())
        return jax.lax.fori_loop(0, 1 if is_exact else _DYKSTRA_STEPS, turn, (x, x, 0 * x))[:2]  # type: ignore[no-any-return]


def _flat(arrays: list[Array]) -> Array:
    return jnp.concatenate([each.ravel() for each in arrays])
