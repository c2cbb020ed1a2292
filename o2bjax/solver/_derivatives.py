"""Gives a finished search its rules for `vmap` and `grad`. Nothing is differentiated through the loop."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree
from o2bjax.engine.loop import usable_devices
from o2bjax.solver._results import SearchResult
from o2bjax.solver._run import Search, search_state
from o2bjax.solver.bundle import BundleState, Lagrangian
from o2bjax.solver.problem import Space, Table, in_batches
from o2bjax.tracing import jit_by_code

_MOST_DIMENSIONS = 4096  # The derivative of the answer factorises a matrix of this size.
_HOLD = 1e7  # The active constraints get this many times the curvature of the loss, so they give way by 10⁻⁷.
_NEWTON_FALL = 10  # If Newton's step promises more than this many gaps, the Hessian does not describe the loss.


@jit_by_code
def run_transformed(search: Search, table: Table, start: Array) -> SearchResult:
    """`run`, with derivatives from the conditions of optimality."""
    outcome, state = _held_constant(lambda: search_state(search, table, start))
    space, lagrangian = search.problem.space(), search.method(table.normalised()).lagrangian
    of_minimum = _only_derivative(_minimum(space, lagrangian, state) * jnp.where(state.gap < np.inf, 1, np.nan))
    of_start = _only_derivative(lagrangian.objective(_values(lagrangian, start)) + space.penalty_at(start))
    return outcome._replace(
        x=outcome.x + _only_derivative(_minimiser(space, lagrangian, state)),
        value=outcome.value + of_minimum,
        first_value=outcome.first_value + of_start,
        first_gap=outcome.first_gap + of_start - of_minimum,
        floor=outcome.floor + of_start - of_minimum,
    )


def _held_constant(function: Callable[[], PyTree]) -> PyTree:
    """`function()` with no derivative in anything that it captures. Under `vmap` a CPU makes the calls in turn.

    Side by side they would all wait for the slowest, at every level of their loops.
    """
    traced, shapes = jax.make_jaxpr(function, return_shape=True)()

    def plain(captured: list[Array]) -> list[Array]:
        return jax.core.eval_jaxpr(traced, captured)

    evaluate = jax.custom_batching.sequential_vmap(plain) if usable_devices()[0].platform == "cpu" else plain
    return jax.tree.unflatten(jax.tree.structure(shapes), evaluate(jax.lax.stop_gradient(list(traced.consts))))


def _values(lagrangian: Lagrangian, x: Array) -> list[Array]:
    return [each.tangents(x[None, None]).values[0] for each in lagrangian.functions]


def _steps(space: Space, state: BundleState) -> Array:
    return space.uniform_where_coupled(
        jnp.where(state.metric.units > 0, state.metric.units, 1) ** 2 / state.metric.scale
    )


def _minimum(space: Space, lagrangian: Lagrangian, state: BundleState) -> Array:
    """With the multipliers held fixed, this has the derivative of the minimum, at kinks too (Danskin 1967)."""
    point, normal, total = state.best.point, state.trial.mixture.normal, 0.0
    edge = space.extreme_point(normal)
    if space.is_open.any():
        edge = jnp.where(space.is_open, space.project(point + _steps(space, state) * normal), edge)
    factors = lagrangian.by_block(state.prices.multipliers)
    for function, cuts, factor in zip(lagrangian.functions, state.cuts, factors, strict=True):
        total += jnp.sum(factor * cuts.weights * function.values(cuts.points))
    return total + space.penalty_at(point) - normal @ jnp.where(jnp.isfinite(edge), edge, 0)


def _minimiser(space: Space, lagrangian: Lagrangian, state: BundleState) -> Array:
    """A Newton step on the fixed point of Davis and Yin's (2017) splitting, which has the minimiser's derivative.

    The derivative is NaN where the Hessian does not explain how the gradient turns, as at a kink.
    """
    best, steps, multipliers = state.best, _steps(space, state), state.prices.multipliers
    fixed_point = best.point + steps * state.trial.mixture.normal
    # A stiff quadratic holds the active constraints. Unlike their equations, it does not mind if some are redundant.
    compliance = jnp.square(lagrangian.excesses([each.slopes for each in best.tangents])) @ steps
    is_active = lagrangian.is_equality | (multipliers * compliance > -best.excesses - state.prices.margins)
    weights = nx.divide(_HOLD * is_active, compliance)

    def residual(z: Array) -> Array:
        x = space.project(z)
        found = [each.tangents((x + best.nearby - best.point)[None, None]) for each in lagrangian.functions]
        slopes, excesses = [each.slopes[0] for each in found], lagrangian.excesses([each.values[0] for each in found])
        pushes = multipliers + weights * (excesses - jax.lax.stop_gradient(excesses))
        slope = lagrangian.objective(slopes) + pushes @ lagrangian.excesses(slopes)
        return x - space.shrunk(2 * x - z - steps * (slope + space.l2 * x), steps)

    error, derivative = jax.linearize(residual, fixed_point)
    if space.size > _MOST_DIMENSIONS:
        return np.nan * error
    step = jnp.linalg.solve(jax.lax.stop_gradient(in_batches(derivative, jnp.eye(space.size))).T, error)
    is_smooth = jnp.abs(step @ (error / steps)) <= _NEWTON_FALL * (state.gap + best.rounding)
    is_smooth &= state.gap < np.inf
    return space.project(fixed_point - _only_derivative(step)) * jnp.where(is_smooth, 1, np.nan)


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
