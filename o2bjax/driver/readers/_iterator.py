"""A stream from an iterator of batches."""

import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from o2bjax._inputs import ColumnRanges, host_arrays
from o2bjax._numerics import promoting
from o2bjax._settings import PyTree
from o2bjax.driver._fingerprint import digest
from o2bjax.driver.readers._window import Columns, RowDigest, WindowReader
from o2bjax.engine.data import PROBE_EXAMPLES, Rows, count_rows


def is_iterator(data: Any) -> bool:
    """True for generators and data loaders, and false for arrays and their containers."""
    is_leaf = jax.tree_util.all_leaves([data])
    return is_leaf and isinstance(data, Iterable) and not isinstance(data, str | bytes) and not hasattr(data, "shape")


class IteratorReader(WindowReader):
    """Takes the rows in order, and no further than the run needs.

    Attributes:
        head: The first step's batch.
        to_the_end: Whether the run was given no number of steps.
        has_ended: Whether the iterator has run out.
        repeats_rows: Whether the first rows complete a short last batch, as in a sequential pass over arrays.
        taken: How many rows have left the iterator.
    """

    def __init__(self, data: Iterable[PyTree], batch_size: int, *, to_the_end: bool, repeats_rows: bool) -> None:
        self.repeats_rows = repeats_rows
        self.to_the_end, self.taken, self.has_ended = to_the_end, 0, False
        numbered = ((number, _arrays(number, batch), batch) for number, batch in enumerate(data, 1))
        with_rows = (each for each in numbered if each[1] is not None)
        first = next(with_rows, None)
        if first is None:
            raise ValueError("data has no rows: the iterator is empty, or has been used up already")
        probes = None if repeats_rows else jax.tree.map(lambda leaf: leaf[:PROBE_EXAMPLES].copy(), first[1])
        super().__init__(first[1], Rows(batch_size, None, sys.maxsize, "sequential"), probes)
        self._digest = RowDigest(self.row_types)
        self._ranges = [
            ColumnRanges("data" + jax.tree_util.keystr(path), *row_type)
            for (path, _), row_type in zip(jax.tree.leaves_with_path(first[1]), self.row_types, strict=True)
        ]
        self._rest = itertools.starmap(self._checked, itertools.chain([first], with_rows))
        self._peeked: list[Columns] = []
        while self.taken < batch_size and (batch := next(self._rest, None)) is not None:
            # The iterator may write its next batch over this one.
            self._peeked.append(batch if self.taken >= batch_size else [leaf.copy() for leaf in batch])
        self.head = [
            np.concatenate([part[:batch_size].astype(dtype) for part in parts])[np.arange(batch_size) % self.taken]
            for parts, (_, dtype) in zip(zip(*self._peeked, strict=True), self.row_types, strict=True)
        ]

    def _checked(self, number: int, batch: PyTree, given: PyTree) -> Columns:
        """Checks that `batch` has the first one's layout, counts its rows as taken, and returns its leaves.

        `given` is the same batch before the cast to JAX's dtypes, and is used to detect lost digits.
        """
        leaves, structure = jax.tree.flatten(batch)
        if structure != self.structure:  # type: ignore[operator]
            raise ValueError(f"batch {number} of data is laid out as {structure}, but the first as {self.structure}")
        for leaf, (shape, dtype) in zip(leaves, self.row_types, strict=True):
            if leaf.shape[1:] != shape:
                raise ValueError(f"batch {number} of data has rows of shape {leaf.shape[1:]}, but the first of {shape}")
            if leaf.dtype != dtype and not _can_hold(dtype, leaf):
                raise TypeError(f"batch {number} of data holds {leaf.dtype}, which the first's {dtype} cannot hold")
        for ranges, leaf in zip(self._ranges, jax.tree.leaves(given), strict=True):
            ranges.add(np.asarray(leaf))
        self.taken += len(leaves[0])
        return leaves

    def _batches(self, key: Array, step: int) -> tuple[int, Iterator[Columns]]:
        def batches() -> Iterator[Columns]:
            while self._peeked:
                yield self._peeked.pop(0)
            yield from self._rest
            self.has_ended = True
            if self.repeats_rows:
                yield [column[: -self.taken % self.batch_size] for column in self.head]

        self._digested_step = self.start
        return self.start, batches()

    def digest(self) -> str:
        return digest(jax.tree.unflatten(self.structure, self.head))

    def bookmark(self, step: int) -> str:
        if step == self.start or step > self.filled.limit:
            return ""
        first = (step - 1) % self.window_steps * self.batch_size
        last_batch = [column[first : first + self.batch_size] for column in self.filled.columns]
        unread = slice(first - (step - 1 - self._digested_step) * self.batch_size, first + self.batch_size)
        self._digest.add([column[unread] for column in self.filled.columns])
        self._digested_step = step
        return f"{digest(last_batch)} {self._digest.read()}"

    def check(self) -> None:
        # Lost digits are judged against a column's whole range, of which one batch may cover only a small part.
        for ranges in self._ranges:
            ranges.require_digits()

    def warning(self, step: int) -> str | None:
        made = step - self.start
        unused = self.taken - made * self.batch_size
        if unused > 0:
            return f"the run ended after {made:,} steps, leaving unused {unused:,} rows that it took from the iterator"
        if self.has_ended and not self.to_the_end and step < self.end:
            asked = self.end - self.start
            return f"the iterator ended after {self.taken:,} rows, so the run made {made:,} of {asked:,} steps"
        return None


def _can_hold(dtype: Any, leaf: np.ndarray) -> bool:
    """Whether a later batch may be stored in the dtype of the first."""
    with promoting():
        return jnp.result_type(leaf.dtype, dtype) == dtype


def _arrays(number: int, batch: PyTree) -> PyTree:
    """The batch as NumPy arrays, or None if it has no rows."""
    leaves = jax.tree.leaves(batch)
    if leaves and all(np.shape(leaf)[:1] == (0,) for leaf in leaves):
        return None
    try:
        count_rows(batch)
        return jax.tree.map(np.asarray, host_arrays("data", batch))
    except (TypeError, ValueError) as error:
        raise type(error)(f"in batch {number} of the iterator, {error}") from None
