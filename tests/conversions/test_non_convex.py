import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import o2bjax as o2b
from o2bjax.domains import Ball
from o2bjax.learners import OGD

GRADS = np.append([-1, -0.5, 1], np.random.default_rng(0).normal(size=2097))


@jax.jit
def trace(method, grads):
    """Each round's step and query point, and the answer after it."""

    def step(state, grad):
        after = method.update(state, grad)
        return after, (method.learner.iterate(state.learner), method.query(state), method.average(after))

    return jax.lax.scan(step, method.init(0.0), grads)[1]


def float64_trace(method):
    with jax.enable_x64(True):
        return map(np.asarray, trace(method, GRADS))


def largest_quantile_error(uniforms):
    return np.abs(np.sort(uniforms) - np.linspace(0, 1, len(uniforms))).max()


def test_the_block_form_follows_its_recursion():
    steps, queries, answers = float64_trace(o2b.non_convex(OGD(0.3, Ball(0.5)), block=7))
    expected = np.zeros(len(GRADS))
    for t in range(1, len(GRADS)):
        expected[t] = np.clip(expected[t - 1] - 0.3 * GRADS[t - 1], -0.5, 0.5) if t % 7 else 0
    np.testing.assert_allclose(steps, expected, atol=1e-12)
    moved = expected != 0
    reaches = (queries - (expected.cumsum() - expected))[moved] / expected[moved]
    assert largest_quantile_error(reaches) < 0.04
    assert len(np.unique(reaches.round(6))) > 1500  # fresh numbers after each period
    np.testing.assert_allclose(answers.reshape(-1, 7), queries.reshape(-1, 7).cumsum(1) / np.arange(1, 8), atol=1e-9)


def test_the_exponentiated_form_follows_its_recursion():
    steps, queries, answers = float64_trace(o2b.non_convex(OGD(0.3), discount=0.95, penalty=0.2))
    np.testing.assert_allclose(steps[:4], [0, 0.26887, 0.37540, 0.067576], rtol=1e-4)
    np.testing.assert_allclose(steps[1:], 0.95 * (steps - 0.3 * GRADS)[:-1] / 1.06, atol=1e-12)
    assert largest_quantile_error(1 - np.exp(-np.diff(queries) / steps[1:])) < 0.04
    for t in (1, 5, 1030, 2100):
        assert answers[t - 1] == pytest.approx(np.average(queries[:t], weights=0.95 ** np.arange(t)[::-1]), abs=1e-9)


def test_discounted_gradient_descent_claims_nothing_that_it_inherits():
    learner = o2b.non_convex(OGD(0.1), discount=0.5).learner
    assert not learner.has_regret_bound and not learner.coordinatewise


def test_the_random_output_is_a_uniformly_chosen_finished_block():
    def run(key):
        return trace(o2b.non_convex(OGD(0.3, Ball(0.5)), block=3, output="random", key=key), -jnp.ones(13))

    _, queries, answers = jax.jit(jax.vmap(run))(jax.random.split(jax.random.key(0), 800))
    matches = np.isclose(np.asarray(queries)[:, :12].reshape(-1, 4, 3).mean(-1), answers[:, -1:], atol=1e-5)
    assert np.all(matches.sum(1) == 1)
    np.testing.assert_allclose(matches.mean(0), 0.25, atol=0.05)


def ridges(x, noise):
    return jnp.abs(jnp.sin(x)) + noise * x  # neither convex nor smooth; G² = 1 + σ²


def test_the_block_form_meets_its_bound():
    delta, block, blocks, sigma = 0.05, 400, 100, 0.5
    lipschitz = np.hypot(1, sigma)
    method = o2b.non_convex(OGD(delta / (lipschitz * block**1.5), Ball(delta / block)), block=block)

    def step(state, noise):
        query = method.query(state)
        return method.update(state, jax.grad(ridges)(query, noise)), (query, jax.grad(ridges)(query, 0.0))

    noises = np.random.default_rng(0).choice([-sigma, sigma], block * blocks)
    queries, grads = (np.reshape(part, (blocks, -1)) for part in jax.lax.scan(step, method.init(1.0), noises)[1])
    assert np.abs(queries - queries.mean(1, keepdims=True)).max() <= delta
    assert np.abs(grads.mean(1)).mean() <= np.sin(1) / (delta * blocks) + (lipschitz + sigma) / block**0.5


def test_a_pickled_run_goes_on_with_the_same_bits_and_has_no_certificate():
    method, noises = o2b.non_convex(OGD(1e-4), discount=0.9, key=3), np.array([-0.5, 0.5])
    run = lambda steps, **more: o2b.minimize(ridges, 1.0, noises, method, steps=steps, key=jax.random.key(3), **more)
    whole = run(3000)
    assert abs(whole.x) < 0.05
    assert run(2300, resume=pickle.loads(pickle.dumps(jax.device_get(run(700))))).x == whole.x
    with pytest.raises(ValueError, match="no certificate"):
        run(10, certificate=o2b.certificates.FromRegret(Ball(1.0)))


def test_steps_below_float32_resolution_add_up():
    method = o2b.non_convex(OGD(1.0, Ball(1e-6)), block=1000)
    state = jax.lax.fori_loop(0, 2100, lambda _, state: method.update(state, -1.0), method.init(100.0))
    assert float(method.query(state)) == pytest.approx(100.0021, abs=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either block="),
        ({"block": 5, "discount": 0.9}, "either block="),
        ({"block": 5}, "needs bounded steps"),
        ({"block": 0}, "block must be a whole number"),
        ({"block": 5, "penalty": 0.1}, "penalty applies only"),
        ({"discount": 1.0}, "discount must be between"),
        ({"discount": 0.9, "output": "best"}, "output must be one of"),
        ({"discount": 0.9, "key": 0.5}, "key must be"),
    ],
)
def test_senseless_settings_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        o2b.non_convex(OGD(0.1), **options)
