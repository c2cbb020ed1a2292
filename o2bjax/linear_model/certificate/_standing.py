"""The best model and the best bound so far, for one independent part of a problem."""

import numpy as np

from o2bjax.linear_model.certificate._duality import dual_value, least_value
from o2bjax.linear_model.prepare import Problem

_LEAST_GAP = 1e-13  # A gap below this share of the objective at zero coefficients would be rounding,
_SCORE_ROUNDING = 16 * np.finfo(float).eps  # as would one that comes of this share of the scores.
_NEARBY = 10.0  # Without a penalty, a model is nearby within this many times the best one's effect on the scores.


class Standing:
    """Takes offers of models and of slopes, and keeps the best of each.

    Attributes:
        model: The lowest model so far, whose `scores` and `objective` are kept too.
        proved: A bound under the optimum.
        believed: That, or without a penalty a bound under the models in a wide ball around the best.
        resolution: What the rounding of the scores alone can add to the objective. No smaller gap can be expected.
        slopes: The derivatives of the rows' losses that gave `proved`.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem, self.model, self.scores = problem, problem.null_model, problem.null_scores
        self.objective = self.null_objective = problem.objective(self.model, self.scores)
        self.proved = self.believed = least_value(problem)
        self.slopes = np.zeros_like(problem.targets)
        self._size: float | None = None
        # A label that no row has leaves next to no objective even at zero coefficients, so it cannot set the scale.
        self.resolution = _LEAST_GAP * max(abs(self.objective), problem.classifies * problem.total_weight)
        if not problem.classifies:
            nudged = self.scores + _SCORE_ROUNDING * (np.abs(problem.null_intercept) + problem.has_log_link)
            self.resolution = max(self.resolution, abs(problem.objective(self.model, nudged) - self.objective))

    def offer_model(self, model: np.ndarray, scores: np.ndarray) -> float:
        """Returns the model's objective."""
        objective = self.problem.objective(model, scores)
        if objective < self.objective:
            self.model, self.scores, self.objective = model, scores, objective
            self._size = None
        return objective

    def offer_slopes(self, slopes: np.ndarray) -> None:
        proved = believed = dual_value(self.problem, slopes, near=self.model)
        if not self.problem.is_penalised and proved == -np.inf:
            believed = dual_value(self.problem, slopes, self._nearby_floor)
        if proved > self.proved:
            self.proved, self.slopes = proved, slopes
        self.believed = float(np.fmax(self.believed, believed))

    def _nearby_floor(self, gradient: np.ndarray) -> float:
        sizes = np.sqrt(self.problem.column_squares)[:, None]
        radius = _NEARBY * (np.linalg.norm(sizes * self.model) + self.problem.score_scale)
        return float(np.vdot(gradient, self.model) - radius * np.linalg.norm(gradient / np.where(sizes > 0, sizes, 1)))

    def yardstick(self, least_share: float) -> float:
        """What a relative tolerance multiplies: the objective without its outliers, but no less than a floor.

        One wild target can make up nearly all of the objective, and then any model would meet the tolerance.
        """
        problem = self.problem
        if self._size is None:
            self._size = abs(self.objective)
            if problem.is_robust:
                losses = problem.loss.value(self.scores, problem.targets)
                self._size = problem.robust_total(losses) + problem.penalty(self.model)
        return max(self._size, least_share * abs(self.null_objective))
