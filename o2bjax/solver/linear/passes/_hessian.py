"""Solves Newton's equations for a linear model: by a factorisation if that is affordable, or by conjugate gradients."""

import functools

import numpy as np

from o2bjax._threads import in_parallel
from o2bjax.solver.linear.passes._factors import Map, factorised
from o2bjax.solver.linear.problem import MOST_FACTORED_COLUMNS, LinearProblem, Products, gram_cost, gram_matrix

NEAR = 10.0
"""A step that gains at most this many times the wanted gap may end near enough to the optimum to prove it."""

_GRAM_OPERATIONS = 1e9  # Above this cost, the matrix to factorise comes from a sample of the rows.
_FEW_COLUMNS = 64  # With this few columns, forming the whole matrix costs no more than conjugate gradients would.
_GRAM_ROWS = (4, 50)  # The least and the most rows of that sample, for each column.
_DENSE_OPERATIONS = 20  # A matrix-vector product takes as long as this many operations for each dense entry.
_SPARSE_OPERATIONS = 100  # The same for each sparse entry.
_DESCENT_OPERATIONS = 1e4  # The same for a pass of coordinate descent, under an L1 penalty.
_ACTIVE_SETS = 3  # A pass of the active-set method costs about this many times the cube of the unknowns.
_FACTOR_ENTRIES = 1 << 23  # Above this, the classes share one factorisation, so memory does not grow with them.
_COUPLED_UNKNOWNS = 400  # Up to this many unknowns, a multinomial model's whole Hessian is formed.
_COUPLED_L1_UNKNOWNS = 1000  # The limit is higher under an L1 penalty, where only a part of it is factorised.
_FLOAT32_DECADES = 16  # Sums of squares within this many decades of 1 leave float32 room for the weights.
_LEAST_ITERATIONS = 30  # With fewer, a diagonal preconditioner is not worth trying.
_MOST_ITERATIONS = 200  # More would gain less than a new pass.
_STEP_RESIDUAL = 1e-2  # For a step, conjugate gradients reduce the squared residual by this factor.
_PROOF_RESIDUAL = 1e-8  # For a proof, they reduce it by up to this factor.


def response(curvatures: np.ndarray, probabilities: np.ndarray | None, movement: np.ndarray) -> np.ndarray:
    """How the rows' slopes change when their scores do."""
    if probabilities is None:
        return curvatures * movement
    return probabilities * (movement - np.einsum("ij,ij->i", probabilities, movement)[:, None])


class Hessian:
    """The Hessian of a problem that has no independent parts. It acts on arrays that are shaped like a model.

    Attributes:
        is_formed: Whether it is held as a matrix, which makes `times` cheap and `solve` exact.
    """

    def __init__(
        self, problem: LinearProblem, curvatures: np.ndarray, probabilities: np.ndarray | None, ridge: np.ndarray
    ) -> None:
        """Forms the matrix if that is cheap.

        Args:
            problem: The problem.
            curvatures: The diagonal of each row's Hessian in its scores.
            probabilities: For the multinomial loss, the classes' probabilities, which give the rest of that Hessian.
            ridge: What to add to the diagonal, as a column or shaped like a model.
        """
        self._problem, self._rows, self._weights, self._kept = problem, problem.rows, problem.weights, slice(None)
        self._curvatures, self._probabilities = curvatures, probabilities
        (rows, columns), outputs = problem.X.shape, curvatures.shape[1]
        self._ridge = np.broadcast_to(ridge, (columns + 1, outputs))
        self._fitted = columns + problem.fit_intercept  # The rows of a model that may move are the first this many.
        # Rows without curvature add nothing, so they are left out if they are the majority.
        if probabilities is None and 0 < np.count_nonzero(curvatures) < rows / 2:
            self._kept = np.flatnonzero(curvatures)  # type: ignore[assignment]
            self._rows = Products(problem.X[self._kept])
            self._weights = problem.weights[self._kept]
            self._curvatures = curvatures[self._kept]
        self._can_factorise = columns <= MOST_FACTORED_COLUMNS
        per_entry = _SPARSE_OPERATIONS if problem.is_sparse else _DENSE_OPERATIONS
        product = per_entry * max(self._rows.entries, 1) * outputs**0.5
        # A diagonal preconditioner is tried first, for as many iterations as a factorisation would cost.
        self._trials = int(min(columns**3 * self._block_count / 3 / product, _MOST_ITERATIONS))
        self.is_formed = self._is_worth_forming()

    def _is_worth_forming(self) -> bool:
        X, outputs, has_l1 = self._rows.X, self._ridge.shape[1], self._problem.l1 > 0
        (rows, columns), grams = X.shape, max(outputs * (outputs - 1) // 2, 1)
        most_unknowns = _COUPLED_L1_UNKNOWNS if has_l1 else _COUPLED_UNKNOWNS
        if not self._can_factorise or (outputs > 1 and self._ridge.size > most_unknowns):
            return False
        if has_l1:
            work = grams * gram_cost(X) + _ACTIVE_SETS * self._ridge.size**3
            return bool(work <= max(_GRAM_OPERATIONS, _DESCENT_OPERATIONS * self._rows.entries * outputs**0.5))
        is_cheap = columns * outputs <= _FEW_COLUMNS or grams * gram_cost(X) <= _GRAM_OPERATIONS
        needs_it = self._trials < _LEAST_ITERATIONS or columns**3 <= _GRAM_OPERATIONS / 10
        return bool((is_cheap or rows * grams <= _GRAM_ROWS[0] * columns) and needs_it)

    @property
    def _block_count(self) -> int:
        unknowns, outputs = self._ridge.shape
        return 1 if outputs * unknowns**2 > _FACTOR_ENTRIES else outputs

    @functools.cached_property
    def matrix(self) -> np.ndarray:
        """The whole Hessian, for a model that is flattened by rows."""
        X, (size, classes), probabilities = self._rows.X, self._ridge.shape, self._probabilities
        if probabilities is None:
            matrix = gram_matrix(X, (self._weights * self._curvatures)[:, 0])
        else:
            blocks = np.zeros((size, classes, size, classes))
            for j, k in zip(*np.triu_indices(classes, 1), strict=True):
                gram = gram_matrix(X, self._weights[:, 0] * probabilities[:, j] * probabilities[:, k])
                blocks[:, j, :, k] = blocks[:, k, :, j] = -gram
                blocks[:, j, :, j] += gram
                blocks[:, k, :, k] += gram
            matrix = blocks.reshape(size * classes, -1)
        matrix.flat[:: len(matrix) + 1] += self._ridge.ravel()
        return matrix

    @functools.cached_property
    def diagonal(self) -> np.ndarray:
        if self.is_formed:
            return self.matrix.diagonal().reshape(self._ridge.shape)
        return self._rows.column_squares(self._weights * self._curvatures) + self._ridge

    def times(self, direction: np.ndarray) -> np.ndarray:
        if self.is_formed:
            return (self.matrix @ direction.ravel()).reshape(direction.shape)

        def pushes(rows: slice, movement: np.ndarray) -> np.ndarray:
            probabilities = None if self._probabilities is None else self._probabilities[rows]
            return self._weights[rows] * response(self._curvatures[rows], probabilities, movement)

        image = self._rows.there_and_back(direction, pushes)
        image += self._ridge * direction
        return image

    def solve_exactly(self, wanted: np.ndarray, is_free: np.ndarray) -> np.ndarray:
        """Solves `Hessian @ direction = wanted` on the free coordinates alone. It needs `is_formed`."""
        places, direction = np.flatnonzero(is_free), np.zeros(wanted.shape)
        if len(places):
            inverse = factorised(self.matrix.take(places, 0).take(places, 1), 0.0)
            direction.flat[places] = inverse(wanted.flat[places])
        return direction

    def solve(self, wanted: np.ndarray, accuracy: float) -> np.ndarray:
        """Solves `Hessian @ direction = wanted` approximately. An intercept that is not fitted stays where it is.

        Args:
            wanted: The negative gradient.
            accuracy: The wanted gap. A step that gains little more than this is solved accurately enough to prove it.
        """
        if self.is_formed:
            is_free = np.ones(wanted.shape, bool)
            is_free[self._fitted :] = False
            return self.solve_exactly(wanted, is_free)
        if self._trials >= _LEAST_ITERATIONS or not self._can_factorise:
            inverse = 1 / np.where(self.diagonal > 0, self.diagonal, np.inf)
            limit = self._trials if self._can_factorise else _MOST_ITERATIONS
            direction, is_solved = self._iterate(lambda residual: inverse * residual, wanted, accuracy, limit)
            if is_solved or not self._can_factorise:
                return direction
        return self._iterate(self._block_inverse(), wanted, accuracy, _MOST_ITERATIONS)[0]

    def _iterate(self, inverse: Map, wanted: np.ndarray, accuracy: float, limit: int) -> tuple[np.ndarray, bool]:
        """Conjugate gradients. The residual is measured through `inverse`, so the columns' scales do not matter."""
        problem = self._problem

        def preconditioned(residual: np.ndarray) -> np.ndarray:
            direction = inverse(residual)
            if problem.loss.is_coupled:
                # Adding the same to every class changes no loss, and the preconditioner does not know that.
                direction -= direction @ np.full((direction.shape[1], 1), 1 / direction.shape[1])
            return direction

        solution, residual, gain = np.zeros_like(wanted), wanted.copy(), 0.0
        residual[self._fitted :] = 0
        direction = preconditioned(residual)
        size = first_size = np.vdot(residual, direction)
        for _ in range(limit):
            if size <= _STEP_RESIDUAL * first_size:
                # Without an L1 penalty, the residual costs the proof its square over twice the L2 penalty.
                is_proof = np.vdot(residual, residual) <= problem.l2 * accuracy / 2
                if gain > NEAR * accuracy or is_proof or size <= _PROOF_RESIDUAL * first_size:
                    return solution, True
            image = self.times(direction)
            image[self._fitted :] = 0
            curvature = np.vdot(direction, image)
            if not curvature > 0:
                return solution, True
            solution += size / curvature * direction
            residual -= size / curvature * image
            fresh, earlier_size, gain = preconditioned(residual), size, gain + size**2 / curvature / 2
            size = np.vdot(residual, fresh)
            direction = fresh + size / earlier_size * direction
        return solution, False

    def _block_inverse(self) -> Map:
        """The inverse of an estimate of each output's own block of the Hessian, or of their mean."""
        weights, ridge, X, fitted = self._weights * self._curvatures, self._ridge, self._rows.X, self._fitted
        if self._block_count == 1:
            weights, ridge = weights.mean(axis=1, keepdims=True), ridge.mean(axis=1, keepdims=True)
        columns = X.shape[1]
        count = int(np.clip(_GRAM_OPERATIONS / self._block_count / columns**3, *_GRAM_ROWS) * columns)
        sizes = self._problem.row_sizes[self._kept] if count < X.shape[0] else None
        squares = self._problem.column_squares
        decades = np.log10(squares[squares > 0])
        is_moderate = np.abs(decades).max() < _FLOAT32_DECADES

        def factor_of(output: int) -> Map:
            chosen, kept = (
                (slice(None), weights[:, output]) if sizes is None else _sample(weights[:, output], sizes, count)
            )
            # Products with float32 data are no more exact than that, so their preconditioner need not be.
            gram = gram_matrix(X[chosen], kept, X.dtype if is_moderate else float)
            gram.flat[:: len(gram) + 1] += ridge[:, output]
            return factorised(gram[:fitted, :fitted], 0.0)

        factors = in_parallel(factor_of, range(self._block_count))
        outputs = [slice(None)] if len(factors) == 1 else [slice(k, k + 1) for k in range(len(factors))]

        def inverse(residual: np.ndarray) -> np.ndarray:
            direction = np.zeros_like(residual)
            for factor, each in zip(factors, outputs, strict=True):
                direction[:fitted, each] = factor(residual[:fitted, each])
            return direction

        return inverse


def _sample(weights: np.ndarray, sizes: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """An importance sample of about `count` rows, by their share of the Hessian, and its weights."""
    totals = np.cumsum(weights * sizes)
    if not totals[-1] > 0:
        return np.arange(1), np.zeros(1)
    # Stratified sampling has less variance than independent draws.
    marks = (np.arange(count) + np.random.default_rng(0).random(count)) * totals[-1] / count
    chosen, repeats = np.unique(np.searchsorted(totals[:-1], marks, side="right"), return_counts=True)
    return chosen, repeats * totals[-1] / count / sizes[chosen]
