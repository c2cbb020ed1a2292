"""The rewriting of a step's sums, which rests on JAX's internals."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import o2bjax as o2b
from o2bjax.engine.loop import _lanes
from o2bjax.tracing import _jaxprs


def reductions(a, b):
    return a @ b, jnp.sum(a * a), jnp.max(b), jnp.outer(a, b[:2]).sum(axis=0), jax.nn.relu(a[0])


def rewritten(function):
    def evaluate(*arguments):
        closed = jax.make_jaxpr(function)(*arguments)
        return _lanes.evaluate_in_lanes(closed, closed.consts, *arguments)

    return evaluate


def is_rewritten(function, *arguments):
    return "platform_index" in str(jax.make_jaxpr(rewritten(function))(*arguments))


@pytest.mark.parametrize("length", [3, 4, 32, 33, 47, 1025])
def test_the_results_are_those_of_float64(length):
    a, b = np.random.default_rng(length).normal(size=(2, length)).astype(np.float32) - [[0], [9]]
    expected = a @ b, np.sum(a * a), b.max(), a.sum() * b[:2], max(a[0], 0)
    for found, wanted in zip(jax.jit(rewritten(reductions))(a, b), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-6 * length)


@given(length=st.integers(4, 300))
def test_folding_counts_every_entry_once(length):
    with jax.ensure_compile_time_eval(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax.lax, "slice_in_dim", lambda vector, first, last: vector[first:last])
        patch.setattr(jnp, "where", np.where)
        assert _lanes._fold(np.add, 0, np.array([1 << i for i in range(length)], object)).sum() == 2**length - 1


def test_the_gradient_is_unchanged():
    a = jnp.linspace(-1, 2, 40)
    np.testing.assert_allclose(jax.jit(jax.grad(lambda a: rewritten(lambda a: a @ a)(a)[0]))(a), 2 * a, rtol=1e-6)


def test_only_sums_of_whole_float_vectors_are_rewritten(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (*max(_jaxprs._KNOWN_RELEASES), 0))
    assert is_rewritten(jnp.sum, np.ones(40, np.float32))
    assert not is_rewritten(jnp.sum, np.ones(40, np.int32))
    assert not is_rewritten(jnp.sum, np.ones((40, 2), np.float32))
    assert not is_rewritten(jnp.sum, np.ones(1 << 14, np.float32))


def test_an_unknown_release_of_jax_gets_the_plain_step(monkeypatch):
    def run():
        loss = lambda w, row: (w @ row - 1) ** 2
        method = o2b.classic(o2b.learners.OGD(0.01))
        return o2b.minimize(loss, np.zeros(40), rows, method, steps=50, sampling="sequential").x

    rows = np.random.default_rng(0).normal(size=(9, 40))
    tuned = run()
    monkeypatch.setattr(jax, "__version_info__", (9, 9, 9))
    monkeypatch.setattr(_lanes, "_reduces_vectors", None)  # Any use of JAX's equations would now raise.
    with pytest.warns(UserWarning, match="fast loops are off"):
        assert not is_rewritten(jnp.sum, np.ones(40, np.float32))
        np.testing.assert_allclose(run(), tuned, atol=1e-6)
