"""The data sets of the linear models' benchmarks. All but two are synthetic, so that nothing is downloaded."""

import gzip

import numpy as np
import scipy.sparse
import scipy.special
from sklearn.datasets import load_breast_cancer


def fashion(folder):
    """Pixels in [0, 1], and ten classes."""
    images, labels = (
        gzip.decompress((folder / f"train-{name}-ubyte.gz").read_bytes()) for name in ("images-idx3", "labels-idx1")
    )
    return np.frombuffer(images[16:], np.uint8).reshape(-1, 784) / np.float32(255), np.frombuffer(
        labels[8:], np.uint8
    ).astype(int)


def text_like(rows=100_000, columns=1_000_000, classes=2):
    """Unit rows of log-normal length, about 40 on average, whose columns follow Zipf's law."""
    rng = np.random.default_rng(1)
    lengths = np.ceil(rng.lognormal(3.2, 1, rows)).astype(int).clip(max=2000)
    places = (
        np.repeat(np.arange(rows, dtype=np.int32), lengths),
        (columns ** rng.random(lengths.sum())).astype(np.int32),
    )
    X = scipy.sparse.csr_matrix((np.repeat(lengths**-0.5, lengths), places), (rows, columns))
    scores = X @ rng.normal(size=(columns, classes))
    return X, np.argmax(scores - scores.mean(axis=0) + 0.3 * rng.normal(size=scores.shape), axis=1)


def clicks(rows=500_000, bits=20):
    """Twenty hashed indicators a row, most of them rare, and a label that is set about once in seven."""
    rng = np.random.default_rng(2)
    columns = (2 ** (bits * rng.random(20 * rows))).astype(np.int32)
    X = scipy.sparse.csr_matrix((np.ones(20 * rows), columns, np.arange(0, 20 * rows + 1, 20)), (rows, 2**bits))
    X.sum_duplicates()
    scores = X @ rng.laplace(0, 0.2, 2**bits)
    return X, (rng.random(rows) < scipy.special.expit(scores - scores.mean() - 2.3)).astype(int)


def categories(rows=300_000):
    """Six categorical columns of 30 unequal levels each, as indicators, and a target with heavy tails."""
    rng = np.random.default_rng(3)
    columns = (30 * rng.random((rows, 6)) ** 2).astype(np.int32) + 30 * np.arange(6, dtype=np.int32)
    X = scipy.sparse.csr_matrix((np.ones(6 * rows), columns.ravel(), np.arange(0, 6 * rows + 1, 6)), (rows, 180))
    return X, X @ rng.normal(size=180) + rng.standard_t(2, rows)


def correlated(rows, columns):
    """Standardised columns that share ten factors, and a target that follows a few of them."""
    rng = np.random.default_rng(4)
    X = rng.standard_normal((rows, columns))
    loadings = 0.3 * rng.normal(size=(10, columns))
    for first in range(0, rows, 10_000):
        X[first : first + 10_000] += rng.normal(size=(min(10_000, rows - first), 10)) @ loadings
    X /= np.sqrt(1 + np.square(loadings).sum(axis=0))
    return X, X[:, :10] @ rng.normal(0, 0.3, 10) + 0.5 * rng.normal(size=rows)


def raw_table():
    return load_breast_cancer(return_X_y=True)
