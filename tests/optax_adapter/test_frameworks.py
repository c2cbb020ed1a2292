import chex
import equinox as eqx
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization
from optax_adapter.training import INPUTS, ROWS, START, TARGETS, loss, mean_of

import o2bjax as o2b


def test_equinox_model_passed_whole():
    model = eqx.filter_jit(eqx.nn.MLP)(2, 1, 4, 1, key=jax.random.key(0))
    tx = o2b.schedule_free_adamw(0.1, b1=0.0, weight_decay=0.01, mask=lambda p: jax.tree.map(lambda x: x.ndim > 1, p))

    @eqx.filter_jit
    def step(model, state):
        value, grads = eqx.filter_value_and_grad(lambda model: ((jax.vmap(model)(INPUTS) - TARGETS) ** 2).mean())(model)
        updates, state = tx.update(grads, state, model)
        return eqx.apply_updates(model, updates), state, value

    state, iterates, values = jax.jit(tx.init)(eqx.filter(model, eqx.is_inexact_array)), [], []
    for _ in range(20):
        iterates.append(eqx.filter(model, eqx.is_array))
        model, state, value = step(model, state)
        values.append(value)
    assert values[-1] < values[0] / 2

    average = eqx.filter_jit(o2b.averaged_params)(state, model)
    assert average.activation is model.activation
    chex.assert_trees_all_close(eqx.filter(average, eqx.is_array), mean_of(iterates[1:]), atol=1e-5)


def test_muon_trains_an_equinox_model():
    model, tx = eqx.filter_jit(eqx.nn.MLP)(2, 1, 4, 2, key=jax.random.key(0)), o2b.schedule_free_muon(0.05, lean=True)
    error = lambda model: ((jax.vmap(model)(INPUTS) - TARGETS) ** 2).mean()

    @eqx.filter_jit
    def step(model, state):
        updates, state = tx.update(eqx.filter_grad(error)(model), state, model)
        return eqx.apply_updates(model, updates), state

    state = jax.jit(tx.init)(eqx.filter(model, eqx.is_inexact_array))
    for _ in range(200):
        model, state = step(model, state)
    assert error(o2b.averaged_params(state, model)) < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("optimiser", [o2b.schedule_free_muon, o2b.schedule_free_prodigy])
def test_equinox_with_accumulated_gradients_takes_the_steps_of_the_whole_batch(optimiser):
    def trained(tx, batches):
        @eqx.filter_jit
        def step(model, state, inputs, targets):
            grads = eqx.filter_grad(lambda model: ((jax.vmap(model)(inputs) - targets) ** 2).mean())(model)
            updates, state = tx.update(grads, state, eqx.filter(model, eqx.is_inexact_array))
            return eqx.apply_updates(model, updates), state

        model = eqx.filter_jit(eqx.nn.MLP)(2, 1, 4, 2, key=jax.random.key(0))
        state = tx.init(eqx.filter(model, eqx.is_inexact_array))
        for rows in batches * 30:
            model, state = step(model, state, INPUTS[rows], TARGETS[rows])
        return eqx.filter(o2b.averaged_params(state, model), eqx.is_array)

    with jax.numpy_dtype_promotion("standard"):  # Optax's wrapper multiplies floats by a flag.
        halves = trained(optax.MultiSteps(optimiser(), 2), [slice(0, 4), slice(4, 8)])
    chex.assert_trees_all_close(halves, trained(optimiser(), [slice(0, 8)]), atol=1e-4)


@pytest.mark.parametrize(
    "first", [o2b.schedule_free_adamw(0.1, 5), o2b.schedule_free_muon(lean=True)], ids=["adamw", "muon"]
)
def test_checkpoints_resume_exactly(tmp_path, first):
    def build():
        bounded = o2b.as_optax(o2b.schedule_free(o2b.learners.OGD(0.1, o2b.domains.Ball())))
        return optax.partition({"w": first, "b": bounded}, {"w": "w", "b": "b"})

    tx = build()

    @jax.jit
    def hundred_steps(saved):
        def step(saved, row):
            updates, state = tx.update(jax.grad(loss)(saved["params"], row), saved["state"], saved["params"])
            return {"params": optax.apply_updates(saved["params"], updates), "state": state}, None

        return jax.lax.scan(step, saved, np.resize(ROWS, (100, 3)))[0]

    fresh = jax.jit(lambda params: {"params": params, "state": build().init(params)})(START)
    halfway = hundred_steps(fresh)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", halfway)
        checkpointer.wait_until_finished()
        from_orbax = checkpointer.restore(tmp_path / "run", fresh)
    from_flax = serialization.from_bytes(fresh, serialization.to_bytes(halfway))
    chex.assert_trees_all_equal(hundred_steps(halfway), hundred_steps(from_orbax), hundred_steps(from_flax))
    assert o2b.averaged_params(from_orbax["state"], from_orbax["params"])["b"] != START["b"]
