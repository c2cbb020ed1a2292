import chex
import equinox as eqx
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx, serialization
from optax_adapter.training import ROWS, START, loss

import o2bjax as o2b

INPUTS, TARGETS = ROWS[:, :2], ROWS[:, :1] - 2 * ROWS[:, 1:2]


def mean_of(trees):
    return jax.tree.map(lambda *leaves: np.mean(leaves, axis=0), *trees)


def numpy_normal(key, shape, dtype):
    """Saves compiling a random generator."""
    return np.random.default_rng(0).normal(size=shape).astype(dtype)


class Network(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.body = nnx.Linear(2, 4, kernel_init=numpy_normal, rngs=rngs)
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.head = nnx.Linear(4, 1, kernel_init=numpy_normal, rngs=rngs)

    def __call__(self, x):
        return self.head(self.norm(self.body(x)))


def test_nnx_model_with_a_frozen_layer():
    def labels(params):
        return jax.tree.map_with_path(lambda path, _: path[0].key, params)

    transforms = {
        "body": optax.set_to_zero(),
        "norm": o2b.as_optax(o2b.classic(o2b.learners.COCOBBackprop())),  # which keeps a tuple for each leaf
        "head": o2b.as_optax(o2b.classic(o2b.from_optax(optax.adam(0.1)))),
    }
    model = Network()
    optimizer = nnx.Optimizer(model, optax.partition(transforms, labels), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        value, grads = nnx.value_and_grad(lambda model: ((model(INPUTS) - TARGETS) ** 2).mean())(model)
        optimizer.update(model, grads)
        return value

    iterates, values = [], []
    for _ in range(20):
        iterates.append(jax.tree.map(np.array, nnx.state(model, nnx.Param)))
        values.append(step(model, optimizer))
    assert values[-1] < values[0] / 2

    before = jax.tree.map(np.array, nnx.state((model, optimizer)))
    average = o2b.averaged_params(optimizer.opt_state, nnx.state(model, nnx.Param))
    chex.assert_trees_all_close(average, mean_of(iterates), atol=1e-5)
    chex.assert_trees_all_equal(average["body"], iterates[0]["body"])
    evaluated = nnx.clone(model)
    nnx.update(evaluated, average)
    chex.assert_trees_all_equal(nnx.state(evaluated, nnx.Param), average)
    chex.assert_trees_all_equal(nnx.state((model, optimizer)), before)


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


def test_checkpoints_resume_exactly(tmp_path):
    def build():
        bounded = o2b.as_optax(o2b.schedule_free(o2b.learners.OGD(0.1, o2b.domains.Ball())))
        return optax.partition({"w": o2b.schedule_free_adamw(0.1, 5), "b": bounded}, {"w": "w", "b": "b"})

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
