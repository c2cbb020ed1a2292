"""The bounds equal their published formulas, and turn infinite where those fail."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize

import o2bjax as o2b
from o2bjax import _tally
from o2bjax import learners as L
from o2bjax.domains import Ball, Simplex
from o2bjax.learners._newton import _project_in_norm
from o2bjax.testing._games import _jit

GRADS = [-1.0, -0.5, 1.0]
T, V, TOTAL, U = 3, 2.25, 2.5, 5.0


def play(learner, grads, comparator):
    """The iterates and the bound, one eager step at a time."""
    x0, iterates, tally = jnp.zeros(1), [], None
    state = learner.init(x0)
    for g in grads:
        terms = learner.bound_terms(state, jnp.full(1, g), 1.0, x0)
        tally = _tally.add(tally or _tally.empty(terms), terms)
        state = learner.update(state, jnp.full(1, g))
        iterates.append(learner.iterate(state)[0])
    return np.array(iterates), float(learner.regret_bound(state, _tally.totals(tally), x0, jnp.full(1, comparator)))


LOG = np.log(1.06 * U * (1 + 4 * V) ** 1.11 * TOTAL)
KT_BOUND = 1 + U * np.sqrt(2 * T * np.log(1 + np.e * U * T))
Q = 1 + V


@pytest.mark.parametrize(
    ("learner", "expected"),
    [
        (L.KT(), KT_BOUND),
        (L.COCOB(), 1 + U * np.sqrt((TOTAL + 2) * np.log(1 + (TOTAL + 2) ** 2 * U**2))),
        (L.ONSBetting(), 1 + U * (2 * np.sqrt(V * LOG) + 4 * LOG)),
        (L.FreeGrad(), 1 + max(2 * U * np.sqrt(Q * np.log(2 * U * Q)), 4 * U * np.log(4 * U * Q**0.5))),
        (L.ScInOL2(), 1 + 2 * U * Q**0.5 * (np.log(3 * U * Q**1.5) - 1)),
        (L.ScaleFreeFTRL(), (U**2 / 2 + 2.75) * V**0.5 + 3.5 * (T - 1) ** 0.5),
        (L.FTRL(0.1), U**2 / 0.2 + 0.05 * V),
        (L.OptimisticOGD(0.1), U**2 / 0.2 + 0.05 * V),
        (L.Sum(L.KT(), L.FTRL(0.1)), KT_BOUND + 0.05 * V),
        (L.FTRL(lambda count: count + 1.0), np.inf),
    ],
)
def test_bound_equals_its_formula(learner, expected):
    assert play(learner, GRADS, U)[1] == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
@given(st.lists(st.floats(-1, 1, width=32), min_size=1, max_size=4), st.floats(1e-6, 1e6))
def test_scinol_predictions_ignore_the_scale_of_a_feature(grads, factor):
    iterates, bound = play(L.ScInOL2(), grads, U)
    scaled_iterates, scaled_bound = play(L.ScInOL2(factor), [factor * g for g in grads], U / factor)
    np.testing.assert_allclose(factor * scaled_iterates, iterates, rtol=1e-4, atol=1e-6)
    assert scaled_bound == pytest.approx(bound, rel=1e-4)


def test_scinol_takes_one_maximum_a_column_and_an_empty_one():
    learner = L.ScInOL2({"w": np.array([1.0, 100.0, 0.0])})
    state = learner.update(learner.init({"w": jnp.zeros(3)}), {"w": jnp.array([-1.0, -100.0, 0.0])})
    np.testing.assert_allclose(learner.iterate(state)["w"], [0.25, 0.0025, 0], rtol=1e-5)


def test_dog_keeps_steps_that_are_too_small_for_the_start():
    learner = L.DoG(initial_distance=1e-6)
    state = learner.init(jnp.full(1, 1000.0))
    for _ in range(30):
        state = learner.update(state, jnp.ones(1))
    assert learner.iterate(state)[0] < 1000 - 1e-3


@pytest.mark.parametrize(
    ("domain", "limits"),
    [
        (Ball(), {"constraints": {"type": "ineq", "fun": lambda x: 1 - x @ x}}),
        (Simplex(), {"constraints": {"type": "eq", "fun": lambda x: x.sum() - 1}, "bounds": [(0, 1)] * 5}),
    ],
)
def test_newton_projection_agrees_with_scipy(domain, limits):
    rng, project = np.random.default_rng(0), _jit(lambda *problem: _project_in_norm(domain.project, *problem))
    for _ in range(5):
        factor = np.linalg.qr(rng.normal(size=(5, 5)))[0] * np.logspace(-0.75, 0.75, 5)
        target, metric = rng.normal(size=5), np.linalg.inv(factor @ factor.T)
        distance = lambda x, target=target, metric=metric: (x - target) @ metric @ (x - target)
        nearest = minimize(distance, np.full(5, 0.2), method="SLSQP", tol=1e-12, **limits).x
        np.testing.assert_allclose(project(factor, target)[0], nearest, atol=1e-4)


@pytest.mark.slow
def test_newton_has_logarithmic_regret_on_a_portfolio():
    prices = np.tile(np.float32([[1, 2, 0.9], [1, 0.5, 0.9]]), (1000, 1))
    loss = lambda x, row: -jnp.log(x @ row)
    learner = L.OnlineNewtonStep(domain=Simplex(), gradient_bound=2.0)
    game = o2b.play(loss, jnp.zeros(3), prices, learner, comparator=jnp.array([0.5, 0.5, 0]))
    assert game.ok
    assert np.all(game.regret <= game.bounded + 1e-3)
    assert np.all(game.bounded <= game.bound)
    # A gradient's squared norm is at most 8.24, that of (1, 0.5, 0.9)/0.5. With D = √2, 1/γ = 2GD and ε = 1/(γD)² = 16.
    gamma, rounds = 1 / (4 * 2**0.5), np.arange(1, 2001)
    assert np.all(game.bound <= 8 * gamma / 6 + 3 / (2 * gamma) * np.log(1 + 8.24 * rounds / (3 * 16)))
