"""The number of devices is fixed when JAX starts, so the test runs this file in a process of its own."""

import os
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import o2bjax as o2b

START = np.random.default_rng(0).choice(np.float32([-1, 1]), size=(256, 256))  # of norm 256


def check(tx, axis_type, expected):
    def step(params, state):
        updates, state = tx.update(params, state, params)  # the gradient of |params|²/2
        params = optax.apply_updates(params, updates)
        return params, state, o2b.averaged_params(state, params)

    def run(params):
        fresh = state = tx.init(params)
        compiled = jax.jit(step).lower(params, state).compile()
        assert "all-gather" not in compiled.as_text()
        for _ in range(2):
            params, state, average = compiled(params, state)
        return fresh, params, state, average

    sharding = NamedSharding(jax.make_mesh((4,), ("rows",), axis_types=(axis_type,)), PartitionSpec("rows"))
    with jax.set_mesh(sharding.mesh):
        results = run(jax.device_put(START, sharding))
    large = [leaf for leaf in jax.tree.leaves(results) if leaf.ndim]
    assert len(large) >= 6 and all(leaf.sharding.is_equivalent_to(sharding, 2) for leaf in large)
    np.testing.assert_allclose(results[-1], expected, rtol=1e-4)


def check_against_one_device(tx):
    """Every ready-made optimiser takes the same steps on a mesh with explicit axes, and its state is sharded alike."""
    rng = np.random.default_rng(0)
    specs = {
        "kernel": PartitionSpec("rows", "columns"),
        "stack": PartitionSpec(None, "columns"),
        "bias": PartitionSpec("rows"),
    }
    shapes = {"kernel": (8, 16), "stack": (3, 4, 6), "bias": (16,)}
    start = {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}

    def run(params, update):
        state = tx.init(params)
        for _ in range(3):
            updates, state = update(params, state, params)
            params = optax.apply_updates(params, updates)
        return state, o2b.averaged_params(state, params)

    mesh = jax.make_mesh((2, 2), ("rows", "columns"), axis_types=(AxisType.Explicit,) * 2)
    placed = {name: jax.device_put(start[name], NamedSharding(mesh, specs[name])) for name in start}
    expected = run(start, jax.jit(tx.update))[1]
    with jax.set_mesh(mesh):
        state, average = run(placed, jax.jit(tx.update))
    for name, leaf in placed.items():
        np.testing.assert_allclose(average[name], expected[name], atol=1e-5)
        alike = [each for each in jax.tree.leaves(state) if each.shape == leaf.shape]
        assert len(alike) >= 2 and all(each.sharding.is_equivalent_to(leaf.sharding, leaf.ndim) for each in alike)


@pytest.mark.slow
def test_state_keeps_the_sharding_of_the_parameters():
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    process = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


if __name__ == "__main__":
    check(o2b.schedule_free_adamw(0.1), AxisType.Auto, 0.9 * START)
    check(o2b.schedule_free_adamw(0.1, lean=True), AxisType.Explicit, 0.9 * START)
    learner = o2b.learners.OGD(3.0, o2b.domains.Ball(384))  # plays START, then −2 START cut to −1.5 START
    check(o2b.as_optax(o2b.schedule_free(learner)), AxisType.Explicit, -0.25 * START)
    for lean in False, True:
        check_against_one_device(o2b.schedule_free_muon(warmup_steps=0, lean=lean))
    check_against_one_device(o2b.schedule_free_adamw(0.1))
    check_against_one_device(o2b.schedule_free_prodigy(initial_step_size=0.01))
