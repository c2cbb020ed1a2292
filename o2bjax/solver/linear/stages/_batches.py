"""Preconditioned rows, dense or sparse, cut once into the batches that the steps will take."""

from typing import NamedTuple

import jax
import numpy as np
import scipy.sparse
from jax import Array

from o2bjax._numerics import aligned_zeros, matmul, round_up
from o2bjax._threads import in_parallel
from o2bjax.solver.linear.problem import LinearProblem, on_cpu, row_chunks
from o2bjax.solver.linear.stages._preconditioning import Preconditioner

_MOST_DENSE_ROWS = 16  # A dense batch has at most this many rows.
_COLUMNS_A_ROW = 16  # It has at most one row for this many columns, so that its whitened rows are nearly orthogonal.
_LEAST_BATCHES = 64  # It is small enough to leave an epoch this many steps.
_LEAST_SPARSE_ENTRIES = 128  # A sparse batch has room for this many entries, so that short rows share a step's cost.


class DenseRows(NamedTuple):
    values: Array
    """Shape `(rows, columns)` for one batch."""

    def scores(self, x: Array) -> Array:
        return matmul(self.values, x)

    def gradient(self, slopes: Array) -> Array:
        return matmul(slopes.T, self.values).T


class SparseRows(NamedTuple):
    """One batch: its distinct columns, and its entries, each with a row and a slot in that list of columns."""

    columns: Array
    slots: Array
    rows: Array
    values: Array
    row_room: Array
    """Only its length is used: how many rows a batch has room for, which must be known while tracing."""

    def scores(self, x: Array) -> Array:
        terms = self.values[:, None] * x.at[self.slots].get(mode="promise_in_bounds")
        return jax.ops.segment_sum(terms, self.rows, len(self.row_room), mode="promise_in_bounds")

    def gradient(self, slopes: Array) -> Array:
        terms = self.values[:, None] * slopes.at[self.rows].get(mode="promise_in_bounds")
        return jax.ops.segment_sum(terms, self.slots, len(self.columns), mode="promise_in_bounds")


class Batches(NamedTuple):
    """All the batches, on a leading axis. Unused places hold zeros.

    Attributes:
        places: Where each row of the problem is, counting through the batches.
        reach: For each place, a bound on how far a batch's step moves that row's score, per unit of step size
            and of change in the slopes. It is a row sum of the batch's absolute Gram matrix.
        rarity: For each coordinate, the number of batches over the number that use it.
    """

    rows: DenseRows | SparseRows
    places: np.ndarray
    reach: np.ndarray
    rarity: np.ndarray

    def lay_out(self, per_row: np.ndarray) -> np.ndarray:
        laid_out = np.zeros((self.reach.size, per_row.shape[1]), np.float32)
        laid_out[self.places] = per_row
        return laid_out.reshape(*self.reach.shape[:2], -1)

    def collect(self, laid_out: Array) -> np.ndarray:
        return np.asarray(laid_out).reshape(self.reach.size, -1)[self.places].astype(np.float64)


def make_batches(problem: LinearProblem, preconditioner: Preconditioner, order: np.ndarray) -> Batches:
    """Cuts the batches from the rows in this order."""
    if problem.is_sparse:
        batches = _sparse_batches(preconditioner.sparse_rows(problem)[order])
        return batches._replace(places=batches.places[np.argsort(order)])
    rows, columns = problem.X.shape
    size = int(np.clip(min(columns // _COLUMNS_A_ROW, rows // _LEAST_BATCHES), 1, _MOST_DENSE_ROWS))
    values = aligned_zeros((round_up(-(-rows // size)), size, columns + 1))
    preconditioner.dense_rows(problem, order, values.reshape(-1, columns + 1))
    reach = np.abs(values @ values.transpose(0, 2, 1)).sum(axis=2, keepdims=True)
    return Batches(DenseRows(on_cpu(values)), np.argsort(order), reach, np.ones((columns + 1, 1)))


def _boundaries(starts: np.ndarray, capacity: int, most_rows: int) -> np.ndarray:
    """The first row of each batch, if each takes rows for as long as they fit."""
    furthest = np.searchsorted(starts, starts + capacity, side="right") - 1
    firsts = [0]
    while firsts[-1] < len(starts) - 1:
        firsts.append(min(furthest[firsts[-1]], firsts[-1] + most_rows))
    return np.array(firsts)


def _sparse_batches(A: scipy.sparse.csr_array) -> Batches:
    """Fills batches with a fixed number of entries, so that no row is padded to the longest."""
    row_count, columns = A.shape
    lengths = np.diff(A.indptr)
    capacity = round_up(max(lengths.max(), _LEAST_SPARSE_ENTRIES))
    size = round_up(min(2 * capacity * row_count // max(A.nnz, 1), row_count))
    firsts = _boundaries(A.indptr.astype(np.int64), capacity, size)
    count = round_up(len(firsts) - 1)
    firsts = np.pad(firsts, (0, count + 1 - len(firsts)), mode="edge")
    batch_of_row = np.repeat(np.arange(count), np.diff(firsts))
    row_in_batch = np.arange(row_count) - firsts[batch_of_row]
    distinct, slots, rows, values = (aligned_zeros((count, capacity), t) for t in (*[np.int32] * 3, np.float32))
    reach = np.zeros((count, size, 1), np.float32)

    def fill(part: slice) -> None:
        starts = A.indptr[firsts[part.start : part.stop + 1]]
        own_rows, entries = slice(firsts[part.start], firsts[part.stop]), slice(starts[0], starts[-1])
        listed = A.indices[entries], np.repeat(row_in_batch[own_rows], lengths[own_rows]), A.data[entries]
        ordered, rows[part], values[part] = _by_column(*listed, np.diff(starts), capacity, columns)
        is_first = np.diff(ordered, axis=1, prepend=-1) != 0
        distinct[part] = np.where(is_first, ordered, columns)
        slots[part] = np.maximum.accumulate(is_first * np.arange(capacity, dtype=np.int32), axis=1)
        reach[part, :, 0] = _reach(slots[part], rows[part], values[part], size)

    in_parallel(fill, row_chunks(*values.shape))
    rarity = count / np.maximum(np.bincount(distinct.ravel(), minlength=columns + 1)[:columns, None], 1)
    batch_rows = SparseRows(*on_cpu((distinct, slots, rows, values, np.zeros((count, size), bool))))
    return Batches(batch_rows, batch_of_row * size + row_in_batch, reach, rarity)


def _by_column(
    columns: np.ndarray, rows: np.ndarray, values: np.ndarray, counts: np.ndarray, capacity: int, spare: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sorts each batch's `counts` entries by column, and pads them with zeros in the column `spare`."""
    # Sorting column and place as one number is several times faster than an argsort.
    packed = np.full((len(counts), capacity), spare << 32 | len(values))
    packed[np.arange(capacity) < counts[:, None]] = columns.astype(np.int64) << 32 | np.arange(len(values))
    packed.sort(axis=1)
    places = packed & 0xFFFFFFFF
    return (
        (packed >> 32).astype(np.int32),
        np.append(rows, 0).take(places),
        np.append(values, np.float32(0)).take(places),
    )


def _reach(slots: np.ndarray, rows: np.ndarray, values: np.ndarray, size: int) -> np.ndarray:
    """`Batches.reach` for sparse batches with room for `size` rows."""
    count, capacity = values.shape
    batch = np.arange(count)[:, None]
    magnitudes, all_slots = np.abs(values).ravel(), (slots + capacity * batch).ravel()
    overlaps = magnitudes * np.bincount(all_slots, magnitudes).take(all_slots)
    return np.bincount((rows + size * batch).ravel(), overlaps, count * size).reshape(count, size)
