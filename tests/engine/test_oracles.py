"""Oracles, starts for each seed and records of the state, against plain recursions in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from driver.problem import assert_same_bits, stop_after
from hypothesis import given
from hypothesis import strategies as st

import o2bjax as o2b
from o2bjax.domains import Ball
from o2bjax.learners import OGD
from o2bjax.oracles import Clipped, Minibatch, Oracle, TwoPoint

X = np.random.default_rng(0).normal(size=(12, 3)).astype(np.float32)
Y = X @ np.float32([1, -2, 0.5])
X0, METHOD = np.zeros(3, np.float32), o2b.classic(OGD(0.05))


def squared(w, example):
    return (example[0] @ w - example[1]) ** 2 / 2


def normal_start(key):
    return jax.random.normal(key, (3,))


def iterate(state):
    return state.learner.x


class Delayed(Oracle):
    delay: int = o2b.static(default=2)

    def init(self, x0):
        return jnp.zeros((self.delay, *x0.shape))

    def estimate(self, batch, x, key, waiting):
        value, grad = jax.value_and_grad(batch.mean_loss)(x)
        return value, waiting[0], jnp.concatenate([waiting[1:], grad[None]])


@jax.jit
def estimates(oracle, x):
    batch = Minibatch(lambda x: jax.vmap(squared, (None, 0))(x, (X, Y)).mean(), squared, (X, Y), len(X), 0)
    return jax.vmap(lambda key: oracle.estimate(batch, x, oracle.draw(key, x), oracle.init(x))[1])(
        jax.random.split(jax.random.key(0), 4000)
    )


@given(st.integers(0, 10**6))
def test_the_built_in_oracles_have_their_stated_means_and_noise(seed):
    rng = np.random.default_rng(seed)
    x, norm, noise = rng.normal(size=3).astype(np.float32), rng.uniform(0.5, 5), rng.uniform(0.1, 2)
    each = (X @ x - Y)[:, None] * X
    clipped = each * np.minimum(norm / np.linalg.norm(each, axis=1, keepdims=True), 1)
    for oracle, mean in (TwoPoint(0.3), each.mean(axis=0)), (Clipped(norm, noise), clipped.mean(axis=0)):
        found = np.asarray(estimates(oracle, x))
        assert np.all(np.abs(found.mean(axis=0) - mean) <= 4 * found.std(axis=0) / len(found) ** 0.5)
    np.testing.assert_allclose(found.std(axis=0), noise * norm / len(X), rtol=0.05)


def test_an_oracle_with_a_state_follows_its_recursion_and_the_regret_is_of_the_true_gradients():
    best, steps = np.float32([1, -2, 0.5]), 30
    options = {"sampling": "sequential", "record_state": iterate, "record_at": range(steps + 1), "regret": best}
    result = o2b.minimize(squared, X0, (X, Y), METHOD, steps=steps, oracle=Delayed(), **options)
    points, grads = [np.zeros(3)], [np.zeros(3)] * 2
    for t in range(steps):
        grads.append((X[t % 12] @ points[-1] - Y[t % 12]) * X[t % 12])
        points.append(points[-1] - 0.05 * grads[t])
    np.testing.assert_allclose(result.history.states, points, atol=1e-5)
    regrets = [np.sum(np.multiply(each, np.subtract(points[:-1], best))) for each in (grads[2:], grads[:-2])]
    np.testing.assert_allclose([result.regret.linearised, result.regret.bounded], regrets, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("certificate", [o2b.certificates.FromRegret(), o2b.certificates.LowerModel()], ids=repr)
def test_a_certificate_is_true_under_an_oracle_that_misleads(certificate):
    rows, method = np.float32([0, 0, 0, 8]), o2b.classic(OGD(0.05, Ball(3.0)))
    options = {"batch_size": 4, "sampling": "sequential", "oracle": Clipped(0.5), "certificate": certificate}
    result = o2b.minimize(lambda x, row: (x - row) ** 2 / 2, 0.0, rows, method, steps=2000, **options)
    assert result.x == pytest.approx(1 / 6, abs=0.01)  # There the clipped gradients cancel. The minimiser is 2.
    assert (float(result.x) - 2) ** 2 / 2 <= result.certificate.gap < np.inf


@pytest.mark.slow
@pytest.mark.parametrize("oracle", [Clipped(1.0, 0.5), Delayed()], ids=repr)
def test_a_run_with_every_hook_resumes_exactly_and_is_a_sweeps_run(oracle, tmp_path):
    problem, key = (squared, normal_start, (X, Y), METHOD), jax.random.key(3)
    options = {"batch_size": 2, "oracle": oracle, "record_state": iterate, "record_at": [10, 1500]}
    whole = o2b.minimize(*problem, steps=1500, key=key, **options)
    first = o2b.minimize(*problem, steps=700, key=key, **options | {"record_at": [10, 700]})
    assert_same_bits(
        o2b.minimize(*problem, steps=800, resume=first, **options | {"record_at": [9, 800]}).progress, whole.progress
    )

    options |= {"steps": 1500, "checkpoint": tmp_path / "run"}
    assert o2b.drive(*problem, key=key, callbacks=stop_after(1), **options).step < 1500
    assert_same_bits(o2b.drive(*problem, key=key, **options), whole)
    for name, other in ("oracle", None), ("record_state", lambda state: state.step):
        with pytest.raises(o2b.CheckpointError, match=name):
            o2b.drive(*problem, key=key, **options | {name: other})

    runs = o2b.drive(*problem, seeds=[5, 3], **options | {"checkpoint": tmp_path / "sweep"})
    np.testing.assert_allclose(runs.history.states[1], whole.history.states, atol=1e-5)
    assert np.abs(runs.history.states[0, 0] - runs.history.states[1, 0]).max() > 0.1


@pytest.mark.slow
@pytest.mark.parametrize("loop", ["cpu", "accelerator"])
def test_a_list_of_oracles_is_the_first_axis_of_a_sweep(loop):
    oracles, methods = [Clipped(norm, 1.0) for norm in (0.1, 1, 3)], [o2b.classic(OGD(size)) for size in (0.01, 0.1)]
    runs = o2b.sweep(squared, X0, (X, Y), methods, steps=50, seeds=9, oracle=oracles, loop=loop)
    one = o2b.minimize(squared, X0, (X, Y), methods[0], steps=50, key=jax.random.key(4), oracle=oracles[2])
    assert runs.x.shape == (3, 2, 9, 3)
    np.testing.assert_allclose(runs.x[2, 0, 4], one.x, atol=1e-5)


@pytest.mark.slow
def test_two_points_minimise_a_loss_that_has_no_derivative_and_fail_if_the_radius_is_lost():
    def black_box(x, _):
        return jax.pure_callback(lambda x: np.float32(np.sum((x - 1) ** 2)), jax.ShapeDtypeStruct((), np.float32), x)

    assert np.allclose(
        o2b.minimize(black_box, X0, None, o2b.anytime(OGD(0.1)), steps=500, oracle=TwoPoint(0.1)).x, 1, atol=0.05
    )
    assert not o2b.minimize(black_box, X0 + 5, None, o2b.anytime(OGD(0.1)), steps=500, oracle=TwoPoint(1e-9)).ok


@pytest.mark.slow
def test_a_batch_loss_is_clipped_an_example_at_a_time():
    def of_batch(w, batch, key, state):
        return (value := jax.vmap(squared, (None, 0))(w, batch).mean()), state, {"loss": value}

    options = {"steps": 20, "key": jax.random.key(0), "batch_size": 4, "oracle": Clipped(0.5), "record_state": iterate}
    plain, batched = (o2b.minimize(loss, X0, (X, Y), METHOD, **options) for loss in (squared, o2b.BatchLoss(of_batch)))
    np.testing.assert_allclose(batched.history.states, plain.history.states, atol=1e-6)
    assert batched.history.metrics["loss"].shape == (16,)


class Misshapen(Oracle):
    def estimate(self, batch, x, key, state):
        return batch.mean_loss(x), x.sum(), None


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"oracle": TwoPoint}, TypeError, "o2bjax.oracles"),
        ({"oracle": [TwoPoint(1)]}, TypeError, "in a sweep"),
        ({"oracle": TwoPoint(1), "variance_reduction": True}, ValueError, "cannot go with oracle"),
        ({"oracle": Misshapen()}, ValueError, "gradient of Misshapen"),
        ({"record_state": "x"}, TypeError, "function of the method's state"),
        ({"x0": normal_start}, ValueError, "needs one"),
        ({"x0": jnp.zeros(3, jnp.bfloat16), "interval": 0.95}, ValueError, "float32 or wider"),
    ],
)
def test_bad_arguments(options, error, words):
    with pytest.raises(error, match=words):
        o2b.minimize(
            **{"loss": squared, "x0": X0, "data": (X, Y), "method": METHOD, "steps": 1, "sampling": "sequential"}
            | options
        )


@pytest.mark.slow
def test_a_radius_that_is_lost_in_the_loss_fails_and_a_flat_loss_does_not():
    def run(loss, radius):
        return o2b.minimize(loss, X0, None, METHOD, steps=100, oracle=TwoPoint(radius)).ok

    assert not run(lambda x, _: jnp.sum((x - 1) ** 2), 1e-9)
    assert run(lambda x, _: jnp.maximum(jnp.abs(x).sum() - 1, 0), 0.01)


@pytest.mark.slow
def test_an_oracle_notices_which_examples_its_global_picks():
    class OneExample(Oracle):
        def estimate(self, batch, x, key, state):
            return *jax.value_and_grad(batch.loss)(x, jax.tree.map(lambda a: a[chosen[0]], batch.examples)), None

    chosen, answers = [0], []
    for chosen[0] in 0, 1:
        options = {"steps": 3, "batch_size": 2, "sampling": "sequential", "oracle": OneExample()}
        answers.append(o2b.minimize(squared, X0, (X, Y), METHOD, **options).x)
    assert not np.allclose(*answers)
