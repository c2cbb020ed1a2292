"""What kind of model the labels call for, and an estimator of that kind."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from o2bjax.datasets import Schema, listed
from o2bjax.linear_model import Estimator, O2BClassifier, O2BRegressor

MOST_CLASSES = 1000  # More than this suggests that the wrong column was taken for the label.
_CLASSIFICATION_LOSSES = ("log_loss", "hinge", "squared_hinge")
_MOST_NUMBERED_CLASSES = 30  # More whole numbers than this are taken for a quantity.
_LEAST_ROWS_TO_JUDGE = 50  # In a shorter table, real classes may well occur only once.
_MOST_COEFFICIENTS = 1 << 26  # These fill half a gigabyte, and a fit holds several copies.

Say = Callable[[str], Any]
"""Takes a line for the user."""


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How to train, once the rows have been read.

    Attributes:
        settings: Arguments of the estimator other than its loss, in which `alpha` may be "auto".
    """

    task: str | None
    loss: Any
    settings: dict[str, Any]
    standardize: bool = False
    holdout: float | None = None

    def __post_init__(self) -> None:
        if self.task not in (None, "classification", "regression"):
            raise ValueError(f"task must be 'classification' or 'regression', not {self.task!r}")
        if self.task and self.implied_task not in (None, self.task):
            raise ValueError(f"--loss {self.loss} is for {self.implied_task}, but --task is {self.task}")
        if self.holdout is not None and not 0 < self.holdout < 1:
            raise ValueError(f"--holdout must be a share of the rows between 0 and 1, such as 0.2, not {self.holdout}")
        if isinstance(alpha := self.settings.get("alpha"), str) and not self.chooses_alpha:
            raise ValueError(f"alpha must be a number or 'auto', not {alpha!r}")
        if self.chooses_alpha and self.settings.get("penalty", "l2") is None:
            raise ValueError("--alpha auto needs a penalty")

    @property
    def implied_task(self) -> str | None:
        if not isinstance(self.loss, str):
            return None
        return "classification" if self.loss in _CLASSIFICATION_LOSSES else "regression"

    @property
    def chooses_alpha(self) -> bool:
        return self.settings.get("alpha") == "auto"


class Task(NamedTuple):
    """An unfitted estimator and its classes. It learns class indices, since scikit-learn refuses classes like 0.5."""

    estimator: Estimator
    classes: np.ndarray | None

    def targets(self, y: np.ndarray) -> np.ndarray:
        return y if self.classes is None else np.searchsorted(self.classes, y)

    def name_classes(self, fitted: Estimator) -> Estimator:
        """Gives an estimator that learnt from `targets` the classes' own labels, in place."""
        if self.classes is not None:
            fitted.classes_ = self.classes
            if isinstance(weights := fitted.get_params()["class_weight"], dict):
                labels = self.classes.tolist()
                fitted.set_params(class_weight={labels[number]: each for number, each in weights.items()})
        return fitted


def _has_offset(schema: Schema) -> bool:
    return any(column.kind == "offset" for column in schema.columns)


def infer_task(values: np.ndarray, schema: Schema) -> tuple[str, str]:
    """The task that the different labels suggest, and the reason."""
    if schema.text_labels:
        return "classification", "the labels are text"
    if _has_offset(schema):
        return "regression", "there is an offset"
    if len(values) <= 2:
        return "classification", "the labels take at most two values"
    if len(values) <= _MOST_NUMBERED_CLASSES and values[0] in (-1, 0, 1) and np.all(np.diff(values) == 1):
        return "classification", f"the labels are the whole numbers from {values[0]:g} to {values[-1]:g}"
    return "regression", f"the labels are {len(values):,} different numbers from {values[0]:g} to {values[-1]:g}"


def choose_task(values: np.ndarray, schema: Schema, recipe: Recipe, say: Say) -> Task:
    """The task that was asked for, or else the one that the different labels, `values`, suggest. They are sorted."""
    asked = recipe.task or recipe.implied_task
    task, reason = (asked, "as asked") if asked else infer_task(values, schema)
    say(f"Task: {task} ({reason}{'' if asked else '; --task overrides this'})")
    settings = {name: value for name, value in recipe.settings.items() if (name, value) != ("alpha", "auto")}
    if task == "regression":
        if schema.text_labels:
            raise ValueError(f"regression needs numbers as labels, but they are {listed(values.tolist())}")
        if settings.pop("class_weight", None) is not None:
            raise ValueError("--balanced needs classes")
        return Task(O2BRegressor(recipe.loss or "squared_error").set_params(**settings), None)
    _check_classes(values, schema)
    say(f"Classes: {listed(schema.spell(values.tolist()))}")
    if isinstance(weights := settings.get("class_weight"), dict):
        numbers = {label: number for number, label in enumerate(values.tolist())}
        weights = {str(label) if schema.text_labels else label: weight for label, weight in weights.items()}
        if unknown := [label for label in weights if label not in numbers]:
            raise ValueError(f"class_weight names {listed(unknown)}, but the classes are {listed(list(numbers))}")
        settings["class_weight"] = {numbers[label]: weight for label, weight in weights.items()}
    return Task(O2BClassifier(recipe.loss or "log_loss").set_params(**settings), values)


def check_label_repeats(labels: np.ndarray, schema: Schema, recipe: Recipe) -> None:
    """Refuses to take free text or an identifier for classes, unless classification was asked for."""
    if schema.text_labels and not (recipe.task or recipe.implied_task) and len(labels) >= _LEAST_ROWS_TO_JUDGE:
        distinct = len(np.unique(labels))
        if distinct > len(labels) / 2:
            name = next((column.name for column in schema.columns if column.kind == "label"), "label")
            raise ValueError(
                f"the label column {name!r} has {distinct:,} different texts in {len(labels):,} rows, like free text "
                "or an identifier. Name another with --label, or give --task classification."
            )


def _check_classes(classes: np.ndarray, schema: Schema) -> None:
    if _has_offset(schema):
        raise ValueError("--offset is for regression")
    if len(classes) < 2:
        raise ValueError(f"every row has the label {schema.spell(classes)[0]}; is --label right?")
    if len(classes) > MOST_CLASSES:
        raise ValueError(f"{len(classes):,} classes are more than the limit of {MOST_CLASSES:,}; is --label right?")
    if len(classes) > 2 and len(classes) * schema.width > _MOST_COEFFICIENTS:
        remedy = "; lower --hash-bits" * bool(schema.hashed)
        raise ValueError(f"classes × features is above the limit of {_MOST_COEFFICIENTS:,} coefficients{remedy}")
