"""The rows of a problem, read a chunk at a time from wherever they are."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from o2bjax._inputs import checked_arrays
from o2bjax._settings import PyTree
from o2bjax.driver.readers import has_memmap, release_pages
from o2bjax.engine.data import ShardedData, as_sharded, count_rows, local_rows
from o2bjax.engine.loop import gather

_KEPT_BYTES = 1 << 26  # The chunks of a table up to this size are copied to the device once, and not in every pass.
_RESIDENT_BYTES = 1 << 24  # While scattered rows are read from a file, at most this much of it is in memory.


class RowTable:
    """Arrays in memory, on devices or in files. A large table is never copied whole.

    Attributes:
        count: The number of rows, in all processes. A deterministic objective counts as one row.
        row_bytes: The size of a row, as float64.
        blank_row: A row of zeros, on which a loss can be traced.
    """

    def __init__(self, data: Any) -> None:
        if isinstance(data, ShardedData):
            self.count = sum(data.layout.counts)
        else:
            self.count = 1 if data is None else count_rows(data)
            checked = checked_arrays("data", data)
            data = jax.tree.map(lambda leaf, array: leaf if has_memmap(leaf) else array, data, checked)
            if all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(data)):
                data = as_sharded(data, self.count) or data
        shards = local_rows(data) if isinstance(data, ShardedData) else [(data, self.count)]
        self._shards = [(arrays, count) for arrays, count in shards if count]
        self._is_shared = isinstance(data, ShardedData) and jax.process_count() > 1
        if self.total(np.array(not self._shards, int)) > 0:
            raise ValueError("every process must hold at least one row of data")
        self.row_bytes = max(sum(8 * math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(self._shards[0][0])), 8)
        self.blank_row = jax.tree.map(lambda leaf: np.zeros(leaf.shape[1:], leaf.dtype), self._shards[0][0])
        self._kept: dict[int, list[tuple[PyTree, int]]] = {}

    def total(self, own: np.ndarray) -> np.ndarray:
        """The sum of an array over the processes that share the table."""
        return np.sum(gather(own[None]), axis=0) if self._is_shared else own

    def first_process(self, tree: PyTree) -> PyTree:
        """The first process's `tree`. Processes sample different rows, and must still take the same path."""
        return jax.tree.map(lambda own: gather(np.asarray(own)[None])[0], tree) if self._is_shared else tree

    def chunks(self, size: int) -> Iterator[tuple[PyTree, int]]:
        """This process's rows, `size` at a time, each with how many are real. A short chunk repeats its last row."""
        if self.count * self.row_bytes > _KEPT_BYTES:
            return self._read(size)
        if size not in self._kept:
            self._kept[size] = [(jax.device_put(chunk), real) for chunk, real in self._read(size)]
        return iter(self._kept[size])

    def _read(self, size: int) -> Iterator[tuple[PyTree, int]]:
        # The shards take turns, so that their devices work at the same time.
        for first in range(0, max(count for _, count in self._shards), size):
            for arrays, count in self._shards:
                if first < count:
                    real = min(size, count - first)
                    yield jax.tree.map(functools.partial(_chunk, first, real, size), arrays), real

    def sample(self, size: int, generator: np.random.Generator) -> PyTree:
        """`size` of this process's rows, or all of them if it has no more, as host arrays."""
        bounds = np.cumsum([0, *(count for _, count in self._shards)])
        rows = np.arange(bounds[-1]) if size >= bounds[-1] else np.sort(generator.integers(bounds[-1], size=size))
        parts = [
            jax.tree.map(functools.partial(_picked, own - first), arrays)
            for (arrays, _), first, own in zip(
                self._shards, bounds, np.split(rows, np.searchsorted(rows, bounds[1:-1])), strict=False
            )
            if len(own)
        ]
        return jax.tree.map(lambda *each: each[0] if len(each) == 1 else np.concatenate(each), *parts)

    def where_not_finite(self) -> str | None:
        """The name of a leaf that holds a NaN or an infinity, if there is one."""
        for chunk, _ in self._read(max(min(_RESIDENT_BYTES // self.row_bytes, self.count), 1)):
            for path, leaf in jax.tree.leaves_with_path(chunk):
                if not np.isfinite(leaf).all():
                    return "data" + jax.tree_util.keystr(path)
        return None


@functools.partial(jax.jit, static_argnums=2)
def _device_chunk(first: int, real: int, size: int, leaf: jax.Array) -> jax.Array:
    return leaf[first + jax.numpy.minimum(jax.numpy.arange(size), real - 1)]


def _chunk(first: int, real: int, size: int, leaf: Any) -> Any:
    if isinstance(leaf, jax.Array):
        return _device_chunk(first, real, size, leaf)
    rows = leaf[first : first + real]
    if real == size and not has_memmap(rows):
        return rows
    copy = np.asarray(rows)[np.minimum(np.arange(size), real - 1)]
    release_pages(rows)
    return copy


def _picked(rows: np.ndarray, leaf: Any) -> np.ndarray:
    """The given rows of `leaf`, on the host. They must be sorted, so that a file is read from start to end."""
    if isinstance(leaf, jax.Array):
        on_cpu = all(device.platform == "cpu" for device in leaf.devices())
        return np.asarray(leaf)[rows] if on_cpu else np.asarray(leaf[rows])
    if not has_memmap(leaf):
        return leaf.take(rows, axis=0) if leaf.flags.c_contiguous else leaf[rows]
    copies = []
    for group in np.split(rows, np.flatnonzero(np.diff(rows * abs(leaf.strides[0]) // _RESIDENT_BYTES)) + 1):
        copies.append(np.asarray(leaf[group]))
        release_pages(leaf[group[0] : group[-1] + 1])
    return np.concatenate(copies)
