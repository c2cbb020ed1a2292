import os
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from learners import long_run
from learners.catalogue import QUICK

import o2bjax as o2b
from o2bjax import learners as L
from o2bjax.testing._games import _jit

METHODS = {name: o2b.classic(learner) for name, learner in QUICK.items()}
NOISE = np.random.default_rng(0).uniform(-0.4, 0.6, (long_run.ROWS, 2)).astype(np.float32)
START = np.float32([3, -2])


@_jit
def begin(methods, x0):
    return {name: method.init(x0) for name, method in methods.items()}


def run(grads, count=long_run.ROWS, x0=START, **changed):
    methods = METHODS | {name: o2b.classic(learner) for name, learner in changed.items()}
    return jax.device_get(long_run.advance(methods, begin(methods, x0), np.float32(grads), count))


@pytest.fixture(scope="module")
def straight():
    return run(NOISE)


@pytest.mark.slow
def test_the_start_is_not_forgotten():
    _, iterates, averages = run(0 * NOISE, 5)
    for name, learner in QUICK.items():
        wanted = learner.feasible_set.project(START)
        np.testing.assert_allclose([iterates[name], averages[name]], [wanted, wanted], atol=1e-6, err_msg=name)


@pytest.mark.slow
def test_resuming_in_a_new_process_gives_the_same_bits(straight, tmp_path):
    path = tmp_path / "saved.pickle"
    path.write_bytes(pickle.dumps((METHODS, run(NOISE, 100)[0], NOISE, 100)))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])}
    subprocess.run([sys.executable, "-m", "learners.long_run", path], check=True, env=environment)
    jax.tree.map(np.testing.assert_array_equal, pickle.loads(path.read_bytes()), straight)


@pytest.mark.slow
def test_a_constant_gradient_overflows_nothing():
    states, iterates, averages = run(0 * NOISE + [0.6, -0.8], 100_000)
    for path, leaf in jax.tree.leaves_with_path((states, iterates, averages)):
        assert np.isfinite(leaf).all(), jax.tree_util.keystr(path)
    assert all(state.learner.step == 100_000 for state in states.values())
    np.testing.assert_allclose(averages["KT"], [-0.6e12, 0.8e12], rtol=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("factor", [2.0**-70, 2.0**70])
def test_scale_free_learners_ignore_the_scale_of_the_gradients(straight, factor):
    _, iterates, _ = run(factor * NOISE)
    scale_free = "AdaGrad", "ScaleFreeFTRL", "DiscountedFTRL", "AdaHedge", "DoG", "DoWG", "Constrained"
    for name in (name for name in QUICK if name.startswith(scale_free)):
        np.testing.assert_allclose(iterates[name], straight[1][name], rtol=1e-5, err_msg=name)


@pytest.mark.slow
def test_a_gradient_above_the_bound_is_clipped():
    """The bound is first tested after 64 rounds."""
    _, at_bound, _ = run(NOISE / np.linalg.norm(NOISE, axis=1, keepdims=True), 64)
    _, above, _ = run(1e25 * NOISE, 64)
    for name in "KT", "FreeGrad":
        np.testing.assert_allclose(above[name], at_bound[name], rtol=1e-3)
    _, at_bound, _ = run(np.sign(NOISE), 64)
    for name in "COCOB", "ONSBetting", "ScInOL2":
        np.testing.assert_allclose(above[name], at_bound[name], rtol=1e-3)


def test_a_capped_bettor_comes_back():
    """The wealth goes on past the cap, so a long streak and its reversal leave no trace of the cap."""
    streak = np.repeat([[1, 0], [-1, 0]], [80, 120], axis=0)
    capped, free = (run(streak, KT=o2b.learners.KT(max_wealth=cap))[1]["KT"] for cap in (100.0, 1e30))
    assert capped[0] > START[0] + 0.1
    np.testing.assert_array_equal(capped, free)


@pytest.mark.slow
def test_cocob_backprop_agrees_with_optax(straight):
    optimiser = optax.contrib.cocob()

    def step(carry, grad):
        update, state = optimiser.update(grad, carry[1], carry[0])
        return (carry[0] + update, state), None

    (x, _), _ = jax.lax.scan(step, (START, optimiser.init(START)), NOISE)
    np.testing.assert_allclose(straight[1]["COCOBBackprop"], x, rtol=1e-4)


@pytest.mark.slow
def test_vector_bettors_follow_their_float64_recursions(straight):
    total, wealth, squares = np.zeros(2), 1.0, 1.0
    for t, g in enumerate(NOISE.astype(float), start=1):
        wealth += g @ total * wealth / t
        total, squares = total + g, squares + g @ g
    np.testing.assert_allclose(straight[1]["KT"], START - total * wealth / (len(NOISE) + 1), rtol=1e-4)
    s = np.linalg.norm(total)
    size = (2 * squares + s) / (2 * (squares + s) ** 2 * squares**0.5) * np.exp(s * s / (2 * squares + 2 * s))
    np.testing.assert_allclose(straight[1]["FreeGrad"], START - total * size, rtol=1e-4)


def test_exponential_weights_honour_the_start():
    prior, grads = np.float32([0.9, 0.1]), NOISE[:20].astype(float)
    _, iterates, _ = run(NOISE, len(grads), prior)

    def posterior(size, total):
        masses = prior * np.exp(-size * (total - total.min()))
        return masses / masses.sum()

    np.testing.assert_allclose(iterates["ExponentiatedGradient"], posterior(21**-0.5, grads.sum(0)), rtol=1e-5)
    gap = prior @ grads[0] - grads[0].min()
    for t in range(1, len(grads)):
        size = np.log(10) / gap
        x = posterior(size, grads[:t].sum(0))
        gap += x @ grads[t] + np.log(x @ np.exp(-size * grads[t])) / size
    np.testing.assert_allclose(iterates["AdaHedge"], posterior(np.log(10) / gap, grads.sum(0)), rtol=1e-4)


def test_an_expert_that_starts_at_zero_can_still_win():
    _, iterates, _ = run(0 * NOISE + [1, 0], 5000, np.float32([1, 0]))
    assert iterates["AdaHedge"][1] > 0.99
    assert iterates["ExponentiatedGradient"][1] > 0.99


def test_proximal_finds_exact_zeros():
    _, iterates, _ = run(0 * NOISE + [0.05, 0.5], 5000, 0 * START)
    assert iterates["FTRLProximal"][0] == 0
    assert iterates["FTRLProximal"][1] == pytest.approx((0.1 - 0.5) / 0.2, rel=0.01)


@pytest.mark.parametrize(
    "bettor",
    [L.KT, *(pytest.param(each, marks=pytest.mark.slow) for each in (L.FreeGrad, L.COCOB, L.ONSBetting, L.ScInOL2))],
)
def test_a_bettor_with_too_small_a_gradient_bound_finds_the_mean_and_not_the_median(bettor):
    rows = np.float32([0, 0, 0, 20])
    options = {"steps": 200_000, "key": jax.random.key(0), "regret": 5.0}
    result = o2b.minimize(lambda x, row: (x - row) ** 2, 0.0, rows, o2b.classic(bettor()), **options)
    assert abs(result.x - rows.mean()) < abs(result.x - np.median(rows)) / 4
    assert result.regret.linearised <= result.regret.bound < np.inf
