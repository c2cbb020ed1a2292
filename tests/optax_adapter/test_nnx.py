import chex
import jax
import numpy as np
import optax
import pytest
from optax_adapter.training import INPUTS, TARGETS, mean_of

import o2bjax as o2b

# Flax NNX imports private names of JAX, so it can be unusable for a while after a JAX release.
nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)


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


@pytest.mark.parametrize("lean", [False, True])
def test_muon_trains_an_nnx_model(lean):
    model = Network()
    optimizer = nnx.Optimizer(model, o2b.schedule_free_muon(0.1, warmup_steps=1, lean=lean), wrt=nnx.Param)
    error = lambda model: ((model(INPUTS) - TARGETS) ** 2).mean()
    step = nnx.jit(lambda model, optimizer: optimizer.update(model, nnx.grad(error)(model)))
    for _ in range(100):
        step(model, optimizer)
    nnx.update(model, o2b.averaged_params(optimizer.opt_state, nnx.state(model, nnx.Param)))
    assert error(model) < 0.05
