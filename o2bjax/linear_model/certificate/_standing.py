"""The best model and the best bound so far, for one independent part of a problem."""

import numpy as np

from o2bjax.linear_model.certificate._duality import dual_value, least_value
from o2bjax.linear_model.prepare import Problem

_NEARBY = 10.0  # Without a penalty, a model is nearby within this many times the best one's effect on the scores.


class Standing:
    """Takes offers of models and of slopes, and keeps the best of each.

    Attributes:
        model: The lowest model so far, whose `scores` and `objective` are kept too.
        proved: A bound under the optimum.
        believed: That, or without a penalty a bound under the models in a wide ball around the best.
        slopes: The derivatives of the rows' losses that gave `proved`.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem, self.model, self.scores = problem, problem.null_model, problem.null_scores
        self.objective = self.null_objective = problem.objective(self.model, self.scores)
        self.proved = self.believed = least_value(problem)
        self.slopes = np.zeros_like(problem.targets)
        self._size: float | None = None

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
