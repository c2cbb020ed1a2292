"""A table's columns as they were found, before they are given a meaning."""

import dataclasses
import functools
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from o2bjax.datasets._hashing import as_numbers
from o2bjax.datasets._schema import DataError

TEXT = np.dtypes.StringDType()
MISSING = frozenset({"", "?", "na", "n/a", "#n/a", "<na>", "nan", "null"})
NO_NUMBER = MISSING | {"none", "-", "–", "—", "."}  # In a text column these may be real categories.


def name_key(name: str) -> str:
    """The name with letter case and spacing normalised, for comparisons."""
    return " ".join(name.casefold().split())


def spelling_key(text: str) -> str:
    """A key that is equal for all spellings of one value, such as composed and decomposed accents, or 4 and 4.0."""
    key = unicodedata.normalize("NFC", name_key(text))
    return key[:-2] if key.endswith(".0") and key[:-2].lstrip("-").isdecimal() else key


def as_text(value: Any) -> str:
    """A cell of a DataFrame as a file would have it."""
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, bytes):
        return value.decode().strip()
    if pd.isna(value):
        return ""
    return str(value).removesuffix(".0") if isinstance(value, float | np.floating) else str(value)


def _factorise_bytes(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Factorises byte strings as 8-byte integers. Returns each cell's code, and a row at which each code occurs."""
    words = as_numbers(values)
    codes, distinct = pd.factorize(words[0])
    for word in words[1:]:
        codes, distinct = pd.factorize(codes * len(values) + pd.factorize(word)[0])
    rows = np.empty(len(distinct), np.intp)
    rows[codes] = np.arange(len(values))
    return codes, rows


@dataclasses.dataclass(frozen=True, eq=False)
class Cells:
    """One column, with what a message needs to point at a cell.

    Attributes:
        title: What a message calls the column.
        values: The text from a file, its UTF-8 bytes, or a DataFrame's array of any type.
        places: How a message identifies each row: by its line number, or by its entry in a DataFrame's index.
        unit: "line" or "row".
    """

    title: str
    values: Any
    places: np.ndarray
    unit: str = "line"

    @functools.cached_property
    def _factors(self) -> tuple[np.ndarray, list[str]]:
        if isinstance(self.values.dtype, np.dtypes.BytesDType):
            codes, rows = _factorise_bytes(self.values)
            return codes, [cell.decode().strip() for cell in self.values[rows].tolist()]
        try:
            is_text = self.values.dtype.kind == TEXT.kind
            codes, distinct = pd.factorize(self.values.astype(object) if is_text else self.values)
            texts = distinct.tolist() if is_text else list(map(as_text, distinct.tolist()))
        except (TypeError, ValueError, NotImplementedError) as error:
            raise DataError(f"{self.title} holds neither numbers, dates nor text ({error}); use --drop") from None
        return (np.where(codes < 0, len(texts), codes), [*texts, ""]) if (codes < 0).any() else (codes, texts)

    @property
    def codes(self) -> np.ndarray:
        """Each row's position in `distinct`."""
        return self._factors[0]

    @property
    def distinct(self) -> list[str]:
        """The text of each different value."""
        return self._factors[1]

    @property
    def text(self) -> np.ndarray:
        return self.values if self.values.dtype.kind == TEXT.kind else np.array(self.distinct, TEXT)[self.codes]

    @property
    def numbers(self) -> np.ndarray | None:
        """The values in float64, if they came as numbers and not as text."""
        if self.values.dtype.kind not in "iuf":
            return None
        return pd.Series(self.values, copy=False).to_numpy(np.float64, na_value=np.nan)

    def take(self, rows: np.ndarray | slice) -> "Cells":
        return dataclasses.replace(self, values=self.values[rows], places=self.places[rows])

    def where(self, test: Callable[[str], Any]) -> np.ndarray:
        """Marks the rows whose text passes the test."""
        return np.array([bool(test(cell)) for cell in self.distinct], bool)[self.codes]

    def among(self, markers: frozenset[str]) -> np.ndarray:
        return self.where(lambda cell: cell.lower() in markers)

    def cell(self, row: int) -> str:
        return self.take(slice(row, row + 1)).distinct[0]

    def place(self, row: int) -> str:
        return f"{self.unit} {self.places[row]}"

    def fault(self, where: np.ndarray, cause: str) -> DataError:
        """The error that quotes the first marked cell and goes on with `cause`."""
        row = int(np.argmax(where))
        return DataError(f"{self.place(row)}, {self.title}: {self.cell(row)[:60]!r} {cause}")


def usual_spellings(cells: Cells, used: np.ndarray, is_exact: bool, notes: list[str]) -> dict[str, str]:
    """For the text of each used row, the commonest spelling of the same value."""
    counts = np.bincount(cells.codes[used], minlength=len(cells.distinct)).tolist()
    usual: dict[str, str] = {}
    spellings, changed = {}, []
    present = [(text, count) for text, count in zip(cells.distinct, counts, strict=True) if count]
    for text, count in sorted(present, key=lambda each: (-each[1], each[0])):
        spaced = " ".join(text.split())
        spellings[text] = usual.setdefault(spaced if is_exact else spelling_key(text), spaced)
        if spellings[text] != spaced:
            changed.append((text, count))
    if changed:
        notes.append(
            f"In {cells.title}, {sum(count for _, count in changed)} cell(s) get the usual spelling of their value, "
            f"as {changed[0][0][:40]!r} becomes {spellings[changed[0][0]][:40]!r}; --exact-text keeps them apart."
        )
    return spellings


@dataclasses.dataclass
class RawTable:
    """A rectangle of cells from any format.

    Attributes:
        header: The names that the source gives, which may be empty, or None if it gives none.
        names: A name for every column.
        may_end_in_totals: False if every row is known to be data.
        weights: Row weights that the format stores outside any column, as ARFF does.
    """

    header: list[str] | None
    names: list[str]
    columns: list[Cells]
    notes: list[str]
    may_end_in_totals: bool = True
    separator: str | None = None
    weights: np.ndarray | None = None

    @classmethod
    def of(cls, header: list[str] | None, arrays: Sequence[Any], places: Any, unit: str, *rest: Any) -> "RawTable":
        names = [name or f"column_{position}" for position, name in enumerate(header or [""] * len(arrays))]
        places = np.asarray(places)
        columns = [Cells(f"column {name!r}", array, places, unit) for name, array in zip(names, arrays, strict=True)]
        return cls(header, names, columns, *rest)
