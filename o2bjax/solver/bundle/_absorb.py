"""Updates the bundle after a pass: accepts or rejects the trial point, adds its cuts, and adapts the model."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from o2bjax import _numerics as nx
from o2bjax.solver._status import Status
from o2bjax.solver.bundle._cutting_planes import CuttingPlanes
from o2bjax.solver.bundle._evidence import fault_of, is_contradicted
from o2bjax.solver.bundle._prices import cost, priced
from o2bjax.solver.bundle._state import NO_BOUND, Bound, BundleState, Cuts, Probe
from o2bjax.solver.bundle._watch import MOST_ESCAPES, wanted_gap, watched
from o2bjax.solver.bundle.models import LEAST_DAMPING, BundleModel
from o2bjax.solver.problem import Goal, Tangents, noise, rounding_share

_EXTREME = 1e6  # A cut is dropped if its block's value exceeds that at the best point by this many loss scales.
# These limit the change of `spread` in one pass, and its value, so that one odd pass cannot send the random points far
# away.
_SPREAD_CHANGES, _SPREADS = (1 / 4, 2), (1e-3, 1e3)
# Like a trust region's radius, the damping follows the ratio of the actual to the predicted decrease.
# The thresholds of that ratio, and the factor for each range.
_SHARES, _FACTORS = np.array([-3, 0, 0.5]), np.array([3, 1.5, 1 / 2, 1 / 4])
_SMOOTH_FACTOR = 1 / 30  # After a good step on a smooth loss the damping shrinks faster, toward Newton's method.
_FAR_TOO_LONG = -10  # Below this ratio the model is useless, and the step is shortened by `_SHORTENING`.
_SHORTENING = 4


def absorbed(
    model: BundleModel, goal: Goal, state: BundleState, of_table: Sequence[Tangents]
) -> tuple[BundleState, CuttingPlanes]:
    """The state with what a pass found, and the cutting planes at its best point."""
    lagrangian, before = model.lagrangian, state.best
    found, new, is_on_face = _probed(model, before, *lagrangian.evaluated(state.trial.points, of_table))
    fall, is_better, is_afresh = _judged(model, goal, state, found)
    best, first = nx.select(is_better, found, before), nx.select(state.passes == 0, found, state.first)

    # A cut from far up an exponential loss is so large that a subproblem would lose all its precision.
    limit = jnp.where(is_better, np.inf, _EXTREME * state.metric.scale)
    are_sound = [
        jnp.isfinite(own.sizes) & (factor * (own.values - old.values) < limit)
        for own, old, factor in zip(new, before.tangents, lagrangian.by_block(state.prices.in_merit), strict=True)
    ]
    new = list(map(Cuts.mended, new, are_sound, state.cuts))
    directions = state.metric.units[:, None] / state.metric.scale * noise((len(best.point), 2), 0)
    cuts = [old.joined(own, is_afresh, directions) for old, own in zip(state.cuts, new, strict=True)]

    metric = _damped(model, state, model.learned(state.metric, state.trial, before, found, fall), fall)
    if model.sizes.scattered:
        metric = metric._replace(spread=_spread(model, state, new, are_sound[0].all()))
    metric = jax.lax.cond(model.is_stale(metric, best) | is_afresh, model.measured, lambda same, _: same, metric, best)
    metric = model.refreshed(metric, best, state.prices.multipliers)

    is_refuted = (state.bound.value > best.value + best.rounding) & ~lagrangian.violations(best.excesses).any()
    bound = nx.select(is_refuted, NO_BOUND, state.bound)
    if model.space.penalty is None and lagrangian.objectives == 1:
        # Every block may be flat, as on rows that a hinge loss separates. No point is then lower.
        flat = Bound(new[0].values[0].sum() - best.rounding, 0.0)
        bound = nx.select(~best.of_loss.slopes.any() & is_better, flat, bound)
    after = state._replace(first=first, best=best, cuts=cuts, bound=bound, metric=metric)
    after = after._replace(passes=state.passes + 1, epochs=state.epochs + 1)
    wanted = wanted_gap(goal, after)
    watch = watched(model, state, after, found, wanted)
    after = after._replace(watch=watch._replace(avoids_faces=watch.avoids_faces | is_on_face))
    if lagrangian.constraints:
        # The constraints' margins must not move the answer by more than the tolerances allow.
        gap = jnp.minimum(wanted, goal.standard_errors * metric.scale / lagrangian.rows**0.5)
        # If only the damping makes a multiplier reach its price, raising the price would cancel the damping.
        may_rise = ((fall > 0) & (metric.damping <= 1)) | (state.trial.mixture.promise < wanted)
        after = after._replace(prices=priced(lagrangian, after, gap, may_rise))
    return _tested(model, after)


def _judged(model: BundleModel, goal: Goal, state: BundleState, found: Probe) -> tuple[Array, Array, Array]:
    """The decrease of the merit function, whether the point is accepted, and whether the bundle is reset."""
    lagrangian, before = model.lagrangian, state.best

    def added(probe: Probe) -> Any:
        return cost(lagrangian, state.prices, probe.excesses) - model.discount(state.metric, probe.point)

    fall = jnp.where(found.value < np.inf, before.value - found.value - (added(found) - added(before)), -np.inf)
    was_infeasible = ~lagrangian.is_feasible(before)
    # A start where every loss is 0 gives no scale by which to weigh the loss against a violation.
    is_afresh = was_infeasible & ~before.of_loss.sizes.any() & (state.passes == 1) & (fall > -np.inf)
    is_afresh |= (state.passes == 0) | (state.trial.tails.any() & (fall >= -before.rounding))
    is_final = lagrangian.is_feasible(found) & (found.value < state.bound.value + wanted_gap(goal, state))
    return fall, (fall > -before.rounding * model.sizes.is_wide) | is_afresh | (is_final & was_infeasible), is_afresh


def _tested(model: BundleModel, state: BundleState) -> tuple[BundleState, CuttingPlanes]:
    """Evaluates the cuts at the best point, and ends the search on non-convexity, unboundedness or a NaN."""
    lagrangian, best, heights, are_refuted = model.lagrangian, state.best, [], []
    for function, cuts, own, first in zip(
        lagrangian.functions, state.cuts, best.tangents, state.first.tangents, strict=True
    ):
        found = own.values[None] if function.is_affine else cuts.heights(best.point)
        are_refuted.append(is_contradicted(cuts, found, own, first, best.point, lagrangian.epsilon))
        heights.append(jnp.minimum(found, own.values))
    status = jnp.where(state.watch.escapes >= MOST_ESCAPES, Status.NO_MINIMUM, Status.RUNNING)
    status = jnp.where(jnp.isfinite(best.value), fault_of(lagrangian, are_refuted, status), Status.NOT_FINITE)
    return state._replace(status=status), CuttingPlanes(lagrangian, state.cuts, heights, best, state.prices)


def _probed(
    model: BundleModel, before: Probe, points: list[Array], tangents: list[Tangents]
) -> tuple[Probe, list[Cuts], Array]:
    """A pass's result, its cuts, and whether only the point itself gave a NaN, as `x log x` does at 0."""
    lagrangian, point = model.lagrangian, points[0][0, 0]
    own = [Tangents(each.values[0], each.slopes[1], each.sizes[0]) for each in tangents]
    new = list(map(Cuts.taken, points, tangents, before.tangents))
    values, penalty = [each.values for each in own], model.space.penalty_at(point)
    size = lagrangian.objective([each.sizes + jnp.abs(each.slopes) @ jnp.abs(point) for each in own]) + penalty
    excesses, has_cuts = lagrangian.excesses(values), nx.all_finite([each.sizes[0] for each in new])
    is_finite = nx.all_finite((size, excesses))
    value = jnp.where(is_finite & has_cuts, lagrangian.objective(values) + penalty, np.inf)
    found = Probe(point, value, rounding_share(model.lagrangian.epsilon) * size, excesses, points[0][1, 0], own)
    return found, new, has_cuts & ~is_finite


def _damped(model: BundleModel, state: BundleState, metric: Any, fall: Array) -> Any:
    """Adapts the damping to the ratio of the last step's actual decrease to its predicted one."""
    trial = state.trial
    achieved, damping = fall / trial.mixture.promise, metric.damping
    factor = jnp.asarray(_FACTORS)[jnp.sum(achieved > _SHARES)]
    factor = jnp.where(metric.is_smooth & (achieved > _SHARES[-1]), _SMOOTH_FACTOR, factor)
    shortened = _SHORTENING * (damping + model.curvature_along(metric, trial.mixture.step))
    damping = jnp.where(achieved > _FAR_TOO_LONG, factor * damping, shortened)
    damping = jnp.maximum(damping, LEAST_DAMPING)
    is_blocked = (fall == -np.inf) & ~model.lagrangian.is_feasible(state.best)  # `step_share` shortens such a step.
    is_informative = ~trial.is_jump & ~is_blocked & (trial.mixture.promise > state.best.rounding)
    return nx.select(is_informative, metric._replace(damping=damping), metric)


def _spread(model: BundleModel, state: BundleState, new: list[Cuts], is_sound: Array) -> Array:
    """The scale at which the random points would have been `trial.rise` above the trial point's tangents."""

    def rise(cuts: Cuts, factor: Any) -> Any:
        rises = cuts.values[1:] - cuts.values[0] - (cuts.slopes[0] * (cuts.points[1:] - cuts.points[0])).sum(axis=-1)
        return jnp.sum(factor * rises) / max(len(rises), 1)

    # Sums of kinks are left out. They rise linearly from the start, which would shrink the scale to nothing.
    each = zip(new, model.lagrangian.by_block(state.trial.mixture.multipliers), model.lagrangian.functions, strict=True)
    total = sum(rise(cuts, factor) for cuts, factor, function in each if not function.is_split)
    change = jnp.where(is_sound, jnp.sqrt(state.trial.rise / jnp.maximum(total, 0)), 0)
    return jnp.where(
        state.passes == 0, 1, jnp.clip(state.metric.spread * jnp.clip(change, *_SPREAD_CHANGES), *_SPREADS)
    )
