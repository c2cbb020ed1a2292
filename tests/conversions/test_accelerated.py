import jax
import jax.numpy as jnp
import numpy as np
import pytest

import o2bjax as o2b
from o2bjax.learners import OGD, OptimisticFTRL, OptimisticOGD

CURVATURES = np.geomspace(1e-3, 1, 8)  # so L = 1
MINIMISER = np.linspace(-1, 1, 8)


def loss(x, noise):
    return jnp.sum(CURVATURES * (x - MINIMISER) ** 2) / 2 + noise @ x


def gap(x):
    return np.sum(CURVATURES * (np.asarray(x, np.float64) - MINIMISER) ** 2, axis=-1) / 2


def recursion(noises, step_size, hint_weight):
    anchor, average, grad = np.zeros((3, 8))
    for t, noise in enumerate(noises, 1):
        average = average + 2 / (t + 1) * (anchor - step_size * hint_weight(t) * grad - average)
        grad = CURVATURES * (average - MINIMISER) + noise
        anchor = anchor - step_size * t * grad
    return average


@pytest.mark.parametrize("learner", [OptimisticOGD, OptimisticFTRL])
def test_it_follows_the_recursion_and_no_other_hint_does(learner):
    noises, method = np.random.default_rng(0).normal(size=(12, 8)), o2b.accelerated(learner(0.1))
    state, update = (
        method.init(jnp.zeros(8)),
        jax.jit(lambda s, n: method.update(s, jax.grad(loss)(method.query(s), n))),
    )
    for noise in noises:
        state = update(state, noise)
    distance = lambda hint_weight: np.abs(method.average(state) - recursion(noises, 0.1, hint_weight)).max()
    assert distance(lambda t: t) < 1e-5
    assert min(distance(lambda t: 0), distance(lambda t: t - 1)) > 1e-2


@pytest.mark.parametrize("sigma", [0.0, 0.3])
@pytest.mark.parametrize("steps", [10, 100, 1500])
def test_the_gap_is_under_the_proved_bound(sigma, steps):
    radius, first_grad = np.linalg.norm(MINIMISER), np.linalg.norm(CURVATURES * MINIMISER)
    noises = np.concatenate([np.eye(8), -np.eye(8)]) * sigma
    step_size = min(1 / 8, radius / (2 * sigma * np.linalg.norm(np.arange(steps + 1.0)) + 1e-30))
    method = o2b.accelerated(OptimisticOGD(step_size))
    runs = o2b.sweep(loss, np.zeros(8), noises, method, steps=steps, seeds=8, regret=MINIMISER)
    bound = (8 * radius**2 + first_grad**2 / 8) / (steps * (steps + 1)) + 2.31 * radius * sigma / steps**0.5
    assert gap(runs.x).mean() <= bound
    assert np.all(runs.regret.linearised <= runs.regret.bound * (1 + 1e-4))


def test_a_learner_that_ignores_hints_is_refused():
    with pytest.raises(ValueError, match="OGD ignores them"):
        o2b.accelerated(OGD(0.1))
