"""Puts a training set into the form that a fit takes. Large data is copied only where that cannot be helped."""

from collections.abc import Sequence

import numpy as np
import scipy.sparse

from o2bjax.solver.linear.problem._rows import MOST_FACTORED_COLUMNS, Matrix

_TINY = 1 << 17  # Up to this many entries, sorting the rows costs next to nothing.
_CHEAP_TO_COPY = 1 << 22  # Up to this many entries, a float64 copy costs less memory than starting JAX does.
_DENSE_OVERHEAD = 32  # With more dense entries than this for each stored one, sparse products are quicker.
_OFFSET_SAMPLE = 1000  # This many rows show which columns lie far from 0.
_FAR = 1.0  # A column is centred if its mean is this many standard deviations from 0.
_VERY_FAR = 30.0  # The threshold where centring takes a costly copy: of float32 data, or of a large sparse matrix.


def as_csr(X: Matrix) -> scipy.sparse.csr_array:
    """`X` in float64 with sorted, distinct indices. The caller's matrix is never changed."""
    X = scipy.sparse.csr_array(X, dtype=np.float64)
    if not X.has_canonical_format:
        X = X.copy()
        X.sum_duplicates()
    return X


def standard_rows(X: Matrix, y: np.ndarray, weights: np.ndarray) -> tuple[Matrix, np.ndarray, np.ndarray]:
    """Sorts a tiny table and merges equal rows, so that a weight of k and k copies give one fit. `y` is 2-D."""
    if X.size <= _CHEAP_TO_COPY:
        X = X.astype(np.float64, copy=False)
    if max(X.size, y.size) > _TINY:
        return X, y, weights
    direction = np.random.default_rng(0).standard_normal(X.shape[1], dtype=np.float32).astype(X.dtype)
    # A matrix product might round equal rows differently, by their position.
    keys = X @ direction if scipy.sparse.issparse(X) else np.einsum("ij,j->i", X, direction)
    order = np.lexsort((keys, *y.T))
    repeats = np.zeros(len(order), bool)
    suspects = 1 + np.flatnonzero((np.diff(keys[order]) == 0) & (y[order][1:] == y[order][:-1]).all(axis=1))
    repeats[suspects] = (X[order[suspects]] != X[order[suspects - 1]]).sum(axis=1) == 0
    firsts = np.flatnonzero(~repeats)
    return X[order[firsts]], y[order[firsts]], np.add.reduceat(weights[order], firsts)


def used_columns(X: Matrix) -> tuple[Matrix, np.ndarray]:
    """Drops a sparse matrix's empty columns, and returns the numbers of the others too.

    They keep their order, so each row's indices stay sorted. One column is kept even if all are empty.
    """
    if not scipy.sparse.issparse(X):
        return X, np.arange(X.shape[1])
    used = np.zeros(X.shape[1], bool)
    used[X.indices] = True
    used[0] |= not used.any()
    if not used.all():
        indices = (np.cumsum(used, dtype=X.indices.dtype) - 1)[X.indices]
        X = scipy.sparse.csr_array((X.data, indices, X.indptr), shape=(X.shape[0], int(used.sum())))
    return X, np.flatnonzero(used)


def renumbered(X: Matrix, also: Sequence[int] | np.ndarray = ()) -> tuple[Matrix, np.ndarray, np.ndarray]:
    """`used_columns` for a stream's chunk: the cost does not grow with the columns, but their order is lost.

    The columns `also` are kept even if they are empty, and their new numbers are returned last.
    """
    indices = np.concatenate([X.indices, np.asarray(also, np.intp)])
    places, entries = np.empty(X.shape[1], np.int32), np.arange(len(indices), dtype=np.int32)
    # Only one of the writes to each column's place survives, which finds the distinct columns without a sort.
    places[indices] = entries
    used = indices[places.take(indices) == entries]
    places[used] = entries[: len(used)]
    own, others = np.split(places.take(indices), [X.nnz])
    return scipy.sparse.csr_array((X.data, own, X.indptr), shape=(X.shape[0], len(used))), used, others


def dense_if_cheap(X: Matrix) -> Matrix:
    """A sparse matrix that is small, narrow and well filled, as a dense one. Any other is returned as it is."""
    rows, columns = X.shape
    most_entries = min(_DENSE_OVERHEAD * (X.size + rows), _CHEAP_TO_COPY)
    is_cheap = columns <= MOST_FACTORED_COLUMNS and rows * columns <= most_entries
    return X.toarray() if scipy.sparse.issparse(X) and is_cheap else X


def without_offsets(X: Matrix) -> tuple[Matrix, np.ndarray]:
    """Subtracts a constant, for the intercept to make up, from each column that lies far from 0.

    Such a column is mostly stored already, so a sparse matrix stays sparse.
    """
    sample = X[:: max(X.shape[0] // _OFFSET_SAMPLE, 1)].astype(np.float64)
    is_costly = X.dtype == np.float32 or (scipy.sparse.issparse(X) and X.size > _CHEAP_TO_COPY)
    means, far = sample.mean(axis=0), (_VERY_FAR if is_costly else _FAR) ** 2
    offsets = np.where((1 + far) * means**2 > far * (sample**2).mean(axis=0), means, 0.0)
    if not offsets.any():
        return X, offsets
    if scipy.sparse.issparse(X):
        return X - scipy.sparse.csr_array(np.ones((X.shape[0], 1))) @ scipy.sparse.csr_array(offsets[None]), offsets
    return X - offsets, offsets
