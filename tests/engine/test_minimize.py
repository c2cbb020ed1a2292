import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import o2bjax as o2b

OGD, LOGISTIC, KEY = o2b.learners.OGD, o2b.losses.Logistic(), jax.random.key(0)
rng = np.random.default_rng(0)
X = (rng.normal(size=(50, 45)) / 7).astype(np.float32)
Y = np.sign(X[:, 0] + 0.1 * rng.normal(size=50)).astype(np.float32)
TABLE = np.tile(X, (4, 1))
X0 = np.zeros(45, np.float32)


def method(size=0.1):
    return o2b.classic(OGD(size, o2b.domains.Ball(2.0)))


def run(size=0.1, data=(X, Y), x0=X0, **options):
    return o2b.minimize(LOGISTIC, x0, data, method(size), **{"steps": 2500, "key": KEY} | options)


def objective(x):
    return LOGISTIC.value(X @ x, Y).mean()


def textbook(size, steps, batch_size=1):
    x, iterates, grads = np.zeros(45), [], []
    for t in range(steps):
        rows = (t * batch_size + np.arange(batch_size)) % len(Y)
        grad = -(Y[rows] / (1 + np.exp(Y[rows] * (X[rows] @ x)))) @ X[rows] / batch_size
        iterates, grads, x = [*iterates, x], [*grads, grad], x - size * grad
        x = x / max(1, np.linalg.norm(x) / 2)
    return np.array(iterates), np.array(grads)


@pytest.mark.parametrize("batch_size", [1, 7, 50])
def test_float64_recursion_with_records_and_regret(batch_size):
    result = run(sampling="sequential", key=None, batch_size=batch_size, record=objective, regret=True)
    iterates, grads = textbook(0.1, 2500, batch_size)
    steps = np.asarray(result.history.steps)
    assert (steps[0], steps[-1], len(set(steps))) == (1, 2500, 16)
    np.testing.assert_allclose(result.x, iterates.mean(axis=0), atol=1e-5)
    np.testing.assert_allclose(result.history.values, [objective(iterates[:t].mean(axis=0)) for t in steps], atol=1e-5)
    assert result.regret.linearised == pytest.approx(
        (iterates * grads).sum() + 2 * np.linalg.norm(grads.sum(0)), rel=1e-4
    )
    assert result.regret.bound == pytest.approx(2**2 / 0.2 + 0.05 * (grads**2).sum(), rel=1e-5)
    assert result.ok


def test_resuming_and_recording_change_nothing():
    whole, part = run(), None
    for steps in (1, 1022, 1, 0, 700, 776):
        part = run(steps=steps, resume=part, key=None if part else KEY)
    chex.assert_trees_all_equal(part, whole)
    recorded = run(record=objective, record_at=[0, 1024, 1500])
    np.testing.assert_array_equal(recorded.x, whole.x)
    assert recorded.history.values[2] == pytest.approx(objective(run(steps=1500).x))


def test_other_numbers_compile_nothing(compilations):
    run()
    other_key = jax.random.key(5)
    compilations.clear()
    run(1, data=(-X, Y), x0=X0 + 1, steps=77, key=other_key)
    run(np.float32(0.3), steps=1e4)
    assert compilations == []


@pytest.mark.slow
def test_memory_is_flat_in_the_number_of_steps():
    def footprint(steps):
        program = jax.jit(lambda key: run(key=key, steps=steps, sampling="shuffle", record=objective).history)
        return program.lower(KEY).compile().memory_analysis().temp_size_in_bytes

    assert footprint(10**9) <= 1.1 * footprint(10**4)


def test_vmap_over_settings_keys_starts_and_data():
    arguments = jnp.array([0.1, 0.3]), jax.random.split(KEY), np.stack([X0, X0 + 0.1]), np.stack([X, -X])
    one = lambda size, key, x0, X: run(size, (X, Y), x0, key=key).x
    np.testing.assert_allclose(jax.jit(jax.vmap(one))(*arguments), list(map(one, *arguments)), atol=1e-5)


def test_grad_matches_differences_of_the_float64_recursion():
    slope = jax.grad(jax.jit(lambda size: objective(run(size, steps=1100, sampling="sequential").x)))(0.1)
    above, below = (objective(textbook(0.1 + h, 1100)[0].mean(axis=0)) for h in (1e-6, -1e-6))
    assert slope == pytest.approx((above - below) / 2e-6, rel=2e-3)


def test_grad_reaches_what_the_loss_captures():
    def answer(target):
        return o2b.minimize(lambda x, _: (x - target) ** 2 / 2, 0.0, None, o2b.classic(OGD(0.5)), steps=3).x

    assert jax.grad(answer)(1.0) == pytest.approx((0 + 0.5 + 0.75) / 3)


def test_a_sampling_function_and_a_pytree():
    sample = lambda key: jnp.array([3.0, -1.0]) + jax.random.normal(key, (2,))
    loss = lambda x, z: (x["a"] - z[0]) ** 2 + (x["b"][0] - z[1]) ** 2
    anytime = o2b.anytime(o2b.learners.StronglyConvexOGD(2.0), o2b.weights.Polynomial(1))
    result = o2b.minimize(
        loss, {"a": 0, "b": (0.0,)}, sample, anytime, steps=3000, key=jax.random.PRNGKey(0), batch_size=4
    )
    np.testing.assert_allclose(jax.tree.leaves(result.x), [3, -1], atol=0.05)


def test_float64_on_request():
    with jax.enable_x64():
        result = run(x0=np.zeros(45), sampling="sequential", steps=1100)
        np.testing.assert_allclose(result.x, textbook(0.1, 1100)[0].mean(axis=0), atol=1e-12)


def test_failures_are_reported():
    assert not run(data=(X, np.where(np.arange(50) == 9, np.nan, Y).astype(np.float32))).ok
    assert not o2b.minimize(o2b.losses.Squared(), X0, (X, Y), o2b.classic(OGD(1e3)), steps=99, key=KEY).ok
    # The box would hide this infinite gradient from the iterate.
    boxed = o2b.classic(OGD(0.1, o2b.domains.Box(0, 1)))
    assert not o2b.minimize(lambda x, _: jnp.sqrt(x), 0.0, None, boxed, steps=3).ok


@pytest.mark.parametrize(
    ("loss", "shape", "batch_size"),
    [
        (lambda x, example: x @ x + x.sum(), 45, 1),
        (lambda x, example: x @ example[0] + (0 * example[1].astype(int)).astype(float), 45, 1),
        (lambda x, example: jnp.square(example[0] @ x - 1).sum(), (45, 3), 8),
        (lambda x, example: x @ example[0], 45, 128),
        (lambda x, example: x @ (example[0] - jnp.asarray(TABLE).mean(axis=0)), 45, 1),
        (lambda x, example: jnp.sort(x * example[0])[-1], 45, 1),
    ],
    ids=["unused example", "unused leaf", "matrix product", "large batch", "captured table", "sort"],
)
def test_steps_that_strain_the_single_kernel(loss, shape, batch_size):
    x0, batch = jnp.ones(shape), np.arange(batch_size) % 50
    result = o2b.minimize(
        loss, x0, (X, Y), o2b.classic(OGD(2.0)), steps=2, sampling="sequential", batch_size=batch_size
    )
    grad = jax.jit(jax.vmap(jax.grad(loss), (None, 0)))(x0, (X[batch], Y[batch])).mean(axis=0)
    np.testing.assert_allclose(result.x, x0 - grad, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"data": (X, Y[:-1])}, r"data\[1\] has 49"),
        ({"data": (X[:0], Y[:0])}, "no rows"),
        ({"data": (scipy.sparse.csr_array(X), Y)}, "sparse"),
        ({"steps": -1}, "steps"),
        ({"steps": 2**31}, "jax_enable_x64"),
        ({"batch_size": 0}, "batch_size"),
        ({"sampling": "random"}, "sampling"),
        ({"key": None}, "key"),
        ({"key": 3}, "key"),
        ({"record": objective, "record_at": [5, 3]}, "record_at"),
    ],
)
def test_bad_arguments_are_named(options, named):
    with pytest.raises((ValueError, TypeError), match=named):
        run(**options)


@pytest.mark.slow
def test_large_arrays_give_the_same_rows_and_derivatives():
    long_x, long_y = np.tile(X[:, :4], (1400, 1)), np.tile(Y, 1400)

    def final(features, labels):
        method = o2b.classic(o2b.learners.AdaGrad(0.1))
        return o2b.minimize(
            o2b.losses.Logistic(), X0[:4], (features, labels), method, steps=50, sampling="sequential"
        ).x.sum()

    (short, of_short), (long, of_long) = (
        jax.value_and_grad(final)(*data) for data in ((X[:, :4], Y), (long_x, long_y))
    )
    np.testing.assert_allclose(long, short, rtol=1e-5)
    np.testing.assert_allclose(of_long[:50], of_short, rtol=1e-3, atol=1e-6)
