"""Improves the certificate's dual point. Nothing found here ever reaches the model.

On unscaled data the dual objective magnifies any error in the slopes, so the optimiser's own prove little. This takes
proximal steps on the dual from them (Rockafellar 1976): it smooths the loss and the L1 penalty around the present
slopes, and solves that problem by Newton's method from the fitted model.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator

import numpy as np
import scipy.linalg
import scipy.optimize
import scipy.sparse.linalg

from o2bjax.linear_model._preconditioning import MAX_WHITENED_COLUMNS
from o2bjax.linear_model._problem import Problem
from o2bjax.losses import Logistic, Squared

_SMOOTHING = 0.3  # the width of a smoothed kink, in typical scores
_HESSIAN_OPERATIONS = 4e9  # above this, only the rows nearest the loss's bend may change their slopes
_HELD_STEPS = 3
_CONJUGATE_GRADIENT_STEPS = 100


def better_slopes(problem: Problem, model: np.ndarray, scores: np.ndarray, slopes: np.ndarray) -> Iterator[np.ndarray]:
    """Yields ever better slopes for a problem with no independent parts, until Newton's method stalls."""
    smoothed = _Smoothed(problem, model, slopes, np.zeros_like(model))
    slopes = smoothed.slopes(scores)
    free = _free_rows(smoothed, scores)
    if not isinstance(free, slice):
        held = slopes.copy()
        held[free] = 0
        X = problem.X[free].astype(np.float64)
        part = dataclasses.replace(problem, X=X, targets=problem.targets[free], weights=problem.weights[free])
        smoothed = _Smoothed(part, model, smoothed.anchor[free], problem.gradient(held), smoothed.stiffness)
    # On a smooth loss, if a few steps do not succeed then the slopes that are held fixed are to blame.
    most = _HELD_STEPS if smoothed.is_smooth and not isinstance(free, slice) else None
    for candidate in itertools.islice(smoothed.newton_steps(model, scores[free]), most):
        slopes[free] = candidate
        yield slopes


def _free_rows(smoothed: "_Smoothed", scores: np.ndarray) -> np.ndarray | slice:
    problem = smoothed.problem
    rows, columns = problem.X.shape
    count = max(12 * columns, int(_HESSIAN_OPERATIONS / columns**2))
    if problem.is_sparse or count >= rows:
        return slice(None)
    # Curvature measured over growing distances ranks the rows by how near they are to a bend.
    nearness = sum(smoothed.curvatures(scores, width).sum(axis=1) for width in (0.03, 0.3, 3.0))
    return np.sort(np.argpartition(-nearness * problem.weights[:, 0], count)[:count])


class _Smoothed:
    """The problem with its kinks rounded around the slopes `anchor`, plus the linear term `⟨held, model⟩`."""

    def __init__(
        self, problem: Problem, model: np.ndarray, anchor: np.ndarray, held: np.ndarray, stiffness: float | None = None
    ) -> None:
        self.problem, self.anchor, self.held = problem, anchor, held
        self.stiffness = stiffness or problem.curvature_scale / _SMOOTHING
        self.score_scale = problem.score_scale
        # Curvature lent to every row, which keeps Newton's steps short while few rows are on a bend.
        self.caution = 1e-9 if self.is_smooth else 1e-4
        self.is_coefficient = (np.arange(len(model)) < len(model) - 1)[:, None]
        self.l1, self.l2 = problem.l1 * self.is_coefficient, problem.l2 * self.is_coefficient
        self.l1_anchor = self.l1 * np.sign(model)
        self.l1_stiffness: np.ndarray | float = 0.0
        if problem.l1:
            self.l1_stiffness = 10 * self._diagonal(np.full_like(problem.weights, self.stiffness))

    @property
    def is_smooth(self) -> bool:
        return self.problem.is_coupled or isinstance(self.problem.loss, Logistic | Squared)

    def slopes(self, scores: np.ndarray) -> np.ndarray:
        loss, targets = self.problem.loss, self.problem.targets
        if self.is_smooth:
            return loss.derivative(scores, targets)
        return loss.damped_derivative(scores, targets, self.anchor, 1 / self.stiffness)

    def curvatures(self, scores: np.ndarray, width: float = 1e-5) -> np.ndarray:
        """The diagonal of each row's Hessian."""
        if self.problem.is_coupled:
            probabilities = self.slopes(scores) + self.problem.targets
            return probabilities * (1 - probabilities)
        width *= self.score_scale
        return np.maximum(self.slopes(scores + width) - self.slopes(scores - width), 0) / (2 * width)

    def _l1_slopes(self, model: np.ndarray) -> np.ndarray:
        return np.clip(self.l1_anchor + self.l1_stiffness * model, -self.l1, self.l1)

    def _other_gradient(self, model: np.ndarray) -> np.ndarray:
        return self.held + self.l2 * model + (self._l1_slopes(model) if self.problem.l1 else 0)

    def _diagonal(self, curvatures: np.ndarray) -> np.ndarray:
        weighted = self.problem.weights * curvatures
        return np.vstack([(self.problem.X**2).T @ weighted, weighted.sum(axis=0)])

    def newton_steps(self, model: np.ndarray, scores: np.ndarray) -> Iterator[np.ndarray]:
        problem = self.problem
        while True:
            slopes = self.slopes(scores)
            gradient = problem.gradient(slopes) + self._other_gradient(model)
            respond, direction = self._newton_direction(model, scores, slopes, gradient)
            movement = problem.scores(direction)
            # The slopes that the step predicts cancel the gradient exactly, which the true ones need not.
            yield slopes + respond(movement)
            length = self._line_search(model, scores, direction, movement)
            if not length:
                return
            relief = 0.1 if length > 0.5 else np.clip(0.1 / length, 1, 100)
            self.caution = np.clip(self.caution * relief, 1e-14, 1e-2)
            model, scores = model + length * direction, scores + length * movement
            if abs(length - 1) < 0.01:
                self.anchor, self.l1_anchor = self.slopes(scores), self._l1_slopes(model)

    def _newton_direction(
        self, model: np.ndarray, scores: np.ndarray, slopes: np.ndarray, gradient: np.ndarray
    ) -> tuple[Callable[[np.ndarray], np.ndarray], np.ndarray]:
        """Returns the map from a change of scores to the change of slopes, and Newton's direction."""
        problem, curvatures = self.problem, self.curvatures(scores)
        bend = self.l2 + self.l1_stiffness * (np.abs(self._l1_slopes(model)) < self.l1) + np.zeros_like(model)

        def respond(movement: np.ndarray) -> np.ndarray:
            if not problem.is_coupled:
                return curvatures * movement
            probabilities = slopes + problem.targets
            return probabilities * (movement - (probabilities * movement).sum(axis=1, keepdims=True))

        def hessian(direction: np.ndarray) -> np.ndarray:
            return problem.gradient(respond(problem.scores(direction))) + bend * direction

        solve, exact = self._approximate_inverse(curvatures + self.caution * self.stiffness, bend)
        if exact:
            return respond, solve(-gradient)

        def operator(function: Callable[[np.ndarray], np.ndarray]) -> scipy.sparse.linalg.LinearOperator:
            return scipy.sparse.linalg.LinearOperator(
                (model.size, model.size), lambda flat: function(flat.reshape(model.shape)).ravel(), dtype=float
            )

        direction, _ = scipy.sparse.linalg.cg(
            operator(hessian), -gradient.ravel(), rtol=1e-3, maxiter=_CONJUGATE_GRADIENT_STEPS, M=operator(solve)
        )
        return respond, direction.reshape(model.shape)

    def _approximate_inverse(
        self, curvatures: np.ndarray, bend: np.ndarray
    ) -> tuple[Callable[[np.ndarray], np.ndarray], bool]:
        """Inverts the Hessian's block for each output, or its diagonal if it is wide. Says if that is all of it."""
        problem = self.problem
        size = len(bend) - (not problem.fit_intercept)
        if problem.is_sparse or size > MAX_WHITENED_COLUMNS + 1:
            diagonal = self._diagonal(curvatures) + bend
            inverse = (np.arange(len(bend)) < size)[:, None] / np.where(diagonal > 0, diagonal, np.inf)
            return lambda gradient: inverse * gradient, False
        factors = []
        for roots, extra in zip(np.sqrt(problem.weights * curvatures).T, bend.T, strict=True):
            rows = np.empty((len(roots), len(bend)))
            np.multiply(problem.X, roots[:, None], out=rows[:, :-1])
            rows[:, -1] = roots
            block = (rows.T @ rows)[:size, :size]
            np.fill_diagonal(block, (block.diagonal() + extra[:size]) * (1 + 1e-12) + 1e-300)
            factors.append(scipy.linalg.cho_factor(block, check_finite=False))

        def solve(gradient: np.ndarray) -> np.ndarray:
            direction = np.zeros_like(gradient)
            for k, factor in enumerate(factors):
                direction[:size, k] = scipy.linalg.cho_solve(factor, gradient[:size, k], check_finite=False)
            return direction

        return solve, not problem.is_coupled

    def _line_search(self, model: np.ndarray, scores: np.ndarray, direction: np.ndarray, movement: np.ndarray) -> float:
        weighted = self.problem.weights * movement

        def derivative(length: float) -> float:
            losses = np.vdot(weighted, self.slopes(scores + length * movement))
            return float(losses + np.vdot(direction, self._other_gradient(model + length * direction)))

        if not derivative(0.0) < 0:
            return 0.0
        if not derivative(1.0) > 0:
            return 1.0
        return scipy.optimize.brentq(derivative, 0.0, 1.0, xtol=1e-14, rtol=1e-3, disp=False)
