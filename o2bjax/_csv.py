"""CSV files in which users' text stays text."""

import csv
import io
from collections.abc import Iterable
from typing import Any


def escape_formula(cell: str) -> str:
    """`cell`, with an apostrophe in front if a spreadsheet would run it as a formula. Numbers such as -1 stay."""
    if not cell.lstrip().startswith(("=", "+", "-", "@")) and not cell.startswith(("\t", "\r")):
        return cell
    try:
        float(cell)
    except ValueError:
        return "'" + cell
    return cell


def csv_bytes(rows: Iterable[Iterable[Any]]) -> bytes:
    """A UTF-8 CSV file in which text stays text and None is an empty cell."""
    file = io.StringIO()
    csv.writer(file, lineterminator="\n").writerows(
        [escape_formula(cell) if isinstance(cell, str) else cell for cell in row] for row in rows
    )
    return file.getvalue().encode()
