"""The model of a smooth objective in many dimensions, whose steps are those of L-BFGS (Liu and Nocedal 1989).

At bounds and at the kinks of an L1 penalty, the steps keep to one orthant (Andrew and Gao 2007). The tangent at the
best point proves the bound, once its slope has been cancelled along the coordinates with no bound and no penalty.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree, Settings, static
from o2bjax.solver._status import Status
from o2bjax.solver.bundle._bound import lower_bound
from o2bjax.solver.bundle._cutting_planes import CuttingPlanes
from o2bjax.solver.bundle._state import BundleState, Mixture, Plane, Probe, TrialStep
from o2bjax.solver.bundle._subproblem import Target, cholesky
from o2bjax.solver.bundle.models._base import BundleModel
from o2bjax.solver.bundle.models._scales import FEW_ROWS, Scales
from o2bjax.solver.problem import FlatLoss, Shapes, noise

_MEMORY = 12  # This many steps are remembered.
_GROWTH = 4  # After a step that lowers the objective but finds no positive curvature, the next is this much longer.
_REMEASURE_AFTER = 30  # L-BFGS learns the overall scale, so the metric lasts until the objective shrinks this much.
# `discount` costs this share of the wanted gap, and takes at most `_MOST_DISCOUNT` off a slope.
_DISCOUNT_COST, _MOST_DISCOUNT = 0.4, 0.02
_MOVE = 6.0  # The random moves start at this multiple of Newton's step, so that small weights can cancel a slope.
_LEAST_MOVE = 1e-8  # They are at least this many units long, or the changes of the gradient would be rounding.
_REFINEMENTS = 3  # The normal equations lose digits, which this many rounds of iterative refinement regain.
# If no proof is possible, it stops after `_ARRIVED_PASSES` passes without progress, once the predicted decrease is
# below this share of the wanted gap.
_ARRIVED, _ARRIVED_PASSES = 0.01, 3


class LimitedMemoryMetric(NamedTuple):
    """The shape of the objective near the best point.

    Attributes:
        steps: The last steps, as rows. A new one replaces the oldest.
        turns: The change of the gradient over each.
        learned: How many such pairs have been stored in all.
        stretch: The factor that fits the diagonal guess at the inverse Hessian to the last step.
        to_halve: The squared norm of the gradient when it last halved.
        idle: The passes since then.
        discounts: For each coordinate, the slope of `LimitedMemoryModel.discount`.
        reach: The length of the random moves, as a multiple of Newton's step.
        slopes: The slopes along the free coordinates that the last such moves met.
    """

    scale: Array
    units: Array
    measured_at: Array
    damping: Array
    is_smooth: Array
    steps: Array
    turns: Array
    learned: Array
    stretch: Array
    to_halve: Array
    idle: Array
    discounts: Array
    reach: Array
    slopes: Array


class _Moved(Settings):
    """The loss as a function of a move of some coordinates. A leaf with none of them is shared by all the moves."""

    loss: FlatLoss
    x: Array
    places: tuple[int, ...] = static()

    def __call__(self, move: Array, example: PyTree) -> Array:
        shapes, places = self.loss.shapes, np.array(self.places)

        def moved(leaf: Array, own: np.ndarray) -> Array:
            chosen = np.flatnonzero(np.isin(places, own))
            return (
                leaf.ravel().at[places[chosen] - own.min()].add(move[chosen]).reshape(leaf.shape)
                if len(chosen)
                else leaf
            )

        return self.loss.loss(
            jax.tree.map(moved, shapes.unflatten(self.x), shapes.unflatten(np.arange(shapes.size))), example
        )  # type: ignore[no-any-return]


class LimitedMemoryModel(BundleModel):
    """L-BFGS. It needs a domain that is a box, a penalty with no groups, and no constraint."""

    patience = 20

    @property
    def _free(self) -> np.ndarray:
        return np.array(self.sizes.free or (), int)

    def init(self) -> LimitedMemoryMetric:
        one, memory, count = jnp.ones(()), jnp.zeros((_MEMORY, self.space.size)), jnp.zeros((), int)
        pairs, blocks = self.sizes.moves(self.lagrangian.table.count)
        slopes = jnp.zeros((2 * pairs, blocks, len(self._free)))
        first = one, memory[0], np.inf * one, 0 * one, jnp.array(True)
        return LimitedMemoryMetric(
            *first, memory, memory, count, one, np.inf * one, count, memory[0], _MOVE * one, slopes
        )

    def measured(self, metric: LimitedMemoryMetric, best: Probe) -> LimitedMemoryMetric:
        scales = Scales.at(best, self.lagrangian)
        metric = metric._replace(scale=scales.loss, units=scales.loss / scales.sizes, measured_at=best.value)
        return metric._replace(stretch=jnp.ones(()), to_halve=jnp.full((), np.inf, float))

    def is_stale(self, metric: LimitedMemoryMetric, best: Probe) -> Array:
        return _REMEASURE_AFTER * jnp.abs(best.value) < jnp.minimum(metric.scale, jnp.abs(metric.measured_at))

    def _diagonal(self, metric: LimitedMemoryMetric) -> Array:
        """The guess at the inverse Hessian."""
        return 1 / (metric.scale / metric.units / metric.units + self.space.l2)

    def _gradient(self, probe: Probe) -> Array:
        return probe.of_loss.slopes[0] + self.space.l2 * probe.point

    def _steepest(self, metric: LimitedMemoryMetric, probe: Probe) -> Array:
        """The shortest subgradient of the discounted objective on the domain."""
        space, x, gradient = self.space, probe.point, self._gradient(probe)
        if space.is_free and not space.has_norms:
            return gradient

        def slope(sign: Array) -> Array:
            return gradient + space.l1 * sign - metric.discounts * self._outward(sign)

        right = jnp.where(x < space.upper, slope(jnp.where(x >= 0, 1, -1)), 0)
        left = jnp.where(x > space.lower, slope(jnp.where(x > 0, 1, -1)), 0)
        return jnp.minimum(right, 0) + jnp.maximum(left, 0)

    def _outward(self, sign: Array) -> Array:
        """The direction that leads away from a coordinate's bound, or `sign` if it has none."""
        return jnp.where(jnp.isfinite(self.space.lower), 1, jnp.where(jnp.isfinite(self.space.upper), -1, sign))

    def discount(self, metric: LimitedMemoryMetric, x: Array) -> Array:
        """A small reward for moving away from 0 or from a bound, which keeps the tangent dual feasible.

        At the minimum, the gradient of a coordinate off its kink or bound is on the edge of the dual feasible set, so
        near it the bound would be infinite half of the time. Slightly further out it is strictly inside.
        """
        return metric.discounts * self._outward(jnp.sign(x)) @ x

    def _discounts(self, metric: LimitedMemoryMetric, x: Array, wanted: Array) -> Array:
        space = self.space
        edge = jnp.where(jnp.isfinite(space.lower), space.lower, jnp.where(jnp.isfinite(space.upper), space.upper, 0))
        has_bound = jnp.isfinite(space.lower) | jnp.isfinite(space.upper)
        slopes = space.is_unbounded * jnp.where(space.l1 > 0, space.l1, has_bound * metric.scale / metric.units)
        return slopes * jnp.minimum(_DISCOUNT_COST * wanted / (slopes @ jnp.abs(x - edge)), _MOST_DISCOUNT)

    def learned(
        self, metric: LimitedMemoryMetric, trial: TrialStep, before: Probe, found: Probe, fall: Array
    ) -> LimitedMemoryMetric:
        step, turn = found.point - before.point, self._gradient(found) - self._gradient(before)
        learns = ~trial.is_jump & (step @ turn > 0) & jnp.isfinite(turn @ turn)
        place, diagonal = metric.learned % _MEMORY, self._diagonal(metric)
        steps, turns = (
            old.at[place].set(jnp.where(learns, new, old[place]))
            for new, old in ((step, metric.steps), (turn, metric.turns))
        )
        unlearned = jnp.where(fall > 0, _GROWTH, 1) * metric.stretch
        stretch = jnp.where(learns, step @ turn / (self._may_move(metric, found) * turn**2 @ diagonal), unlearned)
        size = jnp.where(trial.is_jump, np.inf, jnp.square(self._steepest(metric, found)) @ diagonal)
        to_halve, idle = nx.select(size < metric.to_halve / 2, (size, 0), (metric.to_halve, metric.idle + 1))
        # This model has no cuts to shorten the step after a failure, so the damping must do that at once.
        metric = metric._replace(
            damping=jnp.where(fall < -before.rounding, jnp.maximum(metric.damping, 1), metric.damping)
        )
        stretch = jnp.where(jnp.isfinite(stretch), stretch, metric.stretch)
        return metric._replace(
            steps=steps, turns=turns, learned=metric.learned + learns, stretch=stretch, to_halve=to_halve, idle=idle
        )

    def _may_move(self, metric: LimitedMemoryMetric, probe: Probe) -> Array:
        """The coordinates that are not held at a bound or at the kink of the L1 penalty."""
        space, x = self.space, probe.point
        return (self._steepest(metric, probe) != 0) | (
            (x > space.lower) & (x < space.upper) & ((x != 0) | (space.l1 == 0))
        )

    def curvature_along(self, metric: LimitedMemoryMetric, step: Array) -> Array:
        return jnp.ones(())

    def is_settled(
        self, metric: LimitedMemoryMetric, mixture: Mixture, best: Probe, fall_so_far: Array, standard_errors: Array
    ) -> Array:
        """Tests the step in standard errors, taking the Hessian to be a multiple of the gradients' covariance."""
        allowed = standard_errors**2 / 2 * metric.scale * metric.stretch / self.lagrangian.rows
        return (self.lagrangian.rows < FEW_ROWS) | (mixture.promise <= jnp.maximum(allowed, best.rounding))

    def verdict(self, state: BundleState, wanted: Array) -> Array:
        """Stops if the gradient no longer shrinks, since that suggests kinks, which need a model with cuts."""
        metric, idle = state.metric, state.watch.idle
        size = jnp.square(self._steepest(metric, state.best)) @ self._diagonal(metric)
        has_arrived = (idle >= _ARRIVED_PASSES) & (jnp.maximum(size, state.trial.mixture.promise) < _ARRIVED * wanted)
        is_hopeless = has_arrived & (self.sizes.free is None)
        is_stalled = jnp.minimum(idle, metric.idle) >= self.patience
        return jnp.select([is_hopeless, is_stalled], [Status.TOO_WIDE, Status.STALLED], Status.RUNNING)

    def surrounding_slopes(self, state: BundleState) -> tuple[Array, np.ndarray] | None:
        return (state.metric.slopes, self._free) if len(self._free) > 1 else None

    def minimise(
        self, metric: LimitedMemoryMetric, planes: CuttingPlanes, unit: Array, wanted: Array, target: Target
    ) -> tuple[Mixture, LimitedMemoryMetric, Array]:
        space, best, zeros = self.space, planes.best, jnp.zeros(self.space.size)
        metric = metric._replace(discounts=self._discounts(metric, best.point, wanted))
        steepest = self._steepest(metric, best)
        step = self._direction(metric, steepest, self._may_move(metric, best)) / (1 + metric.damping)
        point = jnp.clip(best.point + step, space.lower, space.upper)
        orthant = jnp.where(best.point == 0, -steepest, best.point)
        point = jnp.where((space.l1 > 0) & (orthant * point < 0), 0, point)
        weights = (planes.cuts[0].points == best.nearby).all(axis=-1).astype(float)
        # One block's slope does not show how large the rows' gradients were that cancelled in it.
        rounding = Plane(jnp.zeros(()), zeros, metric.scale / metric.units)
        norm_slope = jnp.where(point == 0, space.clipped(-self._gradient(best)), space.l1 * jnp.sign(point))
        normal = ((point == space.lower) | (point == space.upper)) * (-self._gradient(best) - norm_slope)
        mixture = Mixture(
            point, [weights / weights.sum()], zeros[:0], norm_slope, normal, rounding, -steepest @ step / 2, step
        )
        if not len(self._free):
            return mixture, metric, jnp.array(False)

        plane, free = planes.plane(mixture.weights, zeros[:0]), self._free
        at_best = lower_bound(space, plane._replace(slope=plane.slope.at[free].set(0)), mixture, best.point, 0.0).value
        diagonal = metric.stretch * self._diagonal(metric)[free]
        squared_length = metric.reach**2 * jnp.square(plane.slope[free]) @ diagonal
        lengths, rise = jnp.sqrt(squared_length * diagonal), len(free) * squared_length / 6
        is_due = target.is_proof & (best.value - at_best + rise < target.fall * unit)
        moves = jnp.maximum(lengths, _LEAST_MOVE * metric.units[free])
        skipped = Plane(rounding.height, zeros, zeros), metric
        correction, metric = jax.lax.cond(
            is_due, lambda: self._cancelling(metric, best, plane.slope[free], moves), lambda: skipped
        )
        return mixture._replace(correction=correction.plus(rounding)), metric, jnp.array(False)

    def _direction(self, metric: LimitedMemoryMetric, gradient: Array, may_move: Array) -> Array:
        """The two-loop recursion (Nocedal 1980), on the coordinates that may move."""

        def pair(age: Array) -> tuple[Array, Array, Array]:
            step, turn = (
                may_move * each[(metric.learned - 1 - age) % _MEMORY] for each in (metric.steps, metric.turns)
            )
            return step, turn, nx.divide(1.0, jnp.maximum(step @ turn, 0))

        def back(direction: Array, age: Array) -> tuple[Array, Array]:
            step, turn, inverse = pair(age)
            return direction - (share := inverse * (step @ direction)) * turn, share

        def forth(direction: Array, each: tuple[Array, Array]) -> tuple[Array, None]:
            step, turn, inverse = pair(each[0])
            return direction + (each[1] - inverse * (turn @ direction)) * step, None

        direction, shares = jax.lax.scan(back, -gradient, jnp.arange(_MEMORY))
        direction *= metric.stretch * self._diagonal(metric)
        return jax.lax.scan(forth, direction, (jnp.arange(_MEMORY), shares), reverse=True)[0]

    def _cancelling(
        self, metric: LimitedMemoryMetric, best: Probe, slope: Array, lengths: Array
    ) -> tuple[Plane, LimitedMemoryMetric]:
        """The correction that makes the best point's tangent an aggregate cut with no slope on the free coordinates.

        Each block of rows is evaluated at the two ends of a random move of those coordinates, and least squares finds
        weights for the ends. The mixture takes the place of the same rows' part of the tangent.
        """
        lagrangian, free = self.lagrangian, self._free
        pairs, blocks = len(metric.slopes) // 2, metric.slopes.shape[1]
        moves = lengths * noise((pairs, blocks, len(free)), metric.learned)
        moves = jnp.concatenate([0 * moves[:1], moves, -moves])

        def shares(x: Array) -> tuple[Array, PyTree]:
            loss = FlatLoss(_Moved(lagrangian.loss, x, tuple(free.tolist())), Shapes.of(moves[0, 0]))
            found = nx.scale(lagrangian.table_share, lagrangian.table.tangents(loss, moves))
            return found.values, found

        values, pull_back, found = jax.vjp(shares, best.nearby, has_aux=True)
        differences = (found.slopes[1 : 1 + pairs] - found.slopes[1 + pairs :]).reshape(-1, len(free)) / (2 * pairs)
        left_over = slope + found.slopes[1:].mean(axis=0).sum(axis=0) - found.slopes[0].sum(axis=0)
        factor = cholesky(differences.T @ differences)

        def refined(_: int, tilts: Array) -> Array:
            return tilts - differences @ jax.scipy.linalg.cho_solve((factor, True), left_over + tilts @ differences)

        tilts = jax.lax.fori_loop(0, _REFINEMENTS, refined, jnp.zeros(pairs * blocks)).reshape(pairs, blocks)
        largest, tilts = jnp.abs(tilts).max(), jnp.clip(tilts, -1, 1)
        weights = jnp.concatenate([-jnp.ones((1, blocks)), (1 + tilts) / (2 * pairs), (1 - tilts) / (2 * pairs)])
        (total,) = pull_back(weights)
        height = jnp.sum(weights * (values - (found.slopes * moves).sum(axis=-1))) + total @ (best.point - best.nearby)
        height -= 2 * best.rounding
        reach = metric.reach * jnp.where(largest > 1, jnp.minimum(2 * largest, _MOVE), 1)
        return Plane(height, total, jnp.abs(total)), metric._replace(reach=reach, slopes=found.slopes[1:])
