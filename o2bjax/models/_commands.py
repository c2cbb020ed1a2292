"""What `o2bjax fit` and `o2bjax predict` do: from a file to a model, and from a model to predictions."""

import contextlib
import functools
import itertools
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from sklearn.exceptions import ConvergenceWarning

from o2bjax._csv import csv_bytes
from o2bjax._files import write_atomically
from o2bjax.datasets import Dataset, read
from o2bjax.models._fit import read_test, train
from o2bjax.models._model import Model, load
from o2bjax.models._scores import predictions, scores_of, why_unscorable
from o2bjax.models._show import certificate
from o2bjax.models._stream import check_streamable, chunks_ahead, stream
from o2bjax.models._task import Recipe

_say = functools.partial(print, flush=True)
_SETTLED = {"label", "categorical"}  # The model's schema fixes these, so `predict` refuses them.


def _shown(path: Path, data: Dataset) -> Dataset:
    _say(f"{path}: {data.X.shape[0]:,} rows, {data.X.shape[1]:,} features", *data.notes, sep="\n  ")
    return data


def _check_output(out: Path, *inputs: Path | None) -> None:
    if out.is_dir() or not out.absolute().parent.is_dir():
        raise ValueError(f"--out {out} must name a file in a folder that exists")
    for path in filter(None, inputs):
        if out.exists() and path.exists() and out.samefile(path):
            raise ValueError(f"--out {out} would overwrite the input {path}")


@contextlib.contextmanager
def _drafts(out: Path) -> Iterator[Callable[[Model], None]]:
    """Gives a function that saves an unfinished model beside `out`, under a new name. Success removes that file."""
    names = (f"{out.name}.partial{f'-{number}' * (number > 1)}" for number in itertools.count(1))
    draft = next(path for path in map(out.with_name, names) if not path.exists())
    is_device = out.exists() and not out.is_file()
    try:
        yield (lambda _: None) if is_device else lambda model: model.save(draft)
    except BaseException:
        if draft.exists():
            _say(f"Stopped early, and did not write {out}. The model of the rows so far is in {draft}")
        raise
    draft.unlink(missing_ok=True)


def fit_file(path: Path, out: Path, test: Path | None, reading: dict[str, Any], streams: bool, **training: Any) -> None:
    """Trains on the file at `path` and saves the model to `out`. `training` has the fields of a `Recipe`."""
    _check_output(out, path, test)
    recipe = Recipe(**training)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ConvergenceWarning)
        if streams:
            check_streamable(recipe)
            with _drafts(out) as save_draft:
                model = stream(path, save_draft, test, reading, recipe, _say)
                model.save(out)
        else:
            data = _shown(path, read(path, **reading))
            test_rows = None if test is None else _shown(test, read_test(test, data.schema, reading))
            model = train(data, test_rows, recipe, _say)
            model.save(out)
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        _say(f"Warning: {message}")
    _say(certificate(model), *model.scores, f"Wrote {out}", sep="\n")


def predict_file(model_path: Path, path: Path, out: Path, reading: dict[str, Any], streams: bool) -> None:
    _check_output(out, model_path, path)
    if settled := _SETTLED & set(reading):
        raise ValueError(f"--{min(settled)} was settled when the model was fitted, so predict does not take it")
    model = load(model_path)
    if streams:
        with chunks_ahead(path, reading, model.schema) as chunks:
            write_atomically(out, _answer_file(model, _reported(path, chunks)))
    else:
        data = _shown(path, read(path, schema=model.schema, **reading))
        if data.y is not None:
            cause, is_fatal = why_unscorable(model.estimator, getattr(model.estimator, "classes_", None), data)
            if cause:
                _say(f"Among the file's own labels, {cause}.")
            for score in () if is_fatal else scores_of(model.estimator, data, "On the file's own labels:"):
                _say(score)
        write_atomically(out, _answer_file(model, [data]))
    _say(f"Wrote {out}" + ", as CSV text" * (out.suffix.lower() in (".xlsx", ".parquet")))


def _reported(path: Path, chunks: Iterable[Dataset]) -> Iterator[Dataset]:
    """Passes the chunks on, and shows each kind of note for the first chunk that has it."""
    rows, shown = 0, set()
    for chunk in chunks:
        for note in chunk.notes:
            if (kind := re.sub(r"(?<= )\d+|, first .*", "", note)) not in shown:
                _say(f"Among rows {rows + 1:,} to {rows + chunk.X.shape[0]:,}: {note}")
                shown.add(kind)
        rows += chunk.X.shape[0]
        yield from [chunk] * (chunk.X.shape[0] > 0)
    if not rows:
        raise ValueError(f"{path}: the file has no data rows")
    _say(f"{path}: {rows:,} rows")


def _answer_file(model: Model, chunks: Iterable[Dataset]) -> Iterator[bytes]:
    for number, data in enumerate(chunks):
        answers = _answers(model, data)
        if clashes := answers.keys() & data.kept.keys():
            raise ValueError(f"--keep {min(clashes)!r} has the name of a column of the answers; rename it")
        columns = {name: text.tolist() for name, text in data.kept.items()} | answers
        yield csv_bytes(itertools.chain([columns] * (number == 0), zip(*columns.values(), strict=True)))


def _answers(model: Model, data: Dataset) -> dict[str, list[Any]]:
    estimator, predicted = model.estimator, predictions(model.estimator, data).tolist()
    columns = {"prediction": model.schema.spell(predicted) if hasattr(estimator, "classes_") else predicted}
    if hasattr(estimator, "predict_proba"):
        names = [f"probability_{label}" for label in model.schema.spell(estimator.classes_.tolist())]
        columns |= dict(zip(names, estimator.predict_proba(data.X).T.tolist(), strict=True))
    return columns
