"""A stream from memory-mapped arrays, whose pages are given back once they have been read."""

import mmap
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import Array
from numpy.lib.array_utils import byte_bounds

from o2bjax._inputs import host_array, require_digits_of_rows
from o2bjax._settings import PyTree
from o2bjax.driver._fingerprint import digest
from o2bjax.driver.readers._window import WINDOW_BYTES, Columns, RowDigest, WindowReader
from o2bjax.engine.data import Rows, Sampling, count_rows

_SAMPLED_ROWS = 256  # A checkpoint before version 4 recognises the file by this many rows.
_MARGIN_BYTES = 1 << 21  # A page fault also maps its neighbours, up to this many bytes away.


def has_memmap(data: Any) -> bool:
    return any(_mapping(leaf) is not None for leaf in jax.tree.leaves(data))


def _mapping(leaf: Any) -> mmap.mmap | None:
    """The mapped file behind `leaf`, if there is one. A copy of an `np.memmap` has that type too, but no file."""
    owner: Any = leaf if isinstance(leaf, np.memmap) else None
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return owner if isinstance(owner, mmap.mmap) else None


def release_pages(part: np.ndarray) -> None:
    """Takes the pages under `part` out of the process's resident memory. They stay in the system's cache."""
    mapping = _mapping(part)
    # A copy-on-write map may hold edits that exist nowhere else.
    if mapping is None or part.mode == "c" or not hasattr(mmap, "MADV_DONTNEED"):  # type: ignore[attr-defined]
        return
    low, high = (address - np.frombuffer(mapping, np.uint8).ctypes.data for address in byte_bounds(part))
    low = max(low // _MARGIN_BYTES - 1, 0) * _MARGIN_BYTES
    mapping.madvise(mmap.MADV_DONTNEED, low, high + _MARGIN_BYTES - low)


def _scattered(column: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Copies a few rows that lie far apart, and gives the pages of each back before it reads the next."""
    copies = []
    for row in rows:
        copies.append(np.array(host_array("data", column[row : row + 1])))
        release_pages(column[row : row + 1])
    return np.concatenate(copies)


@jax.jit
def _draw(order: Rows, key: Array, steps: Array) -> Array:
    return order.draw(key, steps).ravel()


class MemmapReader(WindowReader):
    """Reads the rows that `minimize` would see, with any sampling."""

    def __init__(self, data: PyTree, batch_size: int, sampling: Sampling) -> None:
        count = count_rows(data)
        if sampling != "sequential" and count > np.iinfo(np.int32).max:
            raise ValueError(f'sampling="{sampling}" draws from fewer than 2³¹ rows, not {count:,}; use "sequential"')
        data = jax.tree.map(np.asanyarray, data)
        for path, column in jax.tree.leaves_with_path(data):
            require_digits_of_rows("data" + jax.tree_util.keystr(path), column, release_pages)
        order = Rows(batch_size, None, count, sampling)
        super().__init__(data, order, jax.tree.map(lambda column: _scattered(column, order.probe_rows()), data))
        self.columns: Columns = jax.tree.leaves(data)
        row_bytes = sum(max(abs(column.strides[0]), column[:1].nbytes) for column in self.columns)
        # The pages of at most this many rows are resident at once.
        self.span = max(WINDOW_BYTES // max(row_bytes, 1), 1)

    def _batches(self, key: Array, step: int) -> tuple[int, Iterator[Columns]]:
        return step, self._in_order(step) if self.order.sampling == "sequential" else self._drawn(key, step)

    def _in_order(self, step: int) -> Iterator[Columns]:
        row = step * self.batch_size % self.order.count
        while True:
            batch = [column[row : row + self.span] for column in self.columns]
            yield batch
            for part in batch:
                release_pages(part)
            row = (row + len(batch[0])) % self.order.count

    def _drawn(self, key: Array, step: int) -> Iterator[Columns]:
        for first in range(step, self.end, self.window_steps):
            rows = np.asarray(_draw(self.order, key, np.arange(first, first + self.window_steps)))
            yield self._gather(rows[: (self.end - first) * self.batch_size])

    def _gather(self, rows: np.ndarray) -> Columns:
        """Copies `rows` out of the file, visiting it from front to back and releasing each span once it is read."""
        batch = [np.empty((len(rows), *shape), dtype) for shape, dtype in self.row_types]
        places = np.argsort(rows)
        for group in np.split(places, np.flatnonzero(np.diff(rows[places] // self.span)) + 1):
            chosen = rows[group]
            for gathered, column in zip(batch, self.columns, strict=True):
                gathered[group] = host_array("data", column[chosen])
                release_pages(column[chosen[0] : chosen[-1] + 1])
        return batch

    def digest(self) -> str:
        rows = np.arange(_SAMPLED_ROWS) * (self.order.count - 1) // (_SAMPLED_ROWS - 1)
        sample = [digest(self._gather(np.array([row]))) for row in np.unique(rows)]
        whole = RowDigest(self.row_types)
        for row in range(0, self.order.count, self.span):
            whole.add(batch := [column[row : row + self.span] for column in self.columns])
            for part in batch:
                release_pages(part)
        return f"{digest((self.order.count, sample))} {whole.read()}"
