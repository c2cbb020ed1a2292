"""The loop that accelerators get, run on the CPU and read in the exported programs."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from driver.problem import DATA, GRID, PLAIN, WATCHED, X0, assert_same_bits, length, loss, method
from engine.test_batch_loss import TRAINING
from hypothesis import given
from hypothesis import strategies as st
from jax.interpreters import mlir

import o2bjax as o2b
from o2bjax.engine import _play
from o2bjax.engine.loop import scan


@jax.jit
def visited(start, stop):
    """How often each step was made, and a hash of their order."""
    step = lambda carry, t: (carry[0].at[t].add(1), 31 * carry[1] + t)
    return scan(step, (jnp.zeros(2200, int), 0 * start), start, stop, draw=lambda t: t, loop="accelerator")


@given(st.integers(0, 1100), st.integers(0, 1100))
def test_every_step_is_made_once_and_in_order(start, count):
    times, order = visited(start, start + count)
    expected = 0
    for t in range(start, start + count):
        expected = (31 * expected + t) % 2**32
    assert np.repeat(np.arange(2200), times).tolist() == list(range(start, start + count))
    assert int(order) % 2**32 == expected


RUNS = {"plain": PLAIN, "watched": WATCHED, "network": TRAINING, "reduced": PLAIN | {"variance_reduction": True}}


@pytest.mark.parametrize(
    "name", ["plain", "watched", *(pytest.param(name, marks=pytest.mark.slow) for name in ("network", "reduced"))]
)
def test_it_agrees_with_the_cpus_loop_and_resumes_exactly(name):
    options = RUNS[name] | {"loop": "accelerator"}
    whole = o2b.minimize(**options, steps=1500)
    chex.assert_trees_all_close(whole, o2b.minimize(**RUNS[name], steps=1500), rtol=1e-3, atol=1e-4)
    rest = o2b.minimize(**options, steps=1167, resume=o2b.minimize(**options, steps=333))
    assert_same_bits((rest.x, rest.progress), (whole.x, whole.progress))
    assert_same_bits(o2b.drive(**options, steps=1500), whole)


def test_play_agrees_with_the_cpus_loop(monkeypatch):
    play = lambda: o2b.play(loss, X0, DATA, method().learner, record=length)
    expected = play()
    monkeypatch.setattr(_play, "checked_loop", lambda _: "accelerator")
    chex.assert_trees_all_close(play(), expected, atol=1e-4)


@pytest.mark.parametrize("budget", [1 << 30, pytest.param(100_000, marks=pytest.mark.slow)])
def test_a_sweep_in_groups_agrees_with_the_cpus(budget):
    options = GRID | {"steps": 200, "certificate": None}
    runs = o2b.sweep(**options, loop="accelerator", memory_budget=budget)
    chex.assert_trees_all_close(runs, o2b.sweep(**options), atol=1e-5)


@pytest.mark.parametrize("budget", [{}, {"memory_budget": 1 << 26}], ids=["default", "64 MiB"])
@pytest.mark.slow
def test_a_large_sweep_keeps_its_budget(budget):
    sampler, squares = (lambda key: jax.random.normal(key, (300,))), lambda w, row: (row @ w - row[0]) ** 2
    options = {"steps": 5000, "seeds": 8192, "loop": "accelerator"} | budget
    compiled = jax.jit(lambda x0: o2b.sweep(squares, x0, sampler, method(), **options).x).lower(np.zeros(300)).compile()
    results = 2 * 3 * 8192 * 300 * 4  # Only x is returned, so the states before and after are temporaries too.
    assert compiled.memory_analysis().temp_size_in_bytes < budget.get("memory_budget", 1 << 29) + results


def step_loops(exported):
    """For each innermost loop around the loss's tanh, the operation that gives its bound, and all that it runs."""
    with mlir.make_ir_context():
        module = mlir.ir.Module.parse(exported.mlir_module())
        functions = {each.attributes["sym_name"].value: each.operation for each in module.body}

        def inside(operation):
            if operation.name == "func.call":
                yield from inside(functions[operation.attributes["callee"].value])
            for inner in (each.operation for region in operation.regions for block in region for each in block):
                yield from (inner, *inside(inner))

        def loops(operation):
            whiles = (inner for inner in inside(operation) if inner.name == "stablehlo.while")
            return [loop for loop in whiles if any(inner.name == "stablehlo.tanh" for inner in inside(loop))]

        def bound(loop):
            comparison = list(loop.regions[0].blocks[0])[-1].operands[0].owner
            return getattr(comparison.operands[1].owner, "name", "an argument")

        def is_settled(operation):
            """Before jax 0.12, a choice of platform is left as a case with one branch or with a constant index."""
            if operation.name != "stablehlo.case":
                return False
            return (
                len(operation.regions) == 1 or getattr(operation.operands[0].owner, "name", "") == "stablehlo.constant"
            )

        innermost = [loop for loop in loops(functions["main"]) if not loops(loop)]
        return [(bound(loop), [each.name for each in inside(loop) if not is_settled(each)]) for loop in innermost]


def marked(w, example):
    return jnp.tanh(example[0] @ w)


PROGRAMS = {
    "minimize": lambda x0: o2b.minimize(**PLAIN | {"loss": marked, "x0": x0}, steps=5000, record=length).x,
    "sweep": lambda x0: o2b.sweep(marked, x0, DATA, method(), steps=5000, seeds=4, sampling="shuffle").x,
    "simplex": lambda x0: (
        o2b.minimize(
            marked, x0, DATA, o2b.classic(o2b.learners.OGD(0.1, o2b.domains.Simplex())), steps=5000, key=PLAIN["key"]
        ).x
    ),
    "optimiser": lambda x0: o2b.minimize(marked, x0, DATA, o2b.schedule_free_muon(), steps=5000, key=PLAIN["key"]).x,
    "chain": lambda x0: (
        o2b.minimize(marked, x0, DATA, optax.chain(o2b.schedule_free_prodigy()), steps=5000, key=PLAIN["key"]).x
    ),
    "play": lambda x0: o2b.play(marked, x0, DATA, method().learner).losses,
}


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_exported_step_loop_has_constant_bounds_and_no_branch(name, platform):
    ((bound, body),) = step_loops(jax.export.export(jax.jit(PROGRAMS[name]), platforms=[platform])(X0))
    assert bound == "stablehlo.constant"
    assert not {"stablehlo.while", "stablehlo.case", "stablehlo.if"} & set(body)
    assert body.count("stablehlo.tanh") > 1


def test_an_unknown_loop_is_refused():
    with pytest.raises(ValueError, match="accelerator"):
        o2b.minimize(**PLAIN, steps=1, loop="gpu")
