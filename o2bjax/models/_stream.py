"""`fit --stream`: one pass over a file in chunks, which saves the model as it goes."""

import contextlib
import copy
import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.preprocessing import StandardScaler

from o2bjax._prefetch import Prefetch
from o2bjax.datasets import Dataset, Doubt, ReadingOptions, Schema, listed, read_chunks
from o2bjax.linear_model import expect_many_rows
from o2bjax.models._fit import check_offsets, check_test, measure_spreads, read_test
from o2bjax.models._model import Model
from o2bjax.models._scores import Score, scores_of
from o2bjax.models._task import MOST_CLASSES, Recipe, Say, Task, choose_task, infer_task

_SAVE_SECONDS = 10.0  # A kill loses about this much work, and progress is shown at least this often.

_Save = Callable[[Model], None]


class _NewLabels(Exception):
    """A later chunk has a class that the model has no place for."""


def _labels(chunk: Dataset) -> np.ndarray:
    assert chunk.y is not None
    return chunk.y


class _Pass:
    """An estimator in training, with the totals behind its report."""

    def __init__(self, task: Task, schema: Schema, notes: list[str]) -> None:
        self._task, self._schema, self._notes = task, schema, notes
        expect_many_rows(task.estimator)
        self.rows = self._unlabelled = 0
        self._weight = 0.0
        self._scaler, self._measured_at = StandardScaler(with_mean=False), 0
        self._spreads: np.ndarray | None = None
        self._shown_weight = self._shown_loss = 0.0  # The totals when progress was last shown.
        self._totals: Any = 0.0  # The weight of each class, or the weighted sums of the targets and their squares.
        self._centre: float | None = None  # Subtracted from the targets to avoid cancellation in their variance.

    def learn(self, chunk: Dataset) -> None:
        (estimator, classes), y = self._task, _labels(chunk)
        weights = np.ones(len(y)) if chunk.weights is None else chunk.weights
        self._unlabelled += chunk.unlabelled
        self._notes += [note for note in chunk.notes if isinstance(note, Doubt) and note not in self._notes]
        if not weights.any():
            return
        if classes is None:
            estimator.partial_fit(chunk.X, y, weights, offset=chunk.offsets)  # type: ignore[attr-defined]
            residuals = y - (0 if chunk.offsets is None else chunk.offsets)
            self._centre = float(residuals.mean()) if self._centre is None else self._centre
            self._totals += np.array([np.sum(weights * (residuals - self._centre) ** power) for power in (1, 2)])
        else:
            if (numbers := pd.Index(classes).get_indexer(y)).min() < 0:
                raise _NewLabels(listed(self._schema.spell(np.unique(y[numbers < 0]).tolist())))
            estimator.partial_fit(chunk.X, numbers, np.arange(len(classes)), weights)  # type: ignore[attr-defined]
            self._totals += np.bincount(numbers, weights, len(classes))
        self.rows, self._weight = self.rows + len(y), self._weight + weights.sum()
        if self.rows >= 2 * self._measured_at:
            self._spreads, self._measured_at = measure_spreads(self._scaler, chunk), self.rows

    def progress(self) -> str:
        loss = self._task.estimator.progressive_loss_
        recent = (loss * self._weight - self._shown_loss) / (self._weight - self._shown_weight or np.nan)
        self._shown_weight, self._shown_loss = self._weight, loss * self._weight
        return f"{self.rows:,} rows: progressive loss {loss:.6g}, and {recent:.6g} since the last line"

    def _constant_model_loss(self) -> float | None:
        means, loss = self._totals / self._weight, self._task.estimator.loss
        if loss == "log_loss" and self._task.estimator.class_weight is None:
            return float(stats.entropy(means))
        return float(means[1] - means[0] ** 2) / 2 if loss == "squared_error" else None

    def model(self) -> Model:
        estimator = self._task.name_classes(copy.copy(self._task.estimator))
        notes = [*self._notes, f"Streamed {self.rows:,} rows, and left out {self._unlabelled:,} without a label."]
        score = Score("progressive", "loss", float(estimator.progressive_loss_), self._constant_model_loss())
        return Model(estimator, self._schema, tuple(notes), (score,), spreads=self._spreads)


@contextlib.contextmanager
def chunks_ahead(path: Path, reading: dict[str, Any], schema: Schema | None = None) -> Iterator[Iterator[Dataset]]:
    """Gives an iterator over the file's chunks, which parses the next one on another thread."""
    with contextlib.closing(Prefetch(read_chunks(path, ReadingOptions(**reading), schema))) as ahead:
        yield iter(ahead.take, None)


def _scan_labels(path: Path, reading: dict[str, Any], cause: str, say: Say) -> tuple[np.ndarray, dict[str, Any]]:
    """The different labels of the whole file, up to the limit on classes, and the schema's fields for them."""
    if not path.is_file():
        raise ValueError(f"{path}: {cause}, and a pipe cannot be read twice; shuffle the rows, or give a file")
    say(f"Looking through the file for its classes, since {cause}. If it is sorted by label, shuffle it.")
    values = None
    with chunks_ahead(path, reading) as chunks:
        for chunk in chunks:
            values = np.unique(_labels(chunk)) if values is None else np.union1d(values, np.unique(_labels(chunk)))
            if len(values) > MOST_CLASSES:
                break
    assert values is not None
    return values, {"classes": tuple(values.tolist())} if chunk.schema.text_labels else {}


def check_streamable(recipe: Recipe) -> None:
    reasons = {
        "--alpha auto needs several passes": recipe.chooses_alpha,
        "--standardize is not needed, since a stream scales its columns": recipe.standardize,
        "--holdout is not needed, since the progressive loss is of rows not yet learnt": recipe.holdout,
        "--balanced needs all the labels first; give --weight": recipe.settings.get("class_weight"),
    }
    for reason, applies in reasons.items():
        if applies:
            raise ValueError(f"with --stream, {reason}")


def stream(path: Path, save: _Save, test: Path | None, reading: dict[str, Any], recipe: Recipe, say: Say) -> Model:
    """Trains on the file. `save` gets the model of the rows so far from time to time, and if the pass stops early."""
    try:
        return _stream(path, save, test, reading, recipe, say, None)
    except _NewLabels as labels:
        scanned = _scan_labels(path, reading, f"it goes on to {labels}", say)
        return _stream(path, save, test, reading, recipe, say, scanned)


def _stream(
    path: Path,
    save: _Save,
    test: Path | None,
    reading: dict[str, Any],
    recipe: Recipe,
    show: Say,
    scanned: tuple[np.ndarray, dict[str, Any]] | None,
) -> Model:
    with chunks_ahead(path, reading) as chunks:
        first = next(chunks)
        notes, values = list(first.notes), np.unique(_labels(first))

        def say(line: str) -> None:
            notes.append(line)
            show(line)

        if scanned is None:
            heading = f"{path}: {first.schema.width:,} features, from its first {len(_labels(first)):,} rows"
            show("\n  ".join([heading, *notes]))
        likely_task = recipe.task or recipe.implied_task or infer_task(values, first.schema)[0]
        if len(values) < 2 and likely_task == "classification":
            scanned = scanned or _scan_labels(path, reading, "its first rows have just one label", show)
        values, facts = scanned or (values, {})
        schema = dataclasses.replace(first.schema, **facts)
        task = choose_task(values, schema, recipe, say)
        test_rows = None if test is None else read_test(test, schema, reading)
        check_test(task, test_rows, say)
        check_offsets(task, first)
        run, shown = _Pass(task, schema, notes), len(notes)
        try:
            _learn_all(run, itertools.chain([first], chunks), save, show)
        except (KeyboardInterrupt, ValueError, FloatingPointError):
            if run.rows:
                save(run.model())
                show(f"Learnt the first {run.rows:,} rows.")
            raise
    model = run.model()
    show("\n".join(model.notes[shown:]))
    scores = () if test_rows is None else scores_of(model.estimator, test_rows, "test")
    return dataclasses.replace(model, scores=model.scores + scores)


def _learn_all(run: _Pass, chunks: Iterator[Dataset], save: _Save, show: Say) -> None:
    """Saves the model and shows progress whenever the rows have doubled or a save is due."""
    shown_rows, saved_at = 0, -np.inf
    for chunk in chunks:
        run.learn(chunk)
        is_due = time.monotonic() > saved_at + _SAVE_SECONDS
        if run.rows > shown_rows and (is_due or run.rows >= 2 * shown_rows):
            save(run.model())
            shown_rows, saved_at = run.rows, time.monotonic()
            show(run.progress())
    if not run.rows:
        raise ValueError("every weight is 0")
