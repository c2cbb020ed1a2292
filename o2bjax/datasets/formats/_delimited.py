"""Delimited text as tables: the whole file, or one chunk after another."""

import collections
import io
import itertools
from collections.abc import Iterator

import numpy as np
import pandas as pd

from o2bjax.datasets._cells import NO_NUMBER, RawTable
from o2bjax.datasets._options import ReadingOptions
from o2bjax.datasets._schema import Schema
from o2bjax.datasets.formats._layout import filled_rows, find_grid, find_separator, split_lines, stack
from o2bjax.datasets.formats._text import Text

_SHORT = np.dtype("S32")  # pandas cuts a longer cell silently, so a column that fills this is read again as strings.
_USUAL_NO_NUMBERS = sorted({spell(marker) for marker in NO_NUMBER for spell in (str.lower, str.upper)} | {"NaN"})


class Delimited:
    """A text file that holds a table. Call `first_table` once, and then `later_tables` for whatever it left."""

    def __init__(self, text: Text, options: ReadingOptions, schema: Schema | None) -> None:
        self._text, self._options, self._schema = text, options, schema
        self._separator = options.separator or find_separator(text.head, schema)
        self._long: set[int] = set()  # The positions of the columns whose cells do not fit `_SHORT`.

    def _table(self, arrays: list[np.ndarray], lines: object, notes: list[str]) -> RawTable:
        arrays = list(itertools.compress(arrays, self._used))
        return RawTable.of(self._header, arrays, lines, "line", notes, not self._text.ahead, self._separator)

    def first_table(self, size: int, is_whole: bool) -> RawTable:
        rows = itertools.starmap(self._rows, itertools.islice(self._text.blocks(size), None if is_whole else 1))
        filled = filled_rows(itertools.chain.from_iterable(rows))
        self._header, self._used, cells, lines, notes = find_grid(filled, self._options, self._schema)
        return self._table(list(cells.T), lines, notes)

    def later_tables(self, schema: Schema, size: int) -> Iterator[RawTable]:
        """Chunks of about `size` characters. Training reads the plain ones with pandas, which is far faster."""
        for block, first in self._text.blocks(size):
            if self._schema is None and self._text.ahead and (arrays := self._plain_columns(block, schema)):
                yield self._table(arrays, first + np.arange(len(arrays[0])), [])
                continue
            cells, lines = stack(filled_rows(self._rows(block, first)), len(self._used), notes := list[str]())
            if lines:
                yield self._table(list(cells.T), lines, notes)

    def _rows(self, block: str, first: int) -> Iterator[tuple[int, list[str]]]:
        """The rows that begin in a block. The last may go on past it, inside quotes."""
        waiting = collections.deque(block.split("\n")[:-1])

        def lines() -> Iterator[str]:
            while waiting or self._text.ahead:
                waiting.extend([] if waiting else next(self._text.blocks(1))[0].split("\n")[:-1])
                yield waiting.popleft()

        for row in split_lines(lines(), self._separator, first):
            yield row
            if not waiting:
                return

    def _plain_columns(self, block: str, schema: Schema) -> list[np.ndarray] | None:
        """The block's columns, if each line is one whole row and each number is plainly written."""
        separator, width, lines = self._separator, len(self._used), block.count("\n")
        if not separator.isascii() or (schema.decimal is None and separator == ";" and "." in block):
            return None
        kinds = ["number", "weight", "offset"] + ["label"] * (not schema.text_labels)
        columns = zip(np.flatnonzero(self._used).tolist(), schema.columns, strict=True)
        numeric = {at for at, column in columns if column.kind in kinds and not column.notation}
        # Short text is read as bytes, which spares a Python string for each cell.
        types = {at: float if at in numeric else object if at in self._long else _SHORT for at in range(width)}
        try:
            frame = pd.read_csv(
                io.BytesIO(block.encode()),
                sep=r"\s+" if separator == " " else separator,
                header=None,
                decimal=schema.decimal or ".",
                dtype=types,
                keep_default_na=False,
                na_values=dict.fromkeys(numeric, _USUAL_NO_NUMBERS),
                skipinitialspace=True,
                low_memory=False,
            )
        except ValueError:
            return None
        if frame.shape != (lines, width):
            return None
        arrays = [column.to_numpy() for _, column in frame.items()]
        if cut := {at for at, array in enumerate(arrays) if array.dtype == _SHORT and _may_be_cut(array)}:
            self._long |= cut
            return self._plain_columns(block, schema)
        # pandas pads a short row with empty cells, so if a last cell is empty the separators must be counted.
        is_empty = np.isnan(arrays[-1]) if width - 1 in numeric else ~arrays[-1].astype(bool)
        if is_empty.any() and ('"' in block or separator == " " or block.count(separator) != lines * (width - 1)):
            return None
        return arrays


def _may_be_cut(cells: np.ndarray) -> bool:
    return bool(np.ascontiguousarray(cells).view(np.uint8)[_SHORT.itemsize - 1 :: _SHORT.itemsize].any())
