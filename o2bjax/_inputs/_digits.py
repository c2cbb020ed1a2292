"""Finds float64 numbers that differ only in the digits which float32 drops, as Unix times within a minute do."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

_MOST_LOST = 0.01  # Rounding may move a number by this share of its column's range, which leaves two digits.
_FLOAT64_NOISE = 1e-13  # A range below this share of the numbers is the rounding of a constant, and no information.
_FEWEST_NUMBERS = 3  # Among a million columns, some will have two numbers that are close by chance.
_PLAIN_LOSS = 0.01  # Only numbers above 260,000 are rounded by this much, and those are not close by chance.
# The rows at these relative positions are checked first, and the rest are read only if a column fails on them.
# Multiples of the golden ratio spread evenly, and do not alias with any period in the rows.
_PLACES = np.arange(16) * (5**0.5 - 1) / 2 % 1
_BLOCK_ENTRIES = 1 << 20  # A full scan reads this many numbers at a time, which bounds its memory.


class ColumnRanges:
    """The range of each column in the rows so far, beside the most that narrowing to `dtype` has moved an entry.

    Placeholders, such as 0, −999 or NaN for a missing time, would make a range look wide. So only numbers that may
    have lost digits count, and a column is judged if most of its rows have one.
    """

    def __init__(self, name: str, shape: tuple[int, ...], dtype: Any, fewest: float = _FEWEST_NUMBERS) -> None:
        self._name, self._shape, self._dtype, self._fewest = name, shape, np.dtype(dtype), fewest
        # These are the columns that may yet turn out to lose their digits.
        self._columns, self._rows = np.arange(math.prod(shape) if self._dtype == np.float32 else 0), 0
        # For each of them: minus its least number, its greatest, the most that one moved, and how many there are.
        self._totals = np.repeat([[-np.inf], [-np.inf], [0], [0]], len(self._columns), axis=1)

    def add(self, rows: np.ndarray, release: Callable[[np.ndarray], None] = lambda part: None) -> None:
        """Takes in more rows. `release` gets each part of them that has been read."""
        if not len(self._columns) or not len(rows) or np.can_cast(rows.dtype, self._dtype):
            return
        sample = rows if len(rows) <= len(_PLACES) else rows[(_PLACES * len(rows)).astype(int)]
        # Two rows are enough to rule out most columns, which saves time on a wide table.
        for group in (sample,) if self._rows else (sample[:2], sample[2:]):
            self._include(group)
        release(rows)
        if sample is rows:
            return
        size = max(_BLOCK_ENTRIES // rows[0].size, 1)
        for first in range(0, len(rows), size):
            if not self._lost().any():
                return
            self._include(part := rows[first : first + size])
            release(part)

    def _include(self, rows: np.ndarray) -> None:
        self._rows += len(rows)
        wide = np.asarray(rows).reshape(len(rows), math.prod(self._shape))[:, self._columns].astype(np.float64)
        with np.errstate(over="ignore", invalid="ignore"):
            moved, size = np.abs(wide.astype(np.float32) - wide), np.abs(wide)
        # Float32 holds every whole number up to 2²⁴, so a larger one is exact only by luck.
        counts = (moved > 0) | (size > 2**24)
        if not counts.any():
            return
        counts &= (size > np.finfo(np.float32).tiny) & np.isfinite(moved)
        totals = self._totals
        totals[:3] = np.maximum(totals[:3], [np.where(counts, each, -np.inf).max(0) for each in (-wide, wide, moved)])
        totals[3] += counts.sum(axis=0)
        # A range only grows, so a column that is already wide compared with its rounding is dropped from the check.
        is_wide = (totals[0] + totals[1]) * _MOST_LOST > np.finfo(np.float32).eps * np.abs(totals[:2]).max(axis=0)
        self._columns, self._totals = self._columns[~is_wide], totals[:, ~is_wide]

    def _lost(self) -> np.ndarray:
        minus_low, high, moved, count = self._totals
        width = high + minus_low
        is_blurred = (moved > _MOST_LOST * width) & (width > _FLOAT64_NOISE * np.abs(high))
        return is_blurred & (2 * count > self._rows) & ((count >= self._fewest) | (moved > _PLAIN_LOSS))

    def require_digits(self) -> None:
        for place in np.flatnonzero(self._lost())[:1]:
            minus_low, high, moved = self._totals[:3, place].tolist()
            column = ", ".join(map(str, np.unravel_index(self._columns[place], self._shape))) if self._shape else ""
            raise ValueError(
                f"{f'column {column} of ' * bool(column)}{self._name} runs from {-minus_low!r} to {high!r}, and "
                f"float32, to which JAX narrows it, moves those numbers by up to {moved:.2g}. Subtract an offset "
                f"such as {-minus_low!r} beforehand, or enable jax_enable_x64."
            )


def require_digits_of_rows(
    name: str, rows: np.ndarray, release: Callable[[np.ndarray], None] = lambda part: None
) -> None:
    """Refuses a table with a column whose rows JAX could hardly tell apart."""
    if len(rows) == 1:
        return require_digits_of_point(name, rows)
    ranges = ColumnRanges(name, rows.shape[1:], jax.dtypes.canonicalize_dtype(rows.dtype))
    ranges.add(rows, release)
    return ranges.require_digits()


def require_digits_of_point(name: str, point: np.ndarray) -> None:
    """Refuses an array whose entries JAX could hardly tell apart, if they are far from 0.

    Entries near 0 may well be equal but for another solver's tolerance, as in a start of `1/3 ± 1e-9`.
    """
    if point.dtype == np.float64 and point.size > 1:
        ranges = ColumnRanges(name, (), jax.dtypes.canonicalize_dtype(point.dtype), fewest=math.inf)
        ranges.add(point.ravel())
        ranges.require_digits()
