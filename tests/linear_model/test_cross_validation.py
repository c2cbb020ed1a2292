"""The paths of penalties, against scikit-learn's."""

import warnings

import matplotlib
import numpy as np
import pytest
from linear_model.references import CANCER, DIABETES, IRIS, SCALED_DIABETES, logistic, objective, text_like
from sklearn import linear_model as peers
from sklearn.metrics import mean_tweedie_deviance
from sklearn.model_selection import GroupKFold, KFold, LeaveOneGroupOut

from o2bjax.linear_model import O2BClassifier, O2BClassifierCV, O2BRegressor, O2BRegressorCV
from o2bjax.solver.linear.passes import _working_set

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")


def test_a_lasso_path_equals_scikit_learns(compilations):
    ours = O2BRegressorCV(penalty="l1", tol=1e-9).fit(*SCALED_DIABETES)
    peer = peers.LassoCV(alphas=ours.alphas_, tol=1e-10, max_iter=10**6).fit(*SCALED_DIABETES)
    assert ours.alpha_ == peer.alpha_
    np.testing.assert_allclose(2 * ours.loss_path_, peer.mse_path_, rtol=1e-4)
    np.testing.assert_allclose(ours.coef_, peer.coef_, atol=1e-3)
    np.testing.assert_array_equal(ours.coef_path_[ours.alphas_ == ours.alpha_][0], ours.coef_)
    assert not ours.coef_path_[0].any()
    assert ours.coef_path_[1].any()
    assert compilations == []


def test_every_point_of_a_classifiers_path_is_certified():
    ours = O2BClassifierCV("log_loss", alphas=[1e-3, 1.0, 0.03], cv=3).fit(*IRIS)
    assert ours.alphas_.tolist() == [1.0, 0.03, 1e-3]
    for alpha, *model, gap in zip(ours.alphas_, ours.coef_path_, ours.intercept_path_, ours.gap_path_, strict=True):
        peer, plain = logistic(1 / (150 * alpha)).fit(*IRIS), O2BClassifier("log_loss", alpha=alpha)
        assert (
            -1e-9
            <= objective(plain, *model, *IRIS) - objective(plain, peer.coef_, peer.intercept_, *IRIS)
            <= gap + 1e-12
        )


@pytest.mark.parametrize(("penalty", "power"), [("l2", 2), ("l1", 1)])
def test_the_range_follows_the_scale_of_the_data(penalty, power):
    X, y = CANCER
    small, large = (O2BClassifierCV(penalty=penalty, alphas=6, cv=3).fit(factor * X, y) for factor in (1, 1000))
    np.testing.assert_allclose(large.alphas_, small.alphas_ * 1000**power)
    assert small.alphas_[0] > small.alpha_ > small.alphas_[-1]


def test_weights_and_offsets_follow_their_rows():
    (X, y), folds = SCALED_DIABETES, list(KFold(3, shuffle=True, random_state=0).split(DIABETES[0]))
    weights, offset = np.arange(len(y)) % 3, np.linspace(-1, 1, len(y))
    ours = O2BRegressorCV("poisson", alphas=[0.5], cv=folds, tol=1e-9).fit(X, y, weights, offset=offset)
    for (train, test), loss in zip(folds, ours.loss_path_[0], strict=True):
        plain = O2BRegressor("poisson", alpha=0.5, tol=1e-9).fit(
            X[train], y[train], weights[train], offset=offset[train]
        )
        predictions = plain.predict(X[test], offset=offset[test])
        assert 2 * loss == pytest.approx(
            mean_tweedie_deviance(y[test], predictions, sample_weight=weights[test], power=1)
        )


def test_folds_and_penalties_share_a_compilation(compilations, monkeypatch):
    monkeypatch.setattr(_working_set, "_SMALL", 0)
    X, y = text_like(2700, 20_000)
    O2BClassifierCV(alphas=[1e-2, 1e-3], random_state=0).fit(X, y > 150)
    assert compilations.count("jit(_epoch)") == 1


def test_the_plot_shows_the_path():
    matplotlib.use("agg")
    model = O2BRegressorCV(penalty="elasticnet", alphas=4).fit(*SCALED_DIABETES)
    upper, lower = model.plot_path()
    np.testing.assert_array_equal(upper.lines[0].get_ydata(), model.loss_path_.mean(axis=1))
    assert len(lower.lines) == 11


@pytest.mark.parametrize("options", [{"alphas": [-1.0]}, {"alphas": []}, {"alphas": 0}, {"penalty": None}])
def test_bad_settings_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        O2BRegressorCV(**options).fit(*DIABETES)


def test_a_column_in_large_units_does_not_end_the_path():
    X, y = SCALED_DIABETES
    best = peers.LassoCV().fit(X, y).score(X, y)
    X = np.c_[X, 1e7 * np.random.default_rng(0).normal(size=len(y))]
    assert O2BRegressorCV(penalty="l1").fit(X, y).score(X, y) == pytest.approx(best, abs=0.01)


def test_a_path_on_tied_targets_starts_at_zero():
    X, y = SCALED_DIABETES
    model = O2BRegressorCV("quantile", penalty="l1", alphas=6, cv=2).fit(X, np.round(y / 150))
    assert np.abs(model.coef_path_[0]).max() < 0.01 * np.abs(model.coef_path_).max()


def test_groups_stay_in_one_fold():
    X, y = SCALED_DIABETES
    groups = np.array(list("abcdefg"))[np.arange(len(y)) % 7]
    ours = O2BRegressorCV(penalty="l1", alphas=[1, 0.1], cv=3, tol=1e-9).fit(X, y, groups=groups)
    peer = peers.LassoCV(alphas=[1, 0.1], cv=GroupKFold(3).split(X, y, groups), tol=1e-10, max_iter=10**6).fit(X, y)
    np.testing.assert_allclose(2 * ours.loss_path_, peer.mse_path_, rtol=1e-4)
    for cv, folds in (None, 5), (LeaveOneGroupOut(), 7):
        assert O2BClassifierCV("log_loss", alphas=[1], cv=cv).fit(X, y > 140, groups=groups).loss_path_.shape == (
            1,
            folds,
        )
    with pytest.raises(ValueError, match="one label for each"):
        ours.fit(X, y, groups=groups[1:])
    with pytest.raises(ValueError, match="both sides"), warnings.catch_warnings(action="ignore"):
        ours.set_params(cv=KFold(3)).fit(X, y, groups=groups)
