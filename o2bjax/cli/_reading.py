"""The flags of the subcommands that read a data file."""

import dataclasses
from typing import Annotated, Any, Literal

import tyro

_Column = Annotated[str | None, tyro.conf.arg(metavar="COLUMN")]
# Each use of such a flag names one or more columns, and it may be repeated.
Columns = Annotated[tyro.conf.UseAppendAction[tuple[tuple[str, ...], ...]], tyro.conf.arg(metavar="COLUMN ...")]


def named(columns: Columns) -> tuple[str, ...]:
    return sum(columns, ())


class _Flags:
    def options(self) -> dict[str, Any]:
        """The flags that were given, as keyword arguments of `o2bjax.datasets.read`."""
        given = {name: value for name, value in vars(self).items() if value not in (None, ())}
        return {name: named(value) if isinstance(value, tuple) else value for name, value in given.items()}


@dataclasses.dataclass(frozen=True)
class Reading(_Flags):
    """How to read a table, where that cannot be inferred."""

    label: _Column = None
    """The label column's name, or its position from 0. By default, the last column."""
    header: tyro.conf.DisallowNone[bool | None] = None
    """Whether the first row holds column names."""
    decimal: Annotated[str | None, tyro.conf.arg(metavar="MARK")] = None
    """The decimal mark: a point or a comma."""
    separator: Annotated[str | None, tyro.conf.arg(metavar="CHARACTER")] = None
    """What separates the cells: one character, tab or space."""
    categorical: Columns = ()
    """Columns to read as categories whatever they hold."""
    encoding: Annotated[str | None, tyro.conf.arg(metavar="NAME")] = None
    """The file's encoding, such as cp1252 or utf-16. By default UTF-8, or that of the model's training file."""
    dates: tyro.conf.DisallowNone[Literal["dmy", "mdy", "ymd", "text"] | None] = None
    """The order of day, month and year where no row shows it; or text, to read no column as dates."""


@dataclasses.dataclass(frozen=True)
class Roles(_Flags):
    """What the columns of a training table are for."""

    drop: Columns = ()
    """Columns to leave out."""
    text: Columns = ()
    """Columns of free text, whose words are hashed."""
    numeric: Columns = ()
    """Columns to read as numbers, even if they look like identifiers."""
    exact_text: tyro.conf.FlagCreatePairsOff[bool] = False
    """Keep categories and labels apart that differ only in letter case or in how accents are coded."""

    def options(self) -> dict[str, Any]:
        return {name: value for name, value in super().options().items() if value}


ReadingFlags = Annotated[Reading, tyro.conf.arg(name="")]
RoleFlags = Annotated[Roles, tyro.conf.arg(name="")]
"""These annotations give a subcommand the flags without a prefix."""

INFERRED, NO_ROLES = Reading(), Roles()
