"""An estimator together with the way in which its training table was read."""

import dataclasses
import os
import warnings
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from o2bjax.datasets import Dataset, Doubt, Schema, read
from o2bjax.linear_model import Estimator
from o2bjax.models._file import read_model, write_model
from o2bjax.models._scores import Score, predictions

Source: TypeAlias = pd.DataFrame | str | os.PathLike[str]

_MOST_LISTED_ZEROS = 100_000  # A wider model is mostly unused features, which would bury the others.


@dataclasses.dataclass(frozen=True)
class Model:
    """What `fit` and `o2bjax fit` produce.

    Attributes:
        estimator: The fitted estimator. Its coefficients are in the units of the table, even after standardising.
        schema: Pass it to `o2bjax.datasets.read` to turn a table into the estimator's features.
        notes: What was decided or left out in reading and training.
        scores: On the training rows, and on any that were held out.
        standardized: Whether the penalty, and so the objective and the gap, are those of standardised columns.
        spreads: The standard deviation of each feature that the model uses, on a sample of the training rows, if known.
    """

    estimator: Estimator
    schema: Schema
    notes: tuple[str, ...] = dataclasses.field(default=(), repr=False)
    scores: tuple[Score, ...] = ()
    standardized: bool = False
    spreads: np.ndarray | None = dataclasses.field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        if (width := self.estimator.coef_.shape[-1]) != self.schema.width:
            raise ValueError(f"the estimator has {width} features, but the schema has {self.schema.width}")

    def __repr__(self) -> str:
        return f"Model({self.estimator!r}, label={self.schema.label!r}, features={self.schema.width})"

    def _read(self, data: Source, options: dict[str, Any]) -> Dataset:
        rows = read(data, schema=self.schema, labelled=False, **options)
        for note in rows.notes:
            if isinstance(note, Doubt):
                warnings.warn(str(note), stacklevel=3)
        return rows

    def _as_given(self, labels: np.ndarray) -> np.ndarray:
        """The reader makes text of Boolean labels, and this turns them back."""
        return labels == "True" if self.schema.classes == ("False", "True") else labels

    def predict(self, data: Source, **reading: Any) -> np.ndarray:
        """A class or a number for each row. It warns of categories that training never saw.

        Args:
            data: A DataFrame or a file, whose columns are matched by name. The label may be absent. For a model of a
                LIBSVM file, a frame has all the features in order, or names its columns by their indices.
            **reading: Options of `o2bjax.datasets.read`, such as `dates`.
        """
        return self._as_given(predictions(self.estimator, self._read(data, reading)))

    def predict_proba(self, data: Source, **reading: Any) -> pd.DataFrame:
        """A row for each row of `data`, with a column for each class. Only `log_loss` gives probabilities."""
        if not hasattr(self.estimator, "predict_proba"):
            raise ValueError(f"only the loss 'log_loss' gives probabilities, and this is {self.estimator.loss!r}")
        probabilities = self.estimator.predict_proba(self._read(data, reading).X)
        index = data.index if isinstance(data, pd.DataFrame) else None
        return pd.DataFrame(probabilities, index, self._as_given(self.estimator.classes_))

    def coefficients(self) -> pd.DataFrame:
        """A row for each feature, by name. The intercept is `estimator.intercept_`.

        There is a column for each class, or else one called `coefficient`, which for two classes favours the second.
        A model with hashed features, or with over 100,000, lists only those that it uses.
        """
        coef, schema = np.atleast_2d(self.estimator.coef_), self.schema
        is_listed = coef.any(axis=0)
        if schema.width - schema.hashed <= _MOST_LISTED_ZEROS:
            is_listed[: schema.width - schema.hashed] = True
        names = pd.Index(schema.names_at(np.flatnonzero(is_listed).tolist()), name="feature")
        return pd.DataFrame(coef.T[is_listed], names, self.estimator.classes_ if len(coef) > 1 else ["coefficient"])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one safetensors file, atomically. A custom `method` or a generator as `random_state` is left out.

        A cross-validated estimator is stored as the plain one with its `alpha_`.
        """
        report = {"notes": self.notes, "scores": self.scores, "standardized": self.standardized}
        write_model(path, self.estimator, self.spreads, {"schema": self.schema.to_dict(), **report})


def load(path: str | os.PathLike[str]) -> Model:
    """Reads a model file. Loading runs no code from it.

    Examples:
        >>> import pandas as pd
        >>> from o2bjax import models
        >>> models.fit(pd.DataFrame({"x": [0, 1, 2], "y": [1, 3, 5]}), label="y").save("line.model")
        >>> models.load("line.model").predict(pd.DataFrame({"x": [3]})).round().tolist()
        [7.0]
    """
    estimator, spreads, stored = read_model(path)
    notes, scores = tuple(stored.get("notes", ())), tuple(map(Score._make, stored.get("scores", ())))
    return Model(
        estimator, Schema.from_dict(stored["schema"]), notes, scores, stored.get("standardized", False), spreads
    )
