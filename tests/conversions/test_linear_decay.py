import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import o2bjax as o2b
from o2bjax.learners import OGD
from o2bjax.weights import Polynomial


@jax.jit
def queries_and_averages(method, grads):
    def step(state, grad):
        after = method.update(state, grad)
        return after, (method.query(state), method.average(after))

    return jax.lax.scan(step, method.init(1.0), grads)[1]


@given(
    steps=st.sampled_from([1, 2, 37, 1024, 1025, 2500]), power=st.sampled_from([0, 0.5, 1, 3]), seed=st.integers(0, 9)
)
def test_queries_are_sgd_with_a_decaying_step_and_then_the_average(steps, power, seed):
    grads, weights = np.random.default_rng(seed).normal(size=2600), np.arange(1.0, 2601) ** power
    step_size = 0.1 / weights[steps - 1]
    queries, averages = queries_and_averages(o2b.linear_decay(OGD(step_size), steps, Polynomial(power)), grads)
    moves = -step_size * weights * grads * (1 - weights.cumsum() / weights[:steps].sum())
    np.testing.assert_allclose(queries[:steps], 1 + np.append(0, moves[: steps - 1].cumsum()), atol=1e-4)
    np.testing.assert_allclose(queries[steps - 1 :], averages[steps - 1 :], rtol=1e-5, atol=1e-5)


def distance(x, target):
    return jnp.abs(x - target)


@pytest.mark.parametrize("steps", [10, 300, 5000])
def test_the_last_point_is_under_the_proved_bound(steps):
    targets = np.array([1.0, 2.0, 2.0, 2.0, 4.0])  # r = 2 and G = 1
    runs = o2b.sweep(distance, 0.0, targets, o2b.linear_decay(OGD(2 / steps**0.5), steps), steps=steps, seeds=20)
    assert np.abs(np.asarray(runs.x)[:, None] - targets).mean() - np.abs(2 - targets).mean() <= 2 / steps**0.5


@pytest.mark.parametrize("steps", [0, 2.5])
def test_a_senseless_horizon_is_refused(steps):
    with pytest.raises(ValueError, match="steps must be a whole number"):
        o2b.linear_decay(OGD(0.1), steps)
