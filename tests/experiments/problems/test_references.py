import numpy as np
import pytest
from scipy import optimize
from sklearn.datasets import dump_svmlight_file
from sklearn.linear_model import LogisticRegression, QuantileRegressor
from sklearn.svm import LinearSVC

from o2bjax.domains import Ball, Box, L1Ball, Simplex, Unconstrained
from o2bjax.experiments.config import ProblemConfig
from o2bjax.experiments.problems import load_problem

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 4)) * [1, 3, 0.2, 1]
Y = np.sign(X @ [1, -1, 2, 0] + 2 * RNG.normal(size=60))


def problem_of(folder, features, labels, suffix=".csv", **settings):
    path = folder / f"rows{suffix}"
    if suffix == ".csv":
        np.savetxt(path, np.column_stack([features, labels]), delimiter=",")
    else:
        dump_svmlight_file(features, labels, str(path), zero_based=False)
    return load_problem(ProblemConfig(data=str(path), **settings))


@pytest.mark.parametrize(
    ("loss", "l2", "model"),
    [
        ("Hinge", 1 / 60, LinearSVC(loss="hinge", fit_intercept=False, tol=1e-9, max_iter=10**6)),
        ("SquaredHinge", 1 / 60, LinearSVC(fit_intercept=False, tol=1e-9)),
        ("Logistic", 1 / 60, LogisticRegression(fit_intercept=False, tol=1e-10)),
        ({"name": "Quantile", "quantile": 0.3}, 0, QuantileRegressor(quantile=0.3, alpha=0, fit_intercept=False)),
    ],
)
@pytest.mark.parametrize("suffix", [".csv", ".svm"])
def test_optima_match_scikit_learn_and_compile_no_solver(loss, l2, model, suffix, tmp_path, compilations):
    problem = problem_of(tmp_path, X, Y, suffix, loss=loss, l2=l2)
    best = problem.reference(Ball(100.0))
    assert best.optimum == pytest.approx(problem.objective(model.fit(X, Y).coef_.ravel()), abs=1e-7)
    assert best.accuracy < 1e-7 and not any("run" in name for name in compilations)


def test_repeated_and_empty_columns_give_the_shortest_minimiser(tmp_path):
    wide = np.column_stack([X, 2 * X[:, 0], np.zeros(60)])
    x = problem_of(tmp_path, wide, Y, ".svm", loss="Squared").reference(Unconstrained()).x
    np.testing.assert_allclose(x, np.linalg.lstsq(wide, Y)[0][: len(x)], atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("domain", "slack"),
    [
        (Ball(0.3), lambda x: 0.09 - x @ x),
        (Box(0.0, np.inf), lambda x: x),
        (L1Ball(0.4), lambda x: 0.4 - (2 * np.indices([2] * 4).reshape(4, -1).T - 1) @ x),
    ],
)
def test_the_hinge_loss_on_a_domain_matches_its_smooth_programme(domain, slack, tmp_path):
    constraints = {"type": "ineq", "fun": lambda v: np.r_[slack(v[:4]), v[4:], v[4:] - 1 + Y * (X @ v[:4])]}
    best = optimize.minimize(
        lambda v: v[4:].mean(), np.r_[np.zeros(4), np.ones(60)], constraints=constraints, tol=1e-11
    )
    found = problem_of(tmp_path, X, Y, loss="Hinge").reference(domain)
    assert found.optimum == pytest.approx(best.fun, abs=1e-7) and np.min(slack(np.array(found.x))) > -1e-12


def test_separable_classes_have_the_infimum_0(tmp_path):
    (tmp_path / "apart.csv").write_text("a,b,y\n1,2,yes\n2,1,yes\n-1,-3,no\n-2,0.5,no\n")
    for loss, attained in ("Logistic", False), ("Hinge", True):
        best = load_problem(ProblemConfig(data=str(tmp_path / "apart.csv"), loss=loss)).reference(Unconstrained())
        assert best.optimum == pytest.approx(0, abs=1e-12) and best.attained == attained and best.accuracy < 1e-7


def test_of_many_minimisers_a_short_one_is_taken(tmp_path):
    rows = np.array([[1.0, 1e-6], [0.0, 1.0], [-1.0, -1.0]])
    best = problem_of(tmp_path, rows, [1, 1, -1], loss="Hinge").reference(Unconstrained())
    assert best.optimum < 1e-6 and best.norm <= 2 * 2**0.5


@pytest.mark.slow
def test_the_best_portfolio_of_cash_and_a_seesaw_is_half_of_each(tmp_path):
    np.savetxt(tmp_path / "relatives.csv", [[1, 2], [1, 0.5]] * 5, delimiter=",")
    problem = load_problem(ProblemConfig(kind="portfolio", data=str(tmp_path / "relatives.csv")))
    np.testing.assert_allclose(problem.reference(Simplex()).x, 0.5, atol=1e-4)
