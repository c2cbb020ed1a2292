"""Small problems, and their minima from SciPy's solvers."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import linprog, minimize

GENERATOR = np.random.default_rng(0)
X = GENERATOR.normal(size=(300, 6)) + GENERATOR.normal(size=(300, 1))
Y = X @ np.array([1.0, -2, 0, 0, 0.5, 0]) + GENERATOR.normal(size=300)
ZEROS = np.zeros(6)


def slow(test):
    """For a test that compiles a solver of its own, which takes seconds. The quick tests share a few."""
    return pytest.mark.slow(pytest.mark.exhaustive(test))


def absolute(w, example):
    return jnp.abs(example[0] @ w - example[1])


def squared(w, example):
    return (example[0] @ w - example[1]) ** 2 / 2


def logistic(w, example):
    return jnp.logaddexp(0, -jnp.sign(example[1]) * (example[0] @ w))


def least_absolute(X, y, l1=0.0, lower=-np.inf, upper=np.inf, total=None, l1_radius=None):
    """The minimum of the mean absolute error, as a linear program in w, |w| and the absolute errors."""
    (n, d), eye = X.shape, np.eye(X.shape[1])
    rows = [[s * X, np.zeros((n, d)), -np.eye(n)] for s in (1, -1)] + [
        [s * eye, -eye, np.zeros((d, n))] for s in (1, -1)
    ]
    A, b = np.block(rows), np.concatenate([y, -y, np.zeros(2 * d)])
    if l1_radius is not None:
        A, b = np.vstack([A, np.repeat([0, 1, 0], [d, d, n])]), np.append(b, l1_radius)
    equality = {} if total is None else {"A_eq": [np.repeat([1, 0], [d, d + n])], "b_eq": [total]}
    bounds = [(lower, upper)] * d + [(0, None)] * (d + n)
    return linprog(np.repeat([0, l1, 1 / n], [d, d, n]), A, b, bounds=bounds, **equality).fun


def least_squares(X, y, l2=0.0):
    scales = np.abs(X).max(axis=0)
    stacked = np.vstack([X / scales, np.diag(np.sqrt(len(X) * l2) / scales)])
    w = np.linalg.lstsq(stacked, np.append(y, np.zeros(X.shape[1])), rcond=1e-13)[0] / scales
    return np.mean((X @ w - y) ** 2) / 2 + l2 * w @ w / 2


def smooth_minimum(function, x0, **options):
    return minimize(function, x0, method="SLSQP", options={"ftol": 1e-14, "maxiter": 1000}, **options).fun


def assert_proved(solution, minimum, rtol=1e-3, slack=1e-9):
    assert solution.converged and solution.reason is None
    assert -slack <= solution.value - minimum <= solution.gap + slack
    assert solution.gap <= rtol * abs(solution.value)
