"""Users' text in messages and in CSV files."""

import csv
import difflib
import io
from collections.abc import Iterable
from typing import Any


def as_text(cell: str) -> str:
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
        [as_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows
    )
    return file.getvalue().encode()


def folded(name: str) -> str:
    """What is left of a name without its letter case and the marks between its words."""
    return "".join(filter(str.isalnum, name)).casefold()


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest of `choices`, or all of them."""
    by_fold = {folded(choice): choice for choice in choices}
    if near := difflib.get_close_matches(folded(word), by_fold, n=1):
        return f"Did you mean {by_fold[near[0]]!r}?"
    return f"Choose from {', '.join(by_fold.values())}." if by_fold else "It takes none."
