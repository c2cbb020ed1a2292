"""Makes nearly optimal slopes dual feasible. Without a penalty, they prove a bound only if their gradient is 0."""

import numpy as np

from o2bjax.solver.linear.passes._factors import factoring_cost, newton_steps
from o2bjax.solver.linear.problem import LinearProblem

_ON_END = 1e-7  # A slope this near an end of its range, as a share of the typical slope, belongs on that end.
_ROUNDS = 3  # Each round removes what rounding has left of the last.


def dual_feasible(problem: LinearProblem, slopes: np.ndarray) -> np.ndarray:
    """Nearby slopes whose gradient is 0, or `slopes` themselves if those would be costly to find.

    Each slope moves in proportion to its distance from the nearer end of its range.
    """
    if problem.loss.is_coupled or problem.X.shape[0] < problem.X.shape[1] or factoring_cost(problem) == np.inf:
        return slopes
    lowest, highest = problem.loss.slope_range(problem.targets)
    near = _ON_END * problem.slope_scale
    slopes = np.where(slopes - lowest < near, lowest, np.where(highest - slopes < near, highest, slopes))
    room = np.minimum(np.minimum(slopes - lowest, highest - slopes), problem.slope_scale)
    zeros = np.zeros_like(problem.null_model)
    step_for = newton_steps(problem, room, zeros)
    for _ in range(_ROUNDS):
        slopes = slopes + room * step_for(slopes, zeros)[1]
    return slopes
