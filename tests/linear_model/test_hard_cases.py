"""Inputs on which a fit could stop early, stall or mislead."""

import pickle
import warnings

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from linear_model.references import (
    ALPHA,
    CANCER,
    DIABETES,
    IRIS,
    LOSSES,
    RAW_CANCER,
    SICK,
    assert_certified,
    logistic,
    objective,
)
from sklearn import linear_model as peers

import o2bjax as o2b
from o2bjax.linear_model import O2BClassifier, O2BRegressor

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def test_a_strong_signal_does_not_hide_a_weak_one():
    X = normal(400, 4)
    y = 1000 * X[:, 0] + 5 * X[:, 1] + 0.01 * normal(400, seed=1)
    np.testing.assert_allclose(O2BRegressor().fit(X, y).coef_, peers.Ridge(0.04).fit(X, y).coef_, atol=1e-3)


def test_a_noiseless_lasso_finds_the_support():
    X, truth = normal(128, 256), np.r_[normal(12, seed=1), np.zeros(244)]
    coef = O2BRegressor(penalty="l1").fit(X, X @ truth).coef_
    assert set(np.argsort(-abs(coef))[:12]) == set(range(12))
    assert np.linalg.norm(coef - truth) < 0.01 * np.linalg.norm(truth)


@pytest.mark.parametrize("options", [{}, {"tol": None, "max_iter": 30}], ids=["passes", "stages"])
def test_class_weights_need_not_average_one(options):
    X, y = RAW_CANCER[:, :5], SICK
    ours = O2BClassifier("log_loss", class_weight={0: 10, 1: 90}, random_state=0, **options).fit(X, y)
    peer = logistic(1 / (ours.alpha * len(y)), class_weight={0: 10, 1: 90}).fit(X, y)
    np.testing.assert_allclose(ours.predict_proba(X), peer.predict_proba(X), atol=0.05)


def test_many_classes_share_a_factorisation():
    y = np.arange(240) % 60
    X = 0.3 * normal(60, 400)[y] + normal(240, 400, seed=1)
    ours = O2BClassifier("log_loss", alpha=ALPHA).fit(X, y)
    assert_certified(ours, logistic(1 / (ALPHA * 240), solver="lbfgs", max_iter=999).fit(X, y), X, y)


@pytest.mark.parametrize("loss", ["log_loss", "hinge"])
def test_collinear_indicators_beside_an_amount(loss):
    customer = np.arange(600) % 40
    X = np.c_[3600 + 1000 * normal(600), np.eye(40)[customer], np.eye(40)[customer]]
    model = O2BClassifier(loss).fit(X, (customer + (normal(600, seed=1) > 1)) % 3)
    assert model.gap_ <= model.tol * model.objective_


@pytest.mark.parametrize("loss", ["log_loss", "hinge", "squared_hinge"])
def test_one_huge_row(loss):
    X = normal(500, 5)
    y = X[:, 0] + 0.3 * normal(500, seed=1) > 0
    X[0] *= 1e4
    ours = O2BClassifier(loss).fit(X, y)
    best = scipy.optimize.minimize(lambda w: objective(ours, w[:-1], w[-1], X, y), np.r_[5.0, np.zeros(5)]).fun
    assert objective(ours, ours.coef_, ours.intercept_, X, y) <= best + ours.gap_ <= 1.01 * best


@pytest.mark.parametrize("loss", ["huber", "quantile"])
def test_one_huge_target(loss):
    X = normal(500, 2)
    assert O2BRegressor(loss).fit(X, np.r_[1e20, X[1:, 0]]).coef_ == pytest.approx([1, 0], abs=0.01)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("loss", ["huber", "quantile"])
def test_a_penalty_that_flattens_the_model_is_named(loss):
    X = normal(500, 3)
    y = 5e5 + 1e5 * X[:, 0] + 1e4 * normal(500, seed=1)
    with pytest.warns(UserWarning, match="Lower alpha"):
        O2BRegressor(loss).fit(X, y)
    best = peers.LinearRegression().fit(X, y).score(X, y)
    assert O2BRegressor(loss, alpha=1e-9).fit(X, y).score(X, y) == pytest.approx(best, abs=0.01)
    assert O2BRegressor(loss).fit(X, 1e5 * normal(500, seed=2)).score(X, y) < 0.01


@pytest.mark.parametrize("refit", [lambda m: m.fit(*IRIS), lambda m: m.fit(IRIS[0][:, :2], IRIS[1] > 0)])
def test_a_refused_refit_changes_nothing(refit):
    model = O2BClassifier(warm_start=True).fit(IRIS[0], np.where(IRIS[1] > 1, "a", "b"))
    before = pickle.dumps(model)
    with pytest.raises(ValueError, match="warm_start"):
        refit(model)
    assert pickle.dumps(model) == before


def test_l1_ratio_may_be_none_where_it_is_unused():
    assert O2BClassifier(l1_ratio=None).fit(*CANCER).objective_ == O2BClassifier().fit(*CANCER).objective_
    with pytest.raises(ValueError, match="l1_ratio"):
        O2BClassifier(l1_ratio=None, penalty="elasticnet").fit(*CANCER)


def test_a_half_bounded_domain_is_refused():
    method = o2b.classic(o2b.learners.OGD(0.1, o2b.domains.Box(0, np.inf)))
    with pytest.raises(ValueError, match="domain"):
        O2BRegressor(method=method).fit(*DIABETES)


@given(
    st.integers(0, 10**6),
    st.sampled_from(sorted(LOSSES)),
    st.sampled_from(["l2", "l1", "elasticnet"]),
    st.sampled_from([(30, 4), (12, 20)]),
    st.booleans(),
)
def test_no_model_is_below_the_bound(seed, loss, penalty, shape, intercept):
    rng = np.random.default_rng(seed)
    X, is_class = rng.normal(size=shape) * 10.0 ** rng.integers(-2, 3, shape[1]), "hinge" in loss or "log" in loss
    y, weights = np.arange(len(X)) % 2 if is_class else rng.normal(size=len(X)), rng.lognormal(size=len(X))
    model = O2BClassifier(loss) if is_class else O2BRegressor(loss, quantile=0.8)
    model.set_params(penalty=penalty, alpha=0.02, fit_intercept=intercept).fit(X, y, weights)
    sizes = np.r_[1 / X.std(axis=0), intercept]

    def around(move):
        move = move * sizes
        return objective(model, model.coef_ + move[:-1], model.intercept_ + move[-1], X, y, weights)

    assert around(0 * sizes) == pytest.approx(model.objective_)
    assert model.gap_ <= 1e-3 * model.objective_
    lowest = scipy.optimize.minimize(around, 0 * sizes, options={"maxiter": 15}).fun
    assert lowest >= model.objective_ - model.gap_ - 1e-12


@pytest.mark.parametrize("loss", ["squared_error", "quantile", "poisson", "gamma"])
def test_an_intercept_that_fits_but_for_rounding(loss):
    amounts = np.exp(normal(100))
    y, offset = (3 + amounts, amounts) if loss in LOSSES else (3 * amounts, np.log(amounts))
    assert O2BRegressor(loss).fit(normal(100, 3), y, offset=offset).n_iter_ <= 2


def test_a_timestamp_in_wide_data_without_an_intercept():
    X = normal(30, 60)
    X[:, 0] = 1.7e9 + 1e5 * X[:, 0]
    assert O2BRegressor("huber", fit_intercept=False).fit(X, X[:, 1]).score(X, X[:, 1]) > 0.999


@pytest.mark.parametrize("degree", [3, 5, 8])
def test_powers_of_years_give_the_best_fit_or_a_warning(degree):
    years = np.arange(1980.0, 2021)
    powers, y = np.vander(years, degree + 1)[:, :-1], np.sin((years - 2000) / 4)
    powers = (powers - powers.mean(axis=0)) / powers.std(axis=0)
    least = np.mean((np.polynomial.Polynomial.fit(years, y, min(degree, 5))(years) - y) ** 2) / 2
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = O2BRegressor(penalty=None).fit(powers, y)
    assert model.objective_ - model.gap_ <= 1.01 * least
    assert model.objective_ <= 1.01 * least or "nearly collinear" in str(caught[0].message)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("separated_rows", [0, 5, 200])
def test_separation_is_named_if_and_only_if_it_is_there(classes, separated_rows):
    generator = np.random.default_rng(0)
    X, y = generator.normal(size=(200, 3)), np.arange(200) % classes
    X[:, 0] += 2 * y
    marks = (y == 0) & (np.arange(200) < separated_rows)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        O2BClassifier("log_loss", penalty=None).fit(np.column_stack([X, marks]), y)
    assert ["separation" in str(each.message) for each in caught] == [True] * bool(separated_rows)
