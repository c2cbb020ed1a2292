"""What the regressors share: their losses, offsets, and the way from scores to predictions."""

from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import d2_tweedie_score, r2_score
from sklearn.utils import check_array

from o2bjax import losses
from o2bjax._threads import own_threads
from o2bjax.linear_model import _parameters as allowed
from o2bjax.linear_model._base import ArrayLike, Examples, LinearModel
from o2bjax.solver.linear import Fit
from o2bjax.solver.linear.problem import LinearProblem, Matrix, certifiable

_LOSSES = {
    "squared_error": lambda _: losses.Squared(),
    "huber": lambda model: losses.Huber(model.epsilon),
    "epsilon_insensitive": lambda model: losses.EpsilonInsensitive(model.epsilon),
    "quantile": lambda model: losses.Quantile(model.quantile),
    "poisson": lambda _: losses.Tweedie(1.0),
    "gamma": lambda _: losses.Tweedie(2.0),
    "tweedie": lambda model: losses.Tweedie(float(model.power)),
}
_LARGE_TARGETS = 10.0  # Over-regularisation is reported only for targets whose scale is above this.
_SIGNAL = 0.05  # It is reported if a column's squared correlation with the loss derivatives stays above this.
_CHANCE = 10.0  # That squared correlation must also exceed this many times 1/rows, its value by chance.
_INTENDED_L2 = 0.01  # An L2 strength above this times max(a column's mean square, 1) is taken to be intended.


class Regressor(RegressorMixin, LinearModel):
    """A linear model whose scores are its predictions, or their logarithms."""

    _choices: ClassVar[allowed.Choices] = {
        **LinearModel._choices,
        "loss": [allowed.named(*_LOSSES), allowed.instance_of(losses.Loss)],
        "epsilon": [allowed.NON_NEGATIVE],
        "quantile": [allowed.number("between 0 and 1", lambda quantile: 0 < quantile < 1)],
        "power": [allowed.number("from 1 to 2", lambda power: 1 <= power <= 2)],
    }

    epsilon: float
    quantile: float
    power: float = 1.5  # The default serves estimators pickled by 0.1.0, which lack this attribute.

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        is_named = isinstance(self.loss, str) and self.loss in ("poisson", "gamma", "tweedie")
        tags.target_tags.positive_only = is_named or isinstance(self.loss, losses.Tweedie)
        # scikit-learn's multi-output check uses negative targets, which these losses refuse.
        tags.target_tags.multi_output = not tags.target_tags.positive_only
        return tags

    def _loss(self) -> losses.Loss:
        return _LOSSES[self.loss](self) if isinstance(self.loss, str) else certifiable(self.loss)

    def _examples(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike, offset: ArrayLike, reset: bool
    ) -> Examples:
        X, y, weights = self._validate(X, y, sample_weight, reset)
        y, loss = np.asarray_chkfinite(y, np.float64).reshape(len(y), -1), self._loss()
        if loss.takes_signs:
            raise ValueError(f"the loss {type(loss).__name__} is for classifiers")
        if isinstance(loss, losses.Tweedie):
            least = y[weights > 0].min(initial=1)
            if least < 0 or (least == 0 and loss.power == 2):
                needed = "above 0" if loss.power == 2 else "of 0 or more"
                raise ValueError(f"loss={self.loss!r} needs targets {needed}, but y has {least:g}")
        if not loss.is_built_in and offset is not None:
            raise ValueError("offset needs one of the library's losses")
        return Examples(X, np.hstack([y, _offsets(offset, y.shape)]), weights)

    def _unpenalised(self, X: Matrix, labels: np.ndarray, weights: np.ndarray) -> LinearProblem:
        (targets, offsets), loss = np.hsplit(labels, 2), self._loss()
        weights = weights[:, None] + np.zeros_like(targets)
        if isinstance(loss, losses.Tweedie):
            # The Tweedie deviance is homogeneous, so an offset is equivalent to rescaling the target and the weight.
            targets, weights = targets * np.exp(-offsets), weights * np.exp((2 - loss.power) * offsets)
            if not (np.isfinite(targets).all() and np.isfinite(weights).all()):
                raise ValueError("offset is too large to be a logarithm; for exposures, give np.log(exposure)")
        else:
            targets = targets - offsets
        return LinearProblem(X, targets, weights, loss, bool(self.fit_intercept))

    def _set_model(self, model: np.ndarray) -> None:
        super()._set_model(model)
        self.coef_ = self.coef_[0] if len(self.coef_) == 1 else self.coef_

    def _fit_warnings(self, problem: LinearProblem, result: Fit) -> list[Warning]:
        to_warn = super()._fit_warnings(problem, result)
        if result.converged and _is_overregularised(problem, result.model):
            message = (
                f"The penalty holds the model back: the targets vary by about {problem.score_scale:.2g}, and this loss "
                f"pulls no harder for that. Lower alpha to about {problem.l2 * problem.curvature_scale:.0e}."
            )
            to_warn.append(UserWarning(message))
        return to_warn

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike = None, *, offset: ArrayLike = None) -> Self:
        """Fits the model.

        Args:
            X: The features.
            y: The targets, with a column for each output if there are several.
            sample_weight: A row of weight 2 counts as two rows, and one of weight 0 as absent.
            offset: A known part of each row's score, such as the logarithm of its exposure.
        """
        with self._all_or_nothing() as to_warn, own_threads():
            to_warn += self._fit(self._examples(X, y, sample_weight, offset, reset=True))
        return self

    def predict(self, X: ArrayLike, *, offset: ArrayLike = None) -> np.ndarray:
        """`X @ coef_.T + intercept_ + offset`, or its exponential under the Poisson, Gamma and Tweedie losses."""
        scores = self._scores(X)
        if offset is not None:
            scores = scores + _offsets(offset, scores.reshape(len(scores), -1).shape).reshape(scores.shape)
        return np.exp(scores) if self._loss().has_log_link else scores

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike = None, *, offset: ArrayLike = None) -> float:
        """R², or under the Poisson, Gamma and Tweedie losses the share of the deviance that is explained."""
        predictions, loss = self.predict(X, offset=offset), self._loss()
        if not isinstance(loss, losses.Tweedie):
            return float(r2_score(y, predictions, sample_weight=sample_weight))
        pairs = zip(*(np.reshape(each, (len(predictions), -1)).T for each in (y, predictions)), strict=True)
        return float(
            np.mean([d2_tweedie_score(*pair, sample_weight=sample_weight, power=loss.power) for pair in pairs])
        )


def _offsets(offset: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    if offset is None:
        return np.zeros(shape)
    offset = check_array(offset, ensure_2d=False, dtype=np.float64, input_name="offset")
    if offset.shape not in (shape[:1], shape):
        raise ValueError(f"offset must have one number for each of the {shape[0]} rows, but has shape {offset.shape}")
    return np.broadcast_to(offset.reshape(len(offset), -1), shape)


def _is_overregularised(problem: LinearProblem, model: np.ndarray) -> bool:
    """Whether a seemingly small L2 penalty makes a robust loss underfit, because the targets are large.

    Such a loss grows only linearly, so the penalty's effect grows with the size of the targets.
    """
    if not (problem.loss.is_robust and problem.l2 and problem.score_scale > _LARGE_TARGETS):
        return False
    rows, spread = len(problem.targets), problem.column_squares[:-1, None] / problem.total_weight
    is_slight = (spread > 0) & (_INTENDED_L2 * np.maximum(spread, 1) > problem.l2)
    # At the optimum the loss gradient is -l2 * coef, which gives each column's correlation with the loss derivatives.
    held_back = np.square(problem.l2 * model[:-1] / problem.slope_scale) / np.where(is_slight, spread, np.inf)
    return bool(held_back.max() > max(_SIGNAL, _CHANCE / rows))
