"""Each way that a fit takes only on large or wide data, against the exact passes or another solver.

A test lowers a threshold where data that reaches it would be slow.
"""

import functools

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
from linear_model.references import ALPHA, assert_certified, logistic, text_like
from sklearn import linear_model as peers
from sklearn.base import clone
from sklearn.svm import LinearSVC

from o2bjax._threads import own_threads
from o2bjax.linear_model import O2BClassifier, O2BRegressor
from o2bjax.solver.linear import _fit
from o2bjax.solver.linear.passes import _hessian, _working_set
from o2bjax.solver.linear.problem import Products, _arrange, _rows, gram_matrix

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")


@pytest.fixture
def used(monkeypatch):
    """A set that gains the name of each kind of stage and pass that is started."""
    from o2bjax.solver.linear.passes import _newton

    names = set()

    def watch(kind):
        start = kind.__init__
        monkeypatch.setattr(kind, "__init__", lambda *given: (names.add(kind.__name__), start(*given))[1])

    kinds = _working_set.InteriorPoint, _working_set.PortnoyKoenker, _working_set.AugmentedLagrangian
    for kind in (*kinds, _fit.DualCoordinateAscent, _fit.SAGA, _newton.CoordinateDescent):
        watch(kind)
    return names


@pytest.fixture
def nothing_is_small(monkeypatch):
    monkeypatch.setattr(_working_set, "_SMALL", 0)


def words(classes=2):
    X, y = text_like(2500, 20_000)
    return X, np.searchsorted(np.quantile(y, np.arange(1, classes) / classes), y)


def tall(rows=4000):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, 6)) * (rng.random((rows, 6)) < 0.5) * 10.0 ** np.arange(-2, 4)
    return X, X @ 10.0 ** -np.arange(-2, 4) + rng.normal(size=rows)


def assert_agree(ours, exact, X, y):
    """Two algorithms meet within their gaps, on the objective as it is written out apart from the library."""
    assert_certified(ours, exact, X, y)
    assert ours.gap_ <= 1e-3 * ours.objective_
    assert -exact.gap_ - 1e-12 <= ours.objective_ - exact.objective_ <= ours.gap_ + 1e-12


@pytest.mark.parametrize(("loss", "classes"), [("hinge", 2), ("squared_hinge", 3), ("log_loss", 3)])
def test_sparse_classifiers(loss, classes, used, nothing_is_small):
    X, y = words(classes)
    ours, cost = O2BClassifier(loss, alpha=1e-3, fit_intercept=False, random_state=0).fit(X, y), 1e3 / len(y)
    peer = LinearSVC(loss=loss, C=cost, fit_intercept=False, tol=1e-7, max_iter=10**5)
    if loss == "log_loss":
        peer = logistic(cost, solver="newton-cg", fit_intercept=False)
    assert_certified(ours, peer.fit(X, y), X, y)
    assert "DualCoordinateAscent" in used


@pytest.mark.parametrize("penalty", ["l2", "elasticnet"])
def test_rounded_kinks_finish_wide_data(penalty, used, nothing_is_small, monkeypatch):
    X, y = text_like(300, 4000)
    exact = O2BClassifier(penalty=penalty, alpha=1e-3, tol=1e-6).fit(X, y > 150)
    monkeypatch.setattr(_working_set, "_CHEAP", 0)
    assert_agree(O2BClassifier(penalty=penalty, alpha=1e-3, random_state=0).fit(X, y > 150), exact, X, y > 150)
    assert "AugmentedLagrangian" in used


@pytest.mark.parametrize("loss", ["log_loss", "squared_hinge"])
@pytest.mark.parametrize("is_large", [False, True])
def test_sparse_l1(loss, is_large, used, monkeypatch):
    X, y = words()
    if is_large:
        monkeypatch.setattr(_working_set, "_COSTLY_TO_PICK", 0)
    ours = O2BClassifier(loss, penalty="l1", alpha=3e-4, fit_intercept=False).fit(X, y)
    options = {"C": 1 / (3e-4 * len(y)), "fit_intercept": False, "tol": 1e-6, "max_iter": 10**4}
    peer = logistic(l1_ratio=1, solver="liblinear", **options) if loss == "log_loss" else LinearSVC("l1", **options)
    assert_certified(ours, peer.fit(X, y), X, y)
    assert np.count_nonzero(ours.coef_) == pytest.approx(np.count_nonzero(peer.coef_), rel=0.05)


@pytest.mark.parametrize("classes", [2, 3])
def test_coordinate_descent_equals_the_active_set(classes, used, monkeypatch):
    X, y = words(classes)
    exact = O2BClassifier("log_loss", penalty="elasticnet", l1_ratio=0.8, alpha=3e-3, tol=1e-8).fit(X, y)
    assert "CoordinateDescent" not in used
    monkeypatch.setattr(_hessian, "MOST_FACTORED_COLUMNS", 0)
    assert_agree(ours := clone(exact).fit(X, y), exact, X, y)
    np.testing.assert_array_equal(ours.coef_ == 0, exact.coef_ == 0)
    assert "CoordinateDescent" in used


@pytest.mark.parametrize(
    ("model", "form"),
    [
        (O2BClassifier("hinge", penalty="elasticnet"), np.asarray),
        (O2BRegressor("huber", penalty="l1"), np.asarray),
        (O2BRegressor("epsilon_insensitive", penalty="l1"), np.asarray),
        (O2BRegressor("quantile", quantile=0.8), scipy.sparse.csr_array),
    ],
)
def test_stages_and_near_rows_equal_interior_points(model, form, used, monkeypatch):
    X, y = tall()
    y = y > 0 if model.loss == "hinge" else y
    exact = clone(model).set_params(tol=1e-8).fit(X, y)
    assert used == {"InteriorPoint"}
    monkeypatch.setattr(_working_set, "_SMALL", 0)
    monkeypatch.setattr(_fit, "_LONGEST_WAIT", 3)
    monkeypatch.setattr("o2bjax.solver.linear.problem._training_set._FEW_ENTRIES", 0)
    assert_agree(model.set_params(tol=1e-7, random_state=0).fit(form(X), y), exact, X, y)
    assert {"PortnoyKoenker", "SAGA" if form is np.asarray else "DualCoordinateAscent"} <= used


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("loss", ["hinge", "squared_hinge", "huber", "quantile", "epsilon_insensitive"])
def test_large_dense_kinks_are_rounded_and_need_no_stage(loss, dtype, used, monkeypatch):
    X, y = tall()
    X, y = X.astype(dtype), y > 0 if "hinge" in loss else y
    model = (O2BClassifier if "hinge" in loss else functools.partial(O2BRegressor, quantile=0.8))(loss)
    exact = clone(model).set_params(tol=1e-8).fit(X, y)
    for module, threshold in (_working_set, "_SMALL"), (_arrange, "_CHEAP_TO_COPY"), (_hessian, "_GRAM_OPERATIONS"):
        monkeypatch.setattr(module, threshold, 0)
    monkeypatch.setattr(_hessian, "_FEW_COLUMNS", 0)
    assert_agree(model.fit(X, y), exact, X.astype(float), y)
    assert "AugmentedLagrangian" in used
    assert "SAGA" not in used


def test_near_rows_take_over_from_rounded_kinks_on_separable_classes(used, monkeypatch):
    X = np.random.default_rng(0).normal(size=(6000, 30))
    exact = O2BClassifier(alpha=1e-7, tol=1e-8).fit(X, y := X.sum(axis=1) > 0)
    monkeypatch.setattr(_working_set, "_SMALL", 0)
    assert_agree(O2BClassifier(alpha=1e-7).fit(X, y), exact, X, y)
    assert {"AugmentedLagrangian", "PortnoyKoenker"} <= used


@pytest.mark.parametrize("classes", [2, 4])
def test_a_sampled_hessian_reaches_scikit_learns_optimum(classes, monkeypatch):
    X, y = tall()
    y = np.digitize(y, [0, -1, -2][: classes - 1])
    monkeypatch.setattr(_hessian, "_GRAM_OPERATIONS", 0)
    monkeypatch.setattr(_hessian, "_FEW_COLUMNS", 0)
    assert_certified(O2BClassifier("log_loss", tol=1e-9).fit(X, y), logistic(1e4 / len(y)).fit(X, y), X, y)


@pytest.mark.parametrize("penalty", ["l2", "l1"])
def test_more_columns_than_rows(penalty):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(30, 300)), rng.normal(size=30)
    ours = O2BRegressor("quantile", quantile=0.8, penalty=penalty, alpha=ALPHA).fit(X - X.mean(axis=0), y)
    if penalty == "l1":
        assert_certified(
            ours, peers.QuantileRegressor(quantile=0.8, alpha=ALPHA).fit(X - X.mean(axis=0), y), X - X.mean(axis=0), y
        )
    else:
        # A weak penalty gives the shortest model that fits every row.
        np.testing.assert_allclose(ours.coef_, np.linalg.pinv(X - X.mean(axis=0), 1e-9) @ y, atol=1e-4)


def test_large_float32_data_is_proved_in_float64():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((45_000, 100), np.float32)
    y = X[:, 0] + rng.normal(size=len(X))
    ours = O2BRegressor(alpha=ALPHA, tol=1e-9).fit(X, y)
    assert_certified(ours, peers.Ridge(ALPHA * len(y)).fit(X.astype(float), y), X.astype(float), y)


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_shared_products_equal_plain_ones(form, monkeypatch):
    for name in "_SHARED_ENTRIES", "_PRODUCT_CHUNK", "_GRAM_CHUNK":
        monkeypatch.setattr(_rows, name, 50)
    X, y = tall(101)
    whole, model, values = np.c_[X, np.ones(101)], np.arange(14.0).reshape(7, 2), np.c_[y, y**2]
    with own_threads():
        rows = Products(form(X))
        np.testing.assert_allclose(rows.times(model), whole @ model)
        np.testing.assert_allclose(rows.transposed_times(values), whole.T @ values)
        np.testing.assert_allclose(rows.there_and_back(model, lambda _, scores: scores), whole.T @ whole @ model)
        np.testing.assert_allclose(rows.column_squares(values), whole.T**2 @ values)
        np.testing.assert_allclose(gram_matrix(form(X), y**2), whole.T * y**2 @ whole)
        np.testing.assert_allclose(rows.kernel, X @ X.T, atol=1e-9)
