"""From a column of text to numbers."""

import contextlib
import itertools
import re

import numpy as np
import pandas as pd

from o2bjax.datasets._cells import NO_NUMBER, Cells
from o2bjax.datasets._schema import Schema

_PLAIN = str.maketrans({**dict.fromkeys("−–—", "-"), **dict.fromkeys("'’\u00a0\u202f", " ")})
_CURRENCY = re.compile(r"(?:US|CA?|AU?|HK|NZ|R)?\$|[€£¥₹₩₽₺₪]|Rs\.?|kr\.?|zł|(?:USD|EUR|GBP|JPY|CHF|CAD|INR)(?!\d+$)")
_DURATION = re.compile(r"-?\d{1,5} days( \+?\d\d:\d\d:\d\d(\.\d+)?)?", re.ASCII)  # This is how pandas writes one.
_SCALES = {3: "k thousand", 5: "lakh lakhs", 6: "m mm mn million", 7: "crore", 9: "b bn billion", 12: "t tn trillion"}
_POWERS = {scale: power for power, scales in _SCALES.items() for scale in scales.split()}
_UNITS = frozenset({"m", "mm", "b", "t", "T"})  # These are as likely to be metres, bits, tonnes or turbochargers.
_NUMBER = {
    mark: re.compile(
        rf"""((?P<bracket>\()|(?P<sign>[-+]))?\ *
        (?P<digits>([1-9]\d{{0,2}}([ {group}]\d{{3}})+ | [1-9]\d?({group}\d\d)+{group}\d{{3}} | \d+)([{mark}]\d*)?
            | [{mark}]\d+ | inf(inity)?)
        ((?P<exponent>e[-+]?\d+) | \ *(?P<scale>{"|".join(_POWERS)}))?\ *%?
        (?(bracket)\ *\)\ *%? | (?(sign) | (?P<minus>(?<=[.,]\d\d)- | (?<=[.,]\d\d\d)-)?))""",
        re.VERBOSE | re.IGNORECASE | re.ASCII,
    )
    for mark, group in (".,", (",", r"\."))
}
_CODE, _FOOTNOTE = re.compile(r"[\d.,]+ ?[A-Za-z]+"), re.compile(r"\(\d\)")
_MARK_SAMPLE = 100  # If a point in this many cells cannot group thousands, the column is not parsed again.
_FEW_NUMBERS = 10  # A column of mostly words is categorical unless it has more distinct numbers than this.

Notation = tuple[str, ...]  # As `Column.notation`, plus "codes" if suffixes and brackets make a cell text.


def _bare(cell: str) -> str:
    return _CURRENCY.sub("", cell.translate(_PLAIN)).strip()


def _is_surely_scaled(cell: str, match: re.Match[str]) -> bool:
    """Whether the cell alone shows that its suffix multiplies it, as `$5M` and `2.3M` do and `5M` does not."""
    return bool(_CURRENCY.search(cell) or (match["scale"] not in _UNITS and re.search(r"[.,]\d", cell)))


def _parse_number(cell: str, mark: str, notation: Notation) -> float:
    if ":" in cell or "days" in cell:
        return pd.Timedelta(cell) / pd.Timedelta(days=1) if _DURATION.fullmatch(cell) else np.nan
    if (text := _bare(cell)) == "-":
        return 0.0 if "accounting" in notation or len(cell) > 1 else np.nan
    if not (match := _NUMBER[mark].fullmatch(text)) or ("codes" in notation and (match["scale"] or match["bracket"])):
        return np.nan
    if match["scale"] and "scaled" not in notation and not _is_surely_scaled(cell, match):
        return np.nan
    digits = match["digits"].replace(" ", "").replace("," if mark == "." else ".", "").replace(",", ".")
    power = f"e{_POWERS[match['scale'].lower()]}" if match["scale"] else match["exponent"] or ""
    value = float(digits + power * (digits[0] not in "iI")) / (100 if "%" in text else 1)
    return -value if match["bracket"] or match["minus"] or match["sign"] == "-" else value


def is_number(cell: str) -> bool:
    return not _FOOTNOTE.fullmatch(cell) and any(not np.isnan(_parse_number(cell, mark, ())) for mark in ".,")


def is_word(cell: str) -> bool:
    return cell.lower() not in NO_NUMBER and not is_number(cell)


def notation_of(cells: Cells, is_numeric: bool, is_label: bool, notes: list[str]) -> Notation:
    """Infers how a training column writes its numbers. `is_numeric` says that the user has asked for numbers."""
    if cells.numbers is not None:
        return ()
    ends = np.strings.rstrip(cells.text, " .%€")
    if cells.take(np.strings.rstrip(ends, "0123456789") == ends).among(NO_NUMBER).all():
        return ()  # Every number ends in a digit, so none has a suffix or brackets.
    bare = {cell: _bare(cell) for cell in cells.distinct if cell.lower() not in NO_NUMBER}
    matches = {cell: _NUMBER["."].fullmatch(text) or _NUMBER[","].fullmatch(text) for cell, text in bare.items()}
    words = [cell for cell, match in matches.items() if not match and bare[cell] != "-"]
    if 2 * len(words) > len(bare) or (all(map(_FOOTNOTE.fullmatch, bare)) and not is_numeric):
        return ("codes",) * bool(bare)
    accounts = [cell for cell, match in matches.items() if (match["bracket"] if match else bare[cell] == "-")]
    scaled = {cell: match for cell, match in matches.items() if match and match["scale"]}
    scales = {match["scale"] for match in scaled.values()} - _UNITS
    # Clothing sizes (5M), flat numbers (2B) and class labels look like scaled numbers, but have few distinct values.
    is_likely = (scales and len(scaled) > _FEW_NUMBERS) or (not is_label and scales not in (set(), {"M"}, {"B"}))
    is_sure = any(itertools.starmap(_is_surely_scaled, scaled.items())) and not any(map(_CODE.fullmatch, words))
    is_scaled = bool(is_numeric or is_sure or (is_likely and not words))
    meaning = "multiplies its number; --categorical" if is_scaled else "is text; --numeric"
    notes += [f"In {cells.title}, a suffix as in {cell!r} {meaning} overrides this." for cell in list(scaled)[:1]]
    notes += [f"In {cells.title}, brackets are negative and a dash is 0, as in {cell!r}." for cell in accounts[:1]]
    return ("accounting",) * bool(accounts) + ("scaled" if is_scaled else "codes",) * bool(scaled)


def parse_numbers(text: np.ndarray, mark: str, notation: Notation = ()) -> np.ndarray:
    """Returns float64 values, with NaN for each cell that is no number with this decimal mark."""
    if not any((np.strings.find(text, other) >= 0).any() for other in ("_" if mark == "." else "_.")):
        with contextlib.suppress(ValueError), np.errstate(over="ignore"):
            return (text if mark == "." else np.strings.replace(text, mark, ".")).astype(float)
    codes, distinct = pd.factorize(text.astype(object))
    return np.array([_parse_number(cell, mark, notation) for cell in distinct], float)[codes]


def parse_columns(
    columns: list[tuple[Cells, Notation]], decimal: str | None, separator: str | None, schema: Schema | None
) -> tuple[list[np.ndarray], str | None]:
    """Returns each column as numbers, and the file's decimal mark if it shows one.

    A column takes the mark under which more of its cells are numbers. One that reads both ways, with different
    values, waits for the mark that the other columns show.
    """
    values, shown, undecided = [], set(), {}
    for position, (cells, notation) in enumerate(columns):
        if (numbers := cells.numbers) is not None or decimal:
            values.append(parse_numbers(cells.text, decimal or ".", notation) if numbers is None else numbers)
            continue
        values.append(point := parse_numbers(text := cells.text, ".", notation))
        dotted = text[np.flatnonzero(np.strings.find(text, ".") >= 0)[:_MARK_SAMPLE]]
        if not np.isnan(point).any() and np.isnan(parse_numbers(dotted, ",", notation)).any():
            shown.add(".")
            continue
        if not len(dotted) and not (np.strings.find(text, ",") >= 0).any():
            continue
        comma = parse_numbers(text, ",", notation)
        point_count, comma_count = (~np.isnan(point)).sum(), (~np.isnan(comma)).sum()
        if 2 * max(point_count, comma_count) < (~cells.among(NO_NUMBER)).sum():
            continue  # A column of mostly words says nothing about the mark.
        if point_count != comma_count:
            shown.add("." if point_count > comma_count else ",")
            values[-1] = point if point_count > comma_count else comma
        elif (differ := (point < comma) | (point > comma)).any():
            undecided[position] = cells, comma, differ

    decimal = shown.pop() if len(shown) == 1 else decimal
    for position, (cells, comma, differ) in undecided.items():
        written = "," if "," in cells.cell(int(np.argmax(differ))) else "."
        # What training settled carries over only to a file of the same dialect.
        if not decimal and schema and (schema.separator == separator or schema.decimal == written):
            decimal = schema.decimal
        if not decimal and written == "." and separator != ";":
            decimal = "."
        if not decimal:
            raise cells.fault(differ, f"is ambiguous: {written!r} may mark decimals or thousands; give --decimal")
        if decimal == ",":
            values[position] = comma
    return values, decimal


def holds_numbers(cells: Cells, values: np.ndarray) -> bool:
    """Whether the column is mainly numbers, in which case any word in it is an error and not a category."""
    if (parsed := ~np.isnan(values)).all() or not parsed.any():
        return bool(parsed.any())
    others = cells.take(~parsed)
    words = others.codes[~others.among(NO_NUMBER)]
    return int(parsed.sum()) >= len(words) or len(pd.unique(values[parsed])) > max(_FEW_NUMBERS, len(np.unique(words)))


def check_numbers(cells: Cells, values: np.ndarray, remedy: str = "") -> None:
    """Refuses infinities and words, so that each remaining NaN is a missing cell."""
    if np.isinf(values).any():
        raise cells.fault(np.isinf(values), "is not finite")
    others = cells.take(np.isnan(values))
    if (words := ~others.among(NO_NUMBER)).any():
        raise others.fault(words, f"is not a number like the rest of its column; correct it{remedy}")
