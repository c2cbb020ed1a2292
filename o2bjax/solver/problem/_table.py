"""Rows on devices, and the pass that gives each block of them its tangents."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree, Settings, is_traced, static
from o2bjax.driver.readers import has_memmap
from o2bjax.engine.data import Layout, ShardedData, as_sharded
from o2bjax.engine.loop import usable_devices
from o2bjax.solver.problem._noise import noise
from o2bjax.solver.problem._problem import FlatLoss, in_batches

_CHUNK_BYTES = 1 << 22  # A chunk is read several times, so it should stay in the cache.
_LEAST_RUN = 8  # With fewer rows a block in each chunk, adding up the tangents would cost more than computing them.
_COPIED_BYTES = 1 << 26  # A CPU reads a larger table where it lies, since a copy would double the memory.
_DEVICE_SHARE = 0.5  # An accelerator holds a table that leaves it this share of its memory.


class Tangents(NamedTuple):
    """Each block's share of the mean loss at some points. The last axis, or the last but one, runs over the blocks.

    Attributes:
        sizes: The sum of the absolute values of the losses in each value, to which its rounding is relative.
    """

    values: Array
    slopes: Array
    sizes: Array


class Table(Settings):
    """Arrays with one row an example.

    Attributes:
        weights: One for each row. Padding has none.
        layout: How the rows are sharded over devices, if they are.
        is_weighted: Whether the weights are the user's, in which case a row of weight 0 may hold NaN.
    """

    arrays: PyTree
    weights: Any
    layout: Layout | None = None
    is_weighted: bool = static(default=False)

    @classmethod
    def of(cls, data: Any, count: int, weights: Any) -> "Table":
        """Host arrays are padded, so that tables of nearly the same length share a compiled program."""
        leaves, is_weighted = jax.tree.leaves(data), weights is not None
        if leaves and not isinstance(data, ShardedData) and all(isinstance(leaf, Array) for leaf in leaves):
            data = as_sharded(data, count) or data
        if isinstance(data, ShardedData):
            return cls(data.arrays, weights, data.layout, is_weighted)
        if is_traced((data, weights)) or not all(map(_is_cheap_to_pad, leaves)):
            return cls(data, weights, None, is_weighted)
        length = nx.round_up(count)
        arrays = jax.tree.map(lambda leaf: padded_rows(np.asarray(leaf), length), data)
        return cls(
            arrays, np.pad(np.ones(count) if weights is None else weights, (0, length - count)), None, is_weighted
        )

    @property
    def count(self) -> int:
        return len(jax.tree.leaves(self)[0])

    def normalised(self) -> "Table":
        """With weights that add up to 1, which every method below needs."""
        is_real = jnp.ones(self.count) if self.layout is None else self.layout.is_real()
        weights = is_real * (1.0 if self.weights is None else self.weights.astype(float))
        return self.replace(weights=jnp.where(weights < 0, np.nan, weights / weights.sum()))

    @property
    def blank_row(self) -> PyTree:
        return jax.tree.map(lambda leaf: np.zeros(leaf.shape[1:], leaf.dtype), self.arrays)

    def take(self, rows: Any) -> "Table":
        return self.replace(arrays=jax.tree.map(lambda leaf: leaf[rows], self.arrays), weights=self.weights[rows])

    def usable(self) -> "Table":
        """Replaces each row of weight 0, whose loss might be NaN, by a copy of the heaviest row. The weights stay."""
        if not self.is_weighted:
            return self
        stand_ins = self.take(jnp.where(self.weights > 0, jnp.arange(self.count), self.weights.argmax()))
        return stand_ins.replace(weights=self.weights, is_weighted=False)

    def _summed_over_devices(self, function: Callable[..., PyTree], *shared: PyTree) -> PyTree:
        if self.layout is None:
            return function(self, *shared)
        return self.layout.total(function, self.replace(layout=None), *shared)

    def sample(self, size: int) -> "Table":
        """About `size` rows that are spread over the table, or all of them, on every device."""
        if self.count <= size and self.layout is None:
            return self.usable()
        shards = 1 if self.layout is None else len(self.layout.counts)
        length, size = self.count // shards, min(size, self.count) // shards or 1
        rows = ((np.arange(size) + (noise((size,), 0) + 1) / 2) * length / size).astype(int)
        own = self.replace(layout=None)
        picked = own.take(rows) if self.layout is None else self.layout.gathered(lambda part: part.take(rows), own)
        return picked.replace(weights=nx.divide(picked.weights, picked.weights.sum())).usable()

    def mean(self, loss: FlatLoss, x: Array) -> Array:
        """The mean loss of a sample, whose rows are all usable and are evaluated at once."""
        return self.weights @ loss.each(x, self.arrays, self.count)  # type: ignore[no-any-return]

    def summed(
        self, function: Callable[..., PyTree], shared: tuple[Any, ...], blocks: int, row_size: int = 0
    ) -> PyTree:
        """Makes a pass, and adds up `function(chunk, *shared)`.

        A chunk has a run of rows for each of the `blocks`. `row_size` is the bytes that the function needs for a row.
        """

        def local(table: "Table", *shared: PyTree) -> PyTree:
            size = chunk_rows(table.count, blocks, row_size + row_bytes(table.arrays))
            if table.count <= size:
                return function(table, *shared)

            def of_chunk(first: Any) -> PyTree:
                # The last chunk starts early in order to be whole, and gives no weight to the rows that it repeats.
                start = jnp.minimum(first, table.count - size)
                chunk = jax.tree.map(lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, start, size), table)
                return function(chunk.replace(weights=chunk.weights * (start + jnp.arange(size) >= first)), *shared)

            def add(total: PyTree, first: Array) -> tuple[PyTree, None]:
                return jax.tree.map(jnp.add, total, of_chunk(first)), None

            firsts, of_chunk = np.arange(0, table.count, size), jax.jit(of_chunk)
            zeros = jax.tree.map(lambda each: jnp.zeros(each.shape), jax.eval_shape(of_chunk, firsts[0]))
            return jax.lax.scan(jax.checkpoint(add, prevent_cse=False), zeros, firsts)[0]

        return self._summed_over_devices(local, *shared)

    def tangents(self, loss: FlatLoss, points: Array) -> Tangents:
        """Makes a pass. `points` has the shape (points for each block, blocks, dimension)."""
        return self.summed(block_tangents, (loss, points), points.shape[1])  # type: ignore[no-any-return]


def block_tangents(chunk: Table, loss: FlatLoss, points: Array) -> Tangents:
    """Gives each block a run of neighbouring rows, and evaluates it at its own points."""
    blocks, chunk = points.shape[1], chunk.usable()
    run = -(-chunk.count // blocks)

    def in_runs(leaf: Array, mode: Any) -> Array:
        padding = [(0, blocks * run - len(leaf))] + [(0, 0)] * (leaf.ndim - 1)
        return jnp.pad(leaf, padding, mode).reshape(blocks, run, *leaf.shape[1:])

    rows, weights = jax.tree.map(lambda leaf: in_runs(leaf, "edge"), chunk.arrays), in_runs(chunk.weights, "constant")

    def total(points: Array) -> tuple[Array, Array]:
        losses = weights * jax.vmap(lambda x, rows: loss.each(x, rows, run))(points, rows)
        return losses.sum(), losses

    def at(points: Array) -> Tangents:
        slopes, losses = jax.grad(total, has_aux=True)(points)
        return Tangents(losses.sum(axis=1), slopes, jnp.abs(losses).sum(axis=1))

    return jax.tree.map(lambda found: jnp.where(weights.any(), found, 0), in_batches(at, points))  # type: ignore[no-any-return]


def row_bytes(arrays: PyTree) -> int:
    """The size of a row in float64."""
    return max(sum(8 * math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(arrays)), 8)


def chunk_rows(count: int, blocks: int, row_size: int) -> int:
    """The rows of a chunk, which has an equally long run for each block."""
    chunks = -(-count // (blocks * max(_CHUNK_BYTES // (blocks * row_size), _LEAST_RUN)))
    return blocks * -(-count // (blocks * chunks))


def padded_rows(leaf: np.ndarray, length: int) -> np.ndarray:
    """A copy that repeats the last row, since zeros might give the loss a NaN."""
    copy = nx.aligned_zeros((length, *leaf.shape[1:]), leaf.dtype)
    copy[: len(leaf)], copy[len(leaf) :] = leaf, leaf[-1]
    return copy


def is_on_cpu(leaf: Any) -> bool:
    """Whether NumPy can read it without a transfer."""
    return isinstance(leaf, np.ndarray) or (
        isinstance(leaf, Array) and [each.platform for each in leaf.devices()] == ["cpu"]
    )


def _is_cheap_to_pad(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray) or (is_on_cpu(leaf) and leaf.nbytes <= _COPIED_BYTES)


def is_streamed(data: Any) -> bool:
    """Whether the rows stay on the host, and are read in pieces."""
    leaves = jax.tree.leaves(data)
    if not all(isinstance(leaf, np.ndarray) for leaf in leaves):
        return False
    memory = usable_devices()[0].memory_stats()
    room = _DEVICE_SHARE * (memory["bytes_limit"] - memory["bytes_in_use"]) if memory else _COPIED_BYTES
    return has_memmap(data) or bool(sum(leaf.nbytes for leaf in leaves) > room)


def where_not_finite(data: Any, name: str = "data") -> str | None:
    """The name of a leaf that holds a NaN or an infinity, if there is one."""
    for path, leaf in jax.tree.leaves_with_path(data.arrays if isinstance(data, ShardedData) else data):
        if leaf.size and not (np.isfinite(leaf.min()) and np.isfinite(leaf.max())):
            return name + jax.tree_util.keystr(path)
    return None
