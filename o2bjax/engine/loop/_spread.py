"""Runs one function on many independent inputs, over all the processes, devices and cores there are."""

import functools
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from o2bjax._settings import PyTree
from o2bjax.engine.loop._groups import in_groups
from o2bjax.engine.loop._host import gather
from o2bjax.engine.loop._scan import Loop, under_transformation

Task = Callable[[PyTree, PyTree], PyTree]


def spread(task: Task, shared: PyTree, each: PyTree, shape: tuple[int, ...], loop: Loop, budget: int) -> PyTree:
    """Stacks `task(shared, one)` for every `one` along the leading axes `shape` of `each`, from one compilation.

    Each process takes an equal share and splits it among its devices, and all get the whole result. An
    accelerator runs its share side by side, in groups that fit in `budget` bytes. A CPU is faster taking it in turn,
    and one loop keeps only one core busy, so a lone CPU device gets a thread for each core.
    """
    if _stays_in_one_program(shared, loop):
        return _together(task, shared, each, shape, budget)
    count = math.prod(shape)
    each = _reshape(jax.device_get(each), shape, (count,))
    mine = _shares(each, jax.process_count())[jax.process_index()]
    if loop == "cpu" and jax.local_device_count() == 1 and jax.default_backend() == "cpu":
        results = _over_cores(task, shared, mine)
    else:
        results = _over_devices(task, shared, mine, None if loop == "cpu" else budget)
    results = jax.tree.map(lambda leaf: leaf[:count], gather(results))
    return jax.device_put(_reshape(results, (count,), shape))


def runs_side_by_side(count: int, shared: PyTree, loop: Loop) -> int:
    """The most of `count` runs that `spread` makes at once on one device."""
    if _stays_in_one_program(shared, loop):
        return count
    return 1 if loop == "cpu" else -(-count // jax.device_count())


def cpu_workers(shared: PyTree, loop: Loop) -> int:
    """How many threads or CPU devices take their runs in turn, which is 0 where the runs are made side by side."""
    if _stays_in_one_program(shared, loop) or loop != "cpu" or jax.default_backend() != "cpu":
        return 0
    return _usable_cores() if jax.device_count() == 1 else jax.device_count()


def _stays_in_one_program(shared: PyTree, loop: Loop) -> bool:
    return (jax.device_count() == 1 and loop != "cpu") or under_transformation() or _is_split(shared)


def _is_split(tree: PyTree) -> bool:
    """Whether some array needs several devices for itself, so that each run must have them all."""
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


@functools.partial(jax.jit, static_argnums=(0, 3, 4))
def _together(task: Task, shared: PyTree, each: PyTree, shape: tuple[int, ...], budget: int) -> PyTree:
    flat = (math.prod(shape),)
    return _reshape(in_groups(task, shared, _reshape(each, shape, flat), budget), flat, shape)


@functools.partial(jax.jit, static_argnums=0)
def _in_turn(task: Task, shared: PyTree, each: PyTree) -> PyTree:
    return jax.lax.map(functools.partial(task, shared), each)


@functools.partial(jax.jit, static_argnums=(0, 3, 4))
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


def _over_devices(task: Task, shared: PyTree, each: PyTree, budget: int | None) -> PyTree:
    count, mesh = _length(each), Mesh(np.array(jax.local_devices()), ("runs",), axis_types=(AxisType.Auto,))
    with jax.set_mesh(mesh):
        shared = jax.device_put(jax.tree.map(_local, shared), NamedSharding(mesh, PartitionSpec()))
        each = jax.device_put(_padded(each, 0, count + -count % mesh.size), NamedSharding(mesh, PartitionSpec("runs")))
        results = _on_mesh(task, shared, each, mesh, budget)
    return jax.tree.map(lambda leaf: leaf[:count], jax.device_get(results))


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _over_cores(task: Task, shared: PyTree, each: PyTree) -> PyTree:
    count, shared = _length(each), jax.tree.map(_local, shared) if jax.process_count() > 1 else shared
    shares = _shares(each, min(_usable_cores(), count))
    compiled = _in_turn.trace(task, shared, shares[0]).lower().compile()
    wide = jax.config.jax_enable_x64  # type: ignore[attr-defined]

    def work(share: PyTree) -> PyTree:
        with jax.enable_x64(wide):  # A caller's context does not reach other threads.
            return jax.device_get(compiled(shared, share))

    with ThreadPoolExecutor(len(shares)) as pool:
        parts = list(pool.map(work, shares))
    return jax.tree.map(lambda *leaves: np.concatenate(leaves)[:count], *parts)
