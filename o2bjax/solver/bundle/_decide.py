"""Between two passes: finds the next step, and tries to prove a bound or that no point is feasible."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from o2bjax import _numerics as nx
from o2bjax.solver._status import Status
from o2bjax.solver.bundle._bound import lower_bound, proves_infeasible
from o2bjax.solver.bundle._cutting_planes import CuttingPlanes
from o2bjax.solver.bundle._prices import with_multipliers
from o2bjax.solver.bundle._state import BundleState, Cuts, Mixture
from o2bjax.solver.bundle._subproblem import Target
from o2bjax.solver.bundle._watch import LEAST_GAP, is_last, wanted_gap
from o2bjax.solver.bundle.models import LEAST_DAMPING, BundleModel
from o2bjax.solver.problem import Goal, Space, rounding_share

_PROOF_PROMISE = 0.5  # A proof is tried once the predicted decrease is below this share of the wanted gap.
_MOST_HALF_SPACES = 10  # Between two passes, at most this many half-spaces are added around a user-defined domain.
_FARKAS_UNIT = 0.03  # The feasibility subproblem is scaled by this share of the present penalty for violations.
_STEP, _PROOF, _FEASIBILITY, _DONE = range(4)
_WIDENING = 4  # A failed proof divides the damping by this, so that the next cuts are further out.


class _Inner(NamedTuple):
    """The loop over the subproblems between two passes.

    Attributes:
        task: Whether the next subproblem seeks a step, a bound or a proof of infeasibility.
        has_failed: Whether a proof has been tried in vain.
    """

    state: BundleState
    step: Mixture
    task: Any
    has_failed: Any
    is_settled: Any
    number: Any


def solved(
    model: BundleModel, goal: Goal, state: BundleState, planes: CuttingPlanes
) -> tuple[BundleState, Mixture, Any, Any]:
    """Finds the next step and, if it predicts little decrease, tries a proof. Both share one compiled loop."""
    best, wanted, last = state.best, wanted_gap(goal, state), state.trial.mixture
    is_ending = is_last(goal, state) | (model.verdict(state, wanted) != Status.RUNNING)
    expected = jnp.where(state.trial.is_jump, state.metric.scale, jnp.maximum(last.promise / 10, best.rounding))
    lagrangian, violations = model.lagrangian, model.lagrangian.violations(best.excesses)
    of_violations, full_price = jnp.abs(state.prices.multipliers) @ violations, state.prices.prices @ violations
    expected, rounding = jnp.maximum(expected + of_violations, LEAST_GAP), rounding_share(model.lagrangian.epsilon)

    def solve(now: _Inner) -> _Inner:
        state, step, is_proof = now.state, now.step, now.task != _STEP
        unit = jnp.where(is_proof, jnp.maximum(wanted, is_ending * step.promise), expected)
        limit = jnp.where(is_proof, jnp.where(is_ending, np.inf, 1), jnp.maximum(best.rounding, LEAST_GAP) / unit)
        weights = nx.select(is_proof, step.weights, [each.weights for each in state.cuts])
        warm, is_farkas = planes._replace(cuts=_weighted(state.cuts, weights)), now.task == _FEASIBILITY
        if lagrangian.constraints:
            warm, unit = warm.weighted(1.0 * ~is_farkas), jnp.where(is_farkas, _FARKAS_UNIT * full_price, unit)
        mixture, metric, is_outside = model.minimise(state.metric, warm, unit, wanted, Target(is_proof, limit))
        plane = planes.plane(mixture.weights, mixture.multipliers)
        bound = lower_bound(model.space, plane, mixture, best.point, rounding)
        state = state._replace(metric=metric, bound=nx.select(bound.value > state.bound.value, bound, state.bound))
        # If rounding has spoilt the step, the next pass will show that and raise the damping.
        mixture = mixture._replace(promise=jnp.where(mixture.promise > -wanted, mixture.promise, wanted))
        mean_weights = jax.tree.map(lambda a, b: jnp.where(is_farkas, a, (a + b) / 2), step.weights, mixture.weights)
        step = nx.select(is_proof, step._replace(weights=mean_weights), mixture)
        fall_so_far = state.first.value - best.value
        is_settled = model.is_settled(metric, step, best, fall_so_far, goal.standard_errors)
        is_short, again = state.gap > wanted, is_outside & (now.number < _MOST_HALF_SPACES)
        is_promising = (step.promise < _PROOF_PROMISE * wanted) & is_settled
        proves = is_short & (is_promising | is_ending) & (again == is_proof) & ~is_farkas
        task = jnp.select([proves, again & ~is_proof], [_PROOF, _STEP], _DONE)
        if lagrangian.constraints:
            is_violated = ~lagrangian.is_feasible(best) & (state.status == Status.RUNNING)
            is_infeasible = is_violated & _proves_infeasible(model, planes, mixture, metric.units)
            state = state._replace(status=jnp.where(is_infeasible, Status.INFEASIBLE, state.status))
            step = nx.select(is_infeasible, mixture, step)
            is_doubtful = is_violated & with_multipliers(state.prices, step.multipliers).is_saturated & ~is_farkas
            task = jnp.select([is_infeasible, (task == _DONE) & is_doubtful], [_DONE, _FEASIBILITY], task)
        has_failed = now.has_failed | ((now.task == _PROOF) & (task != _PROOF) & is_short)
        return _Inner(state, step, task, has_failed, is_settled, now.number + 1)

    end = jax.lax.while_loop(lambda now: now.task != _DONE, solve, _Inner(state, last, _STEP, False, False, 0))
    state, mixture = end.state, end.step
    damping = jnp.maximum(state.metric.damping / jnp.where(end.has_failed, _WIDENING, 1), LEAST_DAMPING)
    cuts = _weighted(state.cuts, mixture.weights)
    if model.sizes.model == "wide":
        # With so few cuts, convergence needs the aggregate cut to be kept in the bundle.
        cuts = [each.aggregated(best.point) if len(each.weights) > 1 else each for each in cuts]
    prices = with_multipliers(state.prices, mixture.multipliers)
    state = state._replace(metric=state.metric._replace(damping=damping), cuts=cuts, prices=prices)
    return state, mixture, end.has_failed, end.is_settled


def _proves_infeasible(model: BundleModel, planes: CuttingPlanes, mixture: Mixture, units: Array) -> Array:
    plane = planes.plane(mixture.weights, mixture.multipliers, has_objective=False)
    space = Space(model.space.shapes, model.space.domain, None)
    return proves_infeasible(space, plane, mixture, planes.best, units, rounding_share(model.lagrangian.epsilon))


def _weighted(cuts: list[Cuts], weights: list[Array]) -> list[Cuts]:
    return [each._replace(weights=own) for each, own in zip(cuts, weights, strict=True)]
