"""What the reader returns, and what a model remembers of its training file."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy as np
from scipy import sparse

MAX_FEATURES = 2**24
"""The largest LIBSVM index, and the most features that a table may have after encoding."""

_VERSION = 1


class DataError(ValueError):
    """A file is damaged or ambiguous. The message names the file, the cause and the place."""


@dataclasses.dataclass(frozen=True)
class Column:
    """One column of a training table.

    Attributes:
        name: Its header cell, or `column_0`, `column_1`, ... where there is none.
        kind: What the column holds.
        fill: What replaces a missing number.
        categories: The values of a text column, one feature each. `""` stands for a missing cell.
    """

    name: str
    kind: Literal["number", "text", "label", "unused"]
    fill: float = 0.0
    categories: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Schema:
    """What a training file settled, so that later files give the same features.

    Attributes:
        format: The kind of file.
        width: The number of features after encoding.
        columns: A table's columns in file order, with the label among them.
        header: Whether the table had a header.
        separator: The table's separator.
        decimal: The table's decimal mark, if it showed one.
        index_base: The LIBSVM index of the first feature.
        text_labels: Whether the labels are text.
        spellings: Numeric labels with their spelling in the file, if there are at most 1,000.
    """

    format: Literal["table", "libsvm"]
    width: int
    columns: tuple[Column, ...] = ()
    header: bool = False
    separator: str | None = None
    decimal: str | None = None
    index_base: int = 0
    text_labels: bool = False
    spellings: tuple[tuple[float, str], ...] = ()

    @property
    def label(self) -> str | None:
        """The name of the table's label column."""
        return next((column.name for column in self.columns if column.kind == "label"), None)

    @property
    def feature_names(self) -> list[str]:
        """A name for each column of `X`: `age`, `colour=red`, or a LIBSVM index."""
        if self.format == "libsvm":
            return [str(index + self.index_base) for index in range(self.width)]
        names = []
        for column in self.columns:
            if column.kind == "number":
                names.append(column.name)
            names += [f"{column.name}={category or '(missing)'}" for category in column.categories]
        return names

    def spell(self, labels: Iterable[Any]) -> list[str]:
        """Returns predicted classes as the training file spelt them, such as `+1` or `2.50`."""
        spellings = dict(self.spellings)
        return [spellings.get(label, str(label)) for label in labels]

    def to_dict(self) -> dict[str, Any]:
        """Returns a versioned form that `json.dumps` accepts."""
        return {"version": _VERSION, **dataclasses.asdict(self)}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Schema":
        """Inverts `to_dict`. Raises `DataError` for a damaged schema or an unknown version."""
        try:
            fields = dict(stored)
            if (version := fields.pop("version")) != _VERSION:
                raise ValueError(f"it has version {version}, and this o2bjax reads version {_VERSION}")
            fields["columns"] = tuple(
                Column(**{**column, "categories": tuple(column["categories"])}) for column in fields["columns"]
            )
            fields["spellings"] = tuple((value, text) for value, text in fields["spellings"])
            return cls(**fields)
        except (KeyError, TypeError, ValueError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise DataError(f"the stored schema cannot be read: {cause}") from None


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """The rows of a file, in the file's order.

    Attributes:
        X: Finite float64 features of shape `(rows, schema.width)`. A CSR matrix with int32 indices
            for LIBSVM files and for tables whose one-hot form is large, otherwise an array.
        y: Labels of shape `(rows,)` as integers, floats or strings; `None` if there are none.
        schema: Pass it to `read` to get the same features from another file.
        notes: Sentences for the user on everything that the reader decided or left out.
    """

    X: np.ndarray | sparse.csr_matrix
    y: np.ndarray | None
    schema: Schema
    notes: tuple[str, ...]
