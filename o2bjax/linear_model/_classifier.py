"""What the classifiers share: from labels to targets, and from scores to classes."""

from typing import Any, ClassVar, Self

import numpy as np
import scipy.special
from sklearn.base import ClassifierMixin
from sklearn.utils import compute_class_weight
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets

from o2bjax import losses
from o2bjax._threads import own_threads
from o2bjax.linear_model import _parameters as allowed
from o2bjax.linear_model._base import ArrayLike, Examples, LinearModel
from o2bjax.losses import Multinomial
from o2bjax.solver.linear.problem import LinearProblem, Matrix, certifiable

_LOSSES = {"hinge": losses.Hinge(), "squared_hinge": losses.SquaredHinge(), "log_loss": losses.Logistic()}


class Classifier(ClassifierMixin, LinearModel):
    """A linear model whose scores choose a class, or any number of labels."""

    _choices: ClassVar[allowed.Choices] = {
        **LinearModel._choices,
        "loss": [allowed.named(*_LOSSES), allowed.instance_of(losses.Loss)],
        "class_weight": [allowed.named("balanced"), allowed.instance_of(dict), allowed.NONE],
    }

    class_weight: dict[Any, float] | str | None
    _is_multilabel = False

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label, tags.target_tags.multi_output = True, False
        return tags

    def _unpenalised(self, X: Matrix, labels: np.ndarray, weights: np.ndarray) -> LinearProblem:
        loss = _LOSSES[self.loss] if isinstance(self.loss, str) else certifiable(self.loss)
        if loss.has_log_link:
            raise ValueError("the Tweedie loss is for regression")
        weights = weights[:, None]
        if self._is_multilabel:
            targets, weights = 2.0 * labels - 1, weights * np.take_along_axis(self._class_weights, labels, axis=0)
        elif len(self.classes_) == 2:
            targets, weights = 2.0 * labels - 1, weights * self._class_weights[labels]
        else:
            is_class, by_class = labels == np.arange(len(self.classes_)), weights * self._class_weights[labels]
            if self.loss == "log_loss":
                targets, weights, loss = is_class.astype(np.float64), by_class, Multinomial()
            else:
                # As in SGDClassifier, a class's weight applies only in that class's own one-versus-rest problem.
                targets, weights = 2.0 * is_class - 1, np.where(is_class, by_class, weights)
        return LinearProblem(X, targets, weights, loss, bool(self.fit_intercept), classifies=True)

    def _weigh(self, classes: np.ndarray, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        if self.class_weight is None:
            return np.ones(len(classes))
        by_class = compute_class_weight(self.class_weight, classes=classes, y=y, sample_weight=weights)
        if not (np.isfinite(by_class).all() and by_class.min() >= 0 and by_class.max() > 0):
            raise ValueError(f"class_weight must be finite, non-negative and not all zero, got {self.class_weight}")
        return by_class  # type: ignore[no-any-return]

    def _number_classes(self, classes: np.ndarray, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Sets the classes and their weights, and returns the labels of `Examples`."""
        used, self.classes_, self._is_multilabel = weights > 0, classes, y.ndim == 2
        if self._is_multilabel:
            if not np.isin(y, (0, 1)).all() or y.shape[1] != len(classes):
                raise ValueError(f"a two-dimensional y needs 0 and 1, in a column for each label ({len(classes)})")
            y, self._class_weights = y.astype(np.intp), np.ones((2, len(classes)))
            for label, column in enumerate(y[used].T):
                present = np.unique(column) if self.class_weight == "balanced" else np.arange(2)
                self._class_weights[present, label] = self._weigh(present, column, weights[used])
            return y
        if len(classes) < 2:
            raise ValueError(f"a classifier needs at least two classes, but got only one class: {classes.tolist()}")
        unknown = ~np.isin(y, classes) & used
        if unknown.any():
            raise ValueError(f"y has the labels {np.unique(y[unknown]).tolist()}, not among {classes.tolist()}")
        self._class_weights = self._weigh(classes, y[used], weights[used])
        return np.minimum(np.searchsorted(classes, y), len(classes) - 1)[:, None]

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike = None) -> Self:
        """Fits the model.

        Args:
            X: The features.
            y: The class of each row, or a column of 0 and 1 for each label.
            sample_weight: A row of weight 2 counts as two rows, and one of weight 0 as absent.
        """
        with self._all_or_nothing() as to_warn, own_threads():
            to_warn += self._fit(self._examples(X, y, sample_weight))
        return self

    def _examples(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike) -> Examples:
        X, y, weights = self._validate(X, y, sample_weight, reset=True)
        check_classification_targets(y)
        classes = np.arange(y.shape[1]) if y.ndim == 2 else np.unique(y[weights > 0] if weights.any() else y)
        return Examples(X, self._number_classes(classes, y, weights), weights)

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """`X @ coef_.T + intercept_`; for two classes, one score a row that is positive for `classes_[1]`."""
        scores = self._scores(X)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The class with the highest score. With several labels, 1 for each positive score and 0 for the rest."""
        scores = self.decision_function(X)
        if self._is_multilabel:
            return (scores > 0).astype(int)
        return self.classes_[(scores > 0).astype(int) if scores.ndim == 1 else scores.argmax(axis=1)]

    @available_if(lambda self: self.loss == "log_loss")
    def predict_log_proba(self, X: ArrayLike) -> np.ndarray:
        """The logarithm of `predict_proba`."""
        scores = self._scores(X)
        if self._is_multilabel:
            return scipy.special.log_expit(scores)
        return scipy.special.log_softmax(np.pad(scores, ((0, 0), (int(scores.shape[1] == 1), 0))), axis=1)

    @available_if(lambda self: self.loss == "log_loss")
    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """The probability of each of `classes_`. Only `loss="log_loss"` has it."""
        return np.exp(self.predict_log_proba(X))
