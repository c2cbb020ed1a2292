"""Factorises `Xᵀ diag(weights) X + diag(ridge)`, through the columns or through the rows, whichever are fewer.

The ridge is the curvature that the penalty and any damping add to each coordinate.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import scipy.linalg.lapack

from o2bjax.solver.linear.problem import MOST_FACTORED_COLUMNS, LinearProblem, gram_cost, gram_matrix

Map: TypeAlias = Callable[[np.ndarray], np.ndarray]
NewtonStep: TypeAlias = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]

_JITTER = 1e-13  # This share of the diagonal keeps the matrix of collinear columns positive definite.
_JITTER_GROWTH = 1000  # If it does not, it grows by this factor, so that few factorisations are wasted.
_MOST_DISPARITY = 1e6  # A column with this many times the median sum of squares would swamp the rest in `X Xᵀ`.
_LEAST_RIDGE = 1e-12  # The `X Xᵀ` form divides by the ridge, so with no penalty it is this share of the curvature.


def _is_wide(problem: LinearProblem) -> bool:
    """Whether to factorise `X Xᵀ` rather than `Xᵀ X`. It sums over the columns, so their sizes must be comparable."""
    if problem.X.shape[0] >= problem.X.shape[1]:
        return False
    squares = problem.column_squares[:-1][problem.column_squares[:-1] > 0]
    return bool(not len(squares) or squares.max() <= _MOST_DISPARITY * np.median(squares))


def factoring_cost(problem: LinearProblem) -> float:
    """About how many operations one exact Newton step on one output takes, or infinity if the matrix is too large."""
    if min(problem.X.shape) > MOST_FACTORED_COLUMNS:
        return np.inf
    X, is_wide = problem.X, _is_wide(problem)
    size = X.shape[0] if is_wide else X.shape[1]
    if size > MOST_FACTORED_COLUMNS:
        return np.inf
    return gram_cost(X if not is_wide else X.T.tocsr() if problem.is_sparse else X.T) + size**3 / 3


def factorised(matrix: np.ndarray, ridge: np.ndarray | float) -> Map:
    """The inverse of `matrix + diag(ridge)`, as a function."""
    diagonal, jitter = matrix.diagonal() + ridge, _JITTER
    while jitter < 1:
        shifted = matrix.copy()
        shifted.flat[:: len(shifted) + 1] = np.where(diagonal > 0, diagonal * (1 + jitter), 1)
        factor, failure = scipy.linalg.lapack.dpotrf(shifted.T, lower=True, overwrite_a=True, clean=False)
        if not failure:
            return lambda wanted: scipy.linalg.lapack.dpotrs(factor, wanted, lower=True)[0]
        jitter *= _JITTER_GROWTH
    raise np.linalg.LinAlgError("the Hessian is not finite")


def newton_steps(problem: LinearProblem, curvatures: np.ndarray, ridge: np.ndarray) -> NewtonStep:
    """For a problem with one output, maps the rows' slopes and the penalty's gradient to a step and its scores."""
    if _is_wide(problem):
        return _through_rows(problem, curvatures, ridge)
    size = len(ridge) - (not problem.fit_intercept)
    inverse = factorised(gram_matrix(problem.X, (problem.weights * curvatures)[:, 0])[:size, :size], ridge[:size, 0])

    def step(slopes: np.ndarray, of_penalty: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        direction = np.zeros_like(ridge)
        direction[:size] = -inverse((problem.gradient(slopes) + of_penalty)[:size])
        return direction, problem.scores(direction)

    return step


def _through_rows(problem: LinearProblem, curvatures: np.ndarray, ridge: np.ndarray) -> NewtonStep:
    """Solves for the slopes after the step, and reads the step from those. The curvatures must be positive."""
    rows, roots = problem.rows, np.sqrt(problem.weights * curvatures)
    if problem.l2 and not problem.l1:
        inverse_ridge, kernel = np.full_like(ridge, 1 / problem.l2), rows.kernel / problem.l2
    else:
        least = (not problem.l1) * _LEAST_RIDGE * problem.curvature_scale * problem.column_squares[:, None]
        inverse_ridge = 1 / np.where(ridge + least > 0, ridge + least, np.inf)
        kernel = rows.weighted_kernel(inverse_ridge[:-1, 0])
    inverse_ridge[-1] = 0
    # Centred columns leave the kernel singular along the intercept. Adding a constant mends that and changes no step.
    constant = problem.fit_intercept * kernel.diagonal().mean()
    inverse = factorised(roots * (kernel + constant) * roots.T, 1.0)
    of_ones = roots * inverse(roots)

    def solve(wanted: np.ndarray, of_penalty: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
        weighted = roots * inverse(roots * wanted)
        intercept = -weighted.sum() / of_ones.sum() * problem.fit_intercept
        weighted += intercept * of_ones
        direction = -inverse_ridge * (of_penalty + rows.transposed_times(weighted))
        direction[-1] = intercept
        return direction, weighted

    def step(slopes: np.ndarray, of_penalty: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        direction, weighted = solve(slopes / curvatures - rows.times(inverse_ridge * of_penalty), of_penalty)
        # A small ridge magnifies rounding, so the scores' change is taken from the slopes, and the step is refined.
        actual = rows.times(direction)
        movement = np.where(roots > 0, (weighted / problem.weights - slopes) / curvatures, actual)
        return direction + solve(actual - movement, 0.0)[0], movement

    return step
