import pickle

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import o2bjax as o2b
from o2bjax.linear_model import O2BClassifier, O2BRegressor
from o2bjax.linear_model.steps._sparse_updates import Table

rng = np.random.default_rng(0)
SCALES = 10.0 ** np.arange(-1, 7)
X = rng.normal(size=(3000, 8)) * SCALES * (rng.random((3000, 8)) < 0.7)
TRUTH = np.array([2, -1, 1, 1, 0, 0, 0, 0]) / SCALES
Y = 150 + X @ TRUTH + 0.3 * rng.normal(size=3000)


def streamed(model, X, y, size, **options):
    for first in range(0, len(y), size):
        model = pickle.loads(
            pickle.dumps(model.partial_fit(X[first : first + size], y[first : first + size], **options))
        )
    return model


@pytest.mark.parametrize(("size", "form"), [(1, np.asarray), (7, np.asarray), (7, scipy.sparse.csr_array)])
def test_chunking_and_storage_do_not_matter(size, form):
    whole = O2BRegressor().partial_fit(X[:60], Y[:60])
    parts = streamed(O2BRegressor(), form(X[:60]), Y[:60], size)
    np.testing.assert_allclose(parts.coef_, whole.coef_, rtol=1e-6)
    np.testing.assert_allclose(parts.intercept_, whole.intercept_, rtol=1e-6)


def test_one_pass_over_unscaled_columns_learns():
    assert streamed(O2BRegressor(), X, Y, 1000).score(X, Y) > 0.95
    labels = np.digitize(Y, [149, 151])
    model = streamed(O2BClassifier("log_loss", alpha=1e-6), X, labels, 1000, classes=[0, 1, 2])
    assert model.score(X, labels) > 0.8
    assert model.gap_ == np.inf


def test_options_have_their_effect():
    Z = X[:1000] / SCALES
    plain = O2BRegressor().partial_fit(Z, Y[:1000])
    assert np.linalg.norm(O2BRegressor(alpha=1).partial_fit(Z, Y[:1000]).coef_) < 0.6 * np.linalg.norm(plain.coef_)
    lasso = streamed(O2BRegressor(penalty="l1", alpha=0.2), X / SCALES, Y, 1000)
    np.testing.assert_array_equal(lasso.coef_ != 0, TRUTH != 0)
    assert O2BRegressor(fit_intercept=False).partial_fit(Z, Y[:1000]).intercept_ == 0
    kept = np.arange(1000) % 9 > 0
    weighted = O2BRegressor().partial_fit(Z, Y[:1000], sample_weight=kept)
    np.testing.assert_array_equal(weighted.coef_, O2BRegressor().partial_fit(Z[kept], Y[:1000][kept]).coef_)


@pytest.mark.parametrize("Z", [X, X + 1e9], ids=["centred", "offset"])
def test_a_stream_goes_on_from_a_fit(Z):
    model = O2BRegressor().fit(Z[:2000], Y[:2000])
    before = model.score(Z, Y)
    assert model.partial_fit(Z[2000:2020], Y[2000:2020]).score(Z, Y) > before - 0.01


def test_sparse_updates_equal_dense_ones():
    method = o2b.schedule_free(o2b.learners.AdaGrad(0.5), o2b.weights.Polynomial(2))
    dense = method.init(jnp.ones((6, 1)))
    table = Table.pack(dense, None)
    for _ in range(8):
        indices, values = rng.choice(6, 2, replace=False), rng.normal(size=(2, 1)).astype(np.float32)
        part = table.read(method, indices).state
        np.testing.assert_allclose(method.query(part), method.query(dense)[indices], atol=1e-6)
        table = table.write(indices, method.advance(part, values), None)
        dense = method.update(dense, jnp.zeros((6, 1)).at[indices].set(values))
    np.testing.assert_allclose(method.average(table.unpack(method).state), method.average(dense), atol=1e-6)
