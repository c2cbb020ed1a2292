"""What a user says about a file, where that cannot be inferred."""

import dataclasses
from collections.abc import Container, Sequence
from numbers import Integral
from typing import Any, Literal

import numpy as np

from o2bjax.datasets._schema import MAX_FEATURES, DataError, Schema

Choice = str | int
"""A column's name, or its position from 0."""

_SEPARATOR_NAMES = {"comma": ",", "semicolon": ";", "tab": "\t", r"\t": "\t", "pipe": "|", "space": " "}
_MOST_HASH_BITS = MAX_FEATURES.bit_length() - 2  # The hashed block leaves half the features to the other columns.
_DATE_ORDERS = None, "dmy", "mdy", "ymd", "text"
_LISTS = "categorical", "numeric", "text", "drop", "keep"
_ROLES = "categorical", "numeric", "text", "drop", "weight", "offset"


@dataclasses.dataclass
class ReadingOptions:
    """The checked arguments of `read`. Under `streams`, later chunks may bring new categories and indices."""

    label: Choice | None = None
    labelled: bool | Literal["only"] = True
    header: bool | None = None
    decimal: str | None = None
    separator: str | None = None
    categorical: Sequence[Choice] = ()
    numeric: Sequence[Choice] = ()
    text: Sequence[Choice] = ()
    drop: Sequence[Choice] = ()
    weight: Choice | None = None
    offset: Choice | None = None
    keep: Sequence[Choice] = ()
    encoding: str | None = None
    dates: str | None = None
    exact_text: bool = False
    hash_bits: int = 18
    streams: bool = False

    def __post_init__(self) -> None:
        for name in _LISTS:
            given = getattr(self, name)
            is_one = isinstance(given, str | Integral)
            setattr(self, name, (given,) if is_one else () if given is None else tuple(given))
        for role, choice in [*self.roles(), *(("keep", each) for each in self.keep), ("label", self.label)]:
            if not isinstance(choice, str | Integral | None):
                raise TypeError(f"{role} takes the name or the position of a column, not a {type(choice).__name__}")
        if not isinstance(self.header, bool | np.bool_ | None):  # pandas means by header=0 what True means here.
            raise TypeError(f"header takes True or False, for whether the first row holds names, not {self.header!r}")
        if self.decimal not in (None, ".", ","):
            raise DataError(f"--decimal must be '.' or ',', not {self.decimal!r}")
        if self.separator is not None:
            self.separator = _SEPARATOR_NAMES.get(self.separator, self.separator)
            if len(self.separator) != 1 or self.separator in '"\r\n':
                raise DataError(f"--separator must be one character, 'tab' or 'space', not {self.separator!r}")
        if self.label is not None and not self.labelled:
            raise DataError("a label column was named for a file that is read without labels")
        if self.dates not in _DATE_ORDERS:
            raise DataError(f"--dates must be dmy, mdy, ymd or text, not {self.dates!r}")
        if not isinstance(self.hash_bits, Integral) or not 1 <= self.hash_bits <= _MOST_HASH_BITS:
            raise DataError(f"--hash-bits must be from 1 to {_MOST_HASH_BITS}, not {self.hash_bits!r}")
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise DataError(f"--encoding {self.encoding!r} is unknown; try cp1252, latin-1 or utf-16") from None

    def roles(self) -> list[tuple[str, Choice]]:
        """Each role that was given to a column other than the label, with that column."""
        given = {role: getattr(self, role) if role in _LISTS else [getattr(self, role)] for role in _ROLES}
        return [(role, choice) for role, choices in given.items() for choice in choices if choice is not None]

    def with_numbers_as_names(self, names: Container[object]) -> "ReadingOptions":
        """The options for a frame with these column `names`. A whole number among them is a name, not a position."""

        def named(given: Any) -> Any:
            if isinstance(given, tuple):
                return tuple(map(named, given))
            return str(given) if isinstance(given, Integral) and given in names else given

        return dataclasses.replace(self, **{name: named(getattr(self, name)) for name in ("label", "keep", *_ROLES)})


def encoding_of(options: ReadingOptions, schema: Schema | None) -> str:
    return options.encoding or (schema and schema.encoding) or "UTF-8"
