"""Objectives and certificates, against formulas written out here and other libraries' solvers."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse
import scipy.special
from hypothesis import given
from hypothesis import strategies as st
from linear_model.references import (
    ALPHA,
    CANCER,
    DIABETES,
    IRIS,
    RAW_CANCER,
    SCALED_DIABETES,
    SICK,
    assert_certified,
    logistic,
    objective,
    text_like,
)
from sklearn import linear_model as peers
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import scale
from sklearn.svm import SVC, SVR, LinearSVC

import o2bjax as o2b
from o2bjax.linear_model import O2BClassifier, O2BRegressor
from o2bjax.losses import Multinomial
from o2bjax.solver.linear.problem._duality import dual_value
from o2bjax.solver.linear.problem._problem import LinearProblem

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")


@pytest.mark.parametrize(
    ("ours", "data", "peer"),
    [
        (O2BClassifier("hinge"), CANCER, lambda C: SVC(C=C, kernel="linear", tol=1e-8)),
        (O2BClassifier("log_loss"), (RAW_CANCER, SICK), logistic),
        (O2BClassifier("log_loss"), IRIS, logistic),
        (
            O2BClassifier("hinge", fit_intercept=False),
            IRIS,
            lambda C: LinearSVC(C=C, loss="hinge", fit_intercept=False, max_iter=10**6),
        ),
        (
            O2BClassifier("squared_hinge", fit_intercept=False),
            CANCER,
            lambda C: LinearSVC(C=C, fit_intercept=False, tol=1e-8),
        ),
        (
            O2BClassifier("log_loss", penalty="l1"),
            CANCER,
            lambda C: logistic(C, l1_ratio=1, solver="saga", tol=1e-5, max_iter=9999),
        ),
        (O2BRegressor(), DIABETES, lambda C: peers.Ridge(1 / C)),
        (
            O2BRegressor(penalty="elasticnet"),
            DIABETES,
            lambda C: peers.ElasticNet(ALPHA, l1_ratio=0.15, tol=1e-10, max_iter=10**6),
        ),
        (O2BRegressor("epsilon_insensitive"), SCALED_DIABETES, lambda C: SVR(C=C, kernel="linear", tol=1e-8)),
        (
            O2BRegressor("quantile", quantile=0.8, penalty="l1"),
            DIABETES,
            lambda C: peers.QuantileRegressor(quantile=0.8, alpha=ALPHA),
        ),
    ],
    ids=lambda value: f"{value.loss}-{value.penalty}" if hasattr(value, "loss") else "",
)
def test_certificate_covers_another_solvers_optimum(ours, data, peer):
    weights = np.random.default_rng(0).integers(1, 4, len(data[1])).astype(float)
    ours.set_params(alpha=ALPHA, random_state=0).fit(*data, sample_weight=weights)
    assert_certified(ours, peer(1 / (ALPHA * weights.sum())).fit(*data, sample_weight=weights), *data, weights)


def test_huber_against_quasi_newton():
    ours = O2BRegressor("huber", random_state=0).fit(*SCALED_DIABETES)
    best = scipy.optimize.minimize(lambda w: objective(ours, w[:-1], w[-1], *SCALED_DIABETES), np.r_[np.zeros(10), 150])
    assert -1e-6 <= objective(ours, ours.coef_, ours.intercept_, *SCALED_DIABETES) - best.fun <= ours.gap_


@given(
    st.integers(0, 10**6),
    st.sampled_from(["Hinge", "SquaredHinge", "Logistic", "Huber", "Quantile", "softmax"]),
    st.booleans(),
)
def test_weak_duality_for_any_slopes(seed, name, lasso):
    rng = np.random.default_rng(seed)
    loss = Multinomial() if name == "softmax" else getattr(o2b.losses, name)()
    targets = np.eye(3)[np.arange(12) % 3] if name == "softmax" else rng.choice([-1.0, 1.0], (12, 1))
    problem = LinearProblem(
        rng.normal(size=(12, 2)),
        targets,
        rng.dirichlet(np.ones(12))[:, None],
        loss,
        True,
        penalty=o2b.penalties.LeafPenalty(0.3 * lasso, 0.5 * (not lasso)),
    )

    def primal(flat):
        return problem.objective(model := flat.reshape(3, -1), problem.scores(model))

    best = scipy.optimize.minimize(primal, problem.null_model.ravel(), options={"maxiter": 20})
    slopes = loss.derivative(problem.scores(best.x.reshape(3, -1)), targets) + 0.2 * rng.normal(size=targets.shape)
    assert dual_value(problem, slopes) <= best.fun + 1e-12


@pytest.mark.parametrize("stretch", [1, 1e6])
@pytest.mark.parametrize("penalty", ["l2", None])
def test_unscaled_columns_do_as_well_as_least_squares(stretch, penalty):
    X, y = DIABETES[0] * np.r_[stretch, np.ones(9)], DIABETES[1]
    ours = O2BRegressor(penalty=penalty, random_state=0).fit(X, y)
    assert ours.score(X, y) >= peers.LinearRegression().fit(*DIABETES).score(*DIABETES) - 1.1e-3
    assert ours.gap_ <= 1e-3 * ours.objective_


def test_stopping_follows_tol():
    model = O2BClassifier(tol=1e-4, random_state=0).fit(*CANCER)
    assert model.gap_ <= 1e-4 * model.objective_
    assert O2BClassifier(tol=None, max_iter=37).fit(*CANCER).n_iter_ == 37
    with pytest.warns(ConvergenceWarning, match="certified gap is") as caught:
        model = O2BClassifier(max_iter=2, random_state=0).fit(*CANCER)
    assert (model.n_iter_, caught[0].filename) == (2, __file__)
    assert model.gap_ > 1e-3 * model.objective_


@pytest.mark.parametrize("penalty", ["l2", "l1", "elasticnet"])
@pytest.mark.parametrize("loss", ["log_loss", "squared_hinge", "squared_error", "huber", "poisson"])
def test_smooth_losses_reach_nine_digits(loss, penalty):
    estimator, data = (O2BClassifier, CANCER) if loss in ("log_loss", "squared_hinge") else (O2BRegressor, DIABETES)
    model = estimator(loss, penalty=penalty, tol=1e-9).fit(*data)
    assert model.gap_ <= 1e-9 * model.objective_


def test_an_unpenalised_fit_is_proved():
    ours = O2BRegressor("quantile", quantile=0.8, penalty=None).fit(*DIABETES)
    assert_certified(ours, peers.QuantileRegressor(quantile=0.8, alpha=0).fit(*DIABETES), *DIABETES)
    X, y = RAW_CANCER[:, :4], SICK
    classifier = O2BClassifier("log_loss", penalty=None).fit(X, y)
    assert_certified(classifier, logistic(np.inf).fit(X, y), X, y)
    assert max(model.gap_ / model.objective_ for model in (ours, classifier)) <= 1e-3


def test_an_optimum_of_zero_is_reached():
    X = np.random.default_rng(0).normal(size=(50, 3))
    np.testing.assert_allclose(O2BRegressor(penalty=None).fit(X, X @ [1, 2, 3]).coef_, [1, 2, 3])
    with pytest.warns(ConvergenceWarning, match="separation"):
        assert O2BClassifier("log_loss", penalty=None).fit(X, X[:, 0] > 0).objective_ < 1e-8


def test_a_small_fit_compiles_nothing(compilations):
    for loss in "hinge", "log_loss":
        O2BClassifier(loss).fit(*CANCER)
    assert compilations == []


def test_l1_gives_the_lassos_zeros():
    ours = O2BRegressor(penalty="l1", alpha=5.0, tol=1e-6, random_state=0).fit(*SCALED_DIABETES)
    lasso = peers.Lasso(5.0, tol=1e-10).fit(*SCALED_DIABETES)
    assert (lasso.coef_ == 0).sum() >= 4
    np.testing.assert_array_equal(ours.coef_ == 0, lasso.coef_ == 0)


def test_weights_of_zero_and_class_weights():
    X, y = CANCER
    kept = np.arange(len(y)) % 50 > 0
    absent = O2BClassifier(random_state=0).fit(X[kept], y[kept])
    zero = O2BClassifier(random_state=0).fit(np.where(kept[:, None], X, 1e9), y, sample_weight=kept)
    np.testing.assert_array_equal(zero.coef_, absent.coef_)
    ours = O2BClassifier("log_loss", class_weight="balanced", random_state=0).fit(X, y)
    peer = logistic(1 / (ours.alpha * len(y)), class_weight="balanced").fit(X, y)
    assert_certified(ours, peer, X, y, 1 / np.bincount(y)[y])
    np.testing.assert_allclose(ours.predict_proba(X), peer.predict_proba(X), atol=0.25)


def test_warm_start_and_verbose(capsys):
    model = O2BClassifier("log_loss", warm_start=True, verbose=1, random_state=0).fit(*CANCER)
    assert model.n_iter_ >= 3
    assert f"epoch {model.n_iter_}:" in capsys.readouterr().out
    assert model.fit(*CANCER).n_iter_ <= 2


def test_constant_targets_and_columns():
    model = O2BRegressor().fit(np.c_[DIABETES[0][:, :9], np.full(442, 7.0)], np.full(442, 3.0))
    assert (model.gap_, model.intercept_[0], abs(model.coef_).max()) == (0, 3, 0)


def test_wide_sparse_data_stays_sparse_and_matches_dense():
    X, y = text_like()
    ours = O2BRegressor(alpha=ALPHA, random_state=0).fit(X, y)
    tracemalloc.start()
    ours.fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * np.prod(X.shape) / 50
    assert_certified(ours, peers.Ridge(ALPHA * len(y), tol=1e-12).fit(X, y), X, y)
    dense = O2BRegressor(alpha=ALPHA, random_state=0).fit(X[:, np.unique(X.indices)].toarray(), y)
    assert abs(dense.objective_ - ours.objective_) <= max(dense.gap_, ours.gap_)


def test_a_method_of_ones_own():
    X, y = text_like()
    method = o2b.schedule_free(o2b.learners.AdaGrad(0.1), o2b.weights.Polynomial(3), average_only=True)
    for data in (DIABETES[0], scale(DIABETES[1])), (X, y):
        ours = O2BRegressor(alpha=ALPHA, method=method, random_state=0).fit(*data)
        assert_certified(ours, peers.Ridge(ALPHA * len(data[1]), tol=1e-12).fit(*data), *data)
    with pytest.raises(ValueError, match="per-coordinate"):
        O2BRegressor(method=o2b.classic(o2b.learners.AdaGradNorm())).fit(X, y)


def test_a_method_need_not_count_its_steps():
    X, y = DIABETES[0], scale(DIABETES[1])
    ours = O2BRegressor(alpha=ALPHA, method=o2b.last_iterate(o2b.learners.OGD(0.01)), random_state=0).fit(X, y)
    assert_certified(ours, peers.Ridge(ALPHA * len(y), tol=1e-12).fit(X, y), X, y)


def test_a_timestamp_beside_sparse_columns():
    X, y = text_like()
    times = np.random.default_rng(1).normal(size=len(y))
    centred, stamped = (scipy.sparse.hstack([X, 1e3 * times[:, None] + start], format="csr") for start in (0, 1.7e9))
    ours, plain = (O2BRegressor(alpha=ALPHA, random_state=0).fit(data, y + 5 * times) for data in (stamped, centred))
    assert (
        abs(objective(ours, ours.coef_, ours.intercept_, stamped, y + 5 * times) - plain.objective_)
        <= ours.gap_ + plain.gap_
    )


@pytest.mark.parametrize("loss", ["huber", "quantile"])
def test_one_wild_target_does_not_end_a_robust_fit(loss):
    X, y = SCALED_DIABETES
    # Beyond its kink, a target pulls as hard from any distance, so a tame one gives the same optimum.
    ours, tame = O2BRegressor(loss, quantile=0.8, random_state=0).fit(X, np.r_[1e10, y[1:]]), np.r_[1e3, y[1:]]
    best = scipy.optimize.minimize(lambda w: objective(ours, w[:-1], w[-1], X, tame), np.r_[np.zeros(10), 150]).fun
    assert objective(ours, ours.coef_, ours.intercept_, X, tame) <= best + ours.gap_ <= 1.01 * best


def test_a_class_of_weight_zero_is_never_predicted():
    model = O2BClassifier("log_loss", alpha=ALPHA, class_weight={0: 0}, random_state=0).fit(*IRIS)
    assert set(model.predict(IRIS[0])) == {1, 2}
