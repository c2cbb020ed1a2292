"""`solve` and `certify` with the library's losses, which the linear methods take."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.linear_model import Lasso, LogisticRegression
from sklearn.svm import LinearSVC
from solver.problems import ZEROS, X, Y, assert_proved, least_absolute, least_squares, slow

import o2bjax as o2b
from o2bjax.losses import Hinge, Logistic, Quantile, Squared
from o2bjax.penalties import L1, L2

ROWS = X * (np.abs(X) > 0.5)
FORMS = [np.asarray, sparse.csr_array, sparse.coo_matrix]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("labels", [np.sign(Y), Y > 0], ids=["signs", "bits"])
def test_a_support_vector_machine(form, labels, compilations):
    peer = LinearSVC(loss="hinge", C=1 / 3, fit_intercept=False, tol=1e-10, max_iter=10**6).fit(ROWS, labels).coef_[0]
    solution = o2b.solve(Hinge(), ZEROS, (form(ROWS), labels), penalty=L2(0.01), rtol=1e-6)
    assert_proved(solution, np.maximum(1 - np.sign(Y) * (ROWS @ peer), 0).mean() + 0.005 * peer @ peer, 1e-6)
    assert solution.history.gaps[-1] == solution.gap and "run" not in " ".join(compilations)


@pytest.mark.parametrize("form", FORMS[:2])
def test_a_column_of_ones_with_no_penalty_is_an_intercept(form):
    peer, weights = Lasso(0.2, tol=1e-13), np.arange(300) % 3
    best = np.append(peer.fit(ROWS, Y + 9, weights).intercept_, peer.coef_)
    rows, strengths = np.column_stack([np.ones(300), ROWS]), 0.2 * (np.arange(7) > 0)
    solution = o2b.solve(Squared(), np.ones(7), (form(rows), Y + 9), None, L1(strengths), 1e-9, sample_weight=weights)
    assert_proved(solution, np.average((rows @ best - Y - 9) ** 2, weights=weights) / 2 + strengths @ abs(best), 1e-9)
    assert (solution.x == 0).tolist() == (best == 0).tolist() and (best == 0).any()


def test_the_value_is_that_of_a_float32_answer():
    solution = o2b.solve(Quantile(), np.float32(ZEROS), (X, Y))
    assert_proved(solution, least_absolute(X, Y) / 2)
    assert solution.x.dtype == np.float32 and solution.value == pytest.approx(
        np.abs(X @ solution.x - Y).mean() / 2, 1e-13
    )


def test_certify_brackets_another_solvers_point():
    def objective(w):
        return np.logaddexp(0, -np.sign(Y) * (ROWS @ w)).mean() + 0.005 * w @ w

    best = LogisticRegression(C=1 / 3, fit_intercept=False, tol=1e-12).fit(ROWS, Y > 0).coef_[0]
    proof = o2b.certify(Logistic(), 0.9 * best, (sparse.csr_array(ROWS), Y > 0), penalty=L2(0.01))
    assert proof.floor <= objective(0.9 * best) - objective(best) + 1e-12 <= proof.gap + 2e-12 <= 1.5 * proof.floor


@slow
def test_sparse_rows_on_a_domain_go_to_the_general_method():
    solution = o2b.solve(Quantile(), ZEROS, (sparse.csr_array(ROWS), Y), o2b.domains.Box(-0.5, 0.3))
    assert_proved(solution, least_absolute(ROWS, Y, 0, -0.5, 0.3) / 2)


@slow
def test_so_do_columns_with_different_strengths():
    strengths = np.arange(1.0, 7.0)
    assert_proved(
        o2b.solve(Squared(), ZEROS, (X, Y), penalty=L2(strengths)), least_squares(X / strengths[None] ** 0.5, Y, 1.0)
    )


def test_running_out_of_epochs_warns_with_a_true_gap():
    with pytest.warns(RuntimeWarning, match="ran out of epochs after 3"):
        solution = o2b.solve(Quantile(), ZEROS, (X, Y), rtol=1e-9, max_epochs=3)
    assert solution.value - solution.gap <= least_absolute(X, Y) / 2


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        ((sparse.csr_array(ROWS), Y[1:]), ValueError, "a row for each label"),
        ((sparse.csr_array(ROWS[:, 1:]), Y), ValueError, "a column for each entry"),
        pytest.param((np.where(X > 4, np.nan, X), Y), FloatingPointError, "holds NaN", marks=pytest.mark.slow),
    ],
)
def test_bad_data(data, error, message):
    with pytest.raises(error, match=message):
        o2b.solve(Squared(), ZEROS, data)
