"""Runs one function on many independent inputs, over all the processes, devices and cores there are."""

import functools
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from o2bjax._settings import PyTree
from o2bjax._threads import with_callers_settings
from o2bjax.engine.loop._groups import in_groups
from o2bjax.engine.loop._host import gather, usable_devices
from o2bjax.engine.loop._scan import Loop, under_transformation
from o2bjax.tracing import jit_by_code

Task = Callable[[PyTree, PyTree], PyTree]


def spread(task: Task, shared: PyTree, each: PyTree, shape: tuple[int, ...], loop: Loop, budget: int) -> PyTree:
    """Stacks `task(shared, one)` for every `one` along the leading axes `shape` of `each`, from one compilation.

    `shared` holds the `Code` of any user's code in it.

    Each device takes an equal share, and all processes get the whole result. An accelerator runs its share under
    `vmap`, in groups that fit in `budget` bytes. A CPU is faster with one run after another, and one loop keeps only
    one core busy, so a lone CPU device gets a thread for each core.
    """
    if _stays_in_one_program(shared, loop):
        return _together(task, shared, each, shape, budget)
    count, devices, process = math.prod(shape), usable_devices(), jax.process_index()
    own_devices = [device for device in devices if device.process_index == process]
    sizes: Any = np.bincount([device.process_index for device in devices]) * -(-count // len(devices))
    mine = _padded(_reshape(jax.device_get(each), shape, (count,)), sizes[:process].sum(), sizes[process])
    if loop == "cpu" and len(own_devices) == 1 and own_devices[0].platform == "cpu":
        results = _over_cores(task, shared, mine)
    else:
        results = _over_devices(task, shared, mine, own_devices, None if loop == "cpu" else budget)
    if len(sizes) > 1:
        is_real = (np.arange(sizes.max()) < sizes[:, None]).ravel()
        results = jax.tree.map(lambda leaf: leaf[is_real], gather(_padded(results, 0, sizes.max())))
    return jax.device_put(_reshape(jax.tree.map(lambda leaf: leaf[:count], results), (count,), shape))


def runs_side_by_side(count: int, shared: PyTree, loop: Loop) -> int:
    """The most of `count` runs that `spread` makes at once on one device."""
    if _stays_in_one_program(shared, loop):
        return count
    return 1 if loop == "cpu" else -(-count // len(usable_devices()))


def cpu_workers(shared: PyTree, loop: Loop) -> int:
    """How many threads or CPU devices take their runs in turn, which is 0 where the runs are made side by side."""
    devices = usable_devices()
    if _stays_in_one_program(shared, loop) or loop != "cpu" or devices[0].platform != "cpu":
        return 0
    return _usable_cores() if len(devices) == 1 else len(devices)


def _stays_in_one_program(shared: PyTree, loop: Loop) -> bool:
    return (len(usable_devices()) == 1 and loop != "cpu") or under_transformation() or _is_split(shared)


def _is_split(tree: PyTree) -> bool:
    """Whether some array is sharded, in which case every run needs all the devices."""
    return any(isinstance(leaf, jax.Array) and not leaf.is_fully_replicated for leaf in jax.tree.leaves(tree))


def _reshape(tree: PyTree, old: tuple[int, ...], new: tuple[int, ...]) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.reshape(*new, *leaf.shape[len(old) :]), tree)


def _length(each: PyTree) -> int:
    return len(jax.tree.leaves(each)[0])


def _padded(each: PyTree, first: int, size: int) -> PyTree:
    """`size` inputs from `first` on. The last is repeated if need be, so that all shares have one shape."""
    places = np.minimum(np.arange(first, first + size), _length(each) - 1)
    return jax.tree.map(lambda leaf: leaf[places], each)


def _shares(each: PyTree, number: int) -> list[PyTree]:
    size = -(-_length(each) // number)
    return [each] if number == 1 else [_padded(each, part * size, size) for part in range(number)]


@functools.partial(jit_by_code, static_argnums=(0, 3, 4))
def _together(task: Task, shared: PyTree, each: PyTree, shape: tuple[int, ...], budget: int) -> PyTree:
    flat = (math.prod(shape),)
    return _reshape(in_groups(task, shared, _reshape(each, shape, flat), budget), flat, shape)


@functools.partial(jit_by_code, static_argnums=(0,))
def _in_turn(task: Task, shared: PyTree, each: PyTree) -> PyTree:
    return jax.lax.map(functools.partial(task, shared), each)


@functools.partial(jit_by_code, static_argnums=(0, 3, 4))
def _on_mesh(task: Task, shared: PyTree, each: PyTree, mesh: Mesh, budget: int | None) -> PyTree:
    """Each device makes its share side by side, or in turn if there is no `budget`."""

    def share(shared: PyTree, each: PyTree) -> PyTree:
        return _in_turn(task, shared, each) if budget is None else in_groups(task, shared, each, budget)

    by_runs = PartitionSpec("runs")
    return jax.shard_map(share, mesh=mesh, in_specs=(PartitionSpec(), by_runs), out_specs=by_runs, check_vma=False)(
        shared, each
    )


def _local(leaf: PyTree) -> PyTree:
    """This process's copy of an array that every process holds."""
    return leaf.addressable_data(0) if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable else leaf


def _over_devices(task: Task, shared: PyTree, each: PyTree, devices: list[Any], budget: int | None) -> PyTree:
    mesh = Mesh(np.array(devices), ("runs",), axis_types=(AxisType.Auto,))
    with jax.set_mesh(mesh):
        shared = jax.device_put(jax.tree.map(_local, shared), NamedSharding(mesh, PartitionSpec()))
        each = jax.device_put(each, NamedSharding(mesh, PartitionSpec("runs")))
        return jax.device_get(_on_mesh(task, shared, each, mesh, budget))


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _over_cores(task: Task, shared: PyTree, each: PyTree) -> PyTree:
    count, shared = _length(each), jax.tree.map(_local, shared) if jax.process_count() > 1 else shared
    shares = _shares(each, min(_usable_cores(), count))
    compiled = _in_turn.trace(task, shared, shares[0]).lower().compile()

    @with_callers_settings
    def work(share: PyTree) -> PyTree:
        with jax.disable_jit(False):  # JAX would refuse to run a program that is already compiled.
            return jax.device_get(compiled(*jax.tree.leaves((shared, share))))

    with ThreadPoolExecutor(len(shares)) as pool:
        parts = list(pool.map(work, shares))
    return jax.tree.map(lambda *leaves: np.concatenate(leaves)[:count], *parts)
