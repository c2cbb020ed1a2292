"""The estimators that choose their penalty by cross-validation, along a warm-started path."""

import dataclasses
from collections.abc import Iterator
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GroupKFold, StratifiedGroupKFold, StratifiedKFold, check_cv
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted

from o2bjax._threads import own_threads
from o2bjax.conversions import Method
from o2bjax.linear_model import _parameters as allowed
from o2bjax.linear_model._base import ArrayLike, Examples, LinearModel
from o2bjax.linear_model._classifier import Classifier
from o2bjax.linear_model._regressor import Regressor
from o2bjax.losses import Loss
from o2bjax.solver.linear import Fit
from o2bjax.solver.linear.problem import LinearProblem

# `check_cv` validates `cv`, and `_alphas` validates a list of penalties.
_OWN_CHOICES = {
    "alphas": [allowed.whole_number(1), allowed.Choice("a list", lambda alphas: np.ndim(alphas) > 0)],
    "penalty": [allowed.PENALTY],
}
_L1_RANGE = 1e-4  # The ratio of the weakest to the strongest penalty on an L1 path.
_WIDE_L1_RANGE = 1e-2  # The same ratio with more columns than rows, where the model soon interpolates.
_MARGIN = 1 + 1e-9  # An L1 path starts this factor above alpha_max, so that rounding leaves every coefficient 0.
_NUDGE = _MARGIN - 1  # Scores are shifted by this relative amount to get the one-sided derivatives at a kink.
_STRONGEST = 10.0  # An L2 path starts at this many times the largest curvature, where the model is nearly constant.
_WEAKEST = 0.01  # An L2 path ends at this fraction of the curvature that one row gives the median column.
_STILL_FALLING = 0.01  # Warn if a path's last step lowers the held-out loss by over this fraction of its first value.
_MOST_LINES = 50  # More lines than this would hide each other in a plot.


def _null_slopes(problem: LinearProblem) -> np.ndarray:
    """Each row's loss derivative at zero coefficients. At a kink it is chosen to make the intercept's gradient 0."""
    if problem.loss.is_coupled or not problem.fit_intercept:
        return problem.slopes(problem.null_scores)
    nudge = _NUDGE * (problem.score_scale + np.abs(problem.null_intercept))
    below, above = (problem.slopes(problem.null_scores + side * nudge) for side in (-1, 1))
    low, high = ((problem.weights * slopes).sum(axis=0) for slopes in (below, above))
    return below + (above - below) * np.clip(-low / np.where(high > low, high - low, 1), 0, 1)  # type: ignore[no-any-return]


def _entry_sizes(problem: LinearProblem) -> np.ndarray:
    """The root mean square of each column's non-zero entries."""
    X = problem.X
    counts = np.bincount(X.indices, minlength=X.shape[1]) if problem.is_sparse else np.count_nonzero(X, axis=0)
    return np.sqrt(problem.column_squares[:-1] * X.shape[0] / np.maximum(counts, 1))  # type: ignore[no-any-return]


class _PenaltyPath(LinearModel):
    """Fits every penalty on every fold, and keeps the best one's model of all the rows."""

    alphas: int | ArrayLike
    cv: Any

    def _alphas(self, problem: LinearProblem) -> np.ndarray:
        """The penalties, from the strongest."""
        if not isinstance(self.alphas, Integral):
            alphas = check_array(
                self.alphas, ensure_2d=False, dtype=np.float64, input_name="alphas", ensure_min_samples=0
            )
            if alphas.ndim != 1 or not alphas.size or alphas.min() < 0:
                raise ValueError(f"alphas must be a count, or a list of penalties of 0 or more, got {self.alphas!r}")
            return np.sort(alphas)[::-1]  # type: ignore[no-any-return]
        share, (rows, columns) = self._penalty(1.0).l1, problem.X.shape
        if share:
            demands, sizes = np.abs(problem.gradient(_null_slopes(problem))[:-1]).max(axis=1), _entry_sizes(problem)
            strongest = demands.max() * _MARGIN / share
            # The path is extended so that one column in large units does not end it while the others are still 0.
            typical = np.median(sizes[sizes > 0]) / sizes[demands.argmax()] if strongest else 1.0
            weakest = strongest * (_WIDE_L1_RANGE if columns > rows else _L1_RANGE) * min(typical, 1)
        else:
            curvatures = problem.curvature_scale * problem.column_squares[:-1]
            strongest = _STRONGEST * max(curvatures.max(), curvatures.sum() / rows)
            weakest = _WEAKEST * np.median(curvatures[curvatures > 0]) / rows if curvatures.any() else 0.0
        if not weakest > 0:  # The features explain nothing, so any penalties will do.
            strongest, weakest = 1.0, _L1_RANGE
        return np.geomspace(strongest, weakest, int(self.alphas))

    def _path(self, problem: LinearProblem, whole: LinearProblem) -> Iterator[Fit]:
        """Fits the penalties in turn with warm starts. Folds are padded to the size of `whole`, to compile once."""
        problem, model = dataclasses.replace(problem, room=(*whole.X.shape, whole.X.size * whole.is_sparse)), None
        for alpha in self.alphas_:
            result = self._solve(problem.with_penalty(self._penalty(alpha)), model, reports=False)
            model = result.model
            yield result

    def _folds(self, X: Any, y: np.ndarray, groups: ArrayLike) -> Any:
        splitter = check_cv(self.cv, y, classifier=is_classifier(self))
        if groups is None:
            return splitter.split(X, y)
        if (
            np.shape(groups) != (len(y),)
            or (groups := pd.factorize(np.asarray(groups, object), sort=True)[0]).min() < 0
        ):
            raise ValueError(f"groups must have one label for each of the {len(y):,} rows, and none may be missing")
        if self.cv is None or isinstance(self.cv, Integral):
            splitter = (StratifiedGroupKFold if isinstance(splitter, StratifiedKFold) else GroupKFold)(
                splitter.n_splits
            )
        for train, test in (folds := list(splitter.split(X, y, groups))):
            if np.isin(groups[test], groups[train]).any():
                raise ValueError(f"cv={self.cv!r} puts a group on both sides of a fold. Give a count, or a GroupKFold.")
        return folds

    def _fit(self, examples: Examples, groups: ArrayLike = None) -> list[Warning]:
        whole, (X, labels, _) = self._training_set(examples), examples
        self.alphas_, losses, unproved = self._alphas(whole.problem), list[list[float]](), 0
        folds = self._folds(X, labels[:, 0] if labels.shape[1] == 1 else labels, groups)
        for number, (train, test) in enumerate(folds, 1):
            rows = self._training_set(examples.take(train))
            X_test, labels_test, weights = examples.take(test).weighted()
            if not weights.any():
                continue
            held_out = self._unpenalised(X_test, labels_test, weights / weights.sum())
            losses.append([])
            for result in self._path(rows.problem, whole.problem):
                model = rows.restored(result.model)
                losses[-1].append(held_out.objective(model, held_out.scores(model)))
                unproved += not result.converged
            if self.verbose:
                print(
                    f"fold {number}: least loss {min(losses[-1]):.6g}, at {self.alphas_[np.argmin(losses[-1])]:.3g}",
                    flush=True,
                )
        if not losses:
            raise ValueError("cv gave no fold with held-out rows of positive weight")
        self.loss_path_, path = np.transpose(losses), list(self._path(whole.problem, whole.problem))
        means = self.loss_path_.mean(axis=1)
        best = int(np.nanargmin(means))
        models = np.array([whole.restored(result.model) for result in path])
        self._keep(whole, path[best])
        self.alpha_ = float(self.alphas_[best])
        self.coef_path_ = models[:, :-1].transpose(0, 2, 1).reshape(len(path), *self.coef_.shape)
        self.intercept_path_, self.gap_path_ = models[:, -1], np.array([result.history[-1].gap for result in path])
        to_warn = self._fit_warnings(whole.problem.with_penalty(self._penalty(self.alpha_)), path[best])
        ends_at_best = isinstance(self.alphas, Integral) and 0 < best == len(means) - 1
        if ends_at_best and means[-2] - means[-1] > _STILL_FALLING * abs(means[0]):
            message = f"The held-out loss is still falling at the weakest penalty, {self.alpha_:.3g}."
            to_warn.append(UserWarning(f"{message} Give a list of alphas, or standardise the columns."))
        unproved += sum(not result.converged for result in path)
        if unproved and self.tol is not None and path[best].converged:
            to_warn.append(
                ConvergenceWarning(
                    f"{unproved} fits on the paths did not reach tol, though the chosen one did. Raise max_iter or tol."
                )
            )
        return to_warn

    def plot_path(self, axes: Any = None) -> Any:
        """Plots the held-out loss and the coefficients against `alpha`, and returns the two Matplotlib axes."""
        import matplotlib.pyplot as plt

        check_is_fitted(self)
        upper, lower = axes = plt.subplots(2, sharex=True, layout="constrained")[1] if axes is None else axes
        mean = self.loss_path_.mean(axis=1)
        error = self.loss_path_.std(axis=1) / max(self.loss_path_.shape[1] - 1, 1) ** 0.5
        upper.plot(self.alphas_, mean, "o-", markersize=3, label="mean over the folds")
        upper.fill_between(self.alphas_, mean - error, mean + error, alpha=0.2, label="standard error")
        coefficients = self.coef_path_.reshape(len(mean), -1)
        sizes = np.abs(coefficients).max(axis=0)
        lower.plot(self.alphas_, coefficients[:, np.argsort(-sizes)[:_MOST_LINES]], linewidth=1)
        for ax in axes:
            ax.axvline(self.alpha_, color="grey", linestyle=":", label=f"chosen: {self.alpha_:.3g}")
            if self.alphas_.all():
                ax.set_xscale("log")
            else:
                ax.set_xscale("symlog", linthresh=self.alphas_[self.alphas_ > 0].min(initial=1))
        upper.set_ylabel("held-out loss")
        upper.legend()
        lower.set(
            xlabel="alpha",
            ylabel="coefficients" if len(sizes) <= _MOST_LINES else f"{_MOST_LINES} largest coefficients",
        )
        return axes


class O2BClassifierCV(Classifier, _PenaltyPath):
    """`O2BClassifier` with the `alpha` that has the least loss on held-out rows.

    The other arguments and attributes are those of `O2BClassifier`, and describe the fit at `alpha_`.

    Args:
        alphas: The penalties to try, or how many to spread over a range that suits the data.
        cv: The folds: a count, a scikit-learn splitter, or pairs of row numbers. The default is five, stratified.

    Attributes:
        alpha_: The chosen penalty.
        alphas_: Those tried, from the strongest.
        loss_path_: The mean held-out loss, with shape `(n_alphas, n_folds)`.
        coef_path_: For each penalty, `coef_` from all the rows.
        intercept_path_: Likewise `intercept_`.
        gap_path_: Likewise `gap_`.

    Examples:
        >>> from sklearn.datasets import load_iris
        >>> from o2bjax.linear_model import O2BClassifierCV
        >>> model = O2BClassifierCV("log_loss", alphas=5, cv=3).fit(*load_iris(return_X_y=True))
        >>> model.coef_path_.shape, model.alpha_ in model.alphas_
        ((5, 3, 4), True)
    """

    _choices: ClassVar[allowed.Choices] = {**Classifier._choices, **_OWN_CHOICES}

    def __init__(
        self,
        loss: str | Loss = "hinge",
        *,
        penalty: str = "l2",
        alphas: int | ArrayLike = 20,
        cv: Any = None,
        l1_ratio: float | None = 0.15,
        fit_intercept: bool = True,
        max_iter: int = 1000,
        tol: float | None = 1e-3,
        class_weight: dict[Any, float] | str | None = None,
        random_state: Any = None,
        verbose: int = 0,
        method: Method | None = None,
    ) -> None:
        self.loss, self.penalty, self.alphas, self.l1_ratio = loss, penalty, alphas, l1_ratio
        self.fit_intercept, self.max_iter, self.tol, self.class_weight = fit_intercept, max_iter, tol, class_weight
        self.cv, self.random_state, self.verbose, self.method = cv, random_state, verbose, method

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike = None, *, groups: ArrayLike = None) -> Self:
        """As in `O2BClassifier`. `groups` has a label for each row, and rows that share one stay in one fold."""
        with self._all_or_nothing() as to_warn, own_threads():
            to_warn += self._fit(self._examples(X, y, sample_weight), groups)
        return self


class O2BRegressorCV(Regressor, _PenaltyPath):
    """`O2BRegressor` with the `alpha` that has the least loss on held-out rows.

    `alphas`, `cv` and the attributes of the path are those of `O2BClassifierCV`, but the folds are not stratified.

    Examples:
        >>> from sklearn.datasets import load_diabetes
        >>> from o2bjax.linear_model import O2BRegressorCV
        >>> model = O2BRegressorCV(penalty="l1").fit(*load_diabetes(return_X_y=True))
        >>> [int((coef != 0).sum()) for coef in model.coef_path_[[0, -1]]]
        [0, 10]
    """

    _choices: ClassVar[allowed.Choices] = {**Regressor._choices, **_OWN_CHOICES}

    def __init__(
        self,
        loss: str | Loss = "squared_error",
        *,
        penalty: str = "l2",
        alphas: int | ArrayLike = 20,
        cv: Any = None,
        l1_ratio: float | None = 0.15,
        fit_intercept: bool = True,
        max_iter: int = 1000,
        tol: float | None = 1e-3,
        epsilon: float = 0.1,
        quantile: float = 0.5,
        power: float = 1.5,
        random_state: Any = None,
        verbose: int = 0,
        method: Method | None = None,
    ) -> None:
        self.loss, self.penalty, self.alphas, self.l1_ratio = loss, penalty, alphas, l1_ratio
        self.fit_intercept, self.max_iter, self.tol = fit_intercept, max_iter, tol
        self.epsilon, self.quantile, self.power = epsilon, quantile, power
        self.cv, self.random_state, self.verbose, self.method = cv, random_state, verbose, method

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike = None,
        *,
        offset: ArrayLike = None,
        groups: ArrayLike = None,
    ) -> Self:
        """As in `O2BRegressor`. `groups` has a label for each row, and rows that share one stay in one fold."""
        with self._all_or_nothing() as to_warn, own_threads():
            to_warn += self._fit(self._examples(X, y, sample_weight, offset, reset=True), groups)
        return self
