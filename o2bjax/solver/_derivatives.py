"""Gives a finished search its rules for `vmap` and `grad`. Nothing is differentiated through the loop."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree
from o2bjax.engine.loop import usable_devices
from o2bjax.solver._results import SearchResult
from o2bjax.solver._run import Search, is_unfinished, next_start, search_state
from o2bjax.solver.bundle import BundleState, Lagrangian, Start
from o2bjax.solver.problem import Space, Table, in_batches
from o2bjax.tracing import jit_by_code

_MOST_DIMENSIONS = 4096  # The derivative of the answer factorises a matrix of this size.
_PENALTY = 1e7  # Active constraints get a quadratic penalty with this many times the curvature of the loss.
# If a Newton step predicts a decrease of more than this many gaps, the Hessian misdescribes the loss.
_NEWTON_FALL = 10


class _Optimum(NamedTuple):
    """What the derivatives need of a finished search, whatever its model was.

    Attributes:
        steps: A step size for each coordinate.
        holds: The weight of the quadratic penalty that stands for each active constraint. Unlike a system of
            equations, penalties allow redundant constraints.
        gap: The gap, which is at least the rounding.
        slope: The gradient of the aggregate cut.
    """

    point: Array
    nearby: Array
    normal: Array
    steps: Array
    multipliers: Array
    holds: Array
    gap: Array
    slope: Array

    @classmethod
    def of(cls, space: Space, lagrangian: Lagrangian, state: BundleState) -> "_Optimum":
        best, metric, prices = state.best, state.metric, state.prices
        steps = space.uniform_where_coupled(jnp.where(metric.units > 0, metric.units, 1) ** 2 / metric.scale)
        compliance = jnp.square(lagrangian.excesses([each.slopes for each in best.tangents])) @ steps
        is_active = lagrangian.is_equality | (prices.multipliers * compliance > -best.excesses - prices.margins)
        holds, gap = nx.divide(_PENALTY * is_active, compliance), state.gap + best.rounding
        pairs = zip(state.cuts, lagrangian.by_block(prices.multipliers), strict=True)
        slope: Any = sum(jnp.tensordot(own * cuts.weights, cuts.slopes, 2) for cuts, own in pairs)
        return cls(best.point, best.nearby, state.trial.mixture.normal, steps, prices.multipliers, holds, gap, slope)


@functools.partial(jit_by_code, is_large=True)
def run_transformed(searches: list[Search], table: Table, start: Start) -> SearchResult:
    """The searches in turn, with derivatives from the conditions of optimality."""
    space, goal = searches[0].problem.space(), searches[-1].goal
    lagrangians = [search.method(table.normalised()).lagrangian for search in searches]

    def searched(place: int, start: Start) -> tuple[SearchResult, _Optimum, list[tuple[Array, Array]]]:
        """Runs one search. It also returns the points of each function's cuts, and their Lagrangian weights."""
        (found, state), lagrangian = search_state(searches[place], table, start), lagrangians[place]
        pairs = zip(state.cuts, lagrangian.by_block(state.prices.multipliers), strict=True)
        return found, _Optimum.of(space, lagrangian, state), [(cuts.points, own * cuts.weights) for cuts, own in pairs]

    def in_turn() -> tuple[SearchResult, _Optimum, list[Any]]:
        found, optimum, cuts = searched(0, start)
        if len(searches) == 1:
            return found, optimum, [cuts]
        second = functools.partial(searched, 1, next_start(found, start, goal))
        unused = [(each.points + optimum.nearby, each.weights) for each in lagrangians[1].no_cuts()]
        goes_on = is_unfinished(found, goal)
        found, optimum, more = jax.lax.cond(goes_on, second, lambda: (found, optimum, unused))
        return found, optimum, [[(points, ~goes_on * weights) for points, weights in cuts], more]

    (outcome, optimum, all_cuts), lagrangian = _held_constant(in_turn), lagrangians[0]

    def mixed_cuts(x: Array) -> Any:
        return sum(
            jnp.sum(weights * each.heights(points, x))
            for own, cuts in zip(lagrangians, all_cuts, strict=True)
            for each, (points, weights) in zip(own.functions, cuts, strict=True)
        )

    # With the multipliers held fixed, the Lagrangian has the derivative of the minimum, at kinks too (Danskin 1967).
    height, slope = jax.value_and_grad(mixed_cuts)(optimum.point)
    # In many dimensions cuts are merged, and across a kink the result is not the tangent at any point.
    are_tangents = jnp.square(slope - optimum.slope) @ optimum.steps <= _NEWTON_FALL * optimum.gap
    minimum = height + space.penalty_at(optimum.point) - _support(space, optimum)
    of_minimum = _only_derivative(minimum * jnp.where(are_tangents & (optimum.gap < np.inf), 1, np.nan))
    of_x, of_multipliers = map(_only_derivative, _minimiser(space, lagrangian, optimum))
    pairs = zip(outcome.multipliers, lagrangian.by_constraint(of_multipliers), strict=True)
    at_start = [each.tangents(start.point[None, None]).values[0] for each in lagrangian.functions]
    of_start = _only_derivative(lagrangian.objective(at_start) + space.penalty_at(start.point))
    return outcome._replace(
        x=outcome.x + of_x,
        multipliers=tuple(own + change.reshape(own.shape) for own, change in pairs),
        value=outcome.value + of_minimum,
        first_value=outcome.first_value + of_start,
        first_gap=outcome.first_gap + of_start - of_minimum,
        floor=outcome.floor + of_start - of_minimum,
    )


def _held_constant(function: Callable[[], PyTree]) -> PyTree:
    """`function()` with no derivative in anything that it captures. Under `vmap` a CPU makes the calls in turn.

    In a batched loop, every problem would wait for the slowest at each level of nesting.
    """
    traced, shapes = jax.make_jaxpr(function, return_shape=True)()

    def plain(captured: list[Array]) -> list[Array]:
        return jax.core.eval_jaxpr(traced, captured)

    evaluate = jax.custom_batching.sequential_vmap(plain) if usable_devices()[0].platform == "cpu" else plain
    return jax.tree.unflatten(jax.tree.structure(shapes), evaluate(jax.lax.stop_gradient(list(traced.consts))))


def _support(space: Space, optimum: _Optimum) -> Array:
    """The support function of the domain, at its normal at the optimum."""
    edge = space.extreme_point(optimum.normal)
    if space.is_open.any():
        edge = jnp.where(space.is_open, space.project(optimum.point + optimum.steps * optimum.normal), edge)
    return optimum.normal @ jnp.where(jnp.isfinite(edge), edge, 0)


def _minimiser(space: Space, lagrangian: Lagrangian, best: _Optimum) -> tuple[Array, Array]:
    """The point and the multipliers after a Newton step on the fixed point of Davis and Yin's (2017) splitting.

    Their derivatives are those of the exact ones, or NaN where the Hessian does not explain the step, as at a kink.
    """
    steps = best.steps
    fixed_point = best.point + steps * best.normal

    def residual(z: Array) -> tuple[Array, Array]:
        x = space.project(z)
        found = [each.tangents((x + best.nearby - best.point)[None, None]) for each in lagrangian.functions]
        slopes, excesses = [each.slopes[0] for each in found], lagrangian.excesses([each.values[0] for each in found])
        pushes = best.multipliers + best.holds * (excesses - jax.lax.stop_gradient(excesses))
        slope = lagrangian.objective(slopes) + pushes @ lagrangian.excesses(slopes)
        return x - space.shrunk(2 * x - z - steps * (slope + space.l2 * x), steps), pushes

    error, derivative, pushes = jax.linearize(residual, fixed_point, has_aux=True)
    if space.size > _MOST_DIMENSIONS:
        return np.nan * error, np.nan * pushes
    step = jnp.linalg.solve(jax.lax.stop_gradient(in_batches(derivative, jnp.eye(space.size))).T, error)
    is_smooth = jnp.abs(step @ (error / steps)) <= _NEWTON_FALL * best.gap
    factor, moved = jnp.where(is_smooth & (best.gap < np.inf), 1, np.nan), fixed_point - _only_derivative(step)
    return factor * space.project(moved), factor * (residual(moved)[1] if pushes.size else pushes)


@jax.custom_jvp
def _only_derivative(value: Array) -> Array:
    """0, with the derivative of `value`. Unless that is asked for, `value` is never computed."""
    return jnp.zeros_like(value)


@_only_derivative.defjvp
def _first_derivative(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return jnp.zeros_like(*primals), tangents[0] * _one(*primals)


@jax.custom_jvp
def _one(value: Array) -> Array:
    return jnp.ones_like(value)


@_one.defjvp
def _refuse_second_derivative(primals: Any, tangents: Any) -> Any:
    raise NotImplementedError(
        "solve and certify have first derivatives only. Take differences of the first derivative."
    )
