"""Writes CSV files whose text a spreadsheet will not run as a formula."""

import csv
import re
import types
from collections.abc import Iterable
from typing import Any

_SIGNED_NUMBER = re.compile(r" *[+-](\d+(\.\d*)?|\.\d+)(e[+-]?\d+)? *", re.ASCII | re.IGNORECASE)


def escape_formula(cell: str) -> str:
    """`cell`, with an apostrophe in front if a spreadsheet would run it as a formula. Numbers such as -1 stay."""
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))
    return "'" + cell if is_formula and not _SIGNED_NUMBER.fullmatch(cell) else cell


def csv_bytes(rows: Iterable[Iterable[Any]]) -> bytes:
    """A UTF-8 CSV file in which formulas are escaped and None is an empty cell."""
    lines: list[str] = []
    # Some releases of Python quote only the characters of the writer's line ending, so it is given both.
    csv.writer(types.SimpleNamespace(write=lines.append), lineterminator="\r\n").writerows(
        [escape_formula(cell) if isinstance(cell, str) else cell for cell in row] for row in rows
    )
    return "".join(line.removesuffix("\r\n") + "\n" for line in lines).encode()
