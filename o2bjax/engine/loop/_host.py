"""Moving results between the devices, the host and the other processes."""

from typing import Any

import jax

from o2bjax._settings import PyTree, Settings, static


class _RawKey(Settings):
    data: Any
    impl: Any = static()


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def unwrap_keys(tree: PyTree) -> PyTree:
    """`tree` with each random key, which NumPy cannot hold, replaced by a node that holds its data."""

    def unwrapped(leaf: Any) -> Any:
        return _RawKey(jax.random.key_data(leaf), jax.random.key_impl(leaf)) if _is_key(leaf) else leaf

    return jax.tree.map(unwrapped, tree)


def wrap_keys(tree: PyTree) -> PyTree:
    """Undoes `unwrap_keys`."""

    def wrapped(node: Any) -> Any:
        return jax.random.wrap_key_data(node.data, impl=node.impl) if isinstance(node, _RawKey) else node

    return jax.tree.map(wrapped, tree, is_leaf=lambda node: isinstance(node, _RawKey))


def spans_processes(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.Array) and not leaf.is_fully_addressable for leaf in jax.tree.leaves(tree))


def gather(tree: PyTree) -> PyTree:
    """Every process's NumPy arrays, joined along their first axis. All processes must call it."""
    if jax.process_count() == 1:
        return tree
    from jax.experimental import multihost_utils

    return multihost_utils.process_allgather(tree, tiled=True)
