import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax_adapter.training import START, reference, train

import o2bjax as o2b
from o2bjax._numerics import sum_all

OPTIMISERS = {"adamw": functools.partial(o2b.schedule_free_adamw, 0.1), "prodigy": o2b.schedule_free_prodigy}
each_optimiser = pytest.mark.parametrize("build", OPTIMISERS.values(), ids=OPTIMISERS)


def beside(tx):
    """Runs `tx` and carries an idle o2bjax optimiser along, so that `train` finds an average."""
    return optax.partition({"all": tx, "none": o2b.as_optax(o2b.classic(o2b.learners.OGD(1)))}, lambda _: "all")


def test_adamw_queries_the_same_points_as_optax():
    settings = {"learning_rate": 0.1, "b1": 0.8, "b2": 0.9, "weight_decay": 0.2}
    ours, theirs = o2b.schedule_free_adamw(**settings), optax.contrib.schedule_free_adamw(**settings)
    with jax.numpy_dtype_promotion("standard"):  # Optax's own optimiser mixes integers and floats.
        expected = train(beside(theirs))[0]
    chex.assert_trees_all_close(train(ours)[0], expected, atol=1e-5)


def test_adamw_with_injected_warmup_masked_decay_and_no_interpolation():
    squares = []

    def direction(t, grad, query):
        squares.append(grad**2)
        root = np.average(squares, axis=0, weights=0.9 ** np.arange(t)[::-1]) ** 0.5
        return grad / root + np.array([0.2, 0.2, 0]) * query

    inject = optax.inject_hyperparams(o2b.schedule_free_adamw)
    params, _, average = train(inject(0.1, 4, b1=0.0, b2=0.9, weight_decay=0.2, mask={"w": True, "b": False}))
    warmed = lambda k: min(k / 4, 1)
    expected = reference(lambda t: 0.1 * warmed(t), 0.0, direction=direction, weight=lambda t: warmed(t - 1) ** 2)
    chex.assert_trees_all_close((params, average), expected, atol=1e-5)


def test_prodigy_is_that_of_optax_inside_the_conversion():
    mask = lambda params: {"w": True, "b": False}
    learner = o2b.from_optax(optax.contrib.prodigy(betas=(0.0, 0.99), weight_decay=0.1, weight_decay_mask=mask))
    theirs = o2b.as_optax(o2b.schedule_free(learner, o2b.weights.Polynomial(4), average_only=True))
    ours = optax.inject_hyperparams(o2b.schedule_free_prodigy, "mask")(b2=0.99, weight_decay=0.1, mask=mask)
    start = jax.tree.map(np.zeros_like, START)  # where Optax's version loses nothing to rounding
    average = train(ours, start, steps=120)[2]
    assert np.abs(average["w"]).max() > 0.01
    chex.assert_trees_all_close(average, train(theirs, start, steps=120)[2], rtol=1e-3)


def test_prodigy_finds_its_step_size_at_any_scale():
    def error(scale):
        distance = lambda x, _: jnp.abs(x - scale * jnp.array([2.0, -1.0])).sum()
        average = train(o2b.schedule_free_prodigy(), scale * jnp.ones(2), distance, steps=2000)[2]
        return distance(average, None) / distance(scale * jnp.ones(2), None)

    assert jax.jit(jax.vmap(error))(np.float32([1e-3, 1, 1e4])).max() < 0.05


@each_optimiser
def test_zero_gradients_leave_the_start(build):
    params, _, average = train(build(), loss=lambda params, _: 0 * params["b"], steps=5)
    chex.assert_trees_all_close(params, average, START, rtol=1e-7)


@each_optimiser
def test_bfloat16_parameters_keep_the_state_of_float32_ones(build):
    fading = np.float32((-1) ** np.arange(5000) / 2 ** (np.arange(5000) // 1000))  # exact in bfloat16
    start = {"narrow": np.ones(1, jnp.bfloat16), "wide": np.ones(1, np.float32)}
    _, state, average = train(build(), start, lambda params, size: size * sum_all(params), fading)
    pairs = [node for node in jax.tree.leaves(state, lambda node: isinstance(node, dict)) if isinstance(node, dict)]
    assert len(pairs) >= 4
    for pair in pairs:
        np.testing.assert_allclose(pair["narrow"], pair["wide"], rtol=1e-3, strict=True)
    np.testing.assert_allclose(np.float32(average["narrow"]), average["wide"], rtol=2**-8)


@pytest.mark.parametrize(
    "setting", [{"learning_rate": -1}, {"warmup_steps": -1}, {"b1": 1.5}, {"b2": 1}, {"eps": 0}, {"weight_decay": -1}]
)
def test_senseless_settings_are_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        o2b.schedule_free_adamw(**setting)
