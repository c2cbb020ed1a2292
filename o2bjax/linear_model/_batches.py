"""Preconditioned rows, dense or sparse, cut once into the batches that the steps will take."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array

from o2bjax.linear_model._preconditioning import Preconditioner
from o2bjax.linear_model._problem import Problem

_MOST_DENSE_ROWS = 16
_LEAST_SPARSE_ENTRIES = 128


class DenseRows(NamedTuple):
    values: Array
    """Shape `(rows, columns)` for one batch."""

    def scores(self, x: Array) -> Array:
        return jnp.matmul(self.values, x, precision="highest")

    def gradient(self, slopes: Array) -> Array:
        return jnp.matmul(slopes.T, self.values, precision="highest").T


class SparseRows(NamedTuple):
    """One batch: its distinct columns, and its entries, each with a row and a slot in that list of columns."""

    columns: Array
    slots: Array
    rows: Array
    values: Array
    row_numbers: Array

    def scores(self, x: Array) -> Array:
        terms = self.values[:, None] * x.at[self.slots].get(mode="promise_in_bounds")
        return jax.ops.segment_sum(terms, self.rows, len(self.row_numbers), mode="promise_in_bounds")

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


def round_up(count: int) -> int:
    """Keeps four binary digits, so that data sets of nearly the same size share a compiled program."""
    unit = 1 << max(int(count).bit_length() - 4, 0)
    return -(-int(count) // unit) * unit


def make_batches(problem: Problem, preconditioner: Preconditioner) -> Batches:
    if problem.is_sparse:
        return _sparse_batches(preconditioner.sparse_rows(problem))
    rows, columns = problem.X.shape
    # Whitened rows are nearly orthogonal while there are far fewer than columns, so batching them costs little.
    size = int(np.clip(min(columns // 16, rows // 64), 1, _MOST_DENSE_ROWS))
    values = _aligned_zeros((round_up(-(-rows // size)), size, columns + 1))
    preconditioner.dense_rows(problem, values.reshape(-1, columns + 1))
    reach = np.abs(values @ values.transpose(0, 2, 1)).sum(axis=2, keepdims=True)
    return Batches(DenseRows(jax.device_put(values)), np.arange(rows), reach, np.ones((columns + 1, 1)))


def _aligned_zeros(shape: tuple[int, ...]) -> np.ndarray:
    """A float32 array on a 64-byte boundary, which JAX takes over without a copy."""
    size = int(np.prod(shape))
    buffer = np.zeros(size + 16, np.float32)
    return buffer[-buffer.ctypes.data % 64 // 4 :][:size].reshape(shape)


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
    filled = np.arange(capacity) < np.diff(A.indptr[firsts])[:, None]

    def padded(entries: np.ndarray, filler: int, dtype: type) -> np.ndarray:
        array = np.full((count, capacity), filler, dtype)
        array[filled] = entries
        return array

    values, rows = padded(A.data, 0, np.float32), padded(np.repeat(row_in_batch.astype(np.int32), lengths), 0, np.int32)
    # Padding points at a spare coordinate after the last.
    distinct, slots = _distinct_in_each_row(padded(A.indices, columns, np.int32), columns)

    def within_batches(indices: np.ndarray, width: int) -> np.ndarray:
        return (indices + width * np.arange(count)[:, None]).ravel()

    magnitudes, all_slots = np.abs(values).ravel(), within_batches(slots, capacity)
    overlaps = magnitudes * np.bincount(all_slots, magnitudes)[all_slots]
    reach = np.bincount(within_batches(rows, size), overlaps, count * size).reshape(count, size, 1)
    uses = np.bincount(distinct.ravel(), minlength=columns + 1)[:columns]
    batch_rows = SparseRows(*jax.device_put((distinct, slots, rows, values, np.zeros((count, size), bool))))
    rarity = count / np.maximum(uses, 1)[:, None]
    return Batches(batch_rows, batch_of_row * size + row_in_batch, reach.astype(np.float32), rarity)


def _distinct_in_each_row(indices: np.ndarray, filler: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row with its repeats replaced by `filler`, and for every entry the place of the copy that stayed."""
    places = np.arange(indices.shape[1], dtype=np.int32)
    # Sorting index and place as one number is several times faster than an argsort.
    packed = np.sort(indices.astype(np.int64) << 32 | places, axis=1)
    ordered, origins = (packed >> 32).astype(np.int32), packed.astype(np.int32)
    is_first = np.diff(ordered, axis=1, prepend=-1) != 0
    slots = np.empty_like(indices)
    np.put_along_axis(slots, origins, np.maximum.accumulate(is_first * places, axis=1), axis=1)
    return np.where(is_first, ordered, np.int32(filler)), slots
