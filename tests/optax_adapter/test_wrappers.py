import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax_adapter.training import ROWS, START, loss, reference, train

import o2bjax as o2b


@pytest.fixture(autouse=True)
def mixed_dtypes():
    """Optax's own wrappers mix counts, flags and floats."""
    with jax.numpy_dtype_promotion("standard"):
        yield


def optimiser(rate=0.1, interpolation=0.9, domain=None):
    return o2b.as_optax(o2b.schedule_free(o2b.learners.OGD(rate, domain), interpolation=interpolation))


def assert_follows(run, expected):
    params, _, average = run
    chex.assert_trees_all_close((params, average), expected, atol=1e-5)


def test_chain():
    run = train(optax.chain(optax.clip(0.5), optimiser()))
    assert_follows(run, reference(0.1, 0.9, direction=lambda t, grad, query: grad.clip(-0.5, 0.5)))


def test_multi_steps_stands_still_between_updates():
    assert_follows(train(optax.MultiSteps(optimiser(), 3), steps=11), reference(0.1, 0.9, ROWS[:9], batch=3))


def test_inject_hyperparams():
    run = train(optax.inject_hyperparams(optimiser)(lambda count: 0.2 / (count + 1), 0.5))
    assert_follows(run, reference(lambda t: 0.2 / t, 0.5))


def test_apply_if_finite_skips_a_bad_gradient():
    run = train(optax.apply_if_finite(optimiser(), 3), rows=np.insert(ROWS, 4, np.nan, axis=0))
    assert_follows(run, reference(0.1, 0.9))


def test_partition_with_two_averages_a_frozen_leaf_and_none_leaves_all_wrapped_again():
    transforms = {
        "w": optax.inject_hyperparams(optimiser)(),
        "b": optimiser(domain=o2b.domains.Box(-9, 9)),
        "frozen": optax.set_to_zero(),
        "unused": optimiser(),
    }
    tx = optax.partition(transforms, {"w": "w", "b": "b", "frozen": "frozen", "absent": None})
    tx = optax.MultiSteps(optax.apply_if_finite(optax.chain(optax.identity(), tx), 1), 2)
    extra = {"frozen": np.float32([7]), "absent": None}
    run = train(tx, START | extra, lambda params, row: loss(params, row) + params["frozen"].sum())
    assert_follows(run, tuple(point | extra for point in reference(0.1, 0.9, batch=2)))


def test_a_later_transformation_moves_params_but_not_the_method():
    params, _, average = train(optax.chain(optimiser(1.0, 0.0), optax.scale(0.0)), np.float32(0), lambda x, _: x)
    assert (params, average) == (0, -5.5)


def test_leaves_frozen_later_in_a_chain_are_refused_and_the_remedy_works():
    params, mask, tx = {"w": jnp.ones(2), "b": jnp.ones(())}, {"w": False, "b": True}, o2b.schedule_free_adamw(0.1)
    with pytest.raises(ValueError, match="selective_transform"):
        o2b.averaged_params(optax.MultiSteps(optax.chain(tx, optax.freeze(mask)), 2).init(params), params)
    for sound in optax.selective_transform(tx, freeze_mask=mask), optax.chain(optax.freeze(mask), tx):
        state, trained, update = sound.init(params), params, jax.jit(sound.update)
        for _ in range(3):
            updates, state = update(trained, state, trained)
            trained = optax.apply_updates(trained, updates)
        average = o2b.averaged_params(state, trained)
        assert average["b"] == 1 and np.all(average["w"] < 1)


def test_minimize_takes_an_optimiser_whose_update_was_replaced():
    tx = o2b.as_optax(o2b.classic(o2b.learners.OGD(1.0)))
    doubled = tx._replace(update=lambda grad, state, params: tx.update(2 * grad, state, params))
    assert o2b.minimize(lambda x, _: x, np.float32(0), None, doubled, steps=2).x == -1
