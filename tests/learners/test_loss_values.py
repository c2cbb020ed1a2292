"""Learners that take the loss's value, and the portfolio algorithm, against recursions in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.optimize import minimize

import o2bjax as o2b
from o2bjax.learners import Constrained, Polyak, PortfolioNewtonStep

CURVATURES, X0 = np.float32([1, 3, 10]), np.ones(3, np.float32)


def quadratic(x, _=None):
    return CURVATURES @ x**2 / 2


def polyak_iterate(steps, interpolation=0.0, l2=0.0):
    """Under a penalty the query must be the iterate."""
    iterates = [X0.astype(float)]
    for _ in range(steps):
        x = iterates[-1]
        query = interpolation * np.mean(iterates, axis=0) + (1 - interpolation) * x
        grad = (CURVATURES + l2) * query
        iterates.append(x - max(grad @ query / 2 + grad @ (x - query), 0) / (grad @ grad) * grad)
    return iterates[-1]


@pytest.mark.parametrize(
    ("method", "l2"),
    [
        (o2b.schedule_free(Polyak()), 0),
        pytest.param(o2b.classic(Constrained(Polyak(), o2b.domains.Ball(9.0))), 2, marks=pytest.mark.slow),
        pytest.param(
            o2b.last_iterate(o2b.from_optax(optax.polyak_sgd, max_learning_rate=9.0)), 0, marks=pytest.mark.slow
        ),
    ],
)
def test_the_value_is_the_tangents_height_at_the_iterate(method, l2):
    state = o2b.minimize(quadratic, X0, None, method, steps=6, penalty=o2b.penalties.L2(l2) if l2 else None).state
    expected = polyak_iterate(6, getattr(method, "interpolation", 0) or 0, l2)
    np.testing.assert_allclose(method.learner.iterate(state.learner), expected, atol=1e-4)


def test_optax_passes_the_value_on_and_its_absence_is_named():
    tx, params = o2b.as_optax(o2b.classic(Polyak())), jnp.asarray(X0)
    state, update = tx.init(params), jax.jit(tx.update)
    for _ in range(6):
        updates, state = update(CURVATURES * params, state, params, value=quadratic(params))
        params = optax.apply_updates(params, updates)
    np.testing.assert_allclose(params, polyak_iterate(6), atol=1e-4)
    with pytest.raises(TypeError, match="value=loss"):
        update(params, state, params)


@pytest.mark.slow
@pytest.mark.parametrize("delta", [0.125, 2.0])
def test_the_portfolio_algorithm_follows_the_papers_formula(delta):
    relatives = np.exp(0.2 * np.random.default_rng(0).normal(size=(60, 4)))
    A, b, expected = np.eye(4), np.zeros(4), [np.full(4, 1 / 4)]
    for period in relatives[:-1]:
        gradient = period / (period @ expected[-1])
        A, b = A + np.outer(gradient, gradient), b + 2 * gradient
        simplex = {"bounds": [(0, 1)] * 4, "constraints": {"type": "eq", "fun": lambda p: p.sum() - 1}, "tol": 1e-14}
        expected.append(
            minimize(lambda p, A=A, b=b: p @ A @ p / 2 - delta * b @ p, expected[-1], method="SLSQP", **simplex).x
        )
    game = o2b.play(
        lambda p, r: -jnp.log(p @ r),
        jnp.full(4, 1 / 4),
        relatives,
        PortfolioNewtonStep(delta=delta),
        record=lambda p: p,
    )
    np.testing.assert_allclose(game.values, expected, atol=1e-3)
