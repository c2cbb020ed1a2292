import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax_adapter.training import ROWS, START, as_params, gradient, loss

import o2bjax as o2b


def test_plays_projected_sgd_with_weight_decay_on_weighted_losses_under_vmap():
    def run(rate):
        tx = optax.chain(optax.add_decayed_weights(0.3), optax.sgd(rate))
        method = o2b.classic(o2b.from_optax(tx, o2b.domains.Box(-1, 1)), o2b.weights.Polynomial(1))
        return o2b.minimize(loss, START, ROWS, method, steps=len(ROWS), sampling="sequential").x

    rates = np.float32([0.01, 0.03])
    averages = jax.jit(jax.vmap(run))(rates)
    for index, rate in enumerate(rates):
        iterates = [np.array([1, -1, 0.5])]
        for t, row in enumerate(ROWS[:-1], 1):
            x = iterates[-1]
            iterates.append(np.clip(x - rate * (t * gradient(x, row[None]) + 0.3 * x), -1, 1))
        for name, expected in as_params(np.average(iterates, axis=0, weights=range(1, len(ROWS) + 1))).items():
            np.testing.assert_allclose(averages[name][index], expected, atol=1e-5)


def test_optimiser_runs_in_float32():
    learner, x0 = o2b.from_optax(optax.adam(1e-3)), jnp.ones(2, jnp.bfloat16)
    state = jax.eval_shape(lambda: learner.update(learner.init(x0), x0))
    assert {leaf.dtype.name for leaf in jax.tree.leaves(state)} == {"float32", "int32"}
    assert not learner.has_regret_bound


@pytest.mark.parametrize("tx", [optax.adam, o2b.learners.OGD(0.1), 0.1])
def test_refuses_what_is_no_optimiser(tx):
    with pytest.raises(TypeError, match="needs an Optax optimiser"):
        o2b.from_optax(tx)


def test_a_factorys_numbers_sweep_in_one_compilation_and_pickle(compilations):
    def runs(rates):
        grid = [o2b.classic(o2b.from_optax(optax.adam, learning_rate=rate, b1=0, nesterov=True)) for rate in rates]
        return o2b.sweep(
            loss, START, ROWS, pickle.loads(pickle.dumps(grid)), steps=12, seeds=1, sampling="sequential"
        ).x

    runs([0.5, 0.2])
    compilations.clear()
    swept = runs([1, 0.03])
    assert not compilations
    built = o2b.classic(o2b.from_optax(optax.adam(0.03, b1=0, nesterov=True)))
    alone = o2b.minimize(loss, START, ROWS, built, steps=12, sampling="sequential").x
    np.testing.assert_allclose(swept["w"][1, 0], alone["w"], rtol=1e-5)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: o2b.from_optax(optax.adam), "learning_rate"),
        (lambda: o2b.from_optax(optax.adam, learning_rate=0.1, beta=0.9), "beta.*b1"),
        (lambda: o2b.from_optax(optax.adam, learning_rate=-0.1), "negative"),
        (lambda: o2b.from_optax(optax.adam(0.1), b1=0.9), "already built"),
    ],
)
def test_a_factory_with_wrong_arguments_is_refused(build, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        build()


def test_a_numpy_integer_is_treated_like_a_python_one():
    assert jax.tree.leaves(o2b.from_optax(optax.sgd, learning_rate=np.int64(2))) == [2.0]
    with pytest.raises(ValueError, match="negative"):
        o2b.from_optax(optax.sgd, learning_rate=np.int64(-1))
