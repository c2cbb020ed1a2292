import jax
import jax.numpy as jnp
import numpy as np
import pytest

import o2bjax as o2b
from o2bjax.learners import FullMatrixAdaGrad

GENERATOR = np.random.default_rng(0)


@pytest.mark.parametrize("rank", [None, 2])
def test_it_follows_the_recursion_on_whole_matrices(rank):
    learner, gradients = FullMatrixAdaGrad(0.5, rank), GENERATOR.normal(size=(40, 5)) * [[0.01, 1, 1, 30, 1e4]]
    state, update = learner.init(jnp.zeros(5)), jax.jit(learner.update)
    x, scales, kept, ridge = np.zeros(5), np.zeros(5), np.zeros((5, 5)), 1e-6
    for g in gradients:
        scales = np.maximum(scales, np.abs(g))
        squares, axes = np.linalg.eigh((kept + np.outer(g, g)) / np.outer(scales, scales))
        dropped = 0 if rank is None else max(squares[-rank - 1], 0)
        squares, ridge = np.maximum(squares - dropped, 0), ridge + dropped
        kept = (axes * squares) @ axes.T * np.outer(scales, scales)
        x = x - 0.5 * (axes / np.sqrt(squares + ridge)) @ axes.T @ (g / scales) / scales
        state = update(state, jnp.asarray(g))
    np.testing.assert_allclose(state.x * scales, x * scales, atol=0.01)


@pytest.mark.parametrize("rank", [None, 3])
def test_the_scales_of_correlated_columns_do_not_matter(rank):
    rows = GENERATOR.normal(size=(500, 6)) + 3 * GENERATOR.normal(size=(500, 1))
    # Powers of two rescale without rounding.
    targets, scales = rows @ [1, -1, 1, -1, 0.5, -0.5], 2.0 ** np.array([-7, -3, 0, 3, 10, 13])

    def loss(w, example):
        return jnp.abs(example[0] @ w - example[1])

    def answer(rows):
        options = {"steps": 200, "batch_size": 8, "key": jax.random.key(0)}
        return o2b.minimize(loss, jnp.zeros(6), (rows, targets), o2b.classic(FullMatrixAdaGrad(rank=rank)), **options).x

    plain = answer(rows)
    assert np.any(plain)
    np.testing.assert_allclose(np.asarray(answer(rows * scales)) * scales, plain, rtol=1e-5)


def test_limits():
    with pytest.raises(ValueError, match="Give it a rank"):
        FullMatrixAdaGrad().init(np.zeros(2000, np.float32))
    with pytest.raises(ValueError, match="Use Constrained"):
        FullMatrixAdaGrad(domain=o2b.domains.Ball())
    assert FullMatrixAdaGrad(rank=4).init(np.zeros(2000, np.float32)).sketch.shape == (4, 2000)
