"""Gives a finished search its rules for `vmap` and `grad`. Nothing is differentiated through the loop."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from o2bjax._settings import PyTree
from o2bjax.engine.loop import usable_devices
from o2bjax.solver._results import SearchResult
from o2bjax.solver._run import Search, result_of, search_state
from o2bjax.solver.bundle import BundleState
from o2bjax.solver.problem import Problem, Table, in_batches
from o2bjax.tracing import jit_by_code

_MOST_DIMENSIONS = 4096  # The derivative of the answer factorises a matrix of this size.
_NEWTON_FALL = 10  # If Newton's step promises more than this many gaps, the Hessian does not describe the loss.


@jit_by_code
def run_transformed(search: Search, table: Table, start: Array) -> SearchResult:
    """`run`, with derivatives from the conditions of optimality."""
    state = _held_constant(lambda: search_state(search, table, start))
    outcome, problem, table = jax.lax.stop_gradient(result_of(state, search)), search.problem, table.normalised()
    of_minimum = _only_derivative(_lagrangian(problem, table, state) * jnp.where(state.gap < np.inf, 1, np.nan))
    of_start = _only_derivative(_mean_loss(problem, table, start) + problem.space().penalty_at(start))
    return outcome._replace(
        x=outcome.x + _only_derivative(_minimiser(problem, table, state)),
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


def _mean_loss(problem: Problem, table: Table, x: Array) -> Array:
    return table.tangents(problem.loss, x[None, None]).values.sum()


def _lagrangian(problem: Problem, table: Table, state: BundleState) -> Array:
    """With the multipliers held fixed, this has the derivative of the minimum, at kinks too (Danskin 1967)."""
    space, cuts, normal = problem.space(), state.cuts, state.trial.mixture.normal
    edge = space.extreme_point(normal)
    of_losses = jnp.sum(cuts.weights * table.tangents(problem.loss, cuts.points).values)
    return of_losses + space.penalty_at(state.best.point) - normal @ jnp.where(jnp.isfinite(edge), edge, 0)


def _minimiser(problem: Problem, table: Table, state: BundleState) -> Array:
    """A Newton step on the fixed point of Davis and Yin's (2017) splitting, which has the minimiser's derivative.

    The derivative is NaN where the Hessian does not explain how the gradient turns, as at a kink.
    """
    space, best, metric = problem.space(), state.best, state.metric
    steps = space.uniform_where_coupled(jnp.where(metric.units > 0, metric.units, 1) ** 2 / metric.scale)
    fixed_point = best.point + steps * state.trial.mixture.normal

    def residual(z: Array) -> Array:
        x = space.project(z)
        slope = table.tangents(problem.loss, (x + best.nearby - best.point)[None, None]).slopes[0, 0]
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
