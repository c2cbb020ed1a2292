"""A method with nothing but `init`, `query`, `update` and `average` works wherever a built-in one does."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import o2bjax as o2b
from o2bjax.certificates import FromRegret, LowerModel

ROWS = np.random.default_rng(0).normal(size=(7, 2)).astype(np.float32)
X0 = np.zeros(2, np.float32)


class MovingAverage(o2b.Method):
    """Its state is a dictionary, and what it calls `step` is no count."""

    decay: float = 0.9

    def init(self, x0):
        return {"inner": self.learner.init(x0), "mean": jnp.array(x0), "step": jnp.zeros_like(x0)}

    def query(self, state):
        return self.learner.iterate(state["inner"])

    def update(self, state, grad):
        step = (1 - self.decay) * (self.query(state) - state["mean"])
        return {"inner": self.learner.update(state["inner"], grad), "mean": state["mean"] + step, "step": step}

    def average(self, state):
        return state["mean"]


def loss(w, row):
    return jnp.sum((w - row) ** 2) / 2


def recursion(steps, decay=0.9):
    x, mean = np.zeros((2, 2))
    for t in range(steps):
        x, mean = x - 0.1 * (x - ROWS[t % 7]), decay * mean + (1 - decay) * x
    return mean


METHOD = MovingAverage(o2b.learners.OGD(0.1))
COMMON = {"loss": loss, "x0": X0, "data": ROWS, "sampling": "sequential"}


def test_minimize_and_resume():
    first = o2b.minimize(**COMMON, method=METHOD, steps=12)
    result = o2b.minimize(**COMMON, method=METHOD, steps=18, resume=first)
    assert result.step == 30
    np.testing.assert_allclose(result.x, recursion(30), atol=1e-6)


def test_sweep():
    grid = [METHOD, METHOD.replace(decay=0.5)]
    runs = o2b.sweep(**COMMON, method=grid, steps=30, seeds=2, record=jnp.sum, record_at=[5, 30])
    assert runs.history.steps.tolist() == [[[5, 30]] * 2] * 2
    np.testing.assert_allclose(runs.x[:, 1], [recursion(30), recursion(30, 0.5)], atol=1e-6)


def test_drive_with_a_checkpoint(tmp_path):
    o2b.drive(**COMMON, method=METHOD, steps=12, checkpoint=tmp_path / "run")
    seen = []
    result = o2b.drive(**COMMON, method=METHOD, steps=30, checkpoint=tmp_path / "run", callbacks=seen.append)
    assert seen[0].step == 13
    np.testing.assert_allclose(result.x, recursion(30), atol=1e-6)


def test_as_optax():
    tx, params = o2b.as_optax(METHOD), jnp.asarray(X0)
    state, update = tx.init(params), jax.jit(tx.update)
    for t in range(30):
        updates, state = update(params - ROWS[t % 7], state, params)
        params = optax.apply_updates(params, updates)
    np.testing.assert_allclose(o2b.averaged_params(state, params), recursion(30), atol=1e-6)


def test_the_lower_model_certifies_it():
    result = o2b.minimize(**COMMON, method=METHOD, steps=300, certificate=LowerModel(strong_convexity=1.0))
    truth = np.sum((result.x - ROWS.mean(axis=0)) ** 2) / 2
    assert truth <= result.certificate.gap <= truth + 1e-4


@pytest.mark.parametrize("monitor", [{"regret": X0}, {"certificate": FromRegret(o2b.domains.Ball())}])
def test_what_needs_the_theorem_says_what_to_write(monitor):
    with pytest.raises(ValueError, match="theorem_weight"):
        o2b.minimize(loss, X0, ROWS, METHOD, steps=3, key=jax.random.key(0), **monitor)
