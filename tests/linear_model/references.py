"""Data, and objectives that are written out apart from the library."""

import numpy as np
import pytest
import scipy.sparse
import scipy.special
from sklearn import linear_model as peers
from sklearn.datasets import load_breast_cancer, load_diabetes, load_iris
from sklearn.preprocessing import scale

RAW_CANCER, SICK = load_breast_cancer(return_X_y=True)
CANCER = scale(RAW_CANCER), SICK
DIABETES = load_diabetes(return_X_y=True, scaled=False)
SCALED_DIABETES = scale(DIABETES[0]), DIABETES[1]
IRIS = load_iris(return_X_y=True)
ALPHA = 0.01

LOSSES = {
    "hinge": lambda m, y: np.maximum(1 - (2 * y - 1) * m, 0),
    "squared_hinge": lambda m, y: np.maximum(1 - (2 * y - 1) * m, 0) ** 2,
    "log_loss": lambda m, y: np.logaddexp(0, -(2 * y - 1) * m),
    "squared_error": lambda m, y: (m - y) ** 2 / 2,
    "huber": lambda m, y: scipy.special.huber(0.1, m - y),
    "epsilon_insensitive": lambda m, y: np.maximum(abs(m - y) - 0.1, 0),
    "quantile": lambda m, y: np.maximum(0.8 * (y - m), 0.2 * (m - y)),
}


def objective(ours, coef, intercept, X, y, weights=None):
    coef = np.atleast_2d(coef)
    scores = X @ coef.T + intercept
    if len(coef) == 1:
        losses = LOSSES[ours.loss](scores[:, 0], y)
    elif ours.loss == "log_loss":
        losses = -scipy.special.log_softmax(scores, axis=1)[np.arange(len(y)), y]
    else:
        losses = LOSSES[ours.loss](scores, np.eye(len(coef))[y]).sum(axis=1)
    l1 = {"l1": 1, "elasticnet": ours.l1_ratio}.get(ours.penalty, 0)
    penalty = bool(ours.penalty) * ours.alpha * (l1 * abs(coef).sum() + (1 - l1) * (coef**2).sum() / 2)
    return np.average(losses, weights=weights) + penalty


def assert_certified(ours, peer, X, y, weights=None):
    """The objective is as reported, the certificate is true, and the peer is accurate enough to show it."""
    value, best = (objective(ours, model.coef_, model.intercept_, X, y, weights) for model in (ours, peer))
    assert value == pytest.approx(ours.objective_, rel=1e-9)
    assert np.all(ours.history_["objective"] - ours.history_["gap"] <= best + 1e-12)
    assert best <= value * (1 + 1e-4)


def logistic(C, **options):
    return peers.LogisticRegression(C=C, **{"solver": "newton-cholesky", "tol": 1e-10} | options)


def text_like(rows=600, columns=200_000):
    rng = np.random.default_rng(0)
    lengths = np.minimum(rng.lognormal(2, 1, rows).astype(int), 300)
    places = (
        np.repeat(np.arange(rows, dtype=np.int32), lengths),
        (columns * rng.random(lengths.sum()) ** 8).astype(np.int32),
    )
    X = scipy.sparse.csr_array((rng.random(lengths.sum()), places), shape=(rows, columns))
    return X, 150 + X @ rng.normal(size=columns)
