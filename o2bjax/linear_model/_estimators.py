"""The scikit-learn estimators."""

import abc
import warnings
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
import scipy.sparse
import scipy.special
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state, compute_class_weight
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

from o2bjax import losses
from o2bjax.conversions import Method
from o2bjax.linear_model._arrange import as_csr, distinct_rows, used_columns, without_offsets
from o2bjax.linear_model._fit import Check, fit
from o2bjax.linear_model._multinomial import Multinomial
from o2bjax.linear_model._online import Experience, Stream
from o2bjax.linear_model._problem import Matrix, Problem

ArrayLike = Any


class _LinearModel(BaseEstimator, abc.ABC):
    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        "penalty": [StrOptions({"l2", "l1", "elasticnet"}), None],
        "alpha": [Interval(Real, 0, None, closed="left")],
        "l1_ratio": [Interval(Real, 0, 1, closed="both")],
        "fit_intercept": ["boolean"],
        "max_iter": [Interval(Integral, 1, None, closed="left")],
        "tol": [Interval(Real, 0, None, closed="left"), None],
        "warm_start": ["boolean"],
        "random_state": ["random_state"],
        "verbose": ["verbose"],
        "method": [Method, None],
    }

    loss: str
    penalty: str | None
    alpha: float
    l1_ratio: float
    fit_intercept: bool
    max_iter: int
    tol: float | None
    warm_start: bool
    random_state: Any
    verbose: int
    method: Method | None
    _stream: Stream | None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coef_")

    @abc.abstractmethod
    def _encode(self, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, losses.Loss]:
        """The targets and weights of each output, and the loss. A classifier gets its labels as numbers."""

    def _validate(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike, reset: bool) -> tuple[Any, ...]:
        self._validate_params()
        if self.method is not None and self.method.learner.feasible_set.bounded:
            raise ValueError("method runs in preconditioned variables, so its learner cannot have a domain")
        X, y = validate_data(self, X, y, accept_sparse="csr", dtype=[np.float64, np.float32], order="C", reset=reset)
        weights = _check_sample_weight(sample_weight, X, dtype=np.float64, ensure_non_negative=True)
        return as_csr(X) if scipy.sparse.issparse(X) else X, y, weights

    def _problem(self, X: Matrix, y: np.ndarray, weights: np.ndarray, total: float) -> Problem:
        targets, weights, loss = self._encode(y, weights / total)
        l1_share = {"l1": 1.0, "elasticnet": self.l1_ratio}.get(self.penalty or "", 0.0)
        alpha = float(self.alpha) if self.penalty else 0.0
        return Problem(X, targets, weights, loss, alpha * l1_share, alpha * (1 - l1_share), bool(self.fit_intercept))

    def _model(self) -> np.ndarray:
        return np.vstack([np.atleast_2d(self.coef_).T, self.intercept_])

    def _set_model(self, model: np.ndarray) -> None:
        self.coef_, self.intercept_ = np.ascontiguousarray(model[:-1].T), model[-1].copy()

    def _set_history(self, history: list[Check]) -> None:
        self.history_ = dict(zip(Check._fields, map(np.array, zip(*history, strict=True)), strict=True))
        self.n_iter_, self.objective_, self.gap_ = history[-1]

    def _report(self, check: Check) -> None:
        if self.verbose:
            print(f"epoch {check.epoch}: objective {check.objective:.6g}, gap {check.gap:.2e}", flush=True)

    def _fit(self, X: Matrix, y: np.ndarray, weights: np.ndarray) -> Self:
        seed, width = check_random_state(self.random_state).randint(1 << 31), X.shape[1]
        X, y, weights = distinct_rows(X, y, weights, seed)
        X, columns = used_columns(X)
        X, offsets = without_offsets(X) if self.fit_intercept else (X, np.zeros(X.shape[1]))
        problem = self._problem(X, y, weights, weights.sum())
        model, kept = np.zeros((width + 1, problem.targets.shape[1])), np.append(np.arange(width)[columns], width)
        start = None
        if self.warm_start and hasattr(self, "coef_"):
            if self._model().shape != model.shape:
                raise ValueError("warm_start needs the same columns and classes as the previous fit")
            start = self._model()[kept]
            start[-1] = self.fit_intercept * (start[-1] + offsets @ start[:-1])
        options: dict[str, Any] = {"max_epochs": self.max_iter, "tol": self.tol, "method": self.method, "seed": seed}
        result = fit(problem, start, report=self._report, **options)
        model[kept] = result.model
        model[-1] -= offsets @ result.model[:-1]
        self._set_model(model)
        self._set_history(result.history)
        scales = np.zeros(width + 1)
        scales[kept] = np.append(np.hypot(result.preconditioner.spread, result.preconditioner.center + offsets), 1)
        self._experience, self._stream = Experience(len(y), scales, problem.score_scale, problem.slope_scale), None
        if self.tol is not None and not result.converged:
            warnings.warn(
                f"After max_iter={self.max_iter} epochs the certified gap is {self.gap_:.3g}, above the "
                f"{result.target:.3g} that tol={self.tol:g} asks for. Raise max_iter, alpha or tol.",
                ConvergenceWarning,
                stacklevel=3,
            )
        return self

    def _partial_fit(self, X: Matrix, y: np.ndarray, weights: np.ndarray) -> Self:
        if not weights.all():
            X, y, weights = X[weights > 0], y[weights > 0], weights[weights > 0]
        problem = self._problem(X, y, weights, 1.0)
        stream = getattr(self, "_stream", None)
        if stream is None and hasattr(self, "coef_") and not hasattr(self, "_experience"):
            raise ValueError("this model came from partial_fit and was saved without that state; pickle keeps it")
        if stream is None:
            start = self._model() if hasattr(self, "coef_") else np.zeros((X.shape[1] + 1, problem.targets.shape[1]))
            stream = Stream.start(start, self.method, getattr(self, "_experience", None))
        model = stream.learn(problem)
        self._stream = stream
        self._set_model(model)
        on_chunk = self._problem(X, y, weights, weights.sum())
        self._set_history([Check(1, on_chunk.objective(model, on_chunk.scores(model)), np.inf)])
        self._report(Check(self.n_iter_, self.objective_, self.gap_))
        return self

    def _scores(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self)
        X = validate_data(self, X, accept_sparse="csr", reset=False)
        return X @ self.coef_.T + self.intercept_

    def plot_history(self, ax: Any = None) -> Any:
        """Plots the objective and the certified gap against the epochs, and returns the Matplotlib axes."""
        import matplotlib.pyplot as plt

        check_is_fitted(self)
        ax = ax or plt.subplots(layout="constrained")[1]
        ax.semilogy("epoch", "objective", "o-", data=self.history_, label="objective")
        ax.semilogy("epoch", "gap", "s--", data=self.history_, label="certified gap")
        ax.xaxis.get_major_locator().set_params(integer=True)
        ax.set_xlabel("epoch")
        ax.legend()
        return ax


class O2BClassifier(ClassifierMixin, _LinearModel):
    """A linear classifier with no learning rate, which stops when it can prove that it is near the optimum.

    It minimises the objective of scikit-learn's `SGDClassifier`: the mean loss plus `alpha` times the penalty,
    with a free intercept. With several classes `log_loss` is multinomial, and the other losses are
    one-versus-rest, with the objectives added up.

    Args:
        loss: `"hinge"`, `"squared_hinge"` or `"log_loss"`.
        penalty: `"l2"` for `|w|²/2`, `"l1"`, `"elasticnet"` or None.
        alpha: The penalty's strength.
        l1_ratio: The share of L1 in `"elasticnet"`.
        fit_intercept: Whether to fit an intercept.
        max_iter: The most epochs to run.
        tol: Stop when `gap_` is at most `tol` times the objective of the best model with zero coefficients.
            None runs exactly `max_iter` epochs.
        class_weight: A dict from class to weight, or `"balanced"`.
        warm_start: Start `fit` from the previous solution.
        random_state: Seeds the order of the rows.
        verbose: Print the objective and the gap at each check.
        method: An o2bjax method to run in place of the default. It sees the preconditioned variables.

    Attributes:
        coef_: Shape `(1, n_features)` for two classes, and `(n_classes, n_features)` for more.
        intercept_: One for each row of `coef_`.
        classes_: The labels, sorted.
        n_iter_: The epochs run.
        objective_: The objective of the returned model; after `partial_fit`, on the last chunk.
        gap_: A true bound on `objective_` less the optimum. Without a penalty it is just `objective_`, and after
            `partial_fit` it is infinite.
        history_: The arrays `"epoch"`, `"objective"` and `"gap"`, with one entry a check.

    Examples:
        >>> from o2bjax.linear_model import O2BClassifier
        >>> model = O2BClassifier(alpha=0.01).fit([[0.0], [1.0], [2.0], [3.0]], ["low", "low", "high", "high"])
        >>> model.predict([[2.5]]).tolist(), model.gap_ < 0.001
        (['high'], True)
    """

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **_LinearModel._parameter_constraints,
        "loss": [StrOptions({"hinge", "squared_hinge", "log_loss"})],
        "class_weight": [StrOptions({"balanced"}), dict, None],
    }

    def __init__(
        self,
        loss: str = "hinge",
        *,
        penalty: str | None = "l2",
        alpha: float = 1e-4,
        l1_ratio: float = 0.15,
        fit_intercept: bool = True,
        max_iter: int = 1000,
        tol: float | None = 1e-3,
        class_weight: dict[Any, float] | str | None = None,
        warm_start: bool = False,
        random_state: Any = None,
        verbose: int = 0,
        method: Method | None = None,
    ) -> None:
        self.loss, self.penalty, self.alpha, self.l1_ratio = loss, penalty, alpha, l1_ratio
        self.fit_intercept, self.max_iter, self.tol, self.class_weight = fit_intercept, max_iter, tol, class_weight
        self.warm_start, self.random_state, self.verbose, self.method = warm_start, random_state, verbose, method

    def _encode(self, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, losses.Loss]:
        is_class = y[:, None] == np.arange(len(self.classes_))
        by_class = (weights * self._class_weights[y])[:, None]
        loss = {"hinge": losses.Hinge, "squared_hinge": losses.SquaredHinge, "log_loss": losses.Logistic}[self.loss]()
        if len(self.classes_) == 2:
            return np.where(is_class[:, 1:], 1.0, -1.0), by_class, loss
        if self.loss == "log_loss":
            return is_class.astype(np.float64), by_class, Multinomial()
        # As in SGDClassifier, a class's weight counts only against the rest.
        return np.where(is_class, 1.0, -1.0), np.where(is_class, by_class, weights[:, None]), loss

    def _number_classes(self, classes: np.ndarray, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        if len(classes) < 2:
            raise ValueError(f"a classifier needs at least two classes, but got only one class: {classes.tolist()}")
        unknown = ~np.isin(y, classes) & (weights > 0)
        if unknown.any():
            raise ValueError(f"y has the labels {np.unique(y[unknown]).tolist()}, not among {classes.tolist()}")
        used = weights > 0
        by_class = compute_class_weight(self.class_weight, classes=classes, y=y[used], sample_weight=weights[used])
        if not (np.isfinite(by_class).all() and by_class.min() >= 0 and by_class.max() > 0):
            raise ValueError(f"class_weight must be finite, non-negative and not all zero, got {self.class_weight}")
        self.classes_, self._class_weights = classes, by_class
        return np.minimum(np.searchsorted(classes, y), len(classes) - 1)

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike = None) -> Self:
        """Fits the model. A row of weight 2 counts as two rows, and one of weight 0 as absent."""
        X, y, weights = self._validate(X, y, sample_weight, reset=True)
        check_classification_targets(y)
        return self._fit(X, self._number_classes(np.unique(y[weights > 0]), y, weights), weights)

    def partial_fit(
        self, X: ArrayLike, y: ArrayLike, classes: ArrayLike = None, sample_weight: ArrayLike = None
    ) -> Self:
        """Takes one step on each row, in order. The first call must list all the `classes`."""
        first = not hasattr(self, "coef_")
        if first and classes is None:
            raise ValueError("classes must be passed on the first call to partial_fit")
        if not first and classes is not None and not np.array_equal(np.unique(classes), self.classes_):
            raise ValueError(f"classes={classes!r} is not the same as on the last call: {self.classes_!r}")
        if self.class_weight == "balanced":
            raise ValueError('class_weight="balanced" needs all the labels; give partial_fit a dict of weights')
        X, y, weights = self._validate(X, y, sample_weight, reset=first)
        check_classification_targets(y)
        return self._partial_fit(
            X, self._number_classes(np.unique(classes) if first else self.classes_, y, weights), weights
        )

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """`X @ coef_.T + intercept_`; for two classes, one score a row that is positive for `classes_[1]`."""
        scores = self._scores(X)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The class with the highest score."""
        scores = self.decision_function(X)
        return self.classes_[(scores > 0).astype(int) if scores.ndim == 1 else scores.argmax(axis=1)]

    @available_if(lambda self: self.loss == "log_loss")
    def predict_log_proba(self, X: ArrayLike) -> np.ndarray:
        """The logarithm of `predict_proba`."""
        scores = self._scores(X)
        return scipy.special.log_softmax(np.pad(scores, ((0, 0), (int(scores.shape[1] == 1), 0))), axis=1)

    @available_if(lambda self: self.loss == "log_loss")
    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """The probability of each of `classes_`. Only `loss="log_loss"` has it."""
        return np.exp(self.predict_log_proba(X))


class O2BRegressor(RegressorMixin, _LinearModel):
    """A linear regressor with no learning rate, which stops when it can prove that it is near the optimum.

    It minimises the objective of scikit-learn's `SGDRegressor`. The other arguments and the attributes are those of
    `O2BClassifier`, except that `coef_` has shape `(n_features,)`.

    Args:
        loss: `"squared_error"` (half the square), `"huber"`, `"epsilon_insensitive"` or `"quantile"`.
        epsilon: Where `"huber"` turns linear, and the residual that `"epsilon_insensitive"` ignores.
        quantile: The quantile that `"quantile"` predicts.

    Examples:
        >>> from o2bjax.linear_model import O2BRegressor
        >>> model = O2BRegressor().fit([[0.0], [1.0], [2.0]], [1.0, 3.0, 5.0])
        >>> model.predict([[3.0]]).round().tolist()
        [7.0]
    """

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **_LinearModel._parameter_constraints,
        "loss": [StrOptions({"squared_error", "huber", "epsilon_insensitive", "quantile"})],
        "epsilon": [Interval(Real, 0, None, closed="left")],
        "quantile": [Interval(Real, 0, 1, closed="neither")],
    }

    def __init__(
        self,
        loss: str = "squared_error",
        *,
        penalty: str | None = "l2",
        alpha: float = 1e-4,
        l1_ratio: float = 0.15,
        fit_intercept: bool = True,
        max_iter: int = 1000,
        tol: float | None = 1e-3,
        epsilon: float = 0.1,
        quantile: float = 0.5,
        warm_start: bool = False,
        random_state: Any = None,
        verbose: int = 0,
        method: Method | None = None,
    ) -> None:
        self.loss, self.penalty, self.alpha, self.l1_ratio = loss, penalty, alpha, l1_ratio
        self.fit_intercept, self.max_iter, self.tol = fit_intercept, max_iter, tol
        self.epsilon, self.quantile = epsilon, quantile
        self.warm_start, self.random_state, self.verbose, self.method = warm_start, random_state, verbose, method

    def _encode(self, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, losses.Loss]:
        build = {
            "squared_error": losses.Squared,
            "huber": lambda: losses.Huber(self.epsilon),
            "epsilon_insensitive": lambda: losses.EpsilonInsensitive(self.epsilon),
            "quantile": lambda: losses.Quantile(self.quantile),
        }
        return y[:, None], weights[:, None], build[self.loss]()

    def _validate(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike, reset: bool) -> tuple[Any, ...]:
        X, y, weights = super()._validate(X, y, sample_weight, reset)
        return X, np.asarray_chkfinite(y, np.float64), weights

    def _set_model(self, model: np.ndarray) -> None:
        super()._set_model(model)
        self.coef_ = self.coef_[0]

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike = None) -> Self:
        """Fits the model. A row of weight 2 counts as two rows, and one of weight 0 as absent."""
        return self._fit(*self._validate(X, y, sample_weight, reset=True))

    def partial_fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike = None) -> Self:
        """Takes one step on each row, in order."""
        return self._partial_fit(*self._validate(X, y, sample_weight, reset=not hasattr(self, "coef_")))

    def predict(self, X: ArrayLike) -> np.ndarray:
        """`X @ coef_ + intercept_`."""
        return self._scores(X)


def experience_tensors(estimator: O2BClassifier | O2BRegressor) -> dict[str, np.ndarray]:
    """What `partial_fit` needs in order to go on from a `fit`, under the names that a model file gives it."""
    experience = getattr(estimator, "_experience", None)
    fields = {} if experience is None else experience._asdict()
    return {f"experience.{name}": np.atleast_1d(value) for name, value in fields.items()}


def restore_experience(estimator: O2BClassifier | O2BRegressor, tensors: dict[str, np.ndarray]) -> None:
    """Undoes `experience_tensors`."""
    if "experience.rows" in tensors:
        rows, column_scales, *scales = (tensors[f"experience.{name}"] for name in Experience._fields)
        estimator._experience = Experience(rows.item(), column_scales, *(scale.item() for scale in scales))
