"""Sets the gap to aim for, and detects a stalled search, an unbounded objective or a minimum at infinity."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from o2bjax import _numerics as nx
from o2bjax.solver.bundle._state import BundleState, Probe, Watch
from o2bjax.solver.bundle.models import LEAST_DAMPING, BundleModel
from o2bjax.solver.problem import Goal, Space

MOST_ESCAPES = 5
"""The objective is taken to have no minimum once `Watch.escapes` reaches this."""
_PROVABLE = 100  # A gap must be this many times the allowance for rounding to be worth pursuing.
LEAST_GAP = np.finfo(float).tiny ** 0.5
"""The least wanted gap. The subproblems divide by it and square the result, which must not overflow."""
_LEAST_PROGRESS = 0.01  # A pass is idle unless the value or the gap gains this share of the wanted or the present gap.
_FAR = 1e14  # At a point this many times larger than the start, the start is lost in rounding.
_LINEAR = 100 * LEAST_DAMPING  # A curvature below this is the rounding of the Hessian.
_BACKTRACKING = 3  # A step toward feasibility that meets an infinite loss is shortened by this factor.
_TAIL_LENGTH = 300  # A logistic tail has underflowed to 0 at about this many times a usual coefficient.


def wanted_gap(goal: Goal, state: BundleState) -> Array:
    """The gap to work toward: the tolerance, unless rounding puts that out of reach."""
    tolerance = goal.tolerance(state.best.value, state.first.value)
    return jnp.maximum(jnp.maximum(tolerance, _PROVABLE * state.best.rounding), LEAST_GAP)


def is_last(goal: Goal, state: BundleState) -> Array:
    return state.epochs + 1 > goal.max_epochs


def watched(model: BundleModel, before: BundleState, after: BundleState, found: Probe, wanted: Array) -> Watch:
    """Updates the counters after a pass, whose result is `found`."""
    space, lagrangian = model.space, model.lagrangian
    tolerances = jnp.maximum(lagrangian.tolerances(after.best), LEAST_GAP)
    violation = jnp.max(lagrangian.violations(after.best.excesses) / tolerances, initial=0)
    watch, best, trial = before.watch, after.best, before.trial
    has_gained = (best.value < watch.value - _LEAST_PROGRESS * wanted) | (after.gap < (1 - _LEAST_PROGRESS) * watch.gap)
    has_gained |= jnp.maximum(violation, 1) < (1 - _LEAST_PROGRESS) * watch.violation
    idle, value, gap = nx.select(has_gained, (0, best.value, after.gap), (watch.idle + 1, watch.value, watch.gap))

    size, start = (jnp.maximum(jnp.abs(each.point).max(), 1) for each in (best, after.first))
    is_unchecked = (before.metric.damping <= LEAST_DAMPING) & (
        model.curvature_along(before.metric, trial.mixture.step) < _LINEAR
    )
    first_size = after.first.of_loss.sizes.sum() + jnp.abs(after.first.value)
    has_no_digits = (best.rounding > first_size) & (size > _FAR**0.5 * start)
    is_escape = (before.best.value - best.value > best.rounding) & (is_unchecked | (size > _FAR * start))
    is_open = space.is_unbounded.any() & (after.gap == np.inf) & ~before.prices.is_saturated
    escapes = is_open * (watch.escapes + is_escape + MOST_ESCAPES * has_no_digits)

    # If a slope changed sign over the jump, the loss has a minimum along that coordinate after all.
    has_turned = trial.tails & jnp.any(found.of_loss.slopes * before.best.of_loss.slopes.sum(axis=0) < 0, axis=0)
    is_no_tail = watch.is_no_tail | jnp.where(has_turned.any(), has_turned, trial.tails)
    # Damping would only turn such a step toward the nearest feasible point, where the loss may be infinite too.
    is_blocked = (found.value == np.inf) & (violation > 1)
    step_share = jnp.where(
        is_blocked, watch.step_share / _BACKTRACKING, jnp.minimum(watch.step_share * _BACKTRACKING, 1)
    )
    return Watch(
        idle, value, gap, jnp.minimum(watch.violation, violation), escapes, is_no_tail, watch.avoids_faces, step_share
    )


def past_tails(space: Space, state: BundleState, wanted: Array) -> tuple[Array, Array]:
    """The coordinates along which every cut still falls, and a point so far out that their slopes have died away.

    The logistic loss of a rare category with only one class falls for ever, and no mixture can cancel such a slope.
    """
    best, signs = state.best, jnp.sign(state.best.of_loss.slopes.sum(axis=0))
    is_open = space.is_unbounded & (space.l1 == 0) & jnp.isinf(jnp.where(signs > 0, space.lower, space.upper))
    is_open &= ~state.watch.is_no_tail
    tails = is_open & (signs != 0) & jnp.all(state.cuts[0].slopes * signs >= 0, axis=(0, 1))
    for cuts in state.cuts[1:]:
        tails &= ~cuts.slopes.any(axis=(0, 1))
    length = _TAIL_LENGTH * jnp.maximum(jnp.abs(best.point), state.metric.units * ~tails)
    # On separable rows every loss may be nearly 0. Further along the same direction they become exactly flat.
    is_zero = (best.of_loss.sizes.sum() < wanted) & (len(state.cuts) == 1)
    move = jnp.where(is_zero, _TAIL_LENGTH * (best.point - state.first.point), -(tails * signs * length))
    return jnp.where(is_zero, is_open, tails), best.point + move
