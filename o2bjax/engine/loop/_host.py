"""Moving results between the devices, the host and the other processes."""

import functools
from typing import Any

import jax
import jax.extend.backend
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree, Settings, static


class _RawKey(Settings):
    data: Any
    impl: Any = static()


def unwrap_keys(tree: PyTree) -> PyTree:
    """`tree` with each random key, which NumPy cannot hold, replaced by a node that holds its data."""

    def unwrapped(leaf: Any) -> Any:
        return _RawKey(jax.random.key_data(leaf), jax.random.key_impl(leaf)) if nx.is_key(leaf) else leaf

    return jax.tree.map(unwrapped, tree)


def wrap_keys(tree: PyTree) -> PyTree:
    """Undoes `unwrap_keys`."""

    def wrapped(node: Any) -> Any:
        return jax.random.wrap_key_data(node.data, impl=node.impl) if isinstance(node, _RawKey) else node

    return jax.tree.map(wrapped, tree, is_leaf=lambda node: isinstance(node, _RawKey))


def spans_processes(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.Array) and not leaf.is_fully_addressable for leaf in jax.tree.leaves(tree))


def usable_devices() -> list[Any]:
    """The devices of all processes that runs may go to: the one that `jax.default_device` names, or all of its kind."""
    default = jax.extend.backend.get_default_device()
    is_named = isinstance(jax.config.jax_default_device, jax.Device) and jax.process_count() == 1  # type: ignore[attr-defined]
    return [default] if is_named else jax.devices(default.platform)


def gather(tree: PyTree) -> PyTree:
    """Every process's NumPy arrays, joined along their first axis. All processes must call it."""
    if jax.process_count() == 1:
        return tree
    # JAX's `process_allgather` needs equally many devices in every process, so this uses just one of each.
    devices = [jax.local_devices(process)[0] for process in range(jax.process_count())]
    mesh = Mesh(np.array(devices), ("processes",), axis_types=(AxisType.Auto,))
    spread_out = functools.partial(
        jax.make_array_from_process_local_data, NamedSharding(mesh, PartitionSpec("processes"))
    )
    with jax.set_mesh(mesh):
        joined = _replicated(jax.tree.map(lambda leaf: spread_out(np.asarray(leaf)), tree))
    return jax.tree.map(lambda leaf: np.asarray(leaf.addressable_data(0)), joined)


_replicated = jax.jit(lambda tree: tree, out_shardings=PartitionSpec())
