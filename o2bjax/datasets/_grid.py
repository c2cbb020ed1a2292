"""From a table's lines to a rectangle of text: separator, title, header and blank rows."""

import collections
import contextlib
import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from o2bjax.datasets._cells import TEXT, is_number, is_word
from o2bjax.datasets._schema import DataError, Schema

_SAMPLE_ROWS = 100
_CHUNK_CELLS = 100_000

Row = tuple[int, list[str]]  # a line number and its cells


class Grid(NamedTuple):
    names: list[str] | None
    cells: np.ndarray
    lines: np.ndarray
    separator: str
    notes: list[str]


def name_key(name: str) -> str:
    return " ".join(name.casefold().split())


def split_table(
    lines: list[str],
    separator: str | None,
    header: bool | None,
    label: str | int | None,
    schema: Schema | None,
) -> Grid:
    separator = separator or _find_separator(lines, schema)
    rows = _rows(lines, separator)
    sample = list(itertools.islice(rows, _SAMPLE_ROWS))
    if not sample:
        raise DataError("the file has no data rows")
    width, _ = _usual_width([cells for _, cells in sample])

    start = next((i for i, (_, cells) in enumerate(sample) if not _may_be_title(cells, width)), 0)
    if header is None:
        header = _is_header(sample[start], [cells for _, cells in sample[start + 1 :]], label, schema)
    if not header:  # then a sparse or short first row may be data, which must not be lost
        start = next((i for i in range(start) if not _is_plain_title(sample[i][1], width)), start)
    notes = [f"Skipped line {line} as a title: {' '.join(cells).strip()[:60]!r}." for line, cells in sample[:start]]

    body = itertools.chain(sample[start + header :], rows)
    blocks, numbers = [], []
    while chunk := list(itertools.islice(body, _CHUNK_CELLS // width + 1)):
        blocks.append(np.array([_fitted(row, width) for row in chunk], TEXT))
        numbers += [line for line, _ in chunk]
    if not blocks:
        raise DataError("the file has a header but no data rows")
    cells = np.concatenate(blocks)
    if blank := sum(not line.strip(f"{separator} \t") for line in lines[numbers[0] : numbers[-1]]):
        notes.append(f"Skipped {blank} blank row(s).")

    used = (cells != "").any(axis=0)
    names = None
    if header:
        line, names = sample[start]
        if not used[len(names) :].any():  # only the data rows end in a separator
            names = names + [""] * (width - len(names))
        names = _fitted((line, [names[0].removeprefix("# "), *names[1:]]), width)
        used |= [bool(name) for name in names]
        names = list(itertools.compress(names, used))
    elif schema and width <= len(schema.columns):
        used[:] = True
    else:  # empty margins go, while inner columns keep their positions
        used[used.argmax() : width - used[::-1].argmax()] = True
    if not header:
        notes.append(f"Line {numbers[0]} is read as data; give --header if it holds column names.")
    return Grid(names, cells if used.all() else cells[:, used], np.array(numbers), separator, notes)


def _rows(lines: Iterable[str], separator: str) -> Iterator[Row]:
    """Yields the rows that are not blank. pandas would pad short rows silently and lose line numbers."""
    if separator == " ":
        lines = (line.replace("\t", " ").strip() for line in lines)
    reader = csv.reader((line + "\n" for line in lines), delimiter=separator, skipinitialspace=True, strict=True)
    line = 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"line {line}: a quote is misplaced or never closed ({error})") from None


def _usual_width(rows: list[list[str]]) -> tuple[int, int]:
    """Returns the commonest number of cells, and how many rows have it."""
    counts = collections.Counter(map(len, rows))
    if len(rows[-1]) > 1:  # titles may outnumber the rows of a short table
        del counts[1]
    return max(counts.items(), key=lambda item: item[::-1])


def _find_separator(lines: list[str], schema: Schema | None) -> str:
    head = list(itertools.islice(filter(str.strip, lines), _SAMPLE_ROWS))
    if schema and name_key(head[0].strip('"')) in {name_key(column.name) for column in schema.columns}:
        return "\t"  # one column, whose cells may hold commas or spaces
    if "," in head[-1] and all(re.fullmatch(r" *(-?\d+(,\d+)? +)+-?\d+(,\d+)? *", x) for x in head[-5:]):
        return " "  # spaces with decimal commas
    agreeing: dict[str, int] = {}
    for separator in "\t;|, ":  # the order breaks ties: commas and spaces also occur inside cells
        rows = []
        with contextlib.suppress(DataError):
            for _, cells in _rows(head, separator):
                rows.append(cells)
        width, count = _usual_width(rows) if rows else (1, 0)
        if width > 1 and (separator != " " or not agreeing):
            agreeing[separator] = count
    return max(agreeing, key=agreeing.__getitem__, default=",")


def _fitted(row: Row, width: int) -> list[str]:
    line, cells = row
    if len(cells) < width or any(cells[width:]):
        raise DataError(
            f"line {line} (starting {cells[0][:40]!r}) has {len(cells)} cell(s) where other rows have "
            f"{width}; correct or delete the row, or give --separator"
        )
    return cells[:width]


def _may_be_title(cells: list[str], width: int) -> bool:
    filled = [cell for cell in cells if cell]
    sparse = 2 * len(filled) <= width and is_word(filled[0]) and not (cells[0] == "" and cells[-1])
    return sparse or (len(cells) != width and (cells[0].startswith("#") or len(filled) > width))


def _is_plain_title(cells: list[str], width: int) -> bool:
    if cells[0].startswith("#"):
        return len(cells) != width
    return len(cells) < width and all(map(is_word, cells))


def _is_header(first: Row, body: list[list[str]], label: str | int | None, schema: Schema | None) -> bool:
    line, cells = first
    keys = {name_key(cell) for cell in cells}
    if schema:
        features = [column for column in schema.columns if column.kind in ("number", "text")]
        if all(name_key(column.name) in keys for column in features):
            return True
        known = {name_key(category) for column in features for category in column.categories if category}
        names = {name_key(column.name) for column in schema.columns if is_word(column.name)}
        if keys & (names - known):
            return True
        return any(map(is_word, cells[:-1] or cells)) and not keys & known and not any(map(is_number, cells))
    if isinstance(label, str) and is_word(label) and name_key(label) in keys:
        return True

    # A name is a word above numbers. Data is a number, or a word that comes again below.
    body = [row for row in body if row != cells]
    columns = list(zip(cells, zip(*(row for row in body if len(row) >= len(cells)), strict=False), strict=False))
    above_numbers = [
        cell for cell, below in columns if is_word(cell) and sum(map(is_number, below)) > sum(map(is_word, below))
    ]
    numbers = [cell for cell in cells if is_number(cell)]
    repeated = sum(is_word(cell) and cell in below for cell, below in columns)
    if above_numbers:
        if not numbers and repeated <= len(above_numbers):
            return True
    elif numbers:
        if len(numbers) < 3 or numbers != [str(position) for position in range(len(numbers))]:
            return False
    elif repeated:
        return False
    elif not columns or any(2 * len(set(below)) <= len(below) for _, below in columns):
        return True
    raise DataError(
        f"line {line} could be column names or data (see {(above_numbers or cells)[0][:40]!r}); "
        "say which with --header, or correct the line"
    )
