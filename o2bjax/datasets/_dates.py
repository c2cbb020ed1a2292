"""From dates and times as people write them to seconds since 1970. pandas parses them once their order is settled."""

import re

import numpy as np
import pandas as pd

from o2bjax.datasets._cells import NO_NUMBER, Cells, spelling_key

_CLOCK = r"\d\d?:\d\d(:\d\d([.,]\d+)?)?(\ ?[ap]\.?m\.?)?"
_MONTH = r"((jan|febr?)(uary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|(sept?|nov|dec)(ember)?|oct(ober)?)\.?"
_DAY = r"\d\d?(st|nd|rd|th|\.)?"
_YEAR, _MONTH_NUMBER = r"(1[89]|2[01])\d\d", r"(0[1-9]|1[0-2])"
_DATE = re.compile(
    rf"""((mon|tue|wed|thu|fri|sat|sun)[a-z]*,?\ )?
    (   (?P<whole>\d{{4}}[-/.]\d\d?[-/.]\d\d? | {_YEAR}{_MONTH_NUMBER}(0[1-9]|[12]\d|3[01])
            | {_YEAR}[-\ /]{_MONTH}[-\ /]\d\d?)
    |   (?!\d\.\d\d?\.\d\d$|\d\d\.\d\.\d\d$)  # These are version numbers.
        (?P<first>\d\d?)(?P<mark>[-/.])(?P<second>\d\d?)(?P=mark)(?P<year>\d{{4}}|\d\d)
    |   (?P<named>{_DAY}[-\ /]?{_MONTH},?[-\ /]?
            | {_MONTH}[-\ /]{_DAY},?[-\ /]({_CLOCK}\ )?)(?P<named_year>\d{{4}}|\d\d)
    )
    ((T|,?\ )(?P<time>{_CLOCK})(\ ?(?P<zone>[A-Z]{{1,5}}))?(\ ?(?P<hours>[-+]\d\d?):?(?P<minutes>\d\d)?)?)?
    |   (?P<period>{_YEAR}([-/]{_MONTH_NUMBER} | [-\ /]{_MONTH} | [-\ ]?Q[1-4])
            | ({_MONTH_NUMBER}/ | {_MONTH}[-\ ]){_YEAR})
    |   (?P<month>{_MONTH})-(?P<month_year>\d\d)  # This is how a spreadsheet shows a month.
    |   (?P<clock>(?=([01]?\d|2[0-3]):[0-5]){_CLOCK})""",
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_ZONES = {-8: "PST", -7: "MST PDT", -6: "CST MDT", -5: "EST CDT", -4: "EDT", 0: "Z UTC GMT WET", 1: "BST CET WEST"}
_ZONES |= {2: "CEST EET", 3: "EEST", 8: "HKT SGT", 9: "JST KST", 10: "AEST", 11: "AEDT"}
_OFFSETS = {zone: 3600 * hours for hours, zones in _ZONES.items() for zone in zones.split()}
_SAMPLE = 200  # This many different cells show whether a column holds dates.
_LEAST_COMPACT_DATE = 1e7  # Smaller numbers cannot be YYYYMMDD, which saves formatting them as text.
_FIRST_SHORT_YEAR = 1969  # A year of two digits is this one or later, as in POSIX.


def _match(cell: str) -> re.Match[str] | None:
    return _DATE.fullmatch(spelling_key(cell).upper())


def is_date(cell: str) -> bool:
    return _match(cell) is not None


def are_compact_dates(values: np.ndarray) -> bool:
    """Whether some numbers are all of the form 20250213."""
    present = values[~np.isnan(values)]
    return bool(present.min() > _LEAST_COMPACT_DATE) and all(is_date(f"{value:.15g}") for value in pd.unique(present))


def holds_dates(cells: Cells) -> bool:
    """Whether most cells are dates, in which case any word in the column is an error and not a category."""
    sample = [cell for cell in cells.distinct[:_SAMPLE] if cell.lower() not in NO_NUMBER]
    if 2 * sum(map(is_date, sample)) <= len(sample):
        return False
    first_rows = cells.take(slice(_SAMPLE))
    return bool(2 * first_rows.where(is_date).sum() >= (~first_rows.among(NO_NUMBER)).sum())


def _full_year(digits: str) -> str:
    return digits if len(digits) == 4 else str(_FIRST_SHORT_YEAR + (int(digits) - _FIRST_SHORT_YEAR) % 100)


def _offset(match: re.Match[str] | None) -> float:
    """How many seconds the cell's clock is ahead of UTC, or NaN if it does not say."""
    if match and (hours := match["hours"]) and abs(int(hours)) <= 14:
        return 3600.0 * int(hours) + 60 * int(hours[0] + (match["minutes"] or "0"))
    return _OFFSETS.get(match["zone"], np.nan) if match else np.nan


def _unambiguous(match: re.Match[str], order: str | None) -> str:
    """The cell with a year of four digits and no zone, and in the order of ISO 8601 if it is all numbers."""
    # pandas reads PM, but not P.M.
    time = " " + (match["time"] or match["clock"] or "").replace(".M", "M").removesuffix(".")
    if match["first"] and order:
        fields = dict(zip(order, match.group("first", "second", "year"), strict=True))
        return f"{_full_year(fields['y'])}-{fields['m']:0>2}-{fields['d']:0>2}{time}"
    if match["named"]:
        return match["named"] + _full_year(match["named_year"]) + time
    if match["month"]:
        return f"{match['month']} {_full_year(match['month_year'])}"
    if match["period"]:
        return re.sub(r"[- ]?Q(\d)", lambda quarter: f"-{3 * int(quarter[1]) - 2:02}", match["period"])
    return (match["whole"] or "1970-01-01") + time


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


def parse_dates(
    cells: Cells, order: str | None, usual: str | None, remedy: str
) -> tuple[np.ndarray, np.ndarray, str | None]:
    """The seconds since 1970 on each cell's clock, their offsets from UTC, and the order of day, month and year.

    `order` is the user's, and `usual` the training file's. `remedy` ends the message about a cell that is no date.
    """
    matches = list(map(_match, cells.distinct))
    order = order or _order(cells, matches, usual)
    texts = pd.Index([match and _unambiguous(match, order).strip() for match in matches], dtype=object)
    times = pd.to_datetime(texts, format="mixed", errors="coerce").as_unit("us")
    seconds = np.where(times.isna(), np.nan, times.asi8 / 1e6)[cells.codes]
    if (faults := np.isnan(seconds) & ~cells.among(NO_NUMBER)).any():
        expected = f"a date in the order {order}" if order else "a date"
        raise cells.fault(faults, f"is not {expected} like the rest of its column; correct it{remedy}")
    return seconds, np.array(list(map(_offset, matches)))[cells.codes], order
