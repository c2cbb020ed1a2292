"""From dates and times as people write them to seconds since 1970. pandas parses them once their order is settled."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from o2bjax.datasets._cells import NO_NUMBER, Cells

_CLOCK = r"\d\d?:\d\d(:\d\d([.,]\d+)?)?( ?[ap]\.?m\.?)?"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY = r"\d\d?(st|nd|rd|th|\.)?"
_DATE = re.compile(
    rf"""((mon|tue|wed|thu|fri|sat|sun)[a-z]*,?\ )?
    (   \d{{4}}[-/.]\d\d?[-/.]\d\d?
    |   (?!\d\.\d\d?\.\d\d$|\d\d\.\d\.\d\d$)  # These are version numbers.
        (?P<first>\d\d?)(?P<mark>[-/.])(?P<second>\d\d?)(?P=mark)(?P<year>\d{{4}}|\d\d)
    |   (?P<named>{_DAY}[-\ /]{_MONTH},?[-\ /]|{_MONTH}\ {_DAY},?\ )(?P<named_year>\d{{4}}|\d\d)
    )
    (?P<time>(T|,?\ +){_CLOCK.replace(" ", "[ ]")}(\ ?(Z|UTC|GMT|[-+]\d\d(:?\d\d)?))?)?
    |   (1[89]|2[01])\d\d[-/](0[1-9]|1[0-2])  |  {_MONTH}[-\ ]\d{{4}}
    |   (?P<clock>(?=([01]?\d|2[0-3]):[0-5]){_CLOCK.replace(" ", "[ ]")})""",
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_SAMPLE = 200  # This many different cells show whether a column holds dates.
_FIRST_SHORT_YEAR = 1969  # A year of two digits is this one or later, as in POSIX.


class Dates(NamedTuple):
    """A column's seconds, NaN where a cell is missing, and the order of day, month and year if it needed one."""

    seconds: np.ndarray
    order: str | None


def _match(cell: str) -> re.Match[str] | None:
    return _DATE.fullmatch(" ".join(cell.split()))


def is_date(cell: str) -> bool:
    return _match(cell) is not None


def holds_dates(cells: Cells) -> bool:
    """Whether dates dominate, so that any word in the column is a fault and not a category."""
    sample = [cell for cell in cells.distinct[:_SAMPLE] if cell.lower() not in NO_NUMBER]
    if 2 * sum(map(is_date, sample)) <= len(sample):
        return False
    first_rows = cells.take(slice(_SAMPLE))
    return bool(2 * first_rows.where(is_date).sum() >= (~first_rows.among(NO_NUMBER)).sum())


def _full_year(digits: str) -> str:
    return digits if len(digits) == 4 else str(_FIRST_SHORT_YEAR + (int(digits) - _FIRST_SHORT_YEAR) % 100)


def _unambiguous(match: re.Match[str], order: str | None) -> str:
    """The cell with a year of four digits, and in the order of ISO 8601 if it is all numbers."""
    time = match["time"] or ""
    if match["first"] and order:
        fields = dict(zip(order, match.group("first", "second", "year"), strict=True))
        return f"{_full_year(fields['y'])}-{fields['m']:0>2}-{fields['d']:0>2}{time}"
    if match["named"]:
        return match["named"] + _full_year(match["named_year"]) + time
    return f"1970-01-01 {match[0]}" if match["clock"] else match[0]


def _order(cells: Cells, matches: list[re.Match[str] | None], usual: str | None) -> str | None:
    """The order that the cells show, or else the training file's."""
    numeric = [match for match in matches if match and match["first"]]
    if not numeric:
        return None
    firsts, seconds, lasts = np.array([match.group("first", "second", "year") for match in numeric]).astype(int).T
    may_start_with_year = usual == "ymd" or all(match["mark"] == "-" and len(match["year"]) == 2 for match in numeric)
    fits = {
        "dmy": (firsts <= 31) & (seconds <= 12),
        "mdy": (firsts <= 12) & (seconds <= 31),
        "ymd": (seconds <= 12) & (lasts <= 31) & may_start_with_year,
    }
    orders = [order for order, fit in fits.items() if fit.sum() == max(map(np.sum, fits.values()))]
    if usual in orders:
        return usual
    if len(orders) == 1:
        return orders[0]
    is_numeric = np.array([bool(match and match["first"]) for match in matches])[cells.codes]
    choices = " or ".join(f"--dates {order}" for order in orders)
    raise cells.fault(is_numeric, f"is ambiguous: no row shows which number is the day; give {choices}")


def parse_dates(cells: Cells, order: str | None, usual: str | None = None, remedy: str = "") -> Dates:
    """Times with a zone are converted to UTC, and the others are taken as they stand.

    Args:
        cells: The column.
        order: The order that the user gave.
        usual: The order of the training file.
        remedy: What else to advise about a cell that is no date.
    """
    matches = list(map(_match, cells.distinct))
    order = order or _order(cells, matches, usual)
    texts = pd.Index([match and _unambiguous(match, order) for match in matches], dtype=object)
    times = pd.to_datetime(texts, format="mixed", errors="coerce", utc=True).as_unit("us")
    seconds = np.where(times.isna(), np.nan, times.asi8 / 1e6)[cells.codes]
    if (faults := np.isnan(seconds) & ~cells.among(NO_NUMBER)).any():
        expected = f"a date in the order {order}" if order else "a date"
        raise cells.fault(faults, f"is not {expected} like the rest of its column; correct it{remedy}")
    return Dates(seconds, order)
