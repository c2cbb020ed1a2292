"""A user's rows, arranged once for any number of fits, and the way back to the user's columns."""

from collections.abc import Callable

import numpy as np

from o2bjax.solver.linear.problem._arrange import dense_if_cheap, standard_rows, used_columns, without_offsets
from o2bjax.solver.linear.problem._problem import LinearProblem
from o2bjax.solver.linear.problem._rows import Matrix

_FEW_ENTRIES = 1e5  # With fewer entries than this, SciPy's overhead on each product outweighs what sparse rows save.


class TrainingSet:
    """The rows of a fit.

    Attributes:
        problem: The problem on the arranged rows and columns.
    """

    def __init__(
        self,
        X: Matrix,
        y: np.ndarray,
        weights: np.ndarray,
        pose: Callable[[Matrix, np.ndarray, np.ndarray], LinearProblem],
        fit_intercept: bool,
        prefers_dense: bool,
    ) -> None:
        """Arranges the rows.

        Args:
            X: The features.
            y: A row of labels for each row of features. Rows are merged only if both are equal.
            weights: The sample weights, which are all positive.
            pose: Makes the problem from arranged features, labels, and weights that sum to 1.
            fit_intercept: Whether columns may be shifted.
            prefers_dense: Whether the fit relies on stages alone, which can whiten only dense rows.
        """
        self._width = X.shape[1]
        X, y, weights = standard_rows(X, y, weights)
        X, columns = used_columns(X)
        X = dense_if_cheap(X) if prefers_dense or X.size < _FEW_ENTRIES else X
        self._shifts: np.ndarray
        X, self._shifts = without_offsets(X) if fit_intercept else (X, np.zeros(X.shape[1]))
        self.problem, self._kept = pose(X, y, weights / weights.sum()), np.append(columns, self._width)

    def arranged(self, model: np.ndarray) -> np.ndarray:
        """A model of the user's columns, as one of the problem's."""
        model = model[self._kept].astype(np.float64)
        model[-1] = self.problem.fit_intercept * (model[-1] + self._shifts @ model[:-1])
        return model

    def restored(self, model: np.ndarray) -> np.ndarray:
        """Undoes `arranged`."""
        whole = np.zeros((self._width + 1, model.shape[1]))
        whole[self._kept] = model
        whole[-1] -= self._shifts @ model[:-1]
        return whole

    @property
    def centres(self) -> np.ndarray:
        """What was subtracted from each of the user's columns."""
        centres = np.zeros(self._width)
        centres[self._kept[:-1]] = self._shifts
        return centres

    @property
    def column_scales(self) -> np.ndarray:
        """The root mean square of each of the user's columns about its centre, with the intercept's last."""
        scales = np.zeros(self._width + 1)
        scales[self._kept] = np.sqrt(self.problem.column_squares / self.problem.total_weight)
        return scales
