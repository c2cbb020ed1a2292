"""Infers what each column of a training table holds, where the user has not said."""

import re

import numpy as np
import pandas as pd

from o2bjax.datasets._calendar import DAY, UNITS, instants_of, offsets_in, spelt_time, supported_parts, zone_of
from o2bjax.datasets._cells import MISSING, Cells, spelling_key, usual_spellings
from o2bjax.datasets._dates import are_compact_dates, holds_dates, parse_dates
from o2bjax.datasets._hashing import commonest, commonest_words
from o2bjax.datasets._numbers import check_numbers, holds_numbers
from o2bjax.datasets._options import ReadingOptions
from o2bjax.datasets._schema import Column

OR_CATEGORICAL = ", or name the column in --categorical"
_FEW_CATEGORIES = 20  # A column with at most this many values is categorical even if no value repeats.
_NEARLY_ALL = 0.9  # A column with distinct values in more than this share of the rows is an identifier.
_PHRASE = 3  # Cells with this many words on average are free text, unless most of them repeat.
_LONG_COUNT = 20  # A shorter run of 1, 2, 3, … may well be a measurement.
# These names mark an identifier whatever its values are, as long as they differ.
_IDENTIFIER = re.compile(r"(^|[\W_])(?i:id|uuid|guid)($|[\W_])|[a-z](Id|ID)$|^(?i:unnamed: 0|row.?(names?|id))$")
# These names may also be measurements, so they mark an identifier only if its numbers are nearly consecutive.
_COUNTER = re.compile(
    r"(^|[\W_])(index|idx|no|nr|number|row|obs|observation|sample|record|case|serial|key|instant|patient|subject)\W?$"
    r"|^#$|^rownumber$|(?<!pa)id\d*$",
    re.IGNORECASE,
)


def learn_column(
    name: str, cells: Cells, values: np.ndarray, role: str | None, options: ReadingOptions, notes: list[str]
) -> tuple[Column, np.ndarray]:
    """Returns the column's description, and its numbers or its dates' seconds."""
    may_be_dates = role is None and options.dates != "text"
    if role == "numeric" or (role is None and holds_numbers(cells, values)):
        check_numbers(cells, values, OR_CATEGORICAL * (role is None))
        if np.isnan(values).all():
            return Column(name, "number"), values
        if may_be_dates and are_compact_dates(values):
            return _date_column(name, cells, options, notes)
        return Column(name, "number", fill=_mean(values)), values
    filled = ~cells.among(MISSING)
    if not filled.any() and not (role and options.streams):
        so_far = " in the first chunk; --numeric, --categorical or --text keeps it" * options.streams
        notes.append(f"Left out column {name!r}, which is empty{so_far}.")
        return Column(name, "unused"), values
    if may_be_dates and holds_dates(cells):
        return _date_column(name, cells, options, notes)
    count, rows = len(np.unique(cells.codes[filled])), np.count_nonzero(filled)
    if role == "text" or (role is None and 2 * count > rows and _mean_words(cells, filled) >= _PHRASE):
        notes.append(f"Column {name!r} is free text, and gets a hashed feature for each word.")
        return Column(name, "words", tokens=commonest_words(cells.distinct)), values
    if role is None and count > max(1 if _IDENTIFIER.search(name) else _FEW_CATEGORIES, _NEARLY_ALL * rows):
        notes.append(
            f"Left out column {name!r}: its text differs in nearly every row, like an identifier; "
            "--categorical or --text keeps it."
        )
        return Column(name, "unused"), values
    if options.streams:
        notes.append(f"Column {name!r} is text, and its categories are hashed.")
        tokens = [category_token(cell, not options.exact_text) for cell in cells.distinct]
        return Column(name, "hashed", tokens=commonest(tokens, np.bincount(cells.codes))), values
    categories = set(usual_spellings(cells, filled, options.exact_text, notes).values())
    notes.append(f"Column {name!r} is text with {len(categories)} categories.")
    return Column(name, "text", categories=tuple(sorted(categories | (set() if filled.all() else {""})))), values


def category_token(cell: str, merges_spellings: bool) -> str:
    """What is hashed for a cell."""
    return "" if cell.lower() in MISSING else spelling_key(cell) if merges_spellings else cell


def _mean(values: np.ndarray) -> float:
    present = values[~np.isnan(values)]
    return float(np.sum(present / len(present)))  # Dividing first keeps the sum from overflowing.


def _mean_words(cells: Cells, filled: np.ndarray) -> float:
    return float(np.array([len(cell.split()) for cell in cells.distinct])[cells.codes[filled]].mean())


def _date_column(name: str, cells: Cells, options: ReadingOptions, notes: list[str]) -> tuple[Column, np.ndarray]:
    clock, offsets, order = parse_dates(cells, options.dates, None, OR_CATEGORICAL)
    zone = zone_of(clock, offsets, cells.values.dtype)
    seconds = instants_of(clock, offsets, zone, is_daily=not np.any(clock % DAY > 0))
    present = seconds[~np.isnan(seconds)]
    local, origin = present + offsets_in(zone, present), float(present.min())
    unit = "days" if np.ptp(present) >= DAY or not (local % DAY).any() else "minutes"
    parts = supported_parts(local, is_sample=options.streams)
    span = f"{spelt_time(origin, unit, zone)} to {spelt_time(present.max(), unit, zone)}" + f" in {zone}" * bool(zone)
    with_parts = f", and its {' and '.join(parts)}" * bool(parts)
    notes.append(f"Column {name!r} runs from {span}, and gives the {unit} since its start{with_parts}.")
    fill = _mean((present - origin) / UNITS[unit])
    return Column(name, "date", fill, origin=origin, unit=unit, parts=parts, order=order, zone=zone), seconds


def is_numeric_identifier(name: str, values: np.ndarray, is_first_and_unnamed: bool) -> bool:
    """Whether a numeric column is a row identifier. The name is used too, since a time also counts upwards."""
    rows, values = len(values), values[np.isfinite(values)]
    if len(values) < max(2, _NEARLY_ALL * rows) or (values != np.floor(values)).any():
        return False
    if _IDENTIFIER.search(name):
        return len(pd.unique(values)) > _NEARLY_ALL * len(values)
    if _COUNTER.search(name):
        return len(pd.unique(values)) == len(values) >= _NEARLY_ALL * np.ptp(values)
    return is_first_and_unnamed and values[0] in (0, 1) and might_number_the_rows(values)


def might_number_the_rows(values: np.ndarray) -> bool:
    return len(values) >= _LONG_COUNT and bool((np.diff(values) == 1).all())


def names_the_rows(cells: Cells, values: np.ndarray) -> bool:
    """Whether the first column under an empty header cell is the index that pandas or R wrote."""
    is_measured = not np.isnan(values).any() and (values != np.floor(values)).any()
    return not is_measured and len(cells.distinct) == len(values) and not holds_dates(cells)
