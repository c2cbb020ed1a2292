import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from optax_adapter.training import ROWS, START, loss, reference, train

import o2bjax as o2b
from o2bjax._numerics import sum_all
from o2bjax.domains import Ball, Box
from o2bjax.learners import OGD, AdaGradNorm
from o2bjax.weights import Polynomial, Suffix

METHODS = {
    "classic": o2b.classic(AdaGradNorm(domain=Ball(4.0)), Polynomial(1)),
    "linear_decay": o2b.linear_decay(o2b.from_optax(optax.adam(0.01)), steps=1100),
    "non_convex": o2b.non_convex(OGD(0.001), discount=0.9),
}


@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
def test_trajectory_is_that_of_minimize(method):
    steps = 1100  # past the first recentring of the average
    result = o2b.minimize(loss, START, ROWS, method, steps=steps, sampling="sequential")
    params, _, average = train(o2b.as_optax(method), steps=steps)
    chex.assert_trees_all_close(average, result.x, atol=1e-5)
    chex.assert_trees_all_close(params, method.query(result.progress.state), atol=1e-5)


@jax.jit
def train_with(rate, interpolation):
    return train(o2b.as_optax(o2b.schedule_free(OGD(rate), interpolation=interpolation)))


@given(st.floats(0.01, 0.3), st.sampled_from([0.0, 0.5, 0.9, 1.0]))
def test_matches_the_recursion_at_any_interpolation(rate, interpolation):
    params, _, average = train_with(rate, interpolation)
    chex.assert_trees_all_close((params, average), reference(rate, interpolation), atol=1e-5)


def test_large_parameters_follow_the_recursion_and_are_differentiable():
    def intercept(rate):
        start = START | {"large": np.ones(20_000, np.float32)}
        return train(o2b.as_optax(o2b.schedule_free(OGD(rate))), start)[2]["b"]

    value, slope = jax.jit(jax.value_and_grad(intercept))(0.1)
    np.testing.assert_allclose(value, reference(0.1, 0.9)[1]["b"], atol=1e-5)
    up, down = (reference(rate, 0.9)[1]["b"] for rate in (0.1 + 1e-6, 0.1 - 1e-6))
    np.testing.assert_allclose(slope, (up - down) / 2e-6, rtol=1e-3)


def test_average_is_finite_while_no_round_has_weight():
    params, _, average = train(o2b.as_optax(o2b.classic(OGD(0.1), Suffix(100), average_only=True)))
    chex.assert_trees_all_close(average, params)
    chex.assert_trees_all_close(average, reference(0.1, 0.0)[0], atol=1e-5)


def test_iterate_query_and_average_stay_in_the_domain_even_from_outside():
    tx = o2b.as_optax(o2b.schedule_free(o2b.from_optax(optax.sgd(0.5), Ball(1.0))))

    def step(carry, _):
        params, state = carry
        updates, state = tx.update(jnp.array([3.0, 4.0]), state, params)
        params = optax.apply_updates(params, updates)
        return (params, state), jnp.stack([state.inner.learner.x, params, o2b.averaged_params(state, params)])

    start = np.float32([30, 0])
    _, points = jax.jit(lambda: jax.lax.scan(step, (start, tx.init(start)), length=300))()
    assert np.linalg.norm(points, axis=-1).max() <= 1 + 2e-6
    np.testing.assert_allclose(points[-1], [[-0.6, -0.8]] * 3, atol=0.01)


def test_low_precision_neither_drifts_nor_leaks_into_the_state():
    """Each step is far below what bfloat16 or float16 resolves at 1."""
    start = {dtype: np.ones(2, jnp.dtype(dtype)) for dtype in ("bfloat16", "float16", "float32")}
    tx = optax.apply_if_finite(o2b.as_optax(o2b.classic(OGD(1e-4))), 1)  # which insists on the gradients' dtypes
    params, state, average = train(tx, start, lambda params, _: sum_all(params), steps=5000)
    chex.assert_trees_all_equal_dtypes(params, average, start)
    assert optax.tree.get(state.inner_state.inner.learner, "step") == 5000
    for dtype in start:
        np.testing.assert_allclose(np.float64([params[dtype], average[dtype]]), [[0.5] * 2, [0.75] * 2], atol=2e-4)


@pytest.mark.parametrize("learner", [OGD(0.1, Box(-5, 5)), o2b.from_optax(optax.contrib.cocob())])
def test_params_and_a_fresh_state_can_be_donated(learner):
    tx = o2b.as_optax(o2b.schedule_free(learner))

    def step(params, state):
        updates, state = tx.update(params, state, params)
        return optax.apply_updates(params, updates), state

    params = jnp.array([3.0, -2.0])
    state = tx.init(params)
    moved, _ = jax.jit(step, donate_argnums=(0, 1))(params, state)
    assert params.is_deleted() and all(leaf.is_deleted() for leaf in jax.tree.leaves(state.inner))
    assert np.all(np.abs(moved) < [3, 2])


def test_state_pickles_and_lets_optax_tell_parameters_from_counters():
    tx = o2b.as_optax(o2b.schedule_free(OGD(lambda count: 0.1, Box())))
    state = jax.jit(tx.init)(START)
    chex.assert_trees_all_equal(pickle.loads(pickle.dumps(state)), state)
    shapes = optax.tree.map_params(tx, lambda leaf, like: leaf.shape == like.shape, state, START)
    assert [leaf for leaf in jax.tree.leaves(shapes) if isinstance(leaf, bool)] == [True] * 8


@pytest.mark.parametrize("tx", [o2b.schedule_free_adamw(), o2b.schedule_free_prodigy()], ids=["adamw", "prodigy"])
def test_lowers_for_accelerators(tx):
    def step(params, state):
        updates, state = tx.update(params, state, params)
        return updates, state, o2b.averaged_params(state, params)

    params = jax.ShapeDtypeStruct((512, 512), jnp.bfloat16)
    exported = jax.export.export(jax.jit(step), platforms=["cuda", "tpu"])(params, jax.eval_shape(tx.init, params))
    assert exported.out_avals[0].dtype == exported.out_avals[-1].dtype == jnp.bfloat16
    assert "callback" not in exported.mlir_module()


def test_mistakes_are_named():
    tx = o2b.as_optax(o2b.classic(OGD(0.1)))
    state = jax.jit(tx.init)(START)
    with pytest.raises(TypeError, match="inside a conversion"):
        o2b.as_optax(OGD(0.1))
    with pytest.raises(ValueError, match="needs the parameters"):
        tx.update(START, state)
    with pytest.raises(ValueError, match="holds no average"):
        o2b.averaged_params(optax.sgd(0.1).init(START), START)
    with pytest.raises(ValueError, match=r"other parameters.*\['w'\]"):
        o2b.averaged_params(state, START | {"w": np.zeros(7)})
    with pytest.raises(ValueError, match="two averages"):
        o2b.averaged_params((state, state), START)


@pytest.mark.parametrize(
    "tx",
    [o2b.schedule_free_adamw(0.1), o2b.as_optax(o2b.linear_decay(o2b.learners.KT(), 9))],
    ids=["compact", "any method"],
)
@pytest.mark.parametrize(
    "wrap", [jax.jit, pytest.param(lambda update: update, marks=pytest.mark.slow)], ids=["jit", "eager"]
)
def test_weights_that_are_loaded_after_init_are_kept(tx, wrap):
    loaded = params = jnp.array([3.0, -4.0])
    state, update = tx.init(jnp.zeros(2)), wrap(tx.update)
    for _ in range(2):
        updates, state = update(jnp.zeros(2), state, params)
        params = optax.apply_updates(params, updates)
    np.testing.assert_allclose([params, o2b.averaged_params(state, params)], [loaded, loaded], rtol=1e-6)
