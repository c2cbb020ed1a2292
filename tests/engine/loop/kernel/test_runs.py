"""Whole runs in the kernel, beside the CPU's loop and beside float64 recursions."""

import functools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from driver.problem import WATCHED, assert_same_bits
from engine.loop.kernel.problems import assert_agree, logistic, table
from learners.catalogue import CATALOGUE

import o2bjax as o2b
from o2bjax import learners as L
from o2bjax.cli import main
from o2bjax.domains import Ball, Box, L1Ball

pytestmark = pytest.mark.usefixtures("gpu")
slow = pytest.mark.slow
SGD = o2b.classic(L.OGD(0.1))


def assert_loops_agree(method, width=37, dtype=np.float32, loss=logistic, x0=None, data=None, **options):
    x0 = np.zeros(width, dtype) if x0 is None else x0
    arguments, options = (loss, x0, data or table(width, dtype), method), {"steps": 30, "seeds": 3} | options
    found = o2b.sweep(*arguments, loop="kernel", **options)
    assert found.ok.all()
    assert_agree(found, o2b.sweep(*arguments, loop="cpu", **options))


@pytest.mark.parametrize(
    ("width", "seeds"), [(13, 19), *(pytest.param(*each, marks=slow) for each in [(1, 67), (1001, 2)])]
)
def test_averaged_descent_is_that_of_a_float64_recursion(width, seeds):
    X, y = table(width)
    rates = np.linspace(0.1, 1, seeds)
    grid = [o2b.classic(L.OGD(rate)) for rate in rates]
    runs = o2b.sweep(logistic, np.zeros(width), (X, y), grid, steps=70, seeds=1, sampling="sequential", loop="kernel")
    w, played = np.zeros((seeds, width)), []
    for row in np.arange(70) % len(X):
        played.append(w)
        w = w + np.outer(rates * y[row] / (1 + np.exp(y[row] * (w @ X[row]))), X[row])
    np.testing.assert_allclose(runs.x[:, 0], np.mean(played, axis=0), atol=1e-5)


FIRST_ORDER = [
    name
    for name in CATALOGUE
    if name.split()[0] not in ("FullMatrixAdaGrad", "OnlineNewtonStep", "PortfolioNewtonStep", "MetaGrad")
]


def with_bias(params, example):
    return logistic(params["weights"], example) + (params["bias"] - example[1]) ** 2 / 4


@slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", FIRST_ORDER)
def test_every_first_order_learner(name):
    width = 5 + 2 * FIRST_ORDER.index(name)
    x0 = {"weights": np.zeros(width, np.float32), "bias": np.float32(0)}
    regret = jax.tree.map(lambda leaf: leaf + np.float32(1 / (width + 1)), x0)
    assert_loops_agree(o2b.classic(CATALOGUE[name]), width, loss=with_bias, x0=x0, regret=regret, seeds=1, steps=20)


METHODS = {
    "anytime": o2b.anytime(L.AdaGradNorm(domain=L1Ball(0.5)), o2b.weights.Polynomial(2)),
    "schedule_free": o2b.schedule_free(o2b.from_optax(optax.adam, learning_rate=0.01)),
    "accelerated": o2b.accelerated(L.OptimisticOGD(domain=Ball(1.0))),
    "linear_decay": o2b.linear_decay(o2b.from_optax(optax.novograd(0.1)), 100),
    "last_iterate": o2b.last_iterate(o2b.from_optax(optax.noisy_sgd(0.1, key=3))),
    "non_convex in blocks": o2b.non_convex(L.OGD(0.1, Ball(0.1)), block=7, output="random"),
    "non_convex": o2b.non_convex(L.OGD(0.1), discount=0.9),
    "schedule_free_adamw": o2b.schedule_free_adamw(0.1),
    "schedule_free_prodigy": o2b.schedule_free_prodigy(),
}


@slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", METHODS)
def test_every_conversion_and_element_wise_optimiser(name):
    with jax.debug_key_reuse(False):  # The checker cannot follow the key in the state of `noisy_sgd`.
        assert_loops_agree(METHODS[name])


class Counting(L.Learner):
    """Its count starts as a Python integer, and becomes a float."""

    def init(self, x0):
        return x0, 1

    def iterate(self, state):
        return state[0]

    def update(self, state, grad, weight=1.0):
        return state[0] - grad / state[1], state[1] + weight


@slow
def test_a_users_own_learner():
    with jax.numpy_dtype_promotion("standard"):
        run = functools.partial(o2b.minimize, logistic, np.zeros(9), table(9), o2b.classic(Counting()), steps=30)
        assert_agree(*(run(sampling="sequential", loop=loop) for loop in ("kernel", "cpu")))


def softmax(params, example):
    return optax.softmax_cross_entropy_with_integer_labels(example[0] @ params[0] + params[1], example[1])


def with_dropout(w, batch, key, seen):
    kept = jax.random.bernoulli(key, 0.8, batch[0].shape)
    values = jax.vmap(logistic, (None, 0))(w, (jnp.where(kept, batch[0], 0), batch[1]))
    return values.mean(), seen + kept.sum(), {"worst": values.max()}


CLASSES = {"loss": softmax, "x0": (np.zeros((37, 3)), np.zeros(3)), "data": (table(37)[0], np.arange(53) % 3)}
OPTIONS = {
    "as many rows as features": {"width": 32, "batch_size": 32, "sampling": "shuffle"},
    "a long batch": {"width": 9, "batch_size": 201, "steps": 5},
    "a full batch": {"batch_size": 53, "sampling": "sequential", "steps": 5},
    "classes": CLASSES,
    "a batch of classes": CLASSES | {"batch_size": 40, "steps": 5},
    "a sampler": {"data": lambda key: (jax.random.normal(key, (37,)), 1.0), "batch_size": 2},
    "a batch loss": {"loss": o2b.BatchLoss(with_dropout, 0), "batch_size": 3},
    "variance reduction": {"variance_reduction": True, "steps": 60},
    "a sparse penalty": {"penalty": o2b.penalties.ElasticNet(0.02, 0.1)},
    "a group penalty": CLASSES | {"penalty": (o2b.penalties.GroupL1(0.01, axis=1), None)},
}


@slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", OPTIONS)
def test_every_way_to_sample_and_to_penalise(name):
    assert_loops_agree(SGD, **OPTIONS[name])


@slow
@pytest.mark.parametrize("width", [3, 777])
def test_float64_with_regret_and_a_certificate(width):
    options = {"regret": True, "certificate": o2b.certificates.LowerModel(), "sampling": "shuffle", "record_at": 2}
    with jax.enable_x64(True):
        assert_loops_agree(o2b.schedule_free(L.AdaGrad(domain=Box(-1, 1))), width, np.float64, seeds=1, **options)


@slow
def test_it_resumes_exactly_and_a_checkpoint_moves_between_the_loops(tmp_path):
    options = WATCHED | {"record_at": [100, 1100], "steps": 1100}
    whole = o2b.minimize(**options, loop="kernel")
    assert_agree(whole, o2b.minimize(**options, loop="cpu"))
    assert_same_bits(o2b.drive(**options, loop="kernel"), whole)
    for loop in "cpu", "kernel", "accelerator":
        stopped = o2b.drive(**options, loop=loop, checkpoint=tmp_path / "run", callbacks=lambda _: True)
    assert stopped.step == 3
    assert_agree(o2b.drive(**options, loop="kernel", checkpoint=tmp_path / "run"), whole)


@slow
def test_a_compensated_sum_keeps_terms_that_a_plain_one_would_lose():
    rows = np.float32([1e4, *[1e-4] * 999])  # In float32, 1e4 + 1e-4 is 1e4.
    still = o2b.last_iterate(L.OGD(1e-30))
    options = {"steps": 1000, "sampling": "sequential", "regret": -1.0, "loop": "kernel"}
    result = o2b.minimize(lambda x, row: x * row, 0.0, rows, still, **options)
    assert result.regret.linearised == pytest.approx(rows.sum(dtype=float), abs=float(np.spacing(rows[0])))


@slow
def test_under_vmap_and_grad():
    def final(rate, start, loop):
        method = o2b.classic(L.OGD(rate))
        return o2b.sweep(logistic, jnp.full(7, start), table(7), method, steps=20, seeds=3, loop=loop).x.sum()

    def both(loop):
        mapped = jax.vmap(jax.vmap(lambda *numbers: final(*numbers, loop), (0, None)), (None, 0))
        return mapped(jnp.array([0.1, 0.3]), jnp.arange(5.0)), jax.grad(final)(0.1, 1.0, loop)

    assert_agree(both("kernel"), both("cpu"))


@slow
def test_a_config_asks_for_the_kernel(tmp_path):
    sample, plain = Path(__file__).parents[3] / "experiments/samples/config-3.toml", tmp_path / "plain.toml"
    plain.write_text(sample.read_text().replace('"kernel"', '"cpu"'))
    summaries = []
    for config in sample, plain:
        assert main(["run", str(config), "--out", str(tmp_path / config.stem)]) == 0
        summaries.append(json.loads((tmp_path / config.stem / "summary.json").read_text()))
    np.testing.assert_allclose(*(summary["methods"][0]["x"] for summary in summaries), atol=1e-5)
    assert main(["run", str(plain), "--out", str(tmp_path / sample.stem)]) == 0  # A folder moves between the loops.
