"""From a column of text to numbers."""

import contextlib
import re

import numpy as np
import pandas as pd

from o2bjax.datasets._cells import NO_NUMBER, Cells
from o2bjax.datasets._schema import Schema

_PLAIN = str.maketrans({"−": "-", **dict.fromkeys("'’\u00a0\u202f", " "), **dict.fromkeys("$€£¥")})
_DURATION = re.compile(r"-?\d{1,5} days( \+?\d\d:\d\d:\d\d(\.\d+)?)?", re.ASCII)  # This is how pandas writes one.
_NUMBER = {
    mark: re.compile(
        rf"[-+]?(([1-9]\d{{0,2}}([ {group}]\d{{3}})+|\d+)([{mark}]\d*)?|[{mark}]\d+)(e[-+]?\d+)?"
        r"|[-+]?inf(inity)?",
        re.IGNORECASE | re.ASCII,
    )
    for mark, group in (".,", ",.")
}
_MARK_SAMPLE = 100  # A point that cannot mark thousands in this many cells spares parsing the column a second time.
_FEW_NUMBERS = 10  # Among mostly words, no more different numbers than this are taken for categories too.


def _parse_number(cell: str, mark: str) -> float:
    digits = cell.translate(_PLAIN).removesuffix("%").strip()
    if not _NUMBER[mark].fullmatch(digits):
        return pd.Timedelta(cell) / pd.Timedelta(days=1) if _DURATION.fullmatch(cell) else np.nan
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
    columns: list[Cells], decimal: str | None, separator: str | None, schema: Schema | None
) -> tuple[list[np.ndarray], str | None]:
    """Returns each column as numbers, and the file's decimal mark if it shows one.

    A column takes the mark under which more of its cells are numbers. One that reads both ways, with different
    values, waits for the mark that the other columns show.
    """
    values, shown, undecided = [], set(), {}
    for position, cells in enumerate(columns):
        if (numbers := cells.numbers) is not None or decimal:
            values.append(parse_numbers(cells.text, decimal or ".") if numbers is None else numbers)
            continue
        text = cells.text
        point = parse_numbers(text, ".")
        values.append(point)
        if not (np.strings.find(text, ",") >= 0).any() and not np.isnan(point).any():
            dotted = text[np.strings.find(text, ".") >= 0]
            if np.isnan(parse_numbers(dotted[:_MARK_SAMPLE], ",")).any():
                shown.add(".")
                continue
        comma = parse_numbers(text, ",")
        point_count, comma_count = (~np.isnan(point)).sum(), (~np.isnan(comma)).sum()
        if 2 * max(point_count, comma_count) < (~cells.among(NO_NUMBER)).sum():
            continue  # A column of mostly words says nothing about the mark.
        if point_count != comma_count:
            shown.add("." if point_count > comma_count else ",")
            values[-1] = point if point_count > comma_count else comma
        elif (differ := (point < comma) | (point > comma)).any():
            undecided[position] = comma, differ

    decimal = shown.pop() if len(shown) == 1 else decimal
    for position, (comma, differ) in undecided.items():
        written = "," if "," in columns[position].cell(int(np.argmax(differ))) else "."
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
    others = cells.take(~parsed)
    words = others.codes[~others.among(NO_NUMBER)]
    if parsed.sum() >= len(words):
        return True
    return len(pd.unique(values[parsed])) > max(_FEW_NUMBERS, len(np.unique(words)))


def check_numbers(cells: Cells, values: np.ndarray, remedy: str = "") -> None:
    """Refuses infinities and words, so that each remaining NaN is a missing cell."""
    if np.isinf(values).any():
        raise cells.fault(np.isinf(values), "is not finite")
    others = cells.take(np.isnan(values))
    if (words := ~others.among(NO_NUMBER)).any():
        raise others.fault(words, f"is not a number like the rest of its column; correct it{remedy}")
