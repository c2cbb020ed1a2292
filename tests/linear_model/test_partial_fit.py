import pickle

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from sklearn.metrics import log_loss, mean_tweedie_deviance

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
    np.testing.assert_allclose(parts.coef_, whole.coef_, rtol=1e-4)
    np.testing.assert_allclose(parts.intercept_, whole.intercept_, rtol=1e-5)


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


def rare_columns(rows, bits=20):
    rng = np.random.default_rng(1)
    indices = (2 ** (bits * rng.random((rows, 20)))).astype(np.int32).ravel()
    X = scipy.sparse.csr_array((np.ones(indices.size), indices, np.arange(0, indices.size + 1, 20)), (rows, 2**bits))
    scores = X @ (0.3 * rng.normal(size=2**bits))
    return X, rng.random(rows) < 1 / (1 + np.exp(2 + scores.mean() - scores))


@pytest.mark.slow
def test_rare_columns_do_not_overfit_and_chunks_share_a_program(compilations):
    X, y = rare_columns(30_000, bits=18)
    model = O2BClassifier("log_loss", penalty=None)
    for first in range(0, 25_000, 100):
        model.partial_fit(X[first : first + 100], y[first : first + 100], classes=[False, True])
    assert compilations.count("jit(learn_rows)") <= 1
    early = model.decision_function(X[-50:])
    assert "coef_" not in vars(model)
    np.testing.assert_allclose(early, X[-50:] @ model.coef_[0] + model.intercept_)
    constant = log_loss(y[25_000:], np.full(5000, y.mean()))
    assert log_loss(y[25_000:], model.predict_proba(X[25_000:])) < 0.97 * constant
    whole = O2BClassifier("log_loss", penalty=None).partial_fit(X[:25_000], y[:25_000], classes=[False, True])
    np.testing.assert_allclose(model.coef_, whole.coef_, atol=1e-5)
    assert model.objective_ == pytest.approx(log_loss(y[24_900:25_000], model.predict_proba(X[24_900:25_000])))


def test_a_long_sparse_row_equals_a_dense_one():
    Z = np.random.default_rng(2).normal(size=(1100, 300)) * (
        np.arange(300) < np.r_[300, 3, 3, 3][np.arange(1100) % 4, None]
    )
    dense, sparse = (O2BRegressor().partial_fit(form(Z), Z[:, 0]) for form in (np.asarray, scipy.sparse.csr_array))
    np.testing.assert_allclose(sparse.coef_, dense.coef_, atol=1e-3)


@pytest.mark.parametrize("loss", ["squared_error", "poisson"])
def test_the_progressive_loss_is_that_of_forecasts(loss):
    Z, y = np.sign(X[:40]), np.round(np.exp(np.sign(X[:40, 0]) + 2))
    model = O2BRegressor(loss).partial_fit(Z[:1], y[:1])
    losses = [model.progressive_loss_]
    for row in range(1, 40):
        deviance = mean_tweedie_deviance(y[[row]], model.predict(Z[[row]]), power=int(loss == "poisson"))
        losses.append(deviance / 2)
        model.partial_fit(Z[[row]], y[[row]])
    assert model.progressive_loss_ == pytest.approx(np.mean(losses), rel=1e-3)


def test_counts_and_several_targets_are_learnt():
    Z = X / SCALES
    counts = np.random.default_rng(3).poisson(np.exp(3 + 0.5 * Z[:, 0] + Z[:, 1]))
    assert O2BRegressor("poisson").partial_fit(Z, counts, offset=Z[:, 1]).coef_[:2] == pytest.approx([0.5, 0], abs=0.1)
    assert O2BRegressor().partial_fit(X, np.c_[Y, -1e3 * Y]).score(X, np.c_[Y, -1e3 * Y]) > 0.95
    assert O2BClassifier().partial_fit(X, Z[:, :3] > 0.5).score(X, Z[:, :3] > 0.5) > 0.85


def test_an_empty_or_refused_chunk_changes_nothing():
    model = O2BRegressor().partial_fit(X[:50], Y[:50]).partial_fit(X[50:99], Y[50:99])
    before = pickle.dumps(model)
    model.partial_fit(X[:5], Y[:5], np.zeros(5))
    with pytest.raises(FloatingPointError, match="unchanged"):
        model.partial_fit(1e300 * np.sign(X[:5]), Y[:5])
    assert pickle.loads(before).partial_fit(X, Y).coef_.tolist() == model.partial_fit(X, Y).coef_.tolist()


@pytest.mark.parametrize("start", ["fit", "partial_fit"])
def test_an_assigned_model_is_taken_up(start):
    Z = X / SCALES
    model = getattr(O2BRegressor(), start)(Z, Y)
    model.coef_ = np.full(8, 5.0)
    model.coef_[0] = -9
    np.testing.assert_allclose(model.partial_fit(Z[:2], Y[:2]).coef_, [-9, *[5] * 7], atol=0.5)


@pytest.mark.filterwarnings("error")
def test_a_short_chunk_of_many_classes_is_not_suspect():
    model = O2BClassifier().partial_fit(X[:32], np.arange(32) % 20, classes=np.arange(20))
    assert model.coef_.shape == (20, 8)


def test_a_stream_after_a_fit_is_gentle_on_rare_columns():
    X, y = rare_columns(3100, bits=12)
    model = O2BClassifier("log_loss", alpha=0.01).fit(X[:3000], y[:3000])
    before = model.coef_.copy()
    assert np.abs(model.partial_fit(X[3000:], y[3000:]).coef_ - before).max() < 0.1


def test_the_first_steps_on_long_rows_do_not_overshoot():
    Z = np.random.default_rng(0).normal(size=(700, 200))
    y = Z[:, :10].sum(axis=1)
    assert O2BRegressor().partial_fit(Z[:200], y[:200]).score(Z[200:], y[200:]) > 0.2
