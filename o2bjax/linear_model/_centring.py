"""Centres the columns of a stream whose mean is large, since they would be nearly collinear with the intercept."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse

from o2bjax.linear_model._trend import Trend
from o2bjax.solver.linear.problem import LinearProblem, Matrix, renumbered

FIRST_ROWS = 16
"""The number of initial rows from which the columns to centre are chosen."""

_ROUNDING = 1e-13  # A relative deviation below this is rounding error, which scaling would magnify.


class Centring(NamedTuple):
    """The means of the centred columns, which are either fixed or running means.

    Attributes:
        columns: The indices of those columns, in ascending order.
        origins: A value subtracted from each column before summing, to avoid cancellation.
        totals: The weighted sums of the entries minus their origins.
        trend: The sums that estimate a trend along the rows, or None if the means are fixed at the origins.
    """

    columns: np.ndarray
    origins: np.ndarray
    totals: np.ndarray
    trend: Trend | None

    @classmethod
    def of_first_rows(cls, chunks: Sequence[Matrix]) -> "Centring | None":
        """Centres the columns whose mean exceeds their standard deviation in size. Binary ones are left sparse."""
        stacked = scipy.sparse.vstack([scipy.sparse.csr_array(X[:FIRST_ROWS]) for X in chunks], "csr", np.float64)
        narrow, used, _ = renumbered(stacked[:FIRST_ROWS])
        rows = narrow.toarray()
        is_far = (np.abs(rows.mean(axis=0)) > rows.std(axis=0)) & ~np.isin(rows, (0, 1)).all(axis=0)
        far = np.flatnonzero(is_far)[np.argsort(used[is_far])]
        return cls(used[far], rows[0, far], np.zeros(len(far)), Trend()) if len(far) else None

    @classmethod
    def fixed_at(cls, centres: np.ndarray | None) -> "Centring | None":
        """`centres` has an entry for every column, which is 0 for those to leave alone."""
        if centres is None or not centres.any():
            return None
        columns = np.flatnonzero(centres)
        return cls(columns, centres[columns], np.zeros(len(columns)), None)

    @property
    def means(self) -> np.ndarray:
        return self.origins if self.trend is None else self.origins + self.totals / (self.trend.weight or 1)

    def centred(self, problem: LinearProblem, places: np.ndarray) -> tuple[Matrix, "Centring"]:
        """Subtracts the running means from the columns at `places`. Returns the new X and the updated state."""
        X, weights = problem.X, problem.weights.max(axis=1, keepdims=True)
        if problem.is_sparse:
            entries = X[:, places].toarray()
            deviations, after = self._deviations(entries, problem.targets, weights)
            indices, ends = np.tile(places, len(entries)), np.arange(0, entries.size + 1, len(places))
            return X - scipy.sparse.csr_array(((entries - deviations).ravel(), indices, ends), X.shape), after
        deviations, after = self._deviations(X.take(places, axis=1), problem.targets, weights)
        X = X.copy()
        X[:, places] = deviations
        return X, after

    def _deviations(self, entries: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> tuple[Matrix, "Centring"]:
        deviations, after = entries - self.origins, self
        if self.trend is not None:
            seen, totals = self.trend.weight + np.cumsum(weights, axis=0), weights * deviations
            totals[0] += self.totals
            np.cumsum(totals, axis=0, out=totals)
            after = self._replace(totals=totals[-1].copy(), trend=self.trend.after(deviations, targets, weights))
            deviations -= np.divide(totals, np.where(seen, seen, 1), out=totals)
        deviations *= np.abs(deviations) > _ROUNDING * np.abs(entries)
        return deviations, after

    def restore(self, problem: LinearProblem, model: np.ndarray, base: np.ndarray, places: np.ndarray) -> None:
        """Converts `model` in place from centred to raw columns. Its part `base` is already in raw columns."""
        model -= base
        if self.trend is not None and not base.any():
            self.trend.correct(problem, model, places)
        model[-1] -= self.means @ model[places]
        model += base
