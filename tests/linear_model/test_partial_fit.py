import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import scipy.special
from sklearn.linear_model import Ridge, SGDClassifier, SGDRegressor
from sklearn.metrics import log_loss, mean_tweedie_deviance
from sklearn.multioutput import MultiOutputClassifier

import o2bjax as o2b
from o2bjax.linear_model import O2BClassifier, O2BRegressor
from o2bjax.solver.linear.stages._sparse_updates import PackedState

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


def test_a_classifier_follows_its_recursion():
    """AdaGrad on scaled columns, of which one is centred, with its points weighted by the row's number."""
    Z, y = np.c_[X[:60, :7], 1e9 + 1e3 * np.sin(np.arange(60))], np.where(Y[:60] > 150, 1, -1)
    means = np.cumsum(Z[:, -1]) / np.arange(1, 61)
    rows = np.c_[Z[:, :-1], Z[:, -1] - means, np.ones(60)]
    w, roots, total = np.zeros(9), np.ones(9), np.zeros(9)
    for count, (row, label) in enumerate(zip(rows, y, strict=True), 1):
        seen = np.count_nonzero(rows[:count], axis=0)
        scales = np.where(seen, np.sqrt(np.square(rows[:count]).sum(axis=0) / np.maximum(seen, 1)), 1)
        unit, total = (seen.sum() / count) ** -0.5, total + count * w
        gradient = -label * scipy.special.expit(-label * unit * (row / scales) @ w) * row / scales
        roots = np.hypot(roots, gradient)
        w = w - 1.5 * gradient / roots
    *coef, intercept = unit * total / np.arange(61).sum() / scales
    model = O2BClassifier("log_loss", penalty=None).partial_fit(Z, y, classes=[-1, 1])
    np.testing.assert_allclose(model.decision_function(Z), Z @ coef + intercept - coef[-1] * means[-1], atol=1e-4)


def test_one_pass_over_unscaled_columns_is_as_good_as_averaged_sgd_on_scaled_ones():
    peer = SGDRegressor(average=True, shuffle=False).partial_fit(X / SCALES, Y - Y.mean())
    assert streamed(O2BRegressor(), X, Y, 1000).score(X, Y) >= peer.score(X / SCALES, Y - Y.mean())
    labels = np.digitize(Y, [149, 151])
    model = streamed(O2BClassifier("log_loss", alpha=1e-6), X, labels, 1000, classes=[0, 1, 2])
    peer = SGDClassifier("log_loss", average=True, shuffle=False).partial_fit(X / SCALES, labels, [0, 1, 2])
    assert model.score(X, labels) >= peer.score(X / SCALES, labels)
    assert model.gap_ == np.inf


DAYS = {
    "shuffled": rng.uniform(0, 100, 10_000),
    "in order": np.arange(10_000) / 100,
    "by the day": np.arange(10_000) // 100,
}


@pytest.mark.parametrize("days", DAYS.values(), ids=DAYS)
def test_unix_seconds_are_learnt_as_a_fit_learns_them(days):
    times = 1.7e9 + 86400 * days[:, None]
    assert streamed(O2BRegressor(), times, days, 1000).score(times, days) == pytest.approx(1, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("slope", [0, 0.02])
@pytest.mark.parametrize("days", DAYS.values(), ids=DAYS)
def test_the_time_is_told_from_the_intercept_under_every_link(days, slope):
    """The law that drew the targets is the yardstick: the mean of the scores, and their slope in time."""
    rng = np.random.default_rng(1)
    Z = np.c_[1.7e9 + 86400 * days, rng.normal(size=len(days))]
    scores = 1 + 0.3 * Z[:, 1] + slope * (days - 50)
    for model, y, options in (
        (O2BClassifier("log_loss"), rng.logistic(size=len(days)) < scores, {"classes": [False, True]}),
        (O2BRegressor("poisson"), rng.poisson(np.exp(scores)), {}),
        (O2BRegressor("huber"), scores + rng.normal(size=len(days)), {}),
    ):
        model.partial_fit(Z, y, **options)
        found = Z @ np.ravel(model.coef_) + model.intercept_
        assert np.sqrt(np.mean((found - scores) ** 2)) < scores.mean() / 5


def test_a_dominant_trend_does_not_inflate_the_other_coefficients():
    days, is_sale = DAYS["in order"], np.arange(10_000) % 3 == 0
    model = O2BRegressor().partial_fit(np.c_[1.7e9 + 86400 * days, is_sale], days + 10 * is_sale)
    np.testing.assert_allclose(model.coef_, [1 / 86400, 10], rtol=0.05)


@pytest.mark.parametrize(("size", "width"), [(7, 3), (7, 90), (60, 90)])
def test_centring_does_not_depend_on_chunks_or_storage(size, width):
    Z = np.zeros((60, width))
    Z[:, :3] = np.c_[1.7e9 + np.arange(60), 5 + X[:60, 1], X[:60, 2] + 1]
    Z[40:, 1] = 0
    sparse, whole = scipy.sparse.csr_array(Z), O2BRegressor().partial_fit(Z, Y[:60])
    parts = O2BRegressor()
    for first in range(0, 60, size):
        parts.partial_fit(sparse[first : first + size], Y[:60][first : first + size])
    np.testing.assert_allclose(parts.predict(sparse[-2:]), whole.predict(Z[-2:]), rtol=1e-5)
    np.testing.assert_allclose(parts.coef_, whole.coef_, rtol=1e-3)
    assert parts.progressive_loss_ == pytest.approx(whole.progressive_loss_, rel=1e-4)


def test_a_column_that_is_constant_but_for_rounding_gets_no_coefficient():
    Z = np.c_[X[:60, :7], np.where(Y[:60] > 150, 0.1 + 0.2, 0.3)]
    assert O2BRegressor().partial_fit(Z, Y[:60]).coef_[-1] == 0


def test_options_have_their_effect():
    Z = X[:1000] / SCALES
    ridge = Ridge(1000).fit(Z, Y[:1000])
    np.testing.assert_allclose(O2BRegressor(alpha=1).partial_fit(Z, Y[:1000]).coef_, ridge.coef_, atol=0.1)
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
    table = PackedState.pack(dense, None)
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


def test_a_wide_dense_chunk_is_learnt_in_parts_as_it_would_be_in_small_chunks():
    """The parts end at row 1,024 among others, where the average is recentred too."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2300, 600)) + 5 * (np.arange(600) < 20)
    y, whole, pieces = X[:, 0] - X[:, 30] + rng.normal(size=2300), O2BRegressor(), O2BRegressor()
    for rows in np.array_split(np.arange(2300), 23):
        pieces.partial_fit(X[rows], y[rows])
    np.testing.assert_allclose(whole.partial_fit(X, y).coef_, pieces.coef_, rtol=1e-4, atol=1e-6)
    assert whole.progressive_loss_ == pytest.approx(pieces.progressive_loss_)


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
    assert log_loss(y[25_000:], model.predict_proba(X[25_000:])) < constant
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
    coef = O2BRegressor().partial_fit(X, np.c_[Y, -1e3 * Y]).coef_
    np.testing.assert_allclose(coef * SCALES / [[1], [-1e3]], [TRUTH * SCALES] * 2, atol=0.1)
    labels, peer = Z[:, :3] > 0.5, MultiOutputClassifier(SGDClassifier(average=True, shuffle=False))
    expected = peer.partial_fit(Z, labels, [[False, True]] * 3).score(Z, labels)
    assert O2BClassifier().partial_fit(X, labels).score(X, labels) >= expected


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
    assert O2BRegressor().partial_fit(Z[:200], y[:200]).score(Z[200:], y[200:]) > 0  # This is what a constant gets.


def test_it_runs_on_the_default_device_if_there_is_no_cpu_back_end(monkeypatch):
    def local_devices(backend=None):
        if backend == "cpu":
            raise RuntimeError("Unknown backend cpu")  # JAX says this under JAX_PLATFORMS=cuda.
        return devices

    X, devices = np.random.default_rng(0).normal(size=(50, 3)), jax.local_devices()
    expected = O2BRegressor().partial_fit(X, X[:, 0]).coef_
    monkeypatch.setattr(jax, "local_devices", local_devices)
    np.testing.assert_allclose(O2BRegressor().partial_fit(X, X[:, 0]).coef_, expected, rtol=1e-4)
