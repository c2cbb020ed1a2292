"""States a call of `solve` or `certify` as a linear problem, and its fit as their outcome."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse

from o2bjax._threads import own_threads
from o2bjax.losses import Loss
from o2bjax.penalties import LeafPenalty
from o2bjax.solver._results import SearchResult
from o2bjax.solver._status import Status
from o2bjax.solver.linear._fit import Fit, fit
from o2bjax.solver.linear.problem import Bracket, LinearProblem, Matrix, TrainingSet, as_csr
from o2bjax.solver.problem import Goal, rounding_share

_MARGIN = 0.9  # The fit aims at this share of the tolerance, which leaves the rest for the rounding of its answer.


def search(
    loss: Loss,
    start: np.ndarray,
    data: tuple[Matrix, np.ndarray, np.ndarray | None],
    penalty: LeafPenalty,
    goal: Goal,
    dtype: type,
    show: Callable[[Any], None],
) -> SearchResult | None:
    """Returns None if the linear methods do not apply, as where the columns have different strengths.

    Args:
        loss: One of the library's.
        start: A row for each column, and a column for each class.
        data: The features, the labels, and the weights if there are any.
        penalty: Its strengths are shaped like `start`.
        goal: When to stop.
        dtype: The dtype of the answer.
        show: It is given the epochs, the value and the gap.
    """
    X, y, weights = data[0], np.asarray(data[1], float).reshape(len(data[1]), -1), data[2]
    X = as_csr(X) if scipy.sparse.issparse(X) else np.asarray(X, np.result_type(X.dtype, np.float32), order="C")
    if weights is not None and not weights.all():
        X, y, weights = X[weights > 0], y[weights > 0], weights[weights > 0]
    y, weights = np.where(y == 0, -1, y) if loss.takes_signs else y, np.ones(len(y)) if weights is None else weights
    is_feature = np.arange(len(start)) != _intercept(X, penalty)
    strengths = [np.unique(each[is_feature]) for each in penalty[:2]]
    if any(len(each) != 1 for each in strengths) or (
        loss.is_coupled and not (np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all())
    ):
        return None
    has_intercept, classifies = not is_feature.all(), loss.takes_signs or loss.is_coupled

    def pose(X: Matrix, y: np.ndarray, weights: np.ndarray, has_intercept: bool = has_intercept) -> LinearProblem:
        return LinearProblem(X, y, weights[:, None], loss, has_intercept, classifies)

    with own_threads(), np.errstate(all="ignore"):
        given = pose(X, y, weights / weights.sum(), False)
        first_value, first_rounding = _value(given, penalty, start)
        if not np.isfinite(first_value + first_rounding):
            return None
        rows = TrainingSet(X[:, is_feature] if has_intercept else X, y, weights, pose, has_intercept, False)
        model = rows.arranged(np.vstack([start[is_feature], start[~is_feature].sum(axis=0)]))
        found = fit(
            rows.problem.with_penalty(LeafPenalty(*(each.item() for each in strengths))),
            model if start.any() else None,
            max_epochs=int(goal.max_epochs),
            tolerance=lambda bracket: _MARGIN * _tolerance(goal, bracket, first_value),
            method=None,
            seed=0,
            report=show,
        )
        x, model = np.empty_like(start), rows.restored(found.model).astype(dtype)
        x[is_feature], x[~is_feature] = model[:-1], model[-1]
        # Along columns with no penalty, the proof takes a slope that is as small as its own rounding for 0.
        sizes = np.outer(given.column_squares[:-1], (rows.problem.weights * found.slopes**2).sum(axis=0))
        slope = rounding_share(np.finfo(float).eps) * np.sqrt(sizes.sum(where=penalty.l1 + penalty.l2 == 0))
        return _outcome(found, goal, x, slope, *_value(given, penalty, x), first_value, first_rounding)


def _intercept(X: Matrix, penalty: LeafPenalty) -> int:
    """The number of a column of ones that has no penalty, or −1."""
    first_row = X[:1].toarray()[0] if scipy.sparse.issparse(X) else X[0]
    candidates = np.flatnonzero((first_row == 1) & ~np.any(penalty.l1 + penalty.l2, axis=1))
    is_ones = (X[:, candidates] == 1).sum(axis=0) == X.shape[0]
    return int(candidates[is_ones][-1]) if is_ones.any() else -1


def _value(problem: LinearProblem, penalty: LeafPenalty, x: Any) -> tuple[float, float]:
    """The objective on the user's own columns, and the most by which rounding may have changed it."""
    model = np.pad(x, [(0, 1), (0, 0)])
    scores = problem.scores(model)
    value = problem.objective(model, scores) + float(penalty.value(x))
    steepness = np.sqrt((problem.weights * problem.slopes(scores) ** 2).sum(axis=0))
    return value, rounding_share(np.finfo(float).eps) * (
        value + np.sqrt(problem.column_squares) @ np.abs(model) @ steepness
    )


def _tolerance(goal: Goal, bracket: Bracket, first_value: float) -> float:
    """The wanted gap, tightened on a smooth loss to meet `goal.standard_errors`.

    A point k standard errors from the minimiser is about `k² dispersion/(2 rows)` above the minimum.
    """
    problem, tolerance = bracket.problem, float(goal.tolerance(bracket.objective, first_value))
    if goal.standard_errors == np.inf or bracket.objective - bracket.local_bound > tolerance:
        return tolerance
    slopes = problem.slopes(bracket.scores)
    curvature = (problem.weights * problem.loss.curvature(bracket.scores, problem.targets, slopes)).sum()
    variance = np.square(problem.weights * slopes).sum() if curvature else np.inf
    return min(tolerance, float(goal.standard_errors**2 / 2 * variance / (curvature or 1)))


def _outcome(
    found: Fit,
    goal: Goal,
    x: np.ndarray,
    slope: float,
    value: float,
    rounding: float,
    first_value: float,
    first_rounding: float,
) -> SearchResult:
    history = np.array(found.history)
    epochs, bound = history[-1, 0], history[-1, 1] - history[-1, 2]
    history[-1, 1:] = value, (gap := max(value + rounding - bound, 0.0))
    status = np.select(
        [gap <= goal.tolerance(value, first_value), gap == np.inf, found.converged, epochs >= goal.max_epochs],
        [Status.CONVERGED, Status.COLLINEAR, Status.ROUNDING, Status.OUT_OF_EPOCHS],
        Status.STALLED,
    )
    first_gap = max(first_value + first_rounding - bound, 0.0)
    floor = max(first_value - value - first_rounding - rounding, 0.0)
    return SearchResult(x.ravel(), value, gap, slope, epochs, int(status), history, first_value, first_gap, floor)
