"""Where a table's data is among its lines: the separator, any title, the header and the blank rows."""

import collections
import contextlib
import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from o2bjax.datasets._cells import TEXT, name_key, spelling_key
from o2bjax.datasets._dates import is_date
from o2bjax.datasets._names import NEEDED_KINDS, joined_names, wanted_names
from o2bjax.datasets._numbers import is_number, is_word
from o2bjax.datasets._options import ReadingOptions
from o2bjax.datasets._schema import DataError, Schema, listed

_SAMPLE_ROWS = 100  # The separator, the width and the header are inferred from this many rows.
_LAST_ROWS = 5  # This many rows at the end of a sample are surely data, and not a title or a header.
_LEAST_POSITIONS = 3  # A first row of 0, 1, 2, … could be the names that pandas gives, if it is this long.
_MOST_LEVELS = 4  # A header has at most this many rows of column names.
_BATCH_CELLS = 100_000  # No more cells than this are held as Python strings at once.
_SPACED_NUMBERS = re.compile(r" *(-?\d+(,\d+)? +)+-?\d+(,\d+)? *")


class TextRow(NamedTuple):
    line: int
    cells: list[str]
    blank_rows_above: int = 0


def find_grid(
    rows: Iterator[TextRow], options: ReadingOptions, schema: Schema | None
) -> tuple[list[str] | None, np.ndarray, np.ndarray, list[int], list[str]]:
    """Any header, a mask of the columns that are not empty margins, the cells, their lines, and notes."""
    sample = list(itertools.islice(rows, _SAMPLE_ROWS))
    if not sample:
        raise DataError("the file has no data rows")
    width, _ = _usual_width([row.cells for row in sample])

    start = next((i for i, row in enumerate(sample) if not _may_be_title(row.cells, width)), 0)
    # A header's upper row may have merged cells, and so look like a title. Repeated names below it give it away.
    top, wanted = list(filter(None, sample[start].cells)), wanted_names(options, schema)
    if start and _has_repeats(top) and all(map(_is_name, top)) and not (schema and wanted & set(map(name_key, top))):
        start -= sum(map(bool, sample[start - 1].cells)) > 1
    first, below, has_header = sample[start], [row.cells for row in sample[start + 1 :]], options.header
    if has_header is not False and _lacks_a_name_for_row_names(first.cells, below, width):
        first, has_header = first._replace(cells=["", *first.cells]), True
    if has_header is None:
        has_header = _is_header(first, below, options, schema)
    if not has_header:  # Then a sparse or short first row may be data, which must not be lost.
        start = next((i for i in range(start) if not _is_plain_title(sample[i].cells, width)), start)
    notes = [f"Skipped line {row.line} as a title: {' '.join(row.cells).strip()[:60]!r}." for row in sample[:start]]

    names, count = _header(first.cells, below, wanted) if has_header else ([], 0)
    if count > 1:
        notes.append(f"The header has {count} rows, and names the columns {listed(names)}.")
    cells, lines = stack(itertools.chain(sample[start + count :], rows), width, notes)
    if not lines:
        raise DataError("the file has a header but no data rows")
    used, header = (cells != "").any(axis=0), None
    if has_header:
        if not used[len(names) :].any():  # Only the data rows end in a separator.
            names = names + [""] * (width - len(names))
        header = _cells_of(TextRow(first.line, [names[0].removeprefix("# "), *names[1:]]), width)
        used |= [bool(name) for name in header]
        header = list(itertools.compress(header, used))
    elif schema and width <= len(schema.columns):
        used[:] = True
    else:  # Empty margins go, while inner columns keep their positions.
        used[used.argmax() : width - used[::-1].argmax()] = True
    notes += [f"Line {lines[0]} is read as data; give --header if it holds column names."] * (not has_header)
    return header, used, cells, lines, notes


def _has_repeats(cells: list[str]) -> bool:
    return len(set(names := list(filter(None, cells)))) < len(names)


def _header(first: list[str], below: list[list[str]], wanted: set[str]) -> tuple[list[str], int]:
    """The names, and how many rows hold them. pandas writes a row for each level, and one for the index's names."""
    has_values = [any(map(_is_value, cells)) for cells in zip(*below[-_LAST_ROWS:], strict=False)]
    is_grouped = _has_repeats(first) or any(name and not last for last, name in itertools.pairwise(first[1:]))

    def is_level(row: list[str]) -> bool:
        """Whether a row continues the header. The test is strict, so that a data row with words does not pass."""
        is_one_name = len(row) > 2 and set(row[1:]) == {row[1]} != {row[0]} and (has_values[0] or not row[0])
        is_likely = _has_repeats(first) or is_one_name or first[0] == row[0] == ""
        return is_likely and all(map(_is_name, filter(None, row))) and any(itertools.compress(row, has_values))

    rows = below[:-1][:_MOST_LEVELS]
    rows = list(
        itertools.takewhile(lambda row: len(row) == len(first) and row != first and not _is_value(row[0]), rows)
    )
    levels, index = [first, *itertools.takewhile(is_level, rows)], list[str]()
    for count, row in enumerate(rows[1:] * bool(rows and (is_grouped or has_values[0])), 1):
        if not any(row[len(names := list(filter(None, row))) :]) and any(has_values[len(names) :]):
            levels, index = [first, *rows[:count]], names * all(map(_is_name, names))
    if len(levels) == 1 or (not index and not all(map(is_level, levels[1:]))):
        return first, 1
    is_numbered = [row[0] for row in below[len(levels) - 1 :][:2]] == ["0", "1"]
    start = len(index) or int(is_numbered) or next(at for at, cell in enumerate(first) if cell)
    levels = [level[start : 1 + max(at for each in levels for at, cell in enumerate(each) if cell)] for level in levels]
    merged = [[*itertools.accumulate(level, lambda last, cell: str(cell or last))] for level in levels[:-1]]
    return (index or [""] * start) + joined_names([*merged, levels[-1]], wanted), len(levels) + bool(index)


def stack(rows: Iterator[TextRow], width: int, notes: list[str]) -> tuple[np.ndarray, list[int]]:
    """The rows as an array of text, and their lines."""
    blocks, lines, blank = list[np.ndarray]([np.empty((0, width), TEXT)]), list[int](), 0
    while chunk := list(itertools.islice(rows, _BATCH_CELLS // width + 1)):
        blocks.append(np.array([row[1] if len(row[1]) == width else _cells_of(row, width) for row in chunk], TEXT))
        inner = chunk if lines else chunk[1:]  # Blank rows above the first one are not among the data.
        blank += sum(row.blank_rows_above for row in inner)
        lines += [row.line for row in chunk]
    notes += [f"Skipped {blank} blank row(s)."] * (blank > 0)
    return np.concatenate(blocks), lines


def filled_rows(rows: Iterable[tuple[int, list[str]]]) -> Iterator[TextRow]:
    blank = 0
    for line, cells in rows:
        if is_filled := any(cells):
            yield TextRow(line, cells, blank)
        blank = 0 if is_filled else blank + 1


def split_lines(lines: Iterable[str], separator: str, first_line: int = 1) -> Iterator[tuple[int, list[str]]]:
    """Each row's first line and its cells. pandas would pad short rows silently and lose the line numbers."""
    if separator == " ":
        lines = (line.replace("\t", " ").strip() for line in lines)
    else:  # Aligned columns have spaces after a closing quote, which the csv module refuses.
        padding = re.compile(rf'(?<!")((?:"")*") +(?={re.escape(separator)}|$)')
        lines = (padding.sub(r"\1", line) if '" ' in line else line for line in lines)
    reader = csv.reader((line + "\n" for line in lines), delimiter=separator, skipinitialspace=True, strict=True)
    line = first_line
    try:
        for row in reader:
            yield line, [cell.strip() for cell in row]
            line = first_line + reader.line_num
    except csv.Error as error:
        if "field limit" in str(error):
            cause = f"a cell has more than {csv.field_size_limit():,} characters, or a quote is never closed"
            raise DataError(f"line {line}: {cause}; a Parquet file or a DataFrame can hold longer cells") from None
        raise DataError(f"line {line}: a quote is misplaced or never closed ({error})") from None


def _usual_width(rows: list[list[str]]) -> tuple[int, int]:
    """Returns the commonest number of cells, and how many rows have it."""
    counts = collections.Counter(map(len, rows))
    if len(rows[-1]) > 1:  # Titles may outnumber the rows of a short table.
        del counts[1]
    return max(counts.items(), key=lambda item: item[::-1])


def find_separator(lines: list[str], schema: Schema | None) -> str:
    """The separator that gives the most rows of one length, among the first lines that are not blank."""
    head = lines[:_SAMPLE_ROWS]
    if schema and name_key(head[0].strip('"')) in {name_key(column.name) for column in schema.columns}:
        return "\t"  # There is one column, whose cells may hold commas or spaces.
    rows: dict[str, list[list[str]]] = {}
    # The order breaks ties, since commas and spaces also occur inside cells.
    for separator in dict.fromkeys("\t;|, " + ((schema and schema.separator) or "")):
        rows[separator] = []
        with contextlib.suppress(DataError):  # The head may end inside quotes, and the rows before that still count.
            rows[separator].extend(row.cells for row in filled_rows(split_lines(head, separator)))
    shapes = {separator: _usual_width(each) if each else (1, 0) for separator, each in rows.items()}
    agreeing = {separator: count for separator, (width, count) in shapes.items() if width > 1}
    if schema and schema.separator in agreeing:
        width, count = shapes[schema.separator]
        if width in (len(schema.columns), len(schema.columns) - 1) and count == max(agreeing.values()):
            return schema.separator
    if "," in head[-1] and all(map(_SPACED_NUMBERS.fullmatch, head[-_LAST_ROWS:])):
        return " "  # The commas are decimal marks.
    by_spaces = agreeing.pop(" ", 0)
    best = max(agreeing, key=agreeing.__getitem__, default=" " if by_spaces else ",")
    if best == "\t" and by_spaces >= agreeing[best] and all(map(_has_run_of_numbers, rows[best][-_LAST_ROWS:])):
        return " "  # Both tabs and spaces separate the cells.
    return best


def _has_run_of_numbers(cells: list[str]) -> bool:
    return any(is_word(cell) and len(parts := cell.split()) > 1 and not any(map(is_word, parts)) for cell in cells)


def _lacks_a_name_for_row_names(cells: list[str], below: list[list[str]], width: int) -> bool:
    """Whether this is a header that is one cell short, as R's `write.table` makes it."""
    is_short = 1 < len(cells) == width - 1 and all(map(is_word, cells)) and any(row[-1] for row in below)
    return is_short and len({row[0] for row in below}) == len(below) and not any(map(is_date, cells))


def _cells_of(row: TextRow, width: int) -> list[str]:
    """Exactly `width` cells. Any further ones must be empty."""
    line, cells, _ = row
    if len(cells) < width or any(cells[width:]):
        raise DataError(
            f"line {line} (starting {cells[0][:40]!r}) has {len(cells)} cell(s) where other rows have "
            f"{width}; correct or delete the row, or give --separator"
        )
    return cells[:width]


def _may_be_title(cells: list[str], width: int) -> bool:
    """Whether a row above a header can be skipped: it is mostly empty, or a comment, or too long."""
    filled = [cell for cell in cells if cell]
    sparse = 2 * len(filled) <= width and is_word(filled[0]) and not (cells[0] == "" and cells[-1])
    return sparse or (len(cells) != width and (cells[0].startswith("#") or len(filled) > width))


def _is_plain_title(cells: list[str], width: int) -> bool:
    """Whether a row can be skipped even in a file without a header, because it cannot be data."""
    if cells[0].startswith("#"):
        return len(cells) != width
    return len(cells) < width and all(map(is_word, cells))


def _is_value(cell: str) -> bool:
    return is_number(cell) or is_date(cell)


def _is_name(cell: str) -> bool:
    return is_word(cell) and not is_date(cell)


def _is_training_header(cells: list[str], schema: Schema) -> bool:
    """Whether a later file's first row holds names: those of training, or else words that are no known category."""
    keys, needed = set(map(name_key, cells)), [column for column in schema.columns if column.kind in NEEDED_KINDS]
    if all(name_key(column.name) in keys for column in needed):
        return True
    known = {name_key(category) for column in needed for category in column.categories if category}
    names = {name_key(column.name) for column in schema.columns if is_word(column.name)}
    if keys & (names - known):
        return True
    if all(column.kind in ("words", "hashed") for column in needed):
        return False  # Any words could be data.
    return any(map(is_word, cells[:-1] or cells)) and not keys & known and not any(map(_is_value, cells))


def _is_header(first: TextRow, body: list[list[str]], options: ReadingOptions, schema: Schema | None) -> bool:
    line, cells, _ = first
    if schema:
        return _is_training_header(cells, schema)
    if set(filter(is_word, wanted_names(options, None))) & set(map(name_key, cells)):
        return True

    # A word above numbers or dates suggests a header. A number, a date or a word that recurs below suggests data.
    body = [row for row in body if row != cells]
    columns = list(zip(cells, zip(*(row for row in body if len(row) >= len(cells)), strict=False), strict=False))
    above_numbers = [
        cell for cell, below in columns if _is_name(cell) and sum(map(_is_value, below)) > sum(map(_is_name, below))
    ]
    numbers = [cell for cell in cells if _is_value(cell)]
    repeated = sum(is_word(cell) and cell in below for cell, below in columns)
    if above_numbers:
        if not numbers and repeated <= len(above_numbers):
            return True
    elif numbers:
        if len(numbers) < _LEAST_POSITIONS or numbers != [str(position) for position in range(len(numbers))]:
            return False
    elif repeated:
        return False
    elif not columns or any(2 * len(set(map(spelling_key, below))) <= len(below) for _, below in columns):
        return True
    raise DataError(
        f"line {line} could be column names or data (see {(above_numbers or cells)[0][:40]!r}); "
        "say which with --header, or correct the line"
    )
