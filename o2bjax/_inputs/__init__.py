"""Checks on what a user passes."""

from o2bjax._inputs._arrays import (
    as_point,
    checked_arrays,
    checked_rows,
    host_array,
    host_arrays,
    key_parts,
    require_seed,
    require_shaped_like,
    require_start,
    shapes,
)
from o2bjax._inputs._digits import ColumnRanges, require_digits_of_rows

__all__ = [
    "ColumnRanges",
    "as_point",
    "checked_arrays",
    "checked_rows",
    "host_array",
    "host_arrays",
    "key_parts",
    "require_digits_of_rows",
    "require_seed",
    "require_shaped_like",
    "require_start",
    "shapes",
]
