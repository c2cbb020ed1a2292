"""Rows that stay on the host, in memory or in a file, and go to the device a chunk at a time."""

import functools
from collections.abc import Iterator

import jax
import numpy as np

from o2bjax._settings import PyTree
from o2bjax.driver.readers import release_pages
from o2bjax.solver.problem._table import Table, chunk_rows, padded_rows, row_bytes

_WINDOW_BYTES = 1 << 25  # The stages and the metric get this much of the table, so memory does not grow with it.
_RESIDENT_BYTES = 1 << 24  # While scattered rows are read from a file, at most this much of it is in memory.


class HostRows:
    """A table that is never copied whole."""

    def __init__(self, arrays: PyTree, count: int, weights: np.ndarray | None) -> None:
        self.count, self._arrays, self._weights = count, arrays, weights
        self._total = count if weights is None else weights.sum()

    @property
    def blank_row(self) -> PyTree:
        return Table(self._arrays, None).blank_row

    def _table(self, arrays: PyTree, weights: np.ndarray) -> Table:
        return Table(arrays, weights, None, self._weights is not None)

    def chunks(self, blocks: int) -> Iterator[Table]:
        size = chunk_rows(self.count, blocks, row_bytes(self._arrays))
        for first in range(0, self.count, size):
            rows, weights = slice(first, first + size), np.zeros(size)
            weights[: self.count - first] = (1 if self._weights is None else self._weights[rows]) / self._total
            yield self._table(jax.tree.map(functools.partial(_chunk, rows, size), self._arrays), weights)

    def window(self) -> Table:
        """Random rows that stand for the table. They are distinct, and have the weights that they have in it."""
        count = self.count if self._weights is None else np.count_nonzero(self._weights)
        size = min(max(_WINDOW_BYTES // row_bytes(self._arrays), 1), count)
        edges = np.arange(size + 1) * count // size
        rows = np.random.default_rng(0).integers(edges[:-1], edges[1:])
        rows = rows if self._weights is None else np.flatnonzero(self._weights)[rows]
        weights = np.ones(size) if self._weights is None else self._weights[rows]
        return self._table(jax.tree.map(functools.partial(_picked, rows), self._arrays), weights / self._total)


def _chunk(rows: slice, size: int, leaf: np.ndarray) -> np.ndarray:
    copy = padded_rows(leaf[rows], size)
    release_pages(leaf[rows])
    return copy


def _picked(rows: np.ndarray, leaf: np.ndarray) -> np.ndarray:
    """The given rows of `leaf`. They must be sorted, so that a file is read from start to end."""
    copies = []
    for group in np.split(rows, np.flatnonzero(np.diff(rows * abs(leaf.strides[0]) // _RESIDENT_BYTES)) + 1):
        copies.append(np.asarray(leaf[group]))
        release_pages(leaf[group[0] : group[-1] + 1])
    return np.concatenate(copies)
