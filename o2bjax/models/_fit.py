"""From a table to a model: the choice of penalty, standardising, and rows to score on."""

import dataclasses
import inspect
import warnings
from typing import Any, Literal

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import clone
from sklearn.model_selection import KFold, StratifiedKFold
from sklearn.preprocessing import StandardScaler
from sklearn.utils import check_random_state

from o2bjax.datasets import Dataset, Schema, read
from o2bjax.linear_model import (
    Estimator,
    O2BClassifier,
    O2BClassifierCV,
    O2BRegressor,
    O2BRegressorCV,
    log_link_power,
    unscale,
)
from o2bjax.models._model import Model, Source
from o2bjax.models._scores import Score, scores_of, why_unscorable
from o2bjax.models._task import Recipe, Say, Task, check_label_repeats, choose_task

_FOLDS = 5  # More would take longer and hardly change the penalty that is chosen.
_WIDEST_LOG_OFFSETS = 30.0  # Offsets that span more than this are surely exposures, and not their logarithms.
_SPREAD_ENTRIES = 1 << 19  # The standard deviations only rank coefficients, so this many entries are enough.
_READING = inspect.signature(read).parameters.keys() - {"path", "schema", "labelled", "keep"}
_SETTINGS = O2BClassifier().get_params().keys() | O2BRegressor().get_params().keys()


def fit(
    data: Source,
    label: str | int | None = None,
    *,
    task: Literal["classification", "regression"] | None = None,
    loss: str | None = None,
    alpha: float | Literal["auto"] = 1e-4,
    standardize: bool = False,
    holdout: float | None = None,
    test: Source | None = None,
    **options: Any,
) -> Model:
    """Trains a linear model on a raw table, as `o2bjax fit` does. The model's `notes` say how it was read.

    Args:
        data: A DataFrame or a file, with any mix of numbers, categories, dates, free text and missing cells.
        label: The column to predict; by default the last.
        task: By default it follows from the loss, or else from the labels.
        loss: One of the estimators' losses; by default `"log_loss"` or `"squared_error"`.
        alpha: The penalty's strength, or `"auto"` to cross-validate it.
        standardize: Penalise each number and date as if it had a standard deviation of 1.
        holdout: The share of the rows on which to score a model of the others. The model that is returned then
            learns from all of them.
        test: Other rows to score the model on.
        **options: Those of `o2bjax.datasets.read`, such as `drop`, `text`, `weight` and `offset`; and those of the
            estimators, such as `penalty`. `random_state` is 0 by default.

    Examples:
        >>> import pandas as pd
        >>> from o2bjax import models
        >>> houses = pd.DataFrame({"town": ["Ely", "Rye"] * 2, "area": [50, 60, 80, 90], "price": [100, 170, 160, 230]})
        >>> model = models.fit(houses, label="price")
        >>> model.predict(pd.DataFrame({"area": [70], "town": ["Rye"]})).round().tolist()
        [190.0]
        >>> model.coefficients()["coefficient"].round().to_dict()
        {'town=Ely': -25.0, 'town=Rye': 25.0, 'area': 2.0}
    """
    if unknown := options.keys() - _READING - _SETTINGS:
        known = (_READING | _SETTINGS | inspect.signature(fit).parameters.keys()) - {"data", "options"}
        raise TypeError(f"fit has no option {min(unknown)!r}; it has {', '.join(sorted(known))}")
    reading = {name: value for name, value in options.items() if name in _READING}
    settings = {"alpha": alpha, "random_state": 0} | {name: options[name] for name in options.keys() - _READING}
    recipe, rows = Recipe(task, loss, settings, standardize, holdout), read(data, label=label, **reading)
    if isinstance(data, pd.DataFrame) and not (task or loss):
        label_type = data.dtypes.iloc[[column.kind for column in rows.schema.columns].index("label")]
        recipe = dataclasses.replace(recipe, task="classification" if label_type == "category" else None)
    return train(rows, None if test is None else read_test(test, rows.schema, reading), recipe, lambda _: None)


def read_test(source: Source, schema: Schema, reading: dict[str, Any]) -> Dataset:
    shared = ("decimal", "dates") if isinstance(source, pd.DataFrame) else ("header", "decimal", "dates")
    data = read(source, schema=schema, labelled="only", **{name: reading[name] for name in shared if name in reading})
    if data.y is None:
        raise ValueError("the test rows have no label column to score the model on")
    return data


def check_test(task: Task, test: Dataset | None, say: Say) -> None:
    """A faulty test file should be found before the training, and not after it."""
    cause, is_fatal = ("", False) if test is None else why_unscorable(task.estimator, task.classes, test)
    if is_fatal:
        raise ValueError(f"the test rows cannot be scored: {cause}")
    if cause:
        say(f"In the test rows, {cause}. Those rows count as wrong answers.")


def check_offsets(task: Task, data: Dataset) -> None:
    if data.offsets is not None and log_link_power(task.estimator) and np.ptp(data.offsets) > _WIDEST_LOG_OFFSETS:
        span = f"{data.offsets.min():g} to {data.offsets.max():g}"
        raise ValueError(f"the offset runs from {span}; under this loss it must be the logarithm of the exposure")


def train(data: Dataset, test: Dataset | None, recipe: Recipe, show: Say) -> Model:
    notes = list(data.notes)

    def say(line: str) -> None:
        notes.append(line)
        show(line)

    assert data.y is not None
    if data.weights is not None:
        if not data.weights.any():
            raise ValueError("every weight is 0")
        data = data if data.weights.all() else _take(data, data.weights > 0)
    check_label_repeats(np.asarray(data.y), data.schema, recipe)
    task = choose_task(np.unique(np.asarray(data.y)), data.schema, recipe, say)
    check_test(task, test, say)
    check_offsets(task, data)
    scores: tuple[Score, ...] = ()
    if recipe.holdout is not None:
        is_held = _held_out(task, data, recipe.holdout)
        say(f"Holding out {is_held.sum():,} rows to score a model of the others; the final model learns from all.")
        trial = _fitted(task, _take(data, ~is_held), recipe, show, is_final=False)
        scores = scores_of(trial, _take(data, is_held), "holdout")
    estimator = _fitted(task, data, recipe, say, is_final=True)
    scores = scores_of(estimator, data, "training") + scores + (scores_of(estimator, test, "test") if test else ())
    spreads = measure_spreads(StandardScaler(with_mean=False), data)
    return Model(estimator, data.schema, tuple(notes), scores, recipe.standardize, spreads)


def measure_spreads(scaler: StandardScaler, data: Dataset) -> np.ndarray:
    """Updates the scaler with a sample of the rows, and returns the standard deviation of each feature."""
    X = data.X[:: data.X.size // _SPREAD_ENTRIES + 1]
    with np.errstate(all="ignore"):
        return np.sqrt(scaler.partial_fit(X).var_)  # type: ignore[no-any-return]


def _take(data: Dataset, rows: np.ndarray) -> Dataset:
    arrays = {name: getattr(data, name) for name in ("X", "y", "weights", "offsets")}
    return dataclasses.replace(data, **{name: each[rows] for name, each in arrays.items() if each is not None})


def _held_out(task: Task, data: Dataset, share: float) -> np.ndarray:
    """A mask of the holdout rows: a stratified random sample that never takes a whole class."""
    count = data.X.shape[0]
    # The rows are shuffled within each class, and then taken at even intervals. The first of a class always stays.
    strata = np.zeros(count) if task.classes is None else task.targets(np.asarray(data.y))
    order = np.lexsort((check_random_state(task.estimator.random_state).random_sample(count), strata))
    is_due = np.diff(np.round(np.arange(count + 1) * share)) > 0
    is_held = np.zeros(count, bool)
    is_held[order] = is_due & np.append(False, np.diff(strata[order]) == 0)
    if not is_held.any():
        raise ValueError(f"--holdout {share} leaves no row to score on among {count}")
    return is_held


def _column_scales(data: Dataset) -> np.ndarray:
    """The standard deviation of each feature that has a unit, and 1 for the others."""
    schema, scales = data.schema, np.ones(data.schema.width)
    firsts = np.cumsum([0, *(column.width for column in schema.columns)])[:-1]
    measured = slice(None) if schema.format == "libsvm" else firsts[[column.is_measured for column in schema.columns]]
    X = data.X if schema.format == "libsvm" else data.X[:, measured]
    if X.shape[1]:
        scales[measured] = StandardScaler(with_mean=False).fit(X, sample_weight=data.weights).scale_
    return scales


def _cross_validating(task: Task, targets: np.ndarray) -> Estimator:
    """The task's estimator in the form that chooses alpha. Its folds are shuffled, since a file is often sorted."""
    settings = task.estimator.get_params()
    del settings["alpha"], settings["warm_start"]
    folds = min(_FOLDS, len(targets) if task.classes is None else np.bincount(targets).max())
    if folds < 2:
        raise ValueError("there are too few rows for --alpha auto")
    kind, splitter = (O2BRegressorCV, KFold) if task.classes is None else (O2BClassifierCV, StratifiedKFold)
    return kind(**settings, cv=splitter(folds, shuffle=True, random_state=settings["random_state"]))  # type: ignore[no-any-return]


def _fitted(task: Task, data: Dataset, recipe: Recipe, say: Say, is_final: bool) -> Estimator:
    X: Any = data.X
    targets = task.targets(np.asarray(data.y))
    estimator = _cross_validating(task, targets) if recipe.chooses_alpha else clone(task.estimator)
    if recipe.standardize:
        scales = _column_scales(data)
        is_sparse = sparse.issparse(X)
        X = sparse.csr_array((X.data / scales[X.indices], X.indices, X.indptr), X.shape) if is_sparse else X / scales
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class")
        offset = {} if data.offsets is None else {"offset": data.offsets}
        estimator.set_params(verbose=is_final and estimator.verbose).fit(X, targets, data.weights, **offset)
    if recipe.standardize:
        unscale(estimator, scales)
    if recipe.chooses_alpha and is_final:
        say(f"Cross-validation chose alpha {estimator.alpha_:.3g}.")
    return task.name_classes(estimator.set_params(verbose=0))
