"""Puts a training set into one standard form, so that the fit depends on neither its order nor its storage."""

import numpy as np
import scipy.sparse

from o2bjax.linear_model._preconditioning import MAX_WHITENED_COLUMNS
from o2bjax.linear_model._problem import Matrix

_DENSE_OVERHEAD = 32  # most dense entries for each stored one
_OFFSET_SAMPLE = 1000  # rows


def as_csr(X: Matrix) -> scipy.sparse.csr_array:
    """`X` in float64 with sorted, distinct indices. The caller's matrix is never changed."""
    X = scipy.sparse.csr_array(X, dtype=np.float64)
    if not X.has_canonical_format:
        X = X.copy()
        X.sum_duplicates()
    return X


def distinct_rows(X: Matrix, y: np.ndarray, weights: np.ndarray, seed: int) -> tuple[Matrix, np.ndarray, np.ndarray]:
    """Drops rows of weight 0, merges equal rows by adding their weights, and shuffles the rest."""
    direction = np.random.default_rng(0).standard_normal(X.shape[1], dtype=np.float32).astype(X.dtype)
    # A matrix product might round equal rows differently, by their position.
    keys = X @ direction if scipy.sparse.issparse(X) else np.einsum("ij,j->i", X, direction)
    order = np.lexsort((keys, y))
    order = order[weights[order] > 0]
    repeats = np.zeros(len(order), bool)
    suspects = 1 + np.flatnonzero((keys[order][1:] == keys[order][:-1]) & (y[order][1:] == y[order][:-1]))
    repeats[suspects] = (X[order[suspects]] != X[order[suspects - 1]]).sum(axis=1) == 0
    firsts = np.flatnonzero(~repeats)
    shuffle = np.random.default_rng(seed).permutation(len(firsts))
    rows = order[firsts][shuffle]
    return X[rows], y[rows], np.add.reduceat(weights[order], firsts)[shuffle]


def used_columns(X: Matrix) -> tuple[Matrix, np.ndarray | slice]:
    """Drops a sparse matrix's empty columns, and makes it dense if it is narrow and well filled."""
    if not scipy.sparse.issparse(X):
        return X, slice(None)
    used = np.zeros(X.shape[1], bool)
    used[X.indices] = True
    used[0] |= not used.any()
    renumbered = (np.cumsum(used, dtype=X.indices.dtype) - 1)[X.indices]
    rows, columns = X.shape[0], int(used.sum())
    X = scipy.sparse.csr_array((X.data, renumbered, X.indptr), shape=(rows, columns))
    if columns <= MAX_WHITENED_COLUMNS and rows * columns <= _DENSE_OVERHEAD * (X.nnz + rows):
        X = X.toarray()
    return X, np.flatnonzero(used)


def without_offsets(X: Matrix) -> tuple[Matrix, np.ndarray]:
    """Subtracts a constant, for the intercept to make up, from each column that lies far from 0. It may overwrite `X`.

    Such a column is mostly stored already, so a sparse matrix stays sparse.
    """
    if X.dtype != np.float64:  # the subtraction would round, and the certificate would be that of other data
        return X, np.zeros(X.shape[1])
    sample = X[:_OFFSET_SAMPLE]
    means = sample.mean(axis=0)
    offsets = np.where(2 * means**2 > (sample**2).mean(axis=0), means, 0.0)
    if offsets.any() and scipy.sparse.issparse(X):
        X = X - scipy.sparse.csr_array(np.ones((X.shape[0], 1))) @ scipy.sparse.csr_array(offsets[None])
    elif offsets.any():
        X -= offsets
    return X, offsets
