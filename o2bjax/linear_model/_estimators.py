"""The estimators for one given penalty, which can also learn from a stream."""

import dataclasses
from typing import Any, ClassVar, Self

import numpy as np
import scipy.sparse

from o2bjax.conversions import Method
from o2bjax.linear_model import _parameters as allowed
from o2bjax.linear_model._base import ArrayLike, Examples, LinearModel
from o2bjax.linear_model._classifier import Classifier
from o2bjax.linear_model._online import Stream
from o2bjax.linear_model._regressor import Regressor
from o2bjax.losses import Loss
from o2bjax.solver.linear import Check
from o2bjax.solver.linear.problem import LinearProblem, Matrix

_OWN_CHOICES = {"alpha": [allowed.NON_NEGATIVE], "warm_start": [allowed.BOOLEAN]}
_ON_DEMAND = ("coef_", "intercept_", "objective_", "history_")


class _OnePenalty(LinearModel):
    """Adds `alpha`, warm starts and streams.

    After a sparse chunk that touches few columns, the attributes in `_ON_DEMAND` are computed only when they are read.

    Attributes:
        _unread: While they are pending, the last chunk's problem without its rows, and the mean loss on those rows.
        _published: The model last copied from the stream to the attributes. If they differ, the user has set them.
    """

    alpha: float
    warm_start: bool
    _stream: Stream | None = None
    _unread: tuple[LinearProblem, float] | None = None
    _published: np.ndarray | None = None
    _expects_many_rows = False

    def __sklearn_is_fitted__(self) -> bool:
        return super().__sklearn_is_fitted__() or self._stream is not None

    def __getattr__(self, name: str) -> Any:
        if name in _ON_DEMAND and self._unread is not None:
            self._publish()
        return super().__getattribute__(name)

    def __getstate__(self) -> dict[str, Any]:
        if self._unread is not None:
            self._publish()
        return super().__getstate__()  # type: ignore[no-any-return]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._stream is not None and self._published is None:
            self._published = self._model()

    def _fit(self, examples: Examples) -> list[Warning]:
        rows, start = self._training_set(examples), None
        problem = rows.problem.with_penalty(self._penalty(self.alpha))
        if self.warm_start and self.__sklearn_is_fitted__():
            if self._model().shape != (examples.X.shape[1] + 1, problem.targets.shape[1]):
                raise ValueError("warm_start needs the same columns and classes as the previous fit")
            start = rows.arranged(self._model())
        self._keep(rows, result := self._solve(problem, start))
        self._stream = self._unread = self._published = None
        self.__dict__.pop("progressive_loss_", None)
        return self._fit_warnings(problem, result)

    def _partial_fit(self, examples: Examples) -> None:
        X, labels, weights = examples.weighted()
        if not len(weights):
            return
        if scipy.sparse.issparse(X) and not X.data.all():
            X = X.copy()
            X.eliminate_zeros()
        problem = dataclasses.replace(self._unpenalised(X, labels, weights), penalty=self._penalty(self.alpha))
        stream = self._stream_for(problem).ready_for(problem)
        loss, model = stream.learn(problem, weights.sum())
        for name in _ON_DEMAND:
            self.__dict__.pop(name, None)
        settings = dataclasses.replace(problem, X=None, targets=np.empty(0), weights=np.empty(0))
        self._stream, self._unread, self._published = stream, (settings, loss), None
        self.n_iter_, self.gap_, self.progressive_loss_ = 1, np.inf, stream.forecasts[0] / stream.forecasts[1]
        if model is not None:
            self._publish(model)
        if self.verbose:
            print(f"loss on this chunk {loss:.6g}, progressive loss {self.progressive_loss_:.6g}", flush=True)

    @property
    def _has_own_model(self) -> bool:
        """Whether the model is in the attributes, and not only in the stream."""
        return "coef_" in vars(self) or "intercept_" in vars(self)

    def _product(self, X: Matrix) -> np.ndarray:
        if self._has_own_model or self._stream is None or self._unread is None:
            return super()._product(X)
        problem = self._unread[0]
        scores = self._stream.scores(problem, X)
        return scores[:, 0] if scores.shape[1] == 1 and not problem.classifies else scores

    def _stream_for(self, problem: LinearProblem) -> Stream:
        """The stream that continues from the current model. It is a new one if `fit` or the user set that model."""
        shape, stream = (problem.X.shape[1] + 1, problem.targets.shape[1]), self._stream
        is_set = self._has_own_model
        model = self._model() if is_set else np.zeros(shape) if stream is None else stream.base
        if model.shape != shape:
            raise ValueError(
                f"the model has {len(model) - 1} features and {model.shape[1]} outputs, "
                f"but this chunk has {shape[0] - 1} and {shape[1]}"
            )
        if stream is not None and (not is_set or np.array_equal(model, self._published)):  # type: ignore[arg-type]
            return stream
        experience = getattr(self, "_experience", None) if stream is None else stream.experience(problem)
        if experience is None and "history_" in vars(self):
            raise ValueError("this model came from partial_fit and was saved without that state; pickle keeps it")
        fresh = Stream.start(problem, model, self.method, experience, self._expects_many_rows)
        fresh.forecasts = fresh.forecasts if stream is None else stream.forecasts
        return fresh

    def _publish(self, model: np.ndarray | None = None) -> None:
        assert self._stream is not None
        assert self._unread is not None
        (problem, loss), assigned = self._unread, {name: vars(self)[name] for name in _ON_DEMAND if name in vars(self)}
        self._unread, self._published = None, self._stream.model(problem) if model is None else model
        self._set_model(self._published.copy())
        self._set_history([Check(1, loss + problem.penalty_at(self._published), np.inf)])
        self.__dict__.update(assigned)


class O2BClassifier(Classifier, _OnePenalty):
    """A linear classifier with no learning rate, which stops when it can prove that it is near the optimum.

    It minimises the objective of scikit-learn's `SGDClassifier`: the mean loss plus `alpha` times the penalty,
    with a free intercept. With several classes `log_loss` is multinomial. The other losses are one-versus-rest,
    as all are with several labels a row, and the objectives are added up.

    A `fit` or `partial_fit` that fails leaves the estimator as it was.

    Args:
        loss: `"hinge"`, `"squared_hinge"`, `"log_loss"`, or a `Loss`, which gets the labels −1 and 1.
        penalty: `"l2"` for `|w|²/2`, `"l1"`, `"elasticnet"` or None.
        alpha: The penalty's strength.
        l1_ratio: The share of L1 in `"elasticnet"`.
        fit_intercept: Whether to fit an intercept.
        max_iter: The most epochs to run. A Newton pass counts as one.
        tol: Stop when `gap_` is at most `tol` times `objective_`, or times a millionth of the objective with zero
            coefficients if that is more. None runs exactly `max_iter` epochs.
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
        gap_: A true bound on `objective_` less the optimum. After `partial_fit` it is infinite.
        history_: The arrays `"epoch"`, `"objective"` and `"gap"`, with one entry a check.
        progressive_loss_: After `partial_fit`, the mean loss on all its rows, each predicted before it was learnt.

    Examples:
        >>> from o2bjax.linear_model import O2BClassifier
        >>> model = O2BClassifier(alpha=0.01).fit([[0.0], [1.0], [2.0], [3.0]], ["low", "low", "high", "high"])
        >>> model.predict([[2.5]]).tolist(), model.gap_ < 0.001
        (['high'], True)
    """

    _choices: ClassVar[allowed.Choices] = {**Classifier._choices, **_OWN_CHOICES}

    def __init__(
        self,
        loss: str | Loss = "hinge",
        *,
        penalty: str | None = "l2",
        alpha: float = 1e-4,
        l1_ratio: float | None = 0.15,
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

    def partial_fit(
        self, X: ArrayLike, y: ArrayLike, classes: ArrayLike = None, sample_weight: ArrayLike = None
    ) -> Self:
        """Takes one step on each row, in order. The first call must list all the `classes`, unless `y` has columns.

        A call costs in proportion to the chunk's entries, whatever the number of columns. Under an L1 penalty, a
        coefficient whose sign keeps changing is reported as 0. With an intercept, the first 16 rows decide which
        columns are centred, and until there are that many the estimator, and so its pickle, holds the rows themselves.
        """
        if self.class_weight == "balanced":
            raise ValueError('class_weight="balanced" needs all the labels; give partial_fit a dict of weights')
        with self._all_or_nothing():
            is_first = not hasattr(self, "classes_")
            X, y, weights = self._validate(X, y, sample_weight, reset=is_first)
            if not is_first and classes is not None and not np.array_equal(np.unique(classes), self.classes_):
                raise ValueError(f"classes={classes!r} is not the same as on the last call: {self.classes_!r}")
            if not is_first and self._is_multilabel != (y.ndim == 2):
                raise ValueError(
                    f"y must be {'two' if self._is_multilabel else 'one'}-dimensional, as on the last call"
                )
            if is_first and classes is None and y.ndim == 1:
                raise ValueError("classes must be passed on the first call to partial_fit")
            if is_first:
                self.classes_ = np.arange(y.shape[1]) if classes is None else np.unique(classes)
                if self.classes_.dtype.kind == "f" and (self.classes_ % 1).any():
                    raise ValueError("Unknown label type: continuous. A classifier needs discrete classes.")
            self._partial_fit(Examples(X, self._number_classes(self.classes_, y, weights), weights))
        return self


class O2BRegressor(Regressor, _OnePenalty):
    """A linear regressor with no learning rate, which stops when it can prove that it is near the optimum.

    It minimises the objective of scikit-learn's `SGDRegressor`. The other arguments and the attributes are those of
    `O2BClassifier`, except that `coef_` has shape `(n_features,)`, or `(n_outputs, n_features)` for several.

    Args:
        loss: `"squared_error"` (half the square), `"huber"`, `"epsilon_insensitive"`, `"quantile"`,
            `"poisson"`, `"gamma"`, `"tweedie"`, or a `Loss`.
        epsilon: Where `"huber"` turns linear, and the residual that `"epsilon_insensitive"` ignores.
        quantile: The quantile that `"quantile"` predicts.
        power: The power of `"tweedie"`, from 1 (Poisson) to 2 (Gamma).

    Examples:
        >>> from o2bjax.linear_model import O2BRegressor
        >>> model = O2BRegressor().fit([[0.0], [1.0], [2.0]], [1.0, 3.0, 5.0])
        >>> model.predict([[3.0]]).round().tolist()
        [7.0]
    """

    _choices: ClassVar[allowed.Choices] = {**Regressor._choices, **_OWN_CHOICES}

    def __init__(
        self,
        loss: str | Loss = "squared_error",
        *,
        penalty: str | None = "l2",
        alpha: float = 1e-4,
        l1_ratio: float | None = 0.15,
        fit_intercept: bool = True,
        max_iter: int = 1000,
        tol: float | None = 1e-3,
        epsilon: float = 0.1,
        quantile: float = 0.5,
        power: float = 1.5,
        warm_start: bool = False,
        random_state: Any = None,
        verbose: int = 0,
        method: Method | None = None,
    ) -> None:
        self.loss, self.penalty, self.alpha, self.l1_ratio = loss, penalty, alpha, l1_ratio
        self.fit_intercept, self.max_iter, self.tol = fit_intercept, max_iter, tol
        self.epsilon, self.quantile, self.power = epsilon, quantile, power
        self.warm_start, self.random_state, self.verbose, self.method = warm_start, random_state, verbose, method

    def partial_fit(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike = None, *, offset: ArrayLike = None
    ) -> Self:
        """Takes one step on each row, in order, as `O2BClassifier.partial_fit` does."""
        with self._all_or_nothing():
            self._partial_fit(self._examples(X, y, sample_weight, offset, reset=not self.__sklearn_is_fitted__()))
        return self
