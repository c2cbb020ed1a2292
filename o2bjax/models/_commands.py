"""What `o2bjax fit` and `o2bjax predict` do: from a file to a model, and from a model to predictions."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import r2_score

from o2bjax._csv import csv_bytes
from o2bjax._files import write_atomically
from o2bjax.datasets import Dataset, read
from o2bjax.linear_model import O2BClassifier, O2BRegressor
from o2bjax.models._file import Model, load

_CLASSIFICATION_LOSSES = ("log_loss", "hinge", "squared_hinge")
_MOST_NUMBERED_CLASSES = 30  # more whole numbers than this are taken for a quantity
_MOST_CLASSES = 1000
_MOST_COEFFICIENTS = 1 << 26


def _read(path: Path, **options: Any) -> Dataset:
    data = read(path, **options)
    print(f"{path}: {data.X.shape[0]:,} rows, {data.X.shape[1]:,} features", *data.notes, sep="\n  ", flush=True)
    return data


def _check_output(out: Path, *inputs: Path | None) -> None:
    if out.is_dir() or not out.absolute().parent.is_dir():
        raise ValueError(f"--out {out} must name a file in a folder that exists")
    for path in filter(None, inputs):
        if out.exists() and path.exists() and out.samefile(path):
            raise ValueError(f"--out {out} would overwrite the input {path}")


def infer_task(data: Dataset) -> tuple[str, str]:
    """The task that the labels suggest, and the reason."""
    assert data.y is not None
    values = np.unique(data.y)
    if data.schema.text_labels:
        return "classification", "the labels are text"
    if len(values) <= 2:
        return "classification", "the labels take at most two values"
    if len(values) <= _MOST_NUMBERED_CLASSES and values[0] in (-1, 0, 1) and np.all(np.diff(values) == 1):
        return "classification", f"the labels are the whole numbers from {values[0]:g} to {values[-1]:g}"
    return "regression", f"the labels are {len(values):,} different numbers from {values[0]:g} to {values[-1]:g}"


def _choose_task(data: Dataset, task: str | None, loss: str | None) -> str:
    implied = loss and ("classification" if loss in _CLASSIFICATION_LOSSES else "regression")
    if task and implied and task != implied:
        raise ValueError(f"--loss {loss} is for {implied}, but --task is {task}")
    chosen, reason = (task or implied or "", "as asked") if task or implied else infer_task(data)
    print(f"Task: {chosen} ({reason}{'' if task or implied else '; --task overrides this'})", flush=True)
    return chosen


def _classes(path: Path, data: Dataset) -> tuple[np.ndarray, np.ndarray]:
    assert data.y is not None
    classes, numbers = np.unique(data.y, return_inverse=True)
    if len(classes) < 2:
        raise ValueError(f"{path}: every row has the label {data.schema.spell(classes)[0]}; is --label right?")
    if len(classes) > _MOST_CLASSES:
        raise ValueError(
            f"{path}: {len(classes):,} classes are more than the limit of {_MOST_CLASSES:,}; is --label right?"
        )
    if len(classes) * data.schema.width > _MOST_COEFFICIENTS:
        raise ValueError(f"{path}: classes × features is above the limit of {_MOST_COEFFICIENTS:,} coefficients")
    return classes, numbers


def _score(model: Model, data: Dataset) -> str:
    predictions = model.estimator.predict(data.X)
    if hasattr(model.estimator, "classes_"):
        return f"accuracy {np.mean(predictions == data.y):.4f}"
    error = np.sqrt(np.mean((predictions - data.y) ** 2))
    if data.X.shape[0] == 1:
        return f"error {error:.6g}"
    return f"R² {r2_score(data.y, predictions):.4f}, root mean squared error {error:.6g}"


def fit_file(
    path: Path,
    out: Path,
    test: Path | None,
    reading: dict[str, Any],
    task: str | None,
    loss: str | None,
    balanced: bool,
    settings: dict[str, Any],
    regression_settings: dict[str, Any],
) -> None:
    _check_output(out, path, test)
    data = _read(path, **reading)
    # A faulty test file should be found before the training, not after it.
    dialect = {name: value for name, value in reading.items() if name in ("header", "decimal", "separator")}
    held_out = None if test is None else _read(test, schema=data.schema, **dialect)
    if held_out is not None and held_out.y is None:
        raise ValueError(f"{test} has no usable labels to score the model on")
    estimator: O2BClassifier | O2BRegressor
    if _choose_task(data, task, loss) == "classification":
        classes, labels = _classes(path, data)
        estimator = O2BClassifier(loss or "log_loss", class_weight="balanced" if balanced else None, **settings)
    elif data.schema.text_labels or balanced:
        raise ValueError("--balanced needs classes" if balanced else f"{path}: regression needs numbers as labels")
    else:
        classes, labels = None, np.asarray(data.y)
        estimator = O2BRegressor(loss or "squared_error", **settings, **regression_settings)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ConvergenceWarning)
        estimator.set_params(verbose=1).fit(data.X, labels).set_params(verbose=0)
    if classes is not None:
        estimator.classes_ = classes  # fitted by number, since scikit-learn refuses classes such as 0.5
    model = Model(estimator, data.schema)
    model.save(out)
    for warning in caught:
        print(f"Warning: {warning.message}")
    print(f"Objective {estimator.objective_:.6g} ({estimator.loss}), certified gap {estimator.gap_:.3g}")
    print(f"Training {_score(model, data)}")
    if held_out is not None:
        print(f"Test {_score(model, held_out)}")
    print(f"Wrote {out}")


def predict_file(model_path: Path, path: Path, out: Path, reading: dict[str, Any]) -> None:
    _check_output(out, model_path, path)
    if settled := {"label", "categorical"} & set(reading):
        raise ValueError(f"--{min(settled)} was settled when the model was fitted, so predict does not take it")
    model = load(model_path)
    data, estimator = _read(path, schema=model.schema, **reading), model.estimator
    predictions = estimator.predict(data.X).tolist()
    columns = {"prediction": model.schema.spell(predictions) if hasattr(estimator, "classes_") else predictions}
    if hasattr(estimator, "predict_proba"):
        names = [f"probability_{label}" for label in model.schema.spell(estimator.classes_.tolist())]
        columns |= dict(zip(names, estimator.predict_proba(data.X).T.tolist(), strict=True))
    write_atomically(out, csv_bytes([list(columns), *zip(*columns.values(), strict=True)]))
    if data.y is not None:
        print(f"On the file's own labels: {_score(model, data)}")
    print(f"Wrote {out}")
