import jax.numpy as jnp
import numpy as np
from driver.problem import PLAIN, X, Y

import o2bjax as o2b


def test_it_is_proximal_gradient_descent_and_its_regret_is_that_of_classic():
    options = PLAIN | {"steps": 60, "sampling": "sequential", "penalty": o2b.penalties.L1(0.05), "regret": np.ones(5)}
    last, averaged = (
        o2b.minimize(**options | {"method": each(o2b.learners.OGD(0.2))}) for each in (o2b.last_iterate, o2b.classic)
    )
    w = np.zeros(5)
    for row, label in zip(X[:60], Y[:60], strict=True):
        w = w + 0.2 * label * row / (1 + np.exp(label * row @ w))
        w = np.sign(w) * np.maximum(np.abs(w) - 0.2 * 0.05, 0)
    np.testing.assert_allclose(last.state.learner.x, w, atol=1e-5)
    np.testing.assert_allclose(
        [last.regret.linearised, last.regret.bound], [averaged.regret.linearised, averaged.regret.bound], rtol=1e-5
    )


def test_a_projection_does_not_hide_an_infinite_gradient():
    method = o2b.last_iterate(o2b.learners.OGD(0.1, o2b.domains.Box(0.0, 1.0)))
    assert not o2b.minimize(lambda x, _: jnp.sqrt(x), 0.0, None, method, steps=3).ok
