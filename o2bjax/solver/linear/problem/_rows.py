"""Products with a data matrix, dense or sparse: in float64, on every core, and without a copy of the data."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import numpy as np
import scipy.sparse

from o2bjax._threads import in_parallel, thread_count

Matrix: TypeAlias = Any  # It is a NumPy array or a SciPy CSR array.
Answer = TypeVar("Answer")

MOST_FACTORED_COLUMNS = 2048
"""A matrix with more rows and columns than this costs too much time and memory to factorise."""
_CHUNK_ENTRIES = 1 << 16  # This many numbers are handled at once, so that they stay in the cache.
_SHARED_ENTRIES = 1 << 19  # A product with fewer entries would be over before a thread had started.
_PRODUCT_CHUNK = 1 << 19  # The entries in a chunk of a dense product. With fewer, the threads would wait for the GIL.
_SPARSE_CHUNK = 1 << 20  # The entries in a chunk of a sparse product, which bounds the copy of their squares.
_ENTRIES_A_COLUMN = 16  # A sparse chunk has at least this many for each column, as its transposed product is dense.
_GRAM_CHUNK = 1 << 19  # This many entries are weighted at once, which bounds the copy.
_SPARSE_OPERATION = 200  # One product of two sparse entries takes about as long as this many dense ones.


def row_chunks(rows: slice | int, width: int, entries: int = _CHUNK_ENTRIES) -> list[slice]:
    """Cuts a range of rows, each with `width` numbers, into pieces of about `entries` numbers."""
    rows, size = rows if isinstance(rows, slice) else slice(0, rows), max(1, entries // max(width, 1))
    return [slice(first, min(first + size, rows.stop)) for first in range(rows.start, rows.stop, size)]


def _even_shares(rows: int, count: int) -> list[slice]:
    return [slice(rows * k // count, rows * (k + 1) // count) for k in range(count)]


def by_chunks(function: Callable[..., Answer], *arrays: np.ndarray) -> list[Answer]:
    """`function` of each chunk of rows of the two-dimensional arrays."""
    if arrays[0].size <= _CHUNK_ENTRIES:
        return [function(*arrays)]
    return in_parallel(lambda rows: function(*(array[rows] for array in arrays)), row_chunks(*arrays[0].shape))


def _view(kind: Any, shape: tuple[int, int], data: np.ndarray, indices: np.ndarray, indptr: np.ndarray) -> Matrix:
    """A sparse matrix that shares these arrays. SciPy's constructor would copy a small view of a larger array."""
    matrix = kind(shape, dtype=data.dtype)
    matrix.data, matrix.indices, matrix.indptr = data, indices, indptr
    return matrix


class _Piece:
    """Neighbouring rows of a matrix, as a view and as the view's transpose."""

    def __init__(self, X: Matrix, rows: slice) -> None:
        self.rows = rows
        if not scipy.sparse.issparse(X):
            self.X, self.T = X[rows], X[rows].T
            return
        ends = X.indptr[rows.start : rows.stop + 1]
        arrays = X.data[ends[0] : ends[-1]], X.indices[ends[0] : ends[-1]], ends - ends[0]
        self.X = _view(scipy.sparse.csr_array, (len(ends) - 1, X.shape[1]), *arrays)
        self.T = _view(scipy.sparse.csc_array, (X.shape[1], len(ends) - 1), *arrays)

    def squared(self) -> "_Piece":
        X = self.X
        is_sparse = scipy.sparse.issparse(X)
        squares = _view(type(X), X.shape, X.data**2, X.indices, X.indptr) if is_sparse else np.square(X, dtype=float)
        return _Piece(squares, slice(0, X.shape[0]))


class Products:
    """A matrix that is cut into a share for each core.

    Attributes:
        entries: How many numbers it stores.
    """

    def __init__(self, X: Matrix) -> None:
        self.X, self.is_sparse, self.entries = X, scipy.sparse.issparse(X), X.size
        rows, is_large = X.shape[0], self.entries > _SHARED_ENTRIES
        count = min(thread_count(), rows) if is_large else 1
        shares = [[share] for share in _even_shares(rows, count)]
        if is_large and self.is_sparse:
            entries = max(_SPARSE_CHUNK, _ENTRIES_A_COLUMN * X.shape[1])
            shares = [row_chunks(share, self.entries // rows, entries) for (share,) in shares]
        elif is_large:
            shares = [row_chunks(share, X.shape[1], _PRODUCT_CHUNK) for (share,) in shares]
        self._shares = [[_Piece(X, chunk) for chunk in share] for share in shares]

    def _stacked(self, function: Callable[[_Piece], np.ndarray]) -> np.ndarray:
        shares = in_parallel(lambda pieces: list(map(function, pieces)), self._shares)
        return np.concatenate([answer for share in shares for answer in share])

    def _summed(self, function: Callable[[_Piece], np.ndarray], outputs: int) -> np.ndarray:
        """The sum over the pieces, with a last row of zeros for the intercept."""
        total = np.zeros((self.X.shape[1] + 1, outputs))
        for share in in_parallel(lambda pieces: sum(map(function, pieces[1:]), function(pieces[0])), self._shares):
            total[:-1] += share
        return total

    def times(self, model: np.ndarray) -> np.ndarray:
        """`X @ model[:-1] + model[-1]`."""
        scores = self._stacked(lambda piece: piece.X.astype(float, copy=False) @ model[:-1])
        scores += model[-1]
        return scores

    def transposed_times(self, values: np.ndarray) -> np.ndarray:
        """The transpose of `times`."""
        total = self._summed(lambda piece: piece.T.astype(float, copy=False) @ values[piece.rows], values.shape[1])
        total[-1] = values.sum(axis=0)
        return total

    def there_and_back(self, model: np.ndarray, between: Callable[[slice, np.ndarray], np.ndarray]) -> np.ndarray:
        """`transposed_times(between(rows, times(model)))` in one reading, and only as exact as the data's dtype."""
        coef, values = model[:-1].astype(self.X.dtype, copy=False), np.empty((self.X.shape[0], model.shape[1]))

        def product(piece: _Piece) -> np.ndarray:
            values[piece.rows] = between(piece.rows, piece.X @ coef + model[-1])
            return (piece.T @ values[piece.rows].astype(coef.dtype, copy=False)).astype(float, copy=False)

        total = self._summed(product, model.shape[1])
        total[-1] = values.sum(axis=0)
        return total

    def column_squares(self, weights: np.ndarray) -> np.ndarray:
        """`transposed_times` with every entry squared."""
        total = self._summed(lambda piece: piece.squared().T @ weights[piece.rows], weights.shape[1])
        total[-1] = weights.sum(axis=0)
        return total

    def weighted_kernel(self, weights: np.ndarray) -> np.ndarray:
        """`X diag(weights) Xᵀ`."""
        return gram_matrix(self.X.T.tocsr() if self.is_sparse else self.X.T, weights)[:-1, :-1]

    @functools.cached_property
    def kernel(self) -> np.ndarray:
        """`X Xᵀ`, which all the classes share."""
        return self.weighted_kernel(np.ones(self.X.shape[1]))

    def row_squares(self, weights: np.ndarray) -> np.ndarray:
        """`times` with every entry squared."""
        return self._stacked(lambda piece: piece.squared().X @ weights[:-1]) + weights[-1]


def gram_cost(X: Matrix) -> float:
    """About how many operations `gram_matrix` takes."""
    dense = float(X.shape[0]) * X.shape[1] ** 2
    if not scipy.sparse.issparse(X):
        return dense
    return min(dense, _SPARSE_OPERATION * float(np.square(np.diff(X.indptr), dtype=float).sum()))


def gram_matrix(X: Matrix, weights: np.ndarray, dtype: type = float) -> np.ndarray:
    """`Xᵀ diag(weights) X`, with a last column of ones added to X. Dense rows are multiplied in `dtype`."""
    (rows, columns), is_sparse = X.shape, scipy.sparse.issparse(X)

    def of_sparse_rows(chunk: slice) -> np.ndarray:
        part, own = _Piece(X, chunk).X, weights[chunk]
        weighted = _view(
            type(part), part.shape, part.data * np.repeat(own, np.diff(part.indptr)), part.indices, part.indptr
        )
        sums = part.T @ own
        return np.block([[(part.T @ weighted).toarray(), sums[:, None]], [sums, own.sum()]])

    if is_sparse and gram_cost(X) < rows * columns**2:
        chunks = row_chunks(rows, X.size // rows, max(_GRAM_CHUNK, columns**2))
        return sum(map(of_sparse_rows, chunks))  # type: ignore[return-value]

    def of_share(share: slice) -> np.ndarray:
        gram = np.zeros((columns + 1,) * 2)
        for chunk in row_chunks(share, columns, _GRAM_CHUNK):
            rooted = np.empty((chunk.stop - chunk.start, columns + 1), dtype)
            rooted[:, -1] = np.sqrt(weights[chunk])
            np.multiply(_Piece(X, chunk).X.toarray() if is_sparse else X[chunk], rooted[:, -1:], out=rooted[:, :-1])
            gram += rooted.T @ rooted
        return gram

    count = thread_count() if rows * columns > _SHARED_ENTRIES else 1
    return sum(in_parallel(of_share, _even_shares(rows, count)))  # type: ignore[return-value]
