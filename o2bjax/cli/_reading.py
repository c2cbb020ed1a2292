"""The flags of every subcommand that reads a data file."""

import dataclasses
from typing import Annotated, Any

import tyro


@dataclasses.dataclass(frozen=True)
class Reading:
    """How to read a table, where that cannot be inferred."""

    label: Annotated[str | None, tyro.conf.arg(metavar="COLUMN")] = None
    """The label column's name, or its position from 0. By default, the last column."""
    header: tyro.conf.DisallowNone[bool | None] = None
    """Whether the first row holds column names."""
    decimal: Annotated[str | None, tyro.conf.arg(metavar="MARK")] = None
    """The decimal mark: a point or a comma."""
    separator: Annotated[str | None, tyro.conf.arg(metavar="CHARACTER")] = None
    """What separates the cells: one character, tab or space."""
    categorical: Annotated[tuple[str, ...], tyro.conf.arg(metavar="COLUMN ...")] = ()
    """Columns to read as categories whatever they hold."""

    def options(self) -> dict[str, Any]:
        """The flags that were given, as keyword arguments of `o2bjax.datasets.read`."""
        return {name: value for name, value in vars(self).items() if value not in (None, ())}


ReadingFlags = Annotated[Reading, tyro.conf.arg(name="")]
"""The annotation that gives a subcommand these flags, without a prefix."""

INFERRED = Reading()
