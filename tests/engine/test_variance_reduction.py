import jax
import numpy as np
import pytest
from engine.test_penalised_runs import KEY, X0, X, Y, best, loss, objective

import o2bjax as o2b
from o2bjax import learners as L
from o2bjax.penalties import L1


def test_it_is_svrg_with_an_anchor_at_the_start_of_each_epoch():
    x, rows = np.zeros(8), np.float64(X).reshape(25, 4, 8)
    for step in range(60):
        if step % 25 == 0:
            anchor, whole = x, X.T @ (X @ x - Y) / 100
        x = x - 0.05 * (rows[step % 25].T @ rows[step % 25] @ (x - anchor) / 4 + whole)
    options = {"steps": 60, "batch_size": 4, "sampling": "sequential", "variance_reduction": True}
    run = o2b.minimize(loss, X0, (X, Y), o2b.classic(L.OGD(0.05)), **options)
    np.testing.assert_allclose(run.state.learner.x, x, atol=1e-5)


@pytest.mark.parametrize("learner", [L.OGD(0.02), pytest.param(L.AdaGrad(0.3), marks=pytest.mark.slow)], ids=repr)
def test_the_gap_falls_linearly_even_under_a_sparse_penalty(learner):
    def gap(epochs, reduces):
        method = o2b.classic(learner, o2b.weights.Suffix(100 * epochs), average_only=True)
        options = {"steps": 100 * epochs, "key": KEY, "penalty": L1(0.2), "variance_reduction": reduces}
        with jax.enable_x64():
            x = o2b.minimize(loss, np.zeros(8), (np.float64(X), np.float64(Y)), method, **options).x
        return objective(x, 0.2) - objective(best(0.2), 0.2)

    gaps = [gap(epochs, True) for epochs in (6, 12, 18)]
    assert gaps[1] < gaps[0] / 20 and gaps[2] < gaps[1] / 20 and gaps[2] < gap(18, False) / 1e4


@pytest.mark.slow
def test_it_can_be_differentiated():
    def final(step_size):
        method = o2b.classic(L.OGD(step_size))
        x = o2b.minimize(loss, X0, (X, Y), method, steps=30, batch_size=10, key=KEY, variance_reduction=True).x
        return jax.vmap(loss, (None, 0))(x, (X, Y)).mean()

    assert float(jax.grad(final)(0.05)) == pytest.approx(float(final(0.051) - final(0.049)) / 0.002, rel=0.01)


def test_data_that_has_no_pass_is_refused():
    with pytest.raises(ValueError, match="must be arrays in memory"):
        o2b.drive(loss, X0, iter([(X, Y)]), o2b.classic(L.OGD(0.05)), variance_reduction=True)
