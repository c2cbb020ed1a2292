"""The best model and the best bound so far, for one independent part of a problem."""

import numpy as np

from o2bjax.solver.linear.problem._duality import dual_value, least_value
from o2bjax.solver.linear.problem._problem import LinearProblem

_LEAST_GAP = 1e-13  # A gap below this share of the objective at zero coefficients would be rounding.
_SCORE_ROUNDING = 16 * np.finfo(float).eps  # Rounding may move a score by this share of its size.
_LEAST_OBJECTIVE = 1e-6  # A relative tolerance multiplies at least this share of `null_objective`, as F may reach 0.
_NEARBY = 10.0  # `local_bound` covers a ball of this many times the best model's size.


class Bracket:
    """Keeps the best primal point (a model) and the best dual point (slopes) that it is offered.

    Attributes:
        model: The lowest model so far, whose `scores` and `objective` are kept too.
        lower_bound: A lower bound on the optimum.
        local_bound: The same, if there is a penalty. Without one it holds only in a wide ball around the best model.
            It proves nothing, but shows when more passes are unlikely to help.
        resolution: What the rounding of the scores alone can add to the objective. No smaller gap can be expected.
        slopes: The derivatives of the rows' losses that gave `lower_bound`.
    """

    def __init__(self, problem: LinearProblem) -> None:
        self.problem, self.model, self.scores = problem, problem.null_model, problem.null_scores
        self.objective = self.null_objective = problem.objective(self.model, self.scores)
        self.lower_bound = self.local_bound = least_value(problem)
        self.slopes = np.zeros_like(problem.targets)
        self._trimmed_objective: float | None = None
        # With only one class present the null model's objective is nearly 0, so it cannot set the scale alone.
        self.resolution = _LEAST_GAP * max(abs(self.objective), problem.classifies * problem.total_weight)
        if not problem.classifies:
            nudged = self.scores + _SCORE_ROUNDING * (np.abs(problem.null_intercept) + problem.loss.has_log_link)
            self.resolution = max(self.resolution, abs(problem.objective(self.model, nudged) - self.objective))

    def offer_model(self, model: np.ndarray, scores: np.ndarray, objective: float | None = None) -> float:
        """Keeps the model if it is the best so far, and returns its objective."""
        objective = self.problem.objective(model, scores) if objective is None else objective
        if objective < self.objective:
            self.model, self.scores, self.objective = model, scores, objective
            self._trimmed_objective = None
        return objective

    def offer_slopes(self, slopes: np.ndarray) -> None:
        """Raises the bounds, if these slopes give better ones."""
        bound = local_bound = dual_value(self.problem, slopes, near=self.model)
        if not self.problem.is_penalised and bound == -np.inf:
            local_bound = dual_value(self.problem, slopes, self._nearby_floor)
        if bound > self.lower_bound:
            self.lower_bound, self.slopes = bound, slopes
        self.local_bound = float(np.fmax(self.local_bound, local_bound))

    def _nearby_floor(self, gradient: np.ndarray) -> float:
        """The least `⟨gradient, model⟩` in the ball around the best model. A column counts by its size."""
        sizes = np.sqrt(self.problem.column_squares)[:, None]
        radius = _NEARBY * (np.linalg.norm(sizes * self.model) + self.problem.score_scale)
        return float(np.vdot(gradient, self.model) - radius * np.linalg.norm(gradient / np.where(sizes > 0, sizes, 1)))

    def trimmed_objective(self) -> float:
        """What a relative tolerance multiplies: the objective without its outliers, but no less than a floor.

        One outlying target can make up nearly all of the objective, and then any model would meet the tolerance.
        """
        problem = self.problem
        if self._trimmed_objective is None:
            self._trimmed_objective = abs(self.objective)
            if problem.loss.is_robust:
                losses = problem.loss.value(self.scores, problem.targets)
                self._trimmed_objective = problem.robust_total(losses) + problem.penalty_at(self.model)
        return max(self._trimmed_objective, _LEAST_OBJECTIVE * abs(self.null_objective))
