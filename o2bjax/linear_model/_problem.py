"""The objective of a linear model, in the user's own variables and in float64."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
import scipy.sparse

from o2bjax.linear_model._multinomial import Multinomial
from o2bjax.losses import Hinge, Logistic, Loss

Matrix: TypeAlias = Any  # a NumPy array or a SciPy CSR array

_CHUNK_ENTRIES = 1 << 16  # converted at once, so that they stay in cache
_OUTLIER = 10  # times the ninth decile


def row_chunks(X: np.ndarray, entries: int = _CHUNK_ENTRIES) -> Iterator[slice]:
    size = max(1, entries // max(X.shape[1], 1))
    return (slice(first, min(first + size, len(X))) for first in range(0, len(X), size))


@dataclasses.dataclass(frozen=True)
class Problem:
    """`Σ weights × loss(X coef + intercept, targets) + l1 |coef|₁ + (l2/2) |coef|²`.

    A model is one array of shape `(columns + 1, outputs)`, whose last row is the intercept.

    Attributes:
        targets: Shape `(rows, outputs)`.
        weights: Shape `(rows, outputs)`, or `(rows, 1)` for the multinomial loss. They include the division that
            makes the sum a mean.
    """

    X: Matrix
    targets: np.ndarray
    weights: np.ndarray
    loss: Loss
    l1: float
    l2: float
    fit_intercept: bool

    @property
    def is_sparse(self) -> bool:
        return scipy.sparse.issparse(self.X)

    @property
    def is_penalised(self) -> bool:
        return self.l1 > 0 or self.l2 > 0

    @property
    def is_coupled(self) -> bool:
        return isinstance(self.loss, Multinomial)

    @property
    def classifies(self) -> bool:
        return isinstance(self.loss, Hinge | Logistic | Multinomial)

    def scores(self, model: np.ndarray) -> np.ndarray:
        if self.X.dtype == np.float64:
            return self.X @ model[:-1] + model[-1]
        chunks = [self.X[rows].astype(np.float64) @ model[:-1] for rows in row_chunks(self.X)]
        return np.concatenate(chunks) + model[-1]

    def gradient(self, slopes: np.ndarray) -> np.ndarray:
        """The gradient of the weighted losses if these are their derivatives. It is shaped like a model."""
        weighted = self.weights * slopes
        if self.X.dtype == np.float64:
            columns = self.X.T @ weighted
        else:
            columns = sum(self.X[rows].astype(np.float64).T @ weighted[rows] for rows in row_chunks(self.X))
        return np.vstack([columns, weighted.sum(axis=0) * self.fit_intercept])

    def objective(self, model: np.ndarray, scores: np.ndarray) -> float:
        penalty = (self.l1 and self.l1 * np.abs(model[:-1]).sum()) + self.l2 * np.einsum(
            "ij,ij", model[:-1], model[:-1]
        ) / 2
        return float((self.weights * self.loss.value(scores, self.targets)).sum() + penalty)

    def independent_parts(self) -> Iterator[tuple[slice, "Problem"]]:
        """The problems that this one is the sum of, each with its outputs."""
        if self.is_coupled:
            yield slice(None), self
            return
        for k in range(self.targets.shape[1]):
            outputs = slice(k, k + 1)
            yield outputs, dataclasses.replace(self, targets=self.targets[:, outputs], weights=self.weights[:, outputs])

    @functools.cached_property
    def null_model(self) -> np.ndarray:
        """The best model with zero coefficients."""
        model = np.zeros((self.X.shape[1] + 1, self.targets.shape[1]))
        if self.fit_intercept and self.is_coupled:
            model[-1] = np.log(np.maximum((self.weights * self.targets).sum(axis=0), 1e-12))
            model[-1] -= model[-1].mean()
        elif self.fit_intercept:
            model[-1] = [self._best_constant(*pair) for pair in zip(self.targets.T, self.weights.T, strict=True)]
        return model

    def _best_constant(self, targets: np.ndarray, weights: np.ndarray) -> float:
        values, places = np.unique(targets, return_inverse=True)
        weights = np.bincount(places, weights)
        low, high = (-30.0, 30.0) if self.classifies else (values[0], values[-1])
        for _ in range(52):
            middle = (low + high) / 2
            slope = weights @ self.loss.derivative(np.full(len(values), middle), values)
            low, high = (middle, high) if slope < 0 else (low, middle)
        return high

    @functools.cached_property
    def null_scores(self) -> np.ndarray:
        return np.broadcast_to(self.null_model[-1], self.targets.shape)

    def robust_total(self, values: np.ndarray) -> float:
        """The weighted total of non-negative values, with outliers cut down unless the loss itself follows them."""
        if not self.classifies and np.isfinite(self.loss.slope_range(self.targets)).all():
            values = np.minimum(values, _OUTLIER * np.quantile(values, 0.9) or np.inf)
        return float((self.weights * values).sum())

    @functools.cached_property
    def score_scale(self) -> float:
        """How far a fit can be expected to move the scores."""
        if self.classifies:
            return 1.0
        return self.robust_total(np.abs(self.targets - self.null_scores)) or 1.0

    @functools.cached_property
    def slope_scale(self) -> float:
        """The typical derivative of the loss at the start."""
        if self.classifies:
            return 1.0
        return float((self.weights * np.abs(self.loss.derivative(self.null_scores, self.targets))).sum()) or 1.0

    @property
    def curvature_scale(self) -> float:
        return self.slope_scale / self.score_scale
