"""Newton passes for a loss with kinks, where interior points would cost too much or the kinks are not known.

The kinks of the loss and of an L1 penalty are smoothed around the present multipliers, less each time. That is the
method of multipliers (Rockafellar 1976) with semismooth Newton steps (Li, Sun and Toh 2018).
"""

import functools

import numpy as np
import scipy.optimize

from o2bjax.solver.linear.passes._hessian import NEAR, Hessian
from o2bjax.solver.linear.problem import MOST_FACTORED_COLUMNS, LinearProblem, by_chunks

_FIRST_WIDTH = 0.3  # A smoothed kink is this many typical scores wide at first.
_NARROWING = 2.0  # The width shrinks by this factor each time that the smoothed problem is solved quickly.
_QUICK_STEPS = 2  # Quickly means in at most this many steps. Narrow kinks make Newton's method slow.
_MOST_NARROWING = 1e6  # The width shrinks by at most this factor in all, which keeps digits in the slopes.
# Damping keeps the steps short while few rows are on a kink. These are shares of the curvature if all of them were.
_LEAST_DAMPING, _FIRST_DAMPING, _MOST_DAMPING = 1e-15, 1e-4, 1e-1
_DAMPING_FACTOR = 0.1  # The damping shrinks by this factor after a long step, and grows after one shorter than this.
_MOST_DAMPING_GROWTH = 100
_DAMPED_ROWS = 4  # The damping term is the Gram matrix of this many rows for each column.
_NEARLY_WHOLE = 0.99  # A step this long met no new kink, and so solved the smoothed problem.
_DIFFERENCE = 1e-4  # The curvature is a central difference over this share of a smoothed kink's width.


class AugmentedLagrangian:
    """Minimises a problem with one output. It has the attributes of `Newton`, but its zeros are approximate."""

    def __init__(self, problem: LinearProblem, model: np.ndarray, scores: np.ndarray, slopes: np.ndarray) -> None:
        self._problem, self._narrowing = problem, 1.0
        self.model, self.scores, self.slopes = model, scores, slopes
        self._l1, self._l2 = problem.per_coordinate(problem.l1), problem.per_coordinate(problem.l2)
        self._anchor, self._l1_anchor, self._steps = slopes, np.zeros_like(model), 0
        if problem.l1:
            at_zero = np.clip(-problem.gradient(slopes), -self._l1, self._l1)
            self._l1_anchor = np.where(model == 0, at_zero, self._l1 * np.sign(model))
        self._damping = _FIRST_DAMPING

    @property
    def _kink_curvature(self) -> float:
        """The curvature of a smoothed kink of the loss."""
        return self._narrowing * self._problem.curvature_scale / _FIRST_WIDTH

    @property
    def _column_curvature(self) -> np.ndarray:
        """Each coefficient's curvature if every row were on a kink. The smoothed L1 penalty has this curvature too."""
        return self._kink_curvature * self._problem.column_squares[:, None]

    def _slopes(self, scores: np.ndarray, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        slopes = functools.partial(self._problem.loss.damped_derivative, damping=1 / self._kink_curvature)
        return np.concatenate(by_chunks(slopes, scores, self._problem.targets[rows], self._anchor[rows]))

    def _l1_slopes(self, model: np.ndarray) -> np.ndarray:
        return np.clip(self._l1_anchor + self._column_curvature * model, -self._l1, self._l1)

    def _penalty_gradient(self, model: np.ndarray) -> np.ndarray:
        return self._l2 * model + (self._l1_slopes(model) if self._problem.l1 else 0)

    def _curvatures(self) -> np.ndarray:
        width = _DIFFERENCE * self._problem.slope_scale / self._kink_curvature
        return np.maximum(self._slopes(self.scores + width) - self._slopes(self.scores - width), 0) / (2 * width)

    @property
    def is_zero(self) -> np.ndarray:
        """Which coefficients lie on the kink of the L1 penalty."""
        return np.abs(self._l1_slopes(self.model)) < self._l1

    def step(self, accuracy: float) -> bool:
        """Makes a pass, and returns whether another could gain anything."""
        problem, slopes = self._problem, self._slopes(self.scores)
        gradient = problem.gradient(slopes) + self._penalty_gradient(self.model)
        curvatures = self._curvatures()
        ridge = self._l2 + self._column_curvature * (self.is_zero + _LEAST_DAMPING)
        # The damping goes on a subset of the rows, so that the others without curvature stay out of the equations.
        stride, lent = max(len(slopes) // (_DAMPED_ROWS * len(gradient)), 1), curvatures.copy()
        if problem.X.shape[1] > MOST_FACTORED_COLUMNS:
            ridge = ridge + self._damping * self._column_curvature
        else:
            lent[::stride] += stride * self._damping * self._kink_curvature
        direction = Hessian(problem, lent, None, ridge).solve(-gradient, accuracy)
        movement = problem.scores(direction)
        # The slopes that the step predicts cancel the gradient exactly, which the true ones need not.
        self.slopes = slopes + curvatures * movement
        length = self._line_search(direction, movement, slopes)
        self.model, self.scores = self.model + length * direction, self.scores + length * movement
        change = _DAMPING_FACTOR if length > 0.5 else np.clip(_DAMPING_FACTOR / (length or 1), 1, _MOST_DAMPING_GROWTH)
        self._damping = np.clip(self._damping * change, _LEAST_DAMPING, _MOST_DAMPING)
        promise = -np.vdot(gradient, direction)
        self.may_prove = promise <= NEAR * accuracy
        return self._update_multipliers(promise, length) or length > 0

    def _update_multipliers(self, promise: float, length: float) -> bool:
        """Updates the multipliers, if the last step nearly solved the smoothed problem."""
        slopes, l1_slopes = self._slopes(self.scores), self._l1_slopes(self.model)
        gain = np.sum(
            (l1_slopes - self._l1_anchor) ** 2 / np.where(self._column_curvature > 0, self._column_curvature, 1)
        )
        gain += np.vdot(self._problem.weights, (slopes - self._anchor) ** 2) / self._kink_curvature
        self._steps += 1
        # It counts as solved once the predicted decrease is no more than the gain from updating the multipliers.
        if promise > gain and 0 < length < _NEARLY_WHOLE:
            return False
        if self._steps <= _QUICK_STEPS:
            self._narrowing = min(self._narrowing * _NARROWING, _MOST_NARROWING)
        self._anchor, self._l1_anchor, self._steps = slopes, l1_slopes, 0
        return bool(gain > 0)

    def _line_search(self, direction: np.ndarray, movement: np.ndarray, slopes: np.ndarray) -> float:
        # Slopes are monotone, so one that is the same at both ends of the step is the same all the way.
        rows = np.flatnonzero(self._slopes(self.scores + movement) != slopes)
        weighted = self._problem.weights * movement
        first, scores, movement = np.vdot(weighted, slopes), self.scores[rows], movement[rows]

        def derivative(length: float) -> float:
            of_losses = first + np.vdot(weighted[rows], self._slopes(scores + length * movement, rows) - slopes[rows])
            return float(of_losses + np.vdot(direction, self._penalty_gradient(self.model + length * direction)))

        if not derivative(0.0) < 0:
            return 0.0
        if not derivative(1.0) > 0:
            return 1.0
        return scipy.optimize.brentq(derivative, 0.0, 1.0, xtol=1e-14, rtol=1e-2, disp=False)
