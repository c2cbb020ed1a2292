"""Rows that pass through a window of fixed size, so that memory does not grow with the data."""

import abc
import hashlib
import itertools
import math
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from o2bjax._inputs import host_array
from o2bjax._numerics import aligned_zeros
from o2bjax._prefetch import Prefetch
from o2bjax._settings import PyTree, static
from o2bjax.driver._fingerprint import digest
from o2bjax.driver.readers._base import Reader
from o2bjax.engine.data import Regime, Rows, Source

WINDOW_BYTES = 1 << 24  # Two windows of this size bound the memory that a stream takes.
PATIENCE_SECONDS = 0.25  # After this long, a slow stream's window is handed over even if it is not full.

Columns = list[np.ndarray]
"""The leaves of a batch."""


class RowDigest:
    """A digest of rows as the run sees them, which does not depend on how they were cut into batches."""

    def __init__(self, row_types: list[tuple[tuple[int, ...], Any]]) -> None:
        self._totals = [(hashlib.sha256(), dtype) for _, dtype in row_types]

    def add(self, batch: Columns) -> None:
        for (total, dtype), column in zip(self._totals, batch, strict=True):
            total.update(np.ascontiguousarray(host_array("data", column), dtype).reshape(-1).view(np.uint8))

    def read(self) -> str:
        return digest([total.hexdigest() for total, _ in self._totals])


class Window(Source):
    """The part of a stream that is in memory. The batch of step t lies at t modulo the number of batches that fit.

    Attributes:
        rows: The rows in memory, which are taken in order.
        order: How many rows the user's data has and how they are sampled. It holds no arrays.
        probes: The rows on which a certificate tests the loss, which for an iterator are its first.
    """

    rows: Rows
    order: Rows = static()
    probes: PyTree = None

    @property
    def arrays(self) -> PyTree:
        return self.rows.arrays

    @property
    def needs_key(self) -> bool:
        return self.order.needs_key

    @property
    def regime(self) -> Regime:
        return self.order.regime

    @property
    def steps_in_first_pass(self) -> int:
        return self.order.steps_in_first_pass

    def draw(self, key: Array, steps: Array) -> Array:
        return self.rows.draw(key, steps)

    def fetch(self, ticket: Array) -> PyTree:
        return self.rows.fetch(ticket)

    def probe_batch(self) -> PyTree:
        return self.probes


class FilledWindow(NamedTuple):
    """A window, the host arrays behind it, and the first step for which it has no batch."""

    window: Window
    columns: Columns
    limit: int


class WindowReader(Reader, abc.ABC):
    """Copies batches of any length into windows, one window ahead of the run."""

    def __init__(self, batch: PyTree, order: Rows, probes: PyTree = None) -> None:
        self._probes = jax.device_put(probes)
        leaves, self.structure = jax.tree.flatten(batch)
        self.order, self.batch_size = order, order.batch_size
        self.row_types = [(leaf.shape[1:], jax.dtypes.canonicalize_dtype(leaf.dtype)) for leaf in leaves]
        row_bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.row_types)
        self.window_steps = max(WINDOW_BYTES // max(row_bytes * self.batch_size, 1), 2)
        self._closed = threading.Event()
        self._ahead: Prefetch[FilledWindow] | None = None
        super().__init__(self._window(self._blank()))

    @abc.abstractmethod
    def _batches(self, key: Array, step: int) -> tuple[int, Iterator[Columns]]:
        """The step at which reading can start, which is at most `step`, and the batches from that step on.

        Each batch is copied before the next is taken, so it may reuse the memory of the last.
        """

    def open(self, key: Array, start: int, step: int, end: int) -> None:
        super().open(key, start, step, end)
        first, batches = self._batches(key, step)
        self.filled = FilledWindow(self.source, [], first)  # type: ignore[arg-type]
        self._ahead = Prefetch(self._filled_windows(batches, first))
        while self.filled.limit < step:
            self.bookmark(self.filled.limit)  # A bookmark covers the rows that are skipped here too.
            if not self._take():
                break

    def at(self, step: int) -> tuple[Source, int]:
        if step == self.filled.limit:
            self._take()
        return self.filled.window, self.filled.limit

    def close(self) -> None:
        self._closed.set()
        if self._ahead is not None:
            self._ahead.close()

    def _take(self) -> bool:
        """Moves on to the next window, and says whether there was one."""
        assert self._ahead is not None
        filled = self._ahead.take()
        self.filled = filled or self.filled
        return filled is not None

    def _blank(self) -> Columns:
        rows = self.window_steps * self.batch_size
        return [aligned_zeros((rows, *shape), dtype) for shape, dtype in self.row_types]

    def _window(self, columns: Columns) -> Window:
        arrays = jax.tree.unflatten(self.structure, jax.device_put(columns))
        rows = Rows(self.batch_size, arrays, len(columns[0]), "sequential")
        return Window(self.batch_size, rows, self.order, self._probes)

    def _filled_windows(self, batches: Iterator[Columns], step: int) -> Iterator[FilledWindow]:
        """The windows from `step` on. One that is handed over before it is full comes again with more rows."""
        size, capacity = self.batch_size, self.window_steps * self.batch_size
        # Two buffers are enough, because the run has finished with one window when it takes the next.
        buffers = itertools.cycle([self._blank(), self._blank()])
        columns, row, last_row, handed_at = next(buffers), step * size, self.end * size, time.monotonic()

        def hand_over() -> Iterator[FilledWindow]:
            nonlocal step, handed_at
            if row // size > step:
                step = row // size
                yield FilledWindow(self._window(columns), columns, step)
                handed_at = time.monotonic()

        try:
            while row < last_row and not self._closed.is_set() and (batch := next(batches, None)) is not None:
                used, length = 0, min(len(batch[0]), last_row - row)
                while used < length:
                    place = row % capacity
                    count = min(length - used, capacity - place)
                    for column, leaf in zip(columns, batch, strict=True):
                        column[place : place + count] = host_array("data", leaf[used : used + count])
                    used, row = used + count, row + count
                    if row % capacity == 0:
                        yield from hand_over()
                        columns = next(buffers)
                if time.monotonic() - handed_at > PATIENCE_SECONDS:
                    yield from hand_over()
        except Exception:
            yield from hand_over()  # The rows before a faulty batch still reach the checkpoint.
            raise
        yield from hand_over()
