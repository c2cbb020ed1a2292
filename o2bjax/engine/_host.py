"""Moving results between the devices, the host and the other processes."""

from typing import Any

import jax
import numpy as np

from o2bjax._settings import PyTree


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def raw(tree: PyTree) -> PyTree:
    """`tree` with each random key, which NumPy cannot hold, replaced by its data."""
    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if _is_key(leaf) else leaf, tree)


def with_keys(tree: PyTree, template: PyTree) -> PyTree:
    """Undoes `raw`, given a tree that has keys in the same places."""

    def restore(leaf: Any, like: Any) -> Any:
        return jax.random.wrap_key_data(leaf, impl=jax.random.key_impl(like)) if _is_key(like) else leaf

    return jax.tree.map(restore, tree, template)


def to_host(tree: PyTree) -> PyTree:
    return jax.tree.map(np.asarray, raw(tree))


def spans_processes(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.Array) and not leaf.is_fully_addressable for leaf in jax.tree.leaves(tree))


def gather(tree: PyTree) -> PyTree:
    """Every process's NumPy arrays, joined along their first axis. All processes must call it."""
    if jax.process_count() == 1:
        return tree
    from jax.experimental import multihost_utils

    return multihost_utils.process_allgather(tree, tiled=True)
