"""One small problem for all the driver's tests, so that few programs are compiled."""

import jax
import jax.numpy as jnp
import numpy as np

import o2bjax as o2b
from o2bjax.engine.loop import unwrap_keys

ROWS = 101
X = (((np.arange(ROWS)[:, None] * [3, 5, 7, 11, 13] + [1, 2, 3, 4, 5]) % 17 - 8) / 8).astype(np.float32)
Y = np.where(X[:, 0] + X[:, 1] > X[::-1, 2], 1, -1).astype(np.float32)
DATA = X, Y
X0 = np.zeros(5, np.float32)


def loss(w, example):
    features, label = example
    return jnp.logaddexp(0, -label * (features @ w))


def length(w):
    return jnp.sqrt(w @ w)


def method(step_size=0.05):
    return o2b.classic(o2b.learners.OGD(step_size, o2b.domains.Ball(2.0)))


PLAIN = {"loss": loss, "x0": X0, "data": DATA, "method": method(), "key": jax.random.key(1)}
WATCHED = PLAIN | {
    "sampling": "shuffle",
    "record": length,
    "record_at": 6,
    "certificate": o2b.certificates.LowerModel(),
}
GRID = {name: value for name, value in PLAIN.items() if name != "key"} | {
    "method": [method(0.05), method(0.01), method(0.2)],
    "seeds": [4, 9, 2],
    "record": length,
    "record_at": 6,
    "certificate": o2b.certificates.HighProbability(gradient_bound=2.3),
}


def assert_same_bits(result, expected):
    result, expected = unwrap_keys((result, expected))
    assert jax.tree.structure(result) == jax.tree.structure(expected)
    for (path, leaf), wanted in zip(jax.tree.leaves_with_path(result), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(leaf, wanted, strict=True, err_msg=jax.tree_util.keystr(path))


def stop_after(step):
    return lambda result: np.all(result.step >= step)
