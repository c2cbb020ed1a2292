"""Detects the rows of totals or averages that a spreadsheet adds below the data."""

import re

import numpy as np

from o2bjax.datasets._cells import RawTable
from o2bjax.datasets._schema import Doubt, Schema

_TOTAL = re.compile(r"(grand |sub-? ?)?totals?:?|sum:?", re.IGNORECASE)
# These could be data ("Total Recall"), so they count only where the numbers agree.
_SUMMARY = re.compile(r"totals? .*|(average|mean|avg):?", re.IGNORECASE)
_MAX_SUMMARY_ROWS = 3  # Only this many closing rows can be left out, such as a total, a subtotal and a mean.
_MARKED_TOLERANCE = 5e-3  # The relative tolerance for a row labelled as a total, since spreadsheets round.
_UNMARKED_TOLERANCE = 1e-3  # A row with no such label must match the sums more closely.
_LEAST_SUMMED = 3  # A cell is too often the sum of fewer others by chance.


def count_data_rows(table: RawTable, values: list[np.ndarray], schema: Schema | None) -> int:
    """Returns the number of rows above the closing totals, and adds a note if a kept row looks like a total."""
    known = {category for column in schema.columns for category in column.categories} if schema else set()
    first = table.columns[0]
    end = count = len(first.places)
    for row in range(count - 1, max(count - 1 - _MAX_SUMMARY_ROWS, 1), -1):
        filled = [(cells, cell) for cells in table.columns if (cell := cells.cell(row))]
        marked = any(
            (_TOTAL.fullmatch(cell) or _SUMMARY.fullmatch(cell))
            and cell not in known
            and cell not in cells.take(slice(row)).distinct
            for cells, cell in filled
        )
        if not marked:
            break
        if _TOTAL.fullmatch(filled[0][1]) or _summarises(values, row):
            end = row

    sums = _rows_of_sums([column[:end] for column in values], end)
    if schema is None and sums[-1]:
        end -= 1
    table.notes.extend(Doubt(f"Left out {first.place(row)}, a totals row.") for row in range(end, count))
    suspects = sums[:end]
    if first.numbers is None:
        suspects |= first.take(slice(end)).where(lambda cell: cell not in known and _TOTAL.fullmatch(cell))
    if suspects.any():
        table.notes.append(
            f"{suspects.sum()} row(s) look like totals but are kept, first at {first.place(int(suspects.argmax()))}; "
            "delete them if they are not data."
        )
    return end


def _summarises(values: list[np.ndarray], row: int) -> bool:
    """Whether most of the row's numbers are the sum or the mean of the cells above."""
    matches = []
    for column in values:
        above = column[:row][np.isfinite(column[:row])]
        if len(above) and np.isfinite(column[row]):
            matches.append(np.isclose(column[row], [above.sum(), above.mean()], rtol=_MARKED_TOLERANCE).any())
    return bool(2 * sum(matches) > len(matches))


def _rows_of_sums(values: list[np.ndarray], count: int) -> np.ndarray:
    """Marks rows in which two or more numbers, and at least half, are the sum of all the other rows."""
    matches, numbers = np.zeros(count, int), np.zeros(count, int)
    for column in values:
        finite = np.isfinite(column)
        if np.count_nonzero(column[finite]) > _LEAST_SUMMED:
            numbers += finite
            is_sum = (column != 0) & np.isclose(2 * column, column[finite].sum(), rtol=_UNMARKED_TOLERANCE, atol=0)
            # Where terms cancel, as in a column of ±1, many rows equal the sum of the others. None of them is a total.
            if np.count_nonzero(is_sum) == 1:
                matches += is_sum
    return (matches >= 2) & (2 * matches >= numbers)
