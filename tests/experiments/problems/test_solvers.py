import numpy as np
import pytest
from scipy import optimize, sparse
from sklearn.linear_model import LogisticRegression, QuantileRegressor
from sklearn.svm import LinearSVC

from o2bjax import losses
from o2bjax.domains import Ball, Box, L1Ball, Unconstrained
from o2bjax.experiments.config import ProblemConfig
from o2bjax.experiments.problems import load_problem
from o2bjax.experiments.problems._solvers import Minimiser, Risk, _shortened, best_constant_portfolio, minimise_risk

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 4)) * [1, 3, 0.2, 1]
Y = np.sign(X @ [1, -1, 2, 0] + 2 * RNG.normal(size=60))


@pytest.mark.parametrize(
    ("loss", "l2", "model"),
    [
        (losses.Hinge(), 1 / 60, LinearSVC(loss="hinge", fit_intercept=False, tol=1e-9, max_iter=10**6)),
        (losses.SquaredHinge(), 1 / 60, LinearSVC(fit_intercept=False, tol=1e-9)),
        (losses.Logistic(), 1 / 60, LogisticRegression(fit_intercept=False, tol=1e-10)),
        (losses.Quantile(0.3), 0, QuantileRegressor(quantile=0.3, alpha=0, fit_intercept=False)),
    ],
)
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix])
def test_optima_match_scikit_learn(loss, l2, model, form):
    risk = Risk(form(X), Y, loss, l2)
    assert risk(minimise_risk(risk, Unconstrained()).x) == pytest.approx(risk(model.fit(X, Y).coef_.ravel()), abs=1e-7)


def test_repeated_and_empty_columns_give_the_shortest_minimiser():
    wide = np.column_stack([X, 2 * X[:, 0], np.zeros(60)])
    x = minimise_risk(Risk(wide, Y, losses.Squared(), 0), Unconstrained()).x
    np.testing.assert_allclose(x, np.linalg.lstsq(wide, Y)[0], atol=1e-7)


@pytest.mark.parametrize(
    ("domain", "slack"),
    [
        (Ball(0.3), lambda x: 0.09 - x @ x),
        (Box(0.0, np.inf), lambda x: x),
        (L1Ball(0.4), lambda x: 0.4 - (2 * np.indices([2] * 4).reshape(4, -1).T - 1) @ x),
    ],
)
def test_the_hinge_loss_on_a_domain_matches_its_smooth_programme(domain, slack):
    constraints = {"type": "ineq", "fun": lambda v: np.r_[slack(v[:4]), v[4:], v[4:] - 1 + Y * (X @ v[:4])]}
    best = optimize.minimize(
        lambda v: v[4:].mean(), np.r_[np.zeros(4), np.ones(60)], constraints=constraints, tol=1e-11
    )
    risk = Risk(X, Y, losses.Hinge(), 0)
    x = minimise_risk(risk, domain).x
    assert risk(x) == pytest.approx(best.fun, abs=1e-7) and np.min(slack(x)) > -1e-12


def test_separable_classes_have_the_infimum_0(tmp_path):
    (tmp_path / "apart.csv").write_text("a,b,y\n1,2,yes\n2,1,yes\n-1,-3,no\n-2,0.5,no\n")
    for loss, attained in ("Logistic", False), ("Hinge", True):
        best = load_problem(ProblemConfig(data=str(tmp_path / "apart.csv"), loss=loss)).reference(Unconstrained())
        assert best.optimum == pytest.approx(0, abs=1e-12) and best.attained == attained and best.accuracy < 1e-7


def test_a_far_vertex_gives_way_to_a_short_minimiser():
    risk = Risk(np.array([[1.0, 1e-6], [0.0, 1.0], [1.0, 1.0]]), np.ones(3), losses.Hinge(), 0)
    far = Minimiser(np.array([0.0, 1e6]), "HiGHS", 0.0)
    assert risk(far.x) == 0
    np.testing.assert_allclose(_shortened(far, risk).x, 1, atol=0.1)


def test_the_best_portfolio_of_cash_and_a_seesaw_is_half_of_each():
    np.testing.assert_allclose(best_constant_portfolio(np.array([[1, 2], [1, 0.5]] * 5)).x, 0.5, atol=1e-6)
