"""Lower bounds on the optimum from the dual problem. Any slopes give a true one; good slopes give a useful one."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from o2bjax.solver.linear.problem._problem import LinearProblem
from o2bjax.solver.linear.problem._rows import by_chunks

PenaltyFloor: TypeAlias = Callable[[np.ndarray], float]

_ROUNDING = 64 * np.finfo(float).eps
"""A sum may be wrong by this share of the size of its terms. A gradient below that counts as 0, as in `certify`."""
_IMBALANCE = 1e-13  # A net flow of probability into a class that is larger than this is more than rounding.
_LEAST_PROBABILITY = 1e-300  # Adding this keeps a row whose probabilities are all 0 from dividing by 0.


def dual_value(
    problem: LinearProblem, slopes: np.ndarray, floor: PenaltyFloor | None = None, near: np.ndarray | None = None
) -> float:
    """The dual objective at the feasible point made from `slopes`, for a problem with no independent parts.

    Args:
        problem: The primal problem.
        slopes: For each row, an estimate of the loss's derivative at the optimum.
        floor: Replaces the exact minimum of `⟨gradient, model⟩ + penalty(model)`, given the gradient.
        near: A model near the optimum. The bound is lowered by `|gradient| @ |near|`, to allow for a gradient that
            is 0 only up to rounding.
    """
    slopes = _feasible(problem, slopes)
    gradient = problem.gradient(slopes)
    if floor is not None:
        return _loss_part(problem, slopes) + floor(gradient)
    excess = np.maximum(np.abs(gradient[:-1]) - problem.l1, 0) if problem.l1 else gradient[:-1]
    bounds = [-np.inf]
    if not problem.is_penalised:
        # With no penalty the gradient must cancel, down to the rounding of its terms.
        sizes = np.sqrt(np.outer(problem.column_squares, (problem.weights * slopes**2).sum(axis=0)))
        if np.all(np.abs(gradient) <= _ROUNDING * sizes):
            bounds.append(
                _loss_part(problem, slopes) - (0 if near is None else np.vdot(np.abs(gradient), np.abs(near)))
            )
    if problem.l2:
        bounds.append(_loss_part(problem, slopes) - np.vdot(excess, excess) / (2 * problem.l2))
    if problem.l1:
        bounds.append(_loss_part(problem, slopes * (problem.l1 / (problem.l1 + excess.max()))))
    return float(np.nanmax(bounds))


def _loss_part(problem: LinearProblem, slopes: np.ndarray) -> float:
    """The losses' share of the dual objective, less what rounding may have added to it."""

    def total(slopes: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> float:
        terms = weights * problem.loss.conjugate(slopes, targets)
        return float(terms.sum() + _ROUNDING * np.abs(terms).sum())

    return -sum(by_chunks(total, slopes, problem.targets, problem.weights))


def least_value(problem: LinearProblem) -> float:
    """The objective if every row's loss were at its own minimum and the penalty were 0."""
    if problem.loss.is_built_in:  # These all have the infimum 0.
        return 0.0
    return _loss_part(problem, np.zeros_like(problem.targets))


def _feasible(problem: LinearProblem, slopes: np.ndarray) -> np.ndarray:
    """Brings the slopes into their range and, as a free intercept demands, makes their weighted sum 0."""
    slopes = np.concatenate(by_chunks(lambda q, y: np.clip(q, *problem.loss.slope_range(y)), slopes, problem.targets))
    if problem.loss.is_coupled:
        probabilities = slopes + problem.targets + _LEAST_PROBABILITY
        if problem.fit_intercept:
            probabilities *= _present(problem)
        slopes = probabilities / probabilities.sum(axis=1, keepdims=True) - problem.targets
        return _balance_classes(problem, slopes) if problem.fit_intercept else slopes
    if not problem.fit_intercept:
        return slopes
    # Shrinking toward 0 stays in range for every loss, so shrink the heavier sign.
    up, down = ((problem.weights * np.maximum(sign * slopes, 0)).sum() for sign in (1, -1))
    lighter = min(up, down)
    return slopes * np.where(slopes > 0, lighter / (up or 1), lighter / (down or 1))


def _present(problem: LinearProblem) -> np.ndarray:
    """Which classes have a row of positive weight."""
    return (problem.weights * problem.targets).any(axis=0)


def _balance_classes(problem: LinearProblem, slopes: np.ndarray) -> np.ndarray:
    """Shrinks each class's rows so that as much probability flows into every class as out of it."""
    flows = (problem.weights * slopes).T @ problem.targets
    present = _present(problem)
    factors = np.zeros(len(flows))
    factors[present] = np.abs(np.linalg.svd(flows[:, present])[2][-1])
    factors /= factors.max()
    if np.abs(flows @ factors).max() > _IMBALANCE:
        return np.zeros_like(slopes)
    return slopes * (problem.targets @ factors)[:, None]
