"""Estimates the coefficient of a streamed column that rises or falls with the row number, such as a timestamp.

Once it is centred and scaled, such a column is nearly constant, so the learner cannot tell it from the intercept. The
learner finds only their combined effect, so the column's coefficient is computed here from the trend of the targets.
"""

from typing import Any, NamedTuple

import numpy as np

from o2bjax.solver.linear.problem import LinearProblem

_TRENDING = 0.7  # A column needs the correction only if the row number explains more than this share of its variance.
_MIDPOINTS = (np.arange(32)[:, None] + 0.5) / 32  # The nodes of a midpoint rule for integrals over the rows so far.


class Trend(NamedTuple):
    """Weighted sums over the rows so far, of the row's number, the centred columns and the targets.

    Attributes:
        rows: How many there have been.
        weight: Their total weight.
        sums: A column for each quantity, with three rows: the sums of it, its square, and it times the row number.
    """

    rows: int = 0
    weight: float = 0.0
    sums: np.ndarray = np.zeros((3, 1))

    def after(self, entries: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> "Trend":
        numbers = self.rows + np.arange(len(weights), dtype=np.float64)[:, None]
        values = np.hstack([numbers, entries, targets])
        weighted = weights * values
        sums = [weighted.sum(axis=0), *(np.einsum("ij,ij->j", weighted, factor) for factor in (values, numbers))]
        return Trend(self.rows + len(weights), self.weight + weights.sum(), self.sums + sums)

    def correct(self, problem: LinearProblem, model: np.ndarray, places: np.ndarray) -> None:
        """Changes what the learner found so that the residuals have no trend. The centred columns are at `places`.

        The column most correlated with the row number takes the whole trend. That is exact for squared errors, and
        otherwise one Newton step from a constant model.
        """
        means, squares, products = self.sums / (self.weight or 1)
        variances, covariances = squares - means**2, products - means[0] * means
        columns, targets = slice(1, len(places) + 1), slice(len(places) + 1, None)
        rises = covariances / (variances[0] or np.inf)
        shares = np.minimum(rises * covariances / np.where(variances > 0, variances, np.inf), 1)
        if not shares[columns].max() > _TRENDING:
            return
        column, own, gain = shares[columns].argmax(), rises[columns], _mean_derivative(problem, means[targets])
        inflation, recency = _effects_of_averaging(problem, shares[targets])
        latest, variance = self.rows - 1 - means[0], variances[columns][column]
        model /= inflation
        model[-1] += latest * (own @ model[places])
        model[places[column]] = 0
        pull = variance * (rises[targets] - gain * (own @ model[places])) / own[column]
        curvature = variance * gain + problem.l2
        model[places[column]] = (pull - pull.clip(-problem.l1, problem.l1)) / np.where(curvature, curvature, np.inf)
        model[-1] -= latest * (own @ model[places]) * recency


def _mean_derivative(problem: LinearProblem, mean_targets: np.ndarray) -> np.ndarray:
    """The derivative of the predicted mean with respect to the score, at the mean of the targets."""
    if problem.loss.has_log_link or problem.loss.is_coupled:
        return mean_targets
    return (1 - mean_targets**2) / 2 if problem.classifies else np.ones_like(mean_targets)


def _effects_of_averaging(problem: LinearProblem, trend_shares: np.ndarray) -> tuple[Any, Any]:
    """The factor by which the averaged model is too large, and the share of the rise since the middle row that it has.

    The average weights step t by t. A regressor centres its scores on the targets' running mean and, unless it has a
    log link, scales them by their running deviation, which grows with the trend's share of their variance.
    """
    if not (problem.fits_residuals or problem.loss.has_log_link):
        return 1.0, 1 / 3
    units = np.sqrt(1 - problem.fits_residuals * trend_shares * (1 - _MIDPOINTS**2))
    inflation = np.mean(2 * _MIDPOINTS / units, axis=0)
    return inflation, np.mean(2 * _MIDPOINTS**2 / units, axis=0) / inflation
