"""How well a model does on some rows, beside the best constant for those rows."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy import stats
from sklearn import metrics
from sklearn.base import is_classifier

from o2bjax.datasets import Dataset, listed
from o2bjax.linear_model import Estimator, log_link_power

_LEAST_RATE = np.finfo(float).tiny ** 0.25  # A deviance needs a positive mean, even if every count is 0.


class Score(NamedTuple):
    """One measure of a model.

    Attributes:
        rows: `"training"`, `"holdout"` or `"test"`, or `"progressive"` for a stream's forecasts.
        name: Such as `"accuracy"` or `"RMSE"`. The AUC of several classes is the mean of each against the rest.
        value: The model's.
        constant: That of the best model with no features for the same rows, if it is known. For counts it is the
            one with the least deviance, whatever the measure.
    """

    rows: str
    name: str
    value: float
    constant: float | None

    def __str__(self) -> str:
        form = ".4f" if self.name in ("accuracy", "AUC", "log loss", "R²") else ".6g"
        constant = "" if self.constant is None else f" (constant model: {self.constant:z{form}})"
        return f"{self.rows.capitalize()} {self.name} {self.value:z{form}}{constant}"


def predictions(estimator: Estimator, data: Dataset) -> np.ndarray:
    return estimator.predict(data.X, **({} if data.offsets is None else {"offset": data.offsets}))


def why_unscorable(estimator: Estimator, classes: np.ndarray | None, data: Dataset) -> tuple[str, bool]:
    """What is wrong with the labels, or an empty string, and whether it leaves nothing to score."""
    assert data.y is not None
    if data.weights is not None and not data.weights.any():
        return "every weight is 0", True
    if classes is not None and (unseen := ~np.isin(data.y, classes)).any():
        unknown, known = (listed(data.schema.spell(each.tolist())) for each in (np.unique(data.y[unseen]), classes))
        cause = f"{unseen.sum():,} row(s) have labels that training never saw: {unknown}. The classes are {known}"
        return cause, bool(unseen.all())
    if (power := log_link_power(estimator)) and (data.y.min() < 0 or (data.y.min() == 0 and power == 2)):
        return f"the loss {estimator.loss} cannot score the label {data.y.min():g}", True
    return "", False


def scores_of(estimator: Estimator, data: Dataset, rows: str) -> tuple[Score, ...]:
    assert data.y is not None
    weights = np.ones(len(data.y)) if data.weights is None else data.weights
    measures = (_of_classes if is_classifier(estimator) else _of_numbers)(estimator, data, data.y, weights)
    return tuple(Score(rows, name, float(value), float(constant)) for name, value, constant in measures)


def _of_classes(
    estimator: Estimator, data: Dataset, y: np.ndarray, weights: np.ndarray
) -> Iterator[tuple[str, float, float]]:
    """Classification metrics. A label unseen in training counts against accuracy, and is left out of the others."""
    numbers = {label: number for number, label in enumerate(estimator.classes_.tolist())}
    truth = np.array([numbers.get(label, -1) for label in y.tolist()])
    known = truth >= 0
    totals = np.bincount(truth[known], weights[known], len(numbers))
    yield "accuracy", np.average(estimator.predict(data.X) == y, weights=weights), totals.max() / weights.sum()
    if not totals.any():
        return
    shares, truth, weights = totals[totals > 0] / totals.sum(), truth[known], weights[known]
    has_probabilities = hasattr(estimator, "predict_log_proba")
    if has_probabilities:
        ranks = estimator.predict_log_proba(data.X)[known]
        yield "log loss", -np.average(ranks[np.arange(len(truth)), truth], weights=weights), stats.entropy(shares)
    if len(shares) < 2:
        return
    if len(numbers) == 2 or not has_probabilities:
        ranks = estimator.decision_function(data.X)[known]
    against_rest = {1: ranks} if len(numbers) == 2 else {k: ranks[:, k] for k in np.flatnonzero(totals).tolist()}
    each = [metrics.roc_auc_score(truth == k, column, sample_weight=weights) for k, column in against_rest.items()]
    yield "AUC", float(np.mean(each)), 0.5


def _of_numbers(
    estimator: Estimator, data: Dataset, y: np.ndarray, weights: np.ndarray
) -> Iterator[tuple[str, float, float]]:
    predicted, power = predictions(estimator, data), log_link_power(estimator)
    offsets = np.zeros(len(y)) if data.offsets is None else data.offsets

    def pair(
        name: str, metric: Callable[..., float], constant: np.ndarray, **options: float
    ) -> tuple[str, float, float]:
        model, baseline = (metric(y, each, sample_weight=weights, **options) for each in (predicted, constant))
        return name, model, baseline

    def at_quantile(share: float) -> np.ndarray:
        return offsets + np.quantile(y - offsets, share, weights=weights, method="inverted_cdf")

    if power is None:
        mean, median = offsets + np.average(y - offsets, weights=weights), at_quantile(0.5)
        if len(y) > 1:
            yield pair("R²", metrics.r2_score, mean)
    else:
        exposures = np.exp(offsets)
        rate = np.average(y / exposures, weights=weights * exposures ** (2 - power))
        mean = median = exposures * max(rate, _LEAST_RATE)
        yield pair("deviance", metrics.mean_tweedie_deviance, mean, power=power)
    if estimator.loss == "quantile":
        yield pair("pinball loss", metrics.mean_pinball_loss, at_quantile(estimator.quantile), alpha=estimator.quantile)
    yield pair("RMSE", metrics.root_mean_squared_error, mean)
    yield pair("MAE", metrics.mean_absolute_error, median)
