"""The coefficient of a stream's column that rises or falls with the rows, as the time does.

Once it is centred and scaled, such a column is nearly constant, so the learner cannot tell it from the intercept. The
learner finds only the level that the two make together. The slope is found here, from the trend of the targets.
"""

from typing import NamedTuple

import numpy as np

from o2bjax.linear_model.prepare import Problem

_TRENDING = 0.7  # With less of its variance along the order of the rows, a column varies enough to be learnt by steps.
_MIDPOINTS = (np.arange(32)[:, None] + 0.5) / 32  # These stand for the rows so far in an integral.


class Trend(NamedTuple):
    """Weighted sums over the rows so far, of the row's number, the centred columns and the targets.

    Attributes:
        rows: How many there have been.
        weight: Their total weight.
        sums: A column for each of those quantities: its sum, its square's, and that of its product with the number.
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

    def corrected(self, problem: Problem, coef: np.ndarray) -> tuple[np.ndarray, np.ndarray | float]:
        """The centred columns' coefficients with which the residuals have no trend, and what to add to the intercept.

        Only the column that trends most changes. That is exact for squared errors, and otherwise a step of Newton's
        method from a constant model.
        """
        means, squares, products = self.sums / (self.weight or 1)
        variances, covariances = squares - means**2, products - means[0] * means
        columns, targets = slice(1, len(coef) + 1), slice(len(coef) + 1, None)
        rises = covariances / (variances[0] or np.inf)
        shares = np.minimum(rises * covariances / np.where(variances > 0, variances, np.inf), 1)
        if not shares[columns].max() > _TRENDING:
            return coef, 0.0
        column, own, gain = shares[columns].argmax(), rises[columns], _gain(problem, means[targets])
        variance, corrected = variances[columns][column], coef.copy()
        corrected[column] = 0
        pull = variance * (rises[targets] - gain * (own @ corrected)) / own[column]
        curvature = variance * gain + problem.l2
        corrected[column] = (pull - np.clip(pull, -problem.l1, problem.l1)) / np.where(curvature, curvature, np.inf)
        # What the learner's model gives for the latest row is the level of an earlier one, since it is an average.
        latest = self.rows - 1 - means[0]
        return corrected, latest * (own @ coef - _recency(problem, shares[targets]) * (own @ corrected))


def _gain(problem: Problem, mean_targets: np.ndarray) -> np.ndarray:
    """How fast the mean of the targets moves with the scores."""
    if problem.has_log_link or problem.is_coupled:
        return mean_targets
    return (1 - mean_targets**2) / 2 if problem.classifies else np.ones_like(mean_targets)


def _recency(problem: Problem, trend_shares: np.ndarray) -> np.ndarray | float:
    """Where the averaged level belongs, from 0 at the middle row to 1 at the last. A row weighs as its number does.

    A regressor measures the level from the running mean of the targets, and in their running deviation unless it has a
    log link. That deviation grows with the trend's share of their variance.
    """
    if not (problem.fits_residuals or problem.has_log_link):
        return 1 / 3
    units = np.sqrt(1 - problem.fits_residuals * trend_shares * (1 - _MIDPOINTS**2))
    return np.mean(2 * _MIDPOINTS**2 / units, axis=0)  # type: ignore[no-any-return]
