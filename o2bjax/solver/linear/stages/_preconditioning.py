"""A change of variables that evens out the curvature. The objective stays the user's."""

import dataclasses

import numpy as np
import scipy.linalg
import scipy.sparse

from o2bjax._threads import in_parallel
from o2bjax.solver.linear.problem import MOST_FACTORED_COLUMNS, LinearProblem, row_chunks

_GRAM_OPERATIONS = 4e9  # Above this, correlations come from a sample of the rows.
_GRAM_ROWS = (8, 200)  # The least and the most rows of that sample, for each column.
_WHITENED_AT_ONCE = 1 << 19  # This many entries make an efficient product and a small copy.
# Near an optimum most rows are where the loss is nearly linear, so the mean curvature is this share of the initial one.
_LATE_CURVATURE = 0.02
_LEAST_VARIANCE = 1e-11  # The factorisation's own rounding may leave this share of a column's variance.
_DATA_ROUNDINGS = 10  # The data's rounding may leave this many machine epsilons of it.


@dataclasses.dataclass(frozen=True)
class Preconditioner:
    """`coef = basis @ x[:-1]` and `intercept = x[-1] − center @ coef`. The penalty stays separable in x.

    Attributes:
        basis: A square matrix, or a vector that stands for a diagonal one.
        center: The columns' means, or zeros if they may not be subtracted.
    """

    basis: np.ndarray
    center: np.ndarray

    @classmethod
    def for_problem(cls, problem: LinearProblem) -> "Preconditioner":
        """Whitens dense data. An L1 penalty needs the original axes, so it, like wide data, gets only scaling."""
        center, variances = _column_moments(problem)
        ridge = problem.l2 / (_LATE_CURVATURE * problem.curvature_scale * problem.total_weight)
        # A column with no variance and no ridge cannot move the objective, so any scale will do.
        diagonal = np.where(variances + ridge > 0, variances + ridge, 1.0)
        if problem.is_sparse or problem.l1 > 0 or len(center) > MOST_FACTORED_COLUMNS:
            return cls(diagonal**-0.5, center)
        return cls(_whitening(problem, center, diagonal), center)

    def _apply(self, x: np.ndarray) -> np.ndarray:
        return self.basis @ x if self.basis.ndim == 2 else self.basis[:, None] * x

    def to_model(self, x: np.ndarray) -> np.ndarray:
        coef = self._apply(x[:-1])
        return np.vstack([coef, x[-1] - np.einsum("i,ij", self.center, coef)])

    def from_model(self, model: np.ndarray) -> np.ndarray:
        x = coef = model[:-1]
        if coef.any():
            x = np.linalg.solve(self.basis, coef) if self.basis.ndim == 2 else coef / self.basis[:, None]
        return np.vstack([x, model[-1] + self.center @ coef])

    def pull_back(self, gradient: np.ndarray) -> np.ndarray:
        """A gradient with respect to the model, as one with respect to x."""
        centred = gradient[:-1] - np.outer(self.center, gradient[-1])
        return np.vstack([self.basis.T @ centred if self.basis.ndim == 2 else self._apply(centred), gradient[-1]])

    def penalties(self, problem: LinearProblem) -> tuple[np.ndarray, np.ndarray]:
        """The L1 and the L2 strength of each coordinate of x."""
        lengths = np.append(np.linalg.norm(self.basis, axis=0) if self.basis.ndim == 2 else self.basis, 0.0)
        return problem.l1 * lengths[:, None], problem.l2 * lengths[:, None] ** 2

    def dense_rows(self, problem: LinearProblem, order: np.ndarray, out: np.ndarray) -> None:
        """Writes the rows in this order and in the new variables, with the intercept's column last."""
        X = problem.X
        center, basis = self.center.astype(X.dtype), self.basis.astype(X.dtype)
        product: np.ufunc = np.matmul if basis.ndim == 2 else np.multiply

        def write(rows: slice) -> None:
            product(X[order[rows]] - center, basis, out=out[rows, :-1])

        in_parallel(write, row_chunks(len(X), X.shape[1], _WHITENED_AT_ONCE))
        out[: len(X), -1] = problem.fit_intercept

    def sparse_rows(self, problem: LinearProblem) -> scipy.sparse.csr_array:
        X = problem.X
        values = self.basis.astype(np.float32).take(X.indices)
        values *= X.data
        scaled = scipy.sparse.csr_array((values, X.indices, X.indptr), shape=X.shape)
        return _with_intercept_column(scaled, problem.fit_intercept)


def _with_intercept_column(X: scipy.sparse.csr_array, fit_intercept: bool) -> scipy.sparse.csr_array:
    if not fit_intercept:
        return scipy.sparse.csr_array((X.data, X.indices, X.indptr), shape=(X.shape[0], X.shape[1] + 1))
    ones = scipy.sparse.csr_array(np.ones((X.shape[0], 1), X.dtype))
    return scipy.sparse.hstack([X, ones], format="csr")


def _column_moments(problem: LinearProblem) -> tuple[np.ndarray, np.ndarray]:
    """Each column's weighted center and its variance around that. The center is 0 where it may not be subtracted."""
    X, weights = problem.X, problem.weights.mean(axis=1) / problem.total_weight
    if problem.is_sparse or not problem.fit_intercept:
        return np.zeros(X.shape[1]), problem.rows.column_squares(weights[:, None])[:-1, 0]
    chunks = row_chunks(*X.shape)
    # The center is measured from a row, so that a constant column has exactly no variance.
    center = (X[0] + sum(weights[rows] @ (X[rows] - X[0]) for rows in chunks)).astype(X.dtype).astype(float)
    return center, np.asarray(sum(weights[rows] @ (X[rows] - center) ** 2 for rows in chunks))


def _whitening(problem: LinearProblem, center: np.ndarray, diagonal: np.ndarray) -> np.ndarray:
    """A basis with orthogonal columns in which the covariance plus the ridge is the identity."""
    X, columns = problem.X, len(center)
    count = int(np.clip(_GRAM_OPERATIONS / columns**3, *_GRAM_ROWS) * columns)
    sample = np.sort(np.random.default_rng(0).permutation(len(X))[:count])
    weights, scales = problem.weights[sample].mean(axis=1, keepdims=True), diagonal**-0.5
    standardised = (X[sample] - center) * scales
    standardised *= np.sqrt(weights / weights.sum())
    gram = standardised.T @ standardised
    # The floor stops collinear columns from magnifying the data's rounding into features.
    floor = max(_DATA_ROUNDINGS * float(np.finfo(X.dtype).eps), _LEAST_VARIANCE)
    np.fill_diagonal(gram, np.maximum(gram.diagonal(), 1) + floor)
    # Factoring the scaled matrix, and rotating afterwards, works however unequal the columns' scales are.
    inverse_root = scipy.linalg.solve_triangular(np.linalg.cholesky(gram), np.diag(scales), lower=True)
    return inverse_root.T @ np.linalg.eigh(inverse_root @ inverse_root.T)[1]
