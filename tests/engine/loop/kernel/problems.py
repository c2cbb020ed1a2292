"""Small problems of any width, and the comparison of a kernel's result with another loop's."""

import jax
import jax.numpy as jnp
import numpy as np

from o2bjax.engine.loop import unwrap_keys


def table(width, dtype=np.float32, rows=53):
    random = np.random.default_rng(width)
    X = random.standard_normal((rows, width)) / np.sqrt(width)
    return X.astype(dtype), np.sign(X[:, 0] + random.standard_normal(rows) / np.sqrt(width)).astype(dtype)


def logistic(w, example):
    return jnp.logaddexp(0, -example[1] * (example[0] @ w))


def assert_agree(found, expected):
    """Each leaf agrees to half the digits of its type, as two orders of summation do over a short, stable run."""
    found, expected = jax.device_get(unwrap_keys((found, expected)))
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for (path, leaf), wanted in zip(jax.tree.leaves_with_path(found), jax.tree.leaves(expected), strict=True):
        name, digits = jax.tree_util.keystr(path), np.sqrt(np.finfo(leaf.dtype).eps) if leaf.dtype.kind == "f" else 0
        if not name.endswith("excess"):  # What rounding has added to a sum is not the same in two orders.
            size = np.abs(wanted, dtype=float).max(initial=digits * 10, where=np.isfinite(wanted))
            np.testing.assert_allclose(leaf, wanted, rtol=0, atol=digits * size, err_msg=name, strict=True)
