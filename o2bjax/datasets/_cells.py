"""From a column of text to numbers or labels."""

import contextlib
import re
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from o2bjax.datasets._schema import DataError, Schema

TEXT = np.dtypes.StringDType()
MISSING = frozenset({"", "?", "na", "n/a", "#n/a", "<na>", "nan", "null"})
NO_NUMBER = MISSING | {"none", "-", "–", "—", "."}  # in a text column these may be real categories

_MAX_SPELLINGS = 1000
_PLAIN = str.maketrans({"−": "-", **dict.fromkeys("'’\u00a0\u202f", " "), **dict.fromkeys("$€£¥")})
_NUMBER = {
    mark: re.compile(
        rf"[-+]?(([1-9]\d{{0,2}}([ {group}]\d{{3}})+|\d+)([{mark}]\d*)?|[{mark}]\d+)(e[-+]?\d+)?"
        r"|[-+]?inf(inity)?",
        re.IGNORECASE | re.ASCII,
    )
    for mark, group in (".,", ",.")
}


class Cells(NamedTuple):
    """One column's text, with what a message needs to point at a cell."""

    title: str
    text: np.ndarray
    lines: np.ndarray

    def fault(self, where: np.ndarray, cause: str) -> DataError:
        row = int(np.argmax(where))
        return DataError(f"line {self.lines[row]}, {self.title}: {self.text[row][:60]!r} {cause}")

    def among(self, markers: frozenset[str]) -> np.ndarray:
        codes, distinct = pd.factorize(self.text.astype(object))
        return np.array([cell.lower() in markers for cell in distinct], bool)[codes]


def _parse_number(cell: str, mark: str) -> float:
    digits = cell.translate(_PLAIN).removesuffix("%").strip()
    if not _NUMBER[mark].fullmatch(digits):
        return np.nan
    value = float(digits.replace(" ", "").replace("," if mark == "." else ".", "").replace(",", "."))
    return value / 100 if cell.endswith("%") else value


def is_number(cell: str) -> bool:
    return any(not np.isnan(_parse_number(cell, mark)) for mark in ".,")


def is_word(cell: str) -> bool:
    return cell.lower() not in NO_NUMBER and not is_number(cell)


def parse_numbers(text: np.ndarray, mark: str) -> np.ndarray:
    """Returns float64 values, with NaN for each cell that is no number with this decimal mark."""
    if not any((np.strings.find(text, other) >= 0).any() for other in ("_", "," if mark == "." else ".")):
        with contextlib.suppress(ValueError), np.errstate(over="ignore"):
            return np.strings.replace(text, mark, ".").astype(float)
    codes, distinct = pd.factorize(text.astype(object))
    return np.array([_parse_number(cell, mark) for cell in distinct], float)[codes]


def parse_columns(
    columns: list[Cells], decimal: str | None, separator: str, schema: Schema | None
) -> tuple[list[np.ndarray], str | None]:
    """Returns each column as numbers, and the file's decimal mark if it shows one."""
    if decimal:
        return [parse_numbers(cells.text, decimal) for cells in columns], decimal
    values, shown, undecided = [], set(), {}
    for position, cells in enumerate(columns):
        point = parse_numbers(cells.text, ".")
        values.append(point)
        if not (np.strings.find(cells.text, ",") >= 0).any() and not np.isnan(point).any():
            dotted = cells.text[np.strings.find(cells.text, ".") >= 0]
            if np.isnan(parse_numbers(dotted[:100], ",")).any():  # the usual case, settled early
                shown.add(".")
                continue
        comma = parse_numbers(cells.text, ",")
        point_count, comma_count = (~np.isnan(point)).sum(), (~np.isnan(comma)).sum()
        if 2 * max(point_count, comma_count) < (~cells.among(NO_NUMBER)).sum():
            continue
        if point_count != comma_count:
            shown.add("." if point_count > comma_count else ",")
            values[-1] = point if point_count > comma_count else comma
        elif (differ := (point < comma) | (point > comma)).any():
            undecided[position] = comma, differ

    decimal = shown.pop() if len(shown) == 1 else None
    for position, (comma, differ) in undecided.items():
        written = "," if "," in columns[position].text[np.argmax(differ)] else "."
        # What training settled carries over only to a file of the same dialect.
        if not decimal and schema and (schema.separator == separator or schema.decimal == written):
            decimal = schema.decimal
        if not decimal and written == "." and separator != ";":
            decimal = "."
        if not decimal:
            raise columns[position].fault(
                differ, f"is ambiguous: {written!r} may mark decimals or thousands; give --decimal"
            )
        if decimal == ",":
            values[position] = comma
    return values, decimal


def holds_numbers(cells: Cells, values: np.ndarray) -> bool:
    """Whether numbers dominate, so that any word in the column is a fault and not a category."""
    parsed = ~np.isnan(values)
    if parsed.all() or not parsed.any():
        return bool(parsed.any())
    words = cells.text[~parsed & ~cells.among(NO_NUMBER)]
    return bool(parsed.sum() >= len(words)) or len(pd.unique(values[parsed])) > max(10, len(set(words)))


def check_numbers(cells: Cells, values: np.ndarray, remedy: str = "") -> None:
    """Refuses infinities and words, so that each remaining NaN is a missing cell."""
    if np.isinf(values).any():
        raise cells.fault(np.isinf(values), "is not finite")
    if np.isnan(values).any() and (words := np.isnan(values) & ~cells.among(NO_NUMBER)).any():
        raise cells.fault(words, f"is not a number like the rest of its column; correct it{remedy}")


def read_labels(
    cells: Cells, values: np.ndarray, schema: Schema | None, notes: list[str], remedy: str = ""
) -> tuple[np.ndarray | None, Any]:
    """Returns the labels and their spellings. Predicting needs none, so with a schema a fault is a note."""
    try:
        if (blank := cells.among(frozenset({"", "?"}))).any():
            raise cells.fault(blank, "is a missing label; fill it in or delete the row")
        codes = pd.Series(cells.text.astype(object)).str.fullmatch(r"0\d+|\d{16,}")  # a number would lose digits
        if schema.text_labels if schema else codes.any() or not holds_numbers(cells, values):
            return cells.text.astype(object), ()
        check_numbers(cells, values, remedy)
        if np.isnan(values).any():
            raise cells.fault(np.isnan(values), f"is a missing label among numbers; fill it in{remedy}")
    except DataError as error:
        if schema is None:
            raise
        notes.append(f"The labels are not used: {error}.")
        return None, ()
    if np.abs(values).max() < 2**53 and np.strings.isdigit(np.strings.lstrip(cells.text, "+-")).all():
        values = values.astype(np.int64)
    distinct, first = np.unique(values, return_index=True)
    if len(distinct) > _MAX_SPELLINGS:
        return values, ()
    return values, tuple(zip(distinct.tolist(), cells.text[first].tolist(), strict=True))
