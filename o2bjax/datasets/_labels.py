"""From the label column to numbers or classes."""

import re
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from o2bjax.datasets._cells import MISSING, NO_NUMBER, TEXT, Cells, spelling_key, usual_spellings
from o2bjax.datasets._numbers import check_numbers, holds_numbers
from o2bjax.datasets._options import ReadingOptions
from o2bjax.datasets._schema import DataError, Schema

_MOST_REMEMBERED = 1000  # More labels than this are not classes, so their spellings do not matter.
_LOSES_DIGITS = re.compile(r"0\d+|\d{16,}")  # As a number, such a label would lose its first or its last digits.
_LARGEST_EXACT = 2**53  # Every float64 beyond this is a whole number, and may have lost digits.
_CODE = re.compile(r"[A-Z]{2,4}")  # Among labels such as EU and APAC, NA is a class.
_ANSWERS = frozenset({"YES", "NO", "TRUE"})  # These look like codes, but an NA among them is a missing answer.
_NEVER_A_CLASS = frozenset({"", "?"})


class Labels(NamedTuple):
    """What the label column gives.

    Attributes:
        y: The labels of the rows that stay, or None if they cannot be used.
        rows: Marks the rows that stay, or is None if they all do.
        facts: The fields of a schema that describe the labels.
    """

    y: np.ndarray | None = None
    rows: np.ndarray | None = None
    facts: dict[str, Any] | None = None
    left_out: int = 0


def read_labels(
    cells: Cells, values: np.ndarray, schema: Schema | None, options: ReadingOptions, notes: list[str], remedy: str = ""
) -> Labels:
    """Reads the label column, whose `values` are its cells as numbers.

    Predicting needs every row and no label, so there a faulty or missing label is only a note.
    """
    is_for_predicting = schema is not None and options.labelled != "only"
    try:
        is_text = schema.text_labels if schema else _is_text(cells, values)
        if not is_text:
            check_numbers(cells, values, remedy)
        missing = cells.among(_missing_text(cells, schema, options)) if is_text else np.isnan(values)
        if missing.any() and is_for_predicting:
            raise cells.fault(missing, "is a missing label")
    except DataError as error:
        if not is_for_predicting:
            raise
        notes.append(f"The labels are not used: {error}.")
        return Labels()
    if missing.all() and not (schema and options.streams):
        raise DataError(f"no row has a label: {cells.title} is empty{' in the first chunk' * options.streams}")
    if missing.any():
        notes.append(f"Left out {missing.sum()} row(s) without a label, first {cells.place(int(missing.argmax()))}.")
        cells, values = cells.take(~missing), values[~missing]
    y, facts = _classes(cells, schema, options, notes) if is_text else _numbers(cells, values)
    return Labels(y, ~missing if missing.any() else None, facts, int(missing.sum()))


def _is_text(cells: Cells, values: np.ndarray) -> bool:
    if np.isnan(values).all() or not holds_numbers(cells, values):
        return True
    if cells.values.dtype.kind in "iu":
        return bool(np.nanmax(np.abs(values)) >= _LARGEST_EXACT)
    return cells.numbers is None and any(map(_LOSES_DIGITS.fullmatch, cells.distinct))


def _missing_text(cells: Cells, schema: Schema | None, options: ReadingOptions) -> frozenset[str]:
    """The markers of a missing label. `NA` is a class among other short codes, or if only one class would be left."""
    if schema:
        return (MISSING if schema.classes else _NEVER_A_CLASS) - {name.lower() for name in schema.classes}
    others = [cell for cell in cells.distinct if cell.lower() not in NO_NUMBER]
    if options.exact_text or (len(others) < 2 and not options.streams):
        return _NEVER_A_CLASS
    are_codes = all(_CODE.fullmatch(cell) and cell not in _ANSWERS for cell in others)
    return MISSING - {"na"} if are_codes else MISSING


def _classes(cells: Cells, schema: Schema | None, options: ReadingOptions, notes: list[str]) -> tuple[np.ndarray, Any]:
    names = cells.distinct
    if schema is None and not options.exact_text:
        usual = usual_spellings(cells, np.ones(len(cells.codes), bool), False, notes)
        names = [usual[name] for name in names]
    elif schema and schema.merges_spellings:
        usual = {spelling_key(name): name for name in schema.classes}
        names = [usual.setdefault(spelling_key(name), name) for name in names]
    classes = tuple(sorted(set(names)))
    facts = {"text_labels": True, "classes": classes if len(classes) <= _MOST_REMEMBERED else ()}
    return np.array(names, object)[cells.codes], facts


def _numbers(cells: Cells, values: np.ndarray) -> tuple[np.ndarray, Any]:
    if cells.numbers is None:
        are_whole = np.strings.isdigit(np.strings.lstrip(np.array(cells.distinct, TEXT), "+-")).all()
    else:
        are_whole = (values == np.floor(values)).all()
    if are_whole and np.abs(values).max(initial=0) < _LARGEST_EXACT:
        values = values.astype(np.int64)
    if len(distinct := pd.unique(values)) > _MOST_REMEMBERED:
        return values, {}
    firsts = cells.take(~pd.Index(values).duplicated()).text
    return values, {"spellings": tuple(sorted(zip(distinct.tolist(), firsts.tolist(), strict=True)))}
