"""The objective of a linear model, in the user's own variables and in float64."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse

from o2bjax.losses import Loss
from o2bjax.penalties import LeafPenalty
from o2bjax.solver.linear.problem._rows import Matrix, Products, by_chunks

_OUTLIER = 10  # A value above this many times the ninth decile would distort a typical size.
_EXTREME = 1e6  # Targets are clipped at this many times the ninth decile of their distances from the median.
_SATURATED = 30.0  # A class whose score is this far ahead leaves the others no probability that matters.
_DECILE_ROWS = 4096  # A decile is taken from about this many rows, which is as good as sorting them all.
_NO_PENALTY = LeafPenalty(0.0, 0.0)


def _ninth_decile(values: np.ndarray) -> float:
    sample = values[:: max(len(values) // _DECILE_ROWS, 1)].ravel()
    return float(np.partition(sample, place := int(0.9 * (sample.size - 1)))[place])


@dataclasses.dataclass(frozen=True)
class LinearProblem:
    """`Σ weights × loss(X coef + intercept, targets) + penalty(coef)`.

    A model is one array of shape `(columns + 1, outputs)`, whose last row is the intercept.

    Attributes:
        targets: Shape `(rows, outputs)`.
        weights: Shape `(rows, outputs)`, or `(rows, 1)` for the multinomial loss. They include the division that
            makes the sum a mean.
        penalty: Its strengths are numbers.
        classifies: Whether the targets are signs or one-hot labels, and so set no scale for the scores.
        room: Compiled loops are padded to at least these rows, columns and entries, so that folds share a program.
    """

    X: Matrix
    targets: np.ndarray
    weights: np.ndarray
    loss: Loss
    fit_intercept: bool
    classifies: bool = False
    penalty: LeafPenalty = _NO_PENALTY
    room: tuple[int, int, int] = (0, 0, 0)

    @functools.cached_property
    def rows(self) -> Products:
        return Products(self.X)

    @property
    def is_sparse(self) -> bool:
        return bool(scipy.sparse.issparse(self.X))

    @property
    def l1(self) -> float:
        return float(self.penalty.l1)

    @property
    def l2(self) -> float:
        return float(self.penalty.l2)

    @property
    def is_penalised(self) -> bool:
        return self.l1 > 0 or self.l2 > 0

    @property
    def fits_residuals(self) -> bool:
        """Whether the scores and the targets may be shifted together."""
        return self.loss.is_of_residual and not self.classifies

    @functools.cached_property
    def total_weight(self) -> float:
        """It is 1 unless classes have weights, or a log link has offsets."""
        return float(self.weights.mean(axis=1).sum())

    @functools.cached_property
    def column_squares(self) -> np.ndarray:
        """The weighted sum of squares of each column, the intercept's last."""
        return self.rows.column_squares(self.weights.max(axis=1, keepdims=True))[:, 0]

    @functools.cached_property
    def row_sizes(self) -> np.ndarray:
        """Each row's squared length once the columns have equal sizes. A row with a rare column is a long one."""
        sizes = self.column_squares + self.l2 / self.curvature_scale
        return self.rows.row_squares(1 / np.where(sizes > 0, sizes, np.inf)[:, None])[:, 0]

    def with_columns(self, columns: np.ndarray) -> "LinearProblem":
        X = self.X[:, columns] if self.is_sparse else self.X.take(columns, axis=1)
        part = self._keeping(("score_scale", "slope_scale", "total_weight", "null_intercept"), X=X)
        part.__dict__["column_squares"] = self.column_squares[np.append(columns, -1)]
        return part

    def with_penalty(self, penalty: LeafPenalty) -> "LinearProblem":
        known = "rows", "column_squares", "score_scale", "slope_scale", "total_weight", "null_intercept"
        return self._keeping(known, penalty=penalty)

    def _keeping(self, known: tuple[str, ...], **changes: Any) -> "LinearProblem":
        """A changed problem, which need not work out the `known` properties again."""
        changed = dataclasses.replace(self, **changes)
        changed.__dict__.update({name: getattr(self, name) for name in known})
        return changed

    def winsorised(self) -> "LinearProblem":
        """The problem with extreme targets clipped, if the loss has the same slope there, or else itself.

        One target of 1e20 would otherwise take all the digits of the objective.
        """
        if not self.loss.is_robust:
            return self
        middle = np.median(self.targets[:: max(len(self.targets) // _DECILE_ROWS, 1)], axis=0)
        reach = _EXTREME * (_ninth_decile(np.abs(self.targets - middle)) or np.inf)
        targets = np.clip(self.targets, middle - reach, middle + reach)
        return self if np.array_equal(targets, self.targets) else dataclasses.replace(self, targets=targets)

    def scores(self, model: np.ndarray) -> np.ndarray:
        return self.rows.times(model)

    def slopes(self, scores: np.ndarray) -> np.ndarray:
        """The derivative of each row's loss."""
        return np.concatenate(by_chunks(self.loss.derivative, scores, self.targets))

    def gradient(self, slopes: np.ndarray) -> np.ndarray:
        """The gradient of the weighted losses if these are their derivatives. It is shaped like a model."""
        gradient = self.rows.transposed_times(self.weights * slopes)
        gradient[-1] *= self.fit_intercept
        return gradient

    def objective(self, model: np.ndarray, scores: np.ndarray) -> float:
        def total(scores: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> float:
            return float(np.vdot(weights, self.loss.value(scores, targets)))

        return sum(by_chunks(total, scores, self.targets, self.weights)) + self.penalty_at(model)

    def per_coordinate(self, strength: float) -> np.ndarray:
        """A penalty's strength for each row of a model, as a column. The intercept's is 0."""
        return np.append(np.full(self.X.shape[1], strength), 0.0)[:, None]

    def penalty_at(self, model: Any) -> float:
        return float(self.penalty.value(model[:-1]))

    def independent_parts(self) -> Iterator[tuple[slice, "LinearProblem"]]:
        """The problems that this one is the sum of, each with its outputs."""
        if self.loss.is_coupled or self.targets.shape[1] == 1:
            yield slice(None), self
            return
        for k in range(self.targets.shape[1]):
            outputs = slice(k, k + 1)
            targets, weights = (np.ascontiguousarray(array[:, outputs]) for array in (self.targets, self.weights))
            yield outputs, self._keeping(("rows", "column_squares"), targets=targets, weights=weights)

    @property
    def null_model(self) -> np.ndarray:
        """The best model with zero coefficients."""
        model = np.zeros((self.X.shape[1] + 1, self.targets.shape[1]))
        model[-1] = self.null_intercept
        return model

    @functools.cached_property
    def null_intercept(self) -> np.ndarray:
        if not self.fit_intercept:
            return np.zeros(self.targets.shape[1])
        if self.loss.is_coupled:
            logarithms = np.log(np.maximum((self.weights * self.targets).sum(axis=0), np.exp(-_SATURATED)))
            return logarithms - logarithms.mean()
        return np.array([self._best_constant(*pair) for pair in zip(self.targets.T, self.weights.T, strict=True)])

    def _best_constant(self, targets: np.ndarray, weights: np.ndarray) -> float:
        """The one score with the least loss on all the rows, by a formula or else by bisection."""
        if self.loss.is_of_residual and self.loss.is_smooth:
            # Measuring from one target makes the mean of equal targets exact.
            return float(targets[0] + np.average(targets - targets[0], weights=weights))
        if self.loss.has_log_link:
            return float(np.log(np.average(targets, weights=weights) or np.exp(-_SATURATED)))
        if self.classifies:
            values, weights = np.array([-1.0, 1.0]), np.bincount(targets > 0, weights, 2)
        else:
            values, places = np.unique(targets, return_inverse=True)
            weights = np.bincount(places, weights)

        def slope(score: float) -> float:
            return float(weights @ self.loss.derivative(np.full(len(values), score), values))

        low, high = (-_SATURATED, _SATURATED) if self.classifies else (values[0], values[-1])
        if not self.classifies and not self.loss.is_robust:
            # The scores of a user's loss need not be on the scale of its targets.
            low, high = min(low, -_SATURATED), max(high, _SATURATED)
        for _ in range(np.finfo(float).nmant):
            middle = (low + high) / 2
            low, high = (middle, high) if slope(middle) < 0 else (low, middle)
        return high

    @property
    def target_center(self) -> np.ndarray:
        """What the stages subtract from regression targets, or float32 would spend its digits on their mean."""
        return self.null_intercept * self.fits_residuals

    @functools.cached_property
    def null_scores(self) -> np.ndarray:
        return np.broadcast_to(self.null_intercept, self.targets.shape)

    def robust_total(self, values: np.ndarray) -> float:
        """The weighted total of non-negative values. If the loss is robust, outliers are clipped first."""
        if self.loss.is_robust:
            values = np.minimum(values, _OUTLIER * _ninth_decile(values) or np.inf)
        return float(np.vdot(self.weights, values))

    @functools.cached_property
    def score_scale(self) -> float:
        """How far a fit can be expected to move the scores."""
        if self.classifies or self.loss.has_log_link:
            return 1.0
        return self.robust_total(np.abs(self.targets - self.null_scores)) or 1.0

    @functools.cached_property
    def slope_scale(self) -> float:
        """The typical derivative of the loss at the start."""
        if self.classifies:
            return 1.0
        return float((self.weights * np.abs(self.slopes(self.null_scores))).sum()) or 1.0

    @property
    def curvature_scale(self) -> float:
        return self.slope_scale / self.score_scale
