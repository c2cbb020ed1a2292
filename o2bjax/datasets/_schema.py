"""What the reader returns, and what a model remembers of its training file."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from scipy import sparse

from o2bjax.datasets._calendar import PARTS
from o2bjax.datasets._hashing import as_numbers, category_hashes, category_places, word_places

MAX_FEATURES = 2**26
"""The largest LIBSVM index, and the most features that a table may have after encoding."""

FEATURE_KINDS = "number", "text", "date", "words", "hashed"
_VERSION = 3
_MOST_LISTED = 12  # A message names this many things and no more.


class DataError(ValueError):
    """A file is damaged or ambiguous. The message names the file, the cause and the place."""


class Doubt(str):
    """A note that the answers may be wrong. `Model.predict` warns of it, and a stream shows it from any chunk."""


def listed(names: Sequence[Any]) -> str:
    return ", ".join(repr(str(name)[:40]) for name in names[:_MOST_LISTED]) + (", ..." * (len(names) > _MOST_LISTED))


@dataclasses.dataclass(frozen=True)
class Column:
    """One column of a training table.

    Attributes:
        name: Its header cell, or `column_0`, `column_1`, ... where there is none.
        kind: What the column holds. `"text"` is a known set of categories, `"hashed"` an open one, and `"words"` is
            free text.
        fill: What replaces a missing number or date.
        categories: The values of a text column, one feature each. `""` stands for a missing cell.
        origin: What is subtracted from a date's seconds since 1970.
        unit: What a date is counted in: `"days"` or `"minutes"`.
        parts: Which of a date's `"hour"`, `"weekday"` and `"month"` get a feature for each value.
        order: The order of day, month and year in the training file, such as `"dmy"`, if it needed one.
        tokens: The commonest words or hashed categories, which name their features.
        zone: The time zone of a date's hour and weekday, or `""` if training showed none. None ignores all zones.
        notation: `"accounting"` if a dash is 0, and `"scaled"` if `5M` is five million.
    """

    name: str
    kind: Literal["number", "text", "date", "words", "hashed", "weight", "offset", "label", "unused"]
    fill: float = 0.0
    categories: tuple[str, ...] = ()
    origin: float = 0.0
    unit: str | None = None
    parts: tuple[str, ...] = ()
    order: str | None = None
    tokens: tuple[str, ...] = ()
    zone: str | None = None
    notation: tuple[str, ...] = ()

    @property
    def is_measured(self) -> bool:
        """Whether its first feature is a quantity with a unit."""
        return self.kind in ("number", "date")

    @property
    def width(self) -> int:
        """How many features it has, outside the hashed block."""
        return self.is_measured + len(self.categories) + sum(len(PARTS[part].levels) for part in self.parts)

    def _feature_names(self) -> list[str]:
        names = [self.name] * self.is_measured + [f"{self.name}={each or '(missing)'}" for each in self.categories]
        return names + [f"{self.name}:{part}={level}" for part in self.parts for level in PARTS[part].levels]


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
        encoding: The encoding that was given for the training file.
        merges_spellings: Whether text that differs only in letter case or in how accents are coded is one value.
        classes: The text labels, if there are at most 1,000.
        hashed: The size of the block of hashed features, which comes last. LIBSVM indices wrap around at it.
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
    encoding: str | None = None
    merges_spellings: bool = False
    classes: tuple[str, ...] = ()
    hashed: int = 0

    @property
    def label(self) -> str | None:
        """The name of the table's label column."""
        return next((column.name for column in self.columns if column.kind == "label"), None)

    @property
    def feature_names(self) -> list[str]:
        """A name for each column of `X`, such as `age`, `colour=red`, `day:weekday=Mon` or a LIBSVM index.

        A hashed feature is named after its commonest token, as in `review:good`, or else after its place: `#123`.
        """
        return self.names_at(range(self.width))

    def names_at(self, positions: Iterable[int]) -> list[str]:
        """Some of the `feature_names`."""
        if self.format == "libsvm":
            return [str(position + self.index_base) for position in positions]
        names = [name for column in self.columns for name in column._feature_names()]
        hashed: dict[int, tuple[int, str]] = {}
        for column in (column for column in self.columns if column.tokens):
            if column.kind == "words":
                mark, places = ":", word_places(column.tokens, column.name, self.hashed)
            else:
                hashes = category_hashes(as_numbers(column.tokens))
                mark, places = "=", category_places(hashes, column.name, self.hashed)
            for rank, (place, token) in enumerate(zip(places.tolist(), column.tokens, strict=True)):
                ranked = rank, f"{column.name}{mark}{token or '(missing)'}"
                hashed[place] = min(hashed.get(place, ranked), ranked)
        in_block = (at - len(names) for at in positions)  # Those before the hashed block are negative.
        return [names[at] if at < 0 else hashed.get(at, (0, f"#{at}"))[1] for at in in_block]

    def spell(self, labels: Iterable[Any]) -> list[str]:
        """Returns predicted classes as the training file spelt them, such as `+1` or `2.50`."""
        spellings = dict(self.spellings)
        return [spellings.get(label, str(label)) for label in labels]

    def to_dict(self) -> dict[str, Any]:
        """Returns a versioned form that `json.dumps` accepts."""
        return {"version": _VERSION, **vars(self), "columns": [dict(vars(column)) for column in self.columns]}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Schema":
        """Inverts `to_dict`. Raises `DataError` for a damaged schema or an unknown version."""
        try:
            fields = dict(stored)
            if (version := fields.pop("version")) not in range(1, _VERSION + 1):
                raise ValueError(f"it has version {version}, and this o2bjax reads up to {_VERSION}")
            fields["columns"] = tuple(Column(**_with_tuples(column)) for column in fields["columns"])
            fields["spellings"] = tuple((value, text) for value, text in fields["spellings"])
            return cls(**_with_tuples(fields))
        except (KeyError, TypeError, ValueError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise DataError(f"the stored schema cannot be read: {cause}") from None


def _with_tuples(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """The rows of a file, in the file's order.

    Attributes:
        X: Finite float64 features of shape `(rows, schema.width)`. A CSR matrix with int32 indices
            for LIBSVM files, for free text and for tables whose one-hot form is large, otherwise an array.
        y: Labels of shape `(rows,)` as integers, floats or strings; `None` if there are none.
        schema: Pass it to `read` to get the same features from another file.
        notes: Sentences for the user on everything that the reader decided or left out.
        weights: The weight column, if there is one.
        offsets: The offset column, if there is one.
        kept: The text of each column that `keep` named.
        unlabelled: How many rows were left out for want of a label.
    """

    X: np.ndarray | sparse.csr_matrix
    y: np.ndarray | None
    schema: Schema
    notes: tuple[str, ...]
    weights: np.ndarray | None = None
    offsets: np.ndarray | None = None
    kept: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    unlabelled: int = 0
