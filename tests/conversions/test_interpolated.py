import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import o2bjax as o2b
from o2bjax.weights import Polynomial, PolynomialDecay, Suffix, Uniform

OGD = o2b.learners.OGD


@jax.jit
def drive(method, x0, grads):
    def step(state, grad):
        seen = method.learner.iterate(state.learner), method.query(state)
        state = method.update(state, grad)
        return state, (*seen, method.average(state))

    return jax.lax.scan(step, method.init(x0), grads)


@pytest.mark.parametrize(
    ("weights", "expected"),
    [(None, 2.5), (Polynomial(1), 3), (lambda t: t, 3), (Suffix(4), 3.5), (PolynomialDecay(2), 130 / 40)],
)
def test_a_learner_that_plays_1_2_3_4(weights, expected):
    method = o2b.classic(OGD(1.0), weights, average_only=True)
    assert drive(method, 1.0, -jnp.ones(4))[1][2][-1] == pytest.approx(expected)
    assert method.average(method.init(1.0)) == 1


def test_a_schedules_first_value_is_used():
    np.testing.assert_allclose(drive(o2b.classic(OGD(lambda count: 10.0**count)), 0.0, -jnp.ones(3))[1][0], [0, 1, 11])


@given(seed=st.integers(0, 10**6), beta=st.sampled_from([0, 0.3, 0.9, 1]), power=st.sampled_from([0, 0.5, 1, 2]))
def test_float64_recursion(seed, beta, power):
    grads, size = np.random.default_rng(seed).normal(size=(2100, 2)), 0.05 / 2000**power
    method = o2b.schedule_free(OGD(size, o2b.domains.Ball(1.0)), Polynomial(power), beta)
    _, queries, averages = drive(method, jnp.array([0.5, 0.0]), grads)[1]
    x, total, weight, expected = np.array([0.5, 0.0]), 0, 0, []
    for t, grad in enumerate(grads, 1):
        total, weight = total + t**power * x, weight + t**power
        expected.append((beta * total / weight + (1 - beta) * x, total / weight))
        x = x - size * t**power * grad
        x /= max(1, np.linalg.norm(x))
    np.testing.assert_allclose(np.stack([queries, averages], 1), expected, atol=2e-5)


@pytest.mark.parametrize("half", [200_000, 2**24])
def test_a_long_float32_average_does_not_stall(half):
    method = o2b.classic(OGD(1.0))
    step = lambda t, state: method.update(state, jnp.where(t == half - 1, -0.01, 0.0))
    assert method.average(jax.lax.fori_loop(0, 2 * half, step, method.init(1.0))) == pytest.approx(1.005, abs=3e-7)


@pytest.mark.parametrize("weights", [Polynomial(20), PolynomialDecay(20)], ids=repr)
def test_fast_growing_weights_do_not_overflow(weights):
    t = np.arange(1.0, 50_001)
    alphas = t**20 if isinstance(weights, Polynomial) else np.prod(t[:, None] + np.arange(20), axis=1)
    averages = drive(o2b.classic(OGD(1.0), weights, average_only=True), 1.0, -jnp.ones(len(t)))[1][2]
    np.testing.assert_allclose(averages, np.cumsum(alphas * t) / np.cumsum(alphas), rtol=1e-5)


@pytest.mark.parametrize("weights", [Suffix(100), lambda t: t - 1])
def test_zero_total_weight_gives_a_finite_point(weights):
    _, seen = drive(o2b.anytime(OGD(0.5), weights, average_only=True), 3.0, jnp.ones(1))
    np.testing.assert_array_equal(seen, [[3], [3], [2.5]])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_low_precision_stays_out_of_the_bookkeeping(dtype):
    method = o2b.schedule_free(OGD(lambda count: 1e-3 * 0.999**count), Uniform())
    state, (_, queries, averages) = drive(method, jnp.ones((), dtype), jnp.ones(5000, dtype))
    assert state.step == 5000 == state.average.total.value
    assert queries.dtype == averages.dtype == dtype
    assert float(averages[-1]) == pytest.approx((0.999 ** np.arange(5000)).mean(), abs=2e-3)


def test_all_three_points_stay_in_the_domain():
    method = o2b.schedule_free(OGD(0.7, o2b.domains.Ball(1.0)))
    assert np.linalg.norm(drive(method, jnp.array([5.0, 0.0]), jnp.ones((2100, 2)))[1], axis=-1).max() < 1 + 1e-6


def test_parameters_and_a_fresh_state_can_be_donated():
    method, x0 = o2b.schedule_free(OGD(0.5)), jnp.ones(3)
    step = jax.jit(lambda x, state: (x + 1, method.update(state, x)), donate_argnums=(0, 1))
    np.testing.assert_array_equal(step(x0, method.init(x0))[1].learner.x, 0.5)


@pytest.mark.parametrize(("hint", "factor"), [(True, 1.0), (jnp.negative, -1.0)])
def test_hints_reach_an_optimistic_learner_with_the_coming_weight(hint, factor):
    method = o2b.classic(o2b.learners.OptimisticOGD(0.01), o2b.weights.Polynomial(1), hint=hint)
    anchor, guess, played = 0.0, 0.0, []
    for t in range(1, 21):
        played.append(anchor - 0.01 * t * guess)
        anchor, guess = anchor - 0.01 * t * (played[-1] - 1), factor * (played[-1] - 1)
    result = o2b.minimize(lambda x, _: (x - 1) ** 2 / 2, 0.0, None, method, steps=20)
    assert result.x == pytest.approx(np.average(played, weights=range(1, 21)), rel=1e-5)
    with pytest.raises(ValueError, match="OGD ignores them"):
        o2b.classic(o2b.learners.OGD(0.1), hint=hint)


def test_a_large_average_is_recentred_and_differentiated():
    def answer(step_size):
        method = o2b.schedule_free(o2b.learners.OGD(step_size), o2b.weights.Polynomial(2))
        step = lambda state, _: (method.update(state, (method.query(state) - 1) / 1e6), None)
        state = jax.lax.scan(step, method.init(np.zeros(17_000, np.float32)), length=1030)[0]
        return method.average(state)[0], state.average.anchor[0]

    def averages(step_size):
        x, total, weight, means = 0, 0, 0, []
        for t in range(1, 1031):
            total, weight = total + t**2 * x, weight + t**2
            means.append(total / weight)
            x -= step_size * t**2 * (0.9 * means[-1] + 0.1 * x - 1) / 1e6
        return means

    slope = (averages(0.002 + 1e-9)[-1] - averages(0.002 - 1e-9)[-1]) / 2e-9
    expected = averages(0.002)[-1], averages(0.002)[1023], slope
    np.testing.assert_allclose(jax.tree.leaves(jax.value_and_grad(answer, has_aux=True)(0.002)), expected, rtol=1e-4)
