"""Rows that are sharded over devices and hosts, and batches that are drawn without gathering all the rows."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from o2bjax._settings import PyTree, Settings, is_traced, static
from o2bjax.engine.loop import gather, unwrap_keys, wrap_keys

_EVERYWHERE = PartitionSpec()


class ShardedBatch(Settings):
    """Examples sharded over the devices, padded so that the shards are equal.

    Attributes:
        spans: The start and the length of each range of rows that are not padding.
    """

    arrays: PyTree
    spans: tuple[tuple[int, int], ...] = static()


class Layout(Settings):
    """Where the rows are. Every shard has room for the same number, and its first `counts[shard]` are real."""

    mesh: Any = static()
    axes: tuple[Any, ...] = static()
    counts: tuple[int, ...] = static()

    @property
    def _by_rows(self) -> PartitionSpec:
        return PartitionSpec(self.axes)

    def _on_each_shard(self, function: Callable[..., PyTree], inputs: Any, output: PartitionSpec) -> Any:
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=inputs, out_specs=output, axis_names=set(self.axes), check_vma=False
        )

    def _collective(self, operation: Callable[..., Array], value: Array) -> Array:
        """XLA keeps these operations even on a single shard, where they would only split the loop's kernel."""
        return operation(value, self.axes, tiled=True) if len(self.counts) > 1 else value

    def _exchange(self, add_up: Callable[[Array], Array], arrays: PyTree, rows: Array) -> PyTree:
        """Each shard contributes those of `rows` that it holds and zeros for the rest, so a sum assembles them."""
        shard = jax.lax.axis_index(self.axes)
        bounds = jnp.asarray(np.cumsum((0, *self.counts)), rows.dtype)
        is_mine = (rows >= bounds[shard]) & (rows < bounds[shard + 1])
        places = jnp.where(is_mine, rows - bounds[shard], 0)

        def assembled(leaf: Array) -> Array:
            picked = leaf.at[places].get(mode="promise_in_bounds")
            offered = jnp.where(jnp.expand_dims(is_mine, range(rows.ndim, picked.ndim)), picked, 0)
            return add_up(offered).astype(leaf.dtype)

        return jax.tree.map(assembled, arrays)

    def replicate(self, tree: PyTree) -> PyTree:
        """Replicates `tree` over the mesh. A run's output is replicated too, so resuming compiles nothing new."""
        if is_traced(tree) or isinstance(self.mesh, jax.sharding.AbstractMesh):
            return tree
        everywhere = NamedSharding(self.mesh, _EVERYWHERE)

        def placed(leaf: Any) -> Array:
            if isinstance(leaf, Array) and leaf.sharding.device_set == everywhere.device_set:
                return leaf
            if everywhere.is_fully_addressable:
                return jax.device_put(leaf, everywhere)  # type: ignore[no-any-return]
            # `device_put` makes this check too, but only for processes that have equally many devices.
            own = np.asarray(leaf)
            if any(other.tobytes() != own.tobytes() for other in gather(own[None])):
                raise ValueError("the processes must all pass the same x0, method and key to a run on sharded data")
            return jax.make_array_from_process_local_data(everywhere, own, own.shape)

        return wrap_keys(jax.tree.map(placed, unwrap_keys(tree)))

    def row(self, arrays: PyTree, index: Array) -> PyTree:
        """One example, on every device."""
        exchange = functools.partial(self._exchange, lambda offered: jax.lax.psum(offered, self.axes))
        return self._on_each_shard(exchange, (self._by_rows, _EVERYWHERE), _EVERYWHERE)(arrays, index)

    def take(self, arrays: PyTree, rows: Array) -> ShardedBatch:
        exchange = functools.partial(self._exchange, functools.partial(self._collective, jax.lax.psum_scatter))
        # Padding repeats a real row, since zeros might give the loss a NaN gradient.
        padded = jnp.append(rows, jnp.broadcast_to(rows[0], -len(rows) % len(self.counts)))
        taken = self._on_each_shard(exchange, (self._by_rows, _EVERYWHERE), self._by_rows)(arrays, padded)
        return ShardedBatch(taken, ((0, len(rows)),))

    def whole(self, arrays: PyTree) -> ShardedBatch:
        """All the rows, left where they are."""
        return ShardedBatch(arrays, tuple((shard * max(self.counts), count) for shard, count in enumerate(self.counts)))

    def without_padding(self, batch: ShardedBatch) -> PyTree:
        """The real rows of `batch`. They stay split among the devices if each has equally many."""

        def real_rows(leaf: Array) -> Array:
            if sum(count for _, count in batch.spans) == len(leaf):
                return leaf
            gathered = functools.partial(jax.lax.all_gather, axis_name=self.axes, tiled=True)
            leaf = self._on_each_shard(gathered, self._by_rows, _EVERYWHERE)(leaf)
            return jnp.concatenate([leaf[first : first + count] for first, count in batch.spans])

        return jax.tree.map(real_rows, batch.arrays)

    def total(self, function: Callable[..., PyTree], arrays: PyTree, *shared: PyTree) -> PyTree:
        """The sum over the shards of `function(a shard of the arrays, *shared)`."""

        def share(arrays: PyTree, shared: PyTree) -> PyTree:
            return jax.lax.psum(function(arrays, *shared), self.axes)

        return self._on_each_shard(share, (self._by_rows, _EVERYWHERE), _EVERYWHERE)(arrays, shared)

    def gathered(self, function: Callable[[PyTree], PyTree], arrays: PyTree) -> PyTree:
        """The rows that `function` picks from each shard of the arrays, on every device."""

        def share(arrays: PyTree) -> PyTree:
            return jax.lax.all_gather(function(arrays), self.axes, tiled=True)

        return self._on_each_shard(share, (self._by_rows,), _EVERYWHERE)(arrays)

    def is_real(self) -> Array:
        """A mask of the rows that are not padding, sharded like the rows."""

        def share() -> Array:
            return jnp.arange(max(self.counts)) < jnp.asarray(self.counts)[jax.lax.axis_index(self.axes)]

        return self._on_each_shard(share, (), self._by_rows)()  # type: ignore[no-any-return]

    def map(self, function: Callable[[PyTree, PyTree], Array], x: PyTree, batch: ShardedBatch) -> Array:
        """`function(x, example)` for each example, computed where the example is."""

        def share(x: PyTree, examples: PyTree) -> Array:
            return self._collective(jax.lax.all_gather, jax.vmap(function, (None, 0))(x, examples))

        values = self._on_each_shard(share, (_EVERYWHERE, self._by_rows), _EVERYWHERE)(x, batch.arrays)
        return jnp.concatenate([values[first : first + count] for first, count in batch.spans])


class ShardedData(Settings):
    """What `shard_rows` returns: padded global arrays, and the layout that tells their real rows."""

    arrays: PyTree
    layout: Layout


def deal(data: PyTree, count: int, devices: Sequence[Any]) -> ShardedData:
    """Shards this process's `count` rows over those of `devices` that belong to it."""
    devices = sorted(devices, key=lambda device: device.process_index)
    owners = [device.process_index for device in devices]
    if set(owners) != set(range(jax.process_count())):
        raise ValueError("devices must include at least one of every process")
    totals = gather(np.array([count], np.int32)).tolist()
    if sum(totals) > np.iinfo(np.int32).max:
        raise ValueError(f"shard_rows takes fewer than 2³¹ rows in all, got {sum(totals):,}")
    spans = []
    for owner, total in enumerate(totals):
        bounds = [total * part // owners.count(owner) for part in range(owners.count(owner) + 1)]
        spans += [range(low, high) for low, high in itertools.pairwise(bounds)]
    mesh = Mesh(np.array(devices), ("rows",), axis_types=(AxisType.Auto,))
    layout = Layout(mesh, ("rows",), tuple(map(len, spans)))
    room = max(layout.counts)

    def dealt(leaf: Any) -> Array:
        leaf = np.asarray(leaf)
        shards = [
            jax.device_put(leaf[np.minimum(span.start + np.arange(room), max(span.stop - 1, span.start))], device)
            for device, span in zip(devices, spans, strict=True)
            if device.process_index == jax.process_index()
        ]
        shape = (room * len(devices), *leaf.shape[1:])
        return jax.make_array_from_single_device_arrays(shape, NamedSharding(mesh, layout._by_rows), shards)

    return ShardedData(jax.tree.map(dealt, data), layout)


def as_sharded(arrays: PyTree, count: int) -> ShardedData | None:
    """The layout that the user gave `arrays`, if any leaf is split by rows."""
    for sharding in map(_sharding, jax.tree.leaves(arrays)):
        spec: Any = getattr(sharding, "spec", ())
        if len(spec) and spec[0] is not None:
            axes = spec[0] if isinstance(spec[0], tuple) else (spec[0],)
            shards = math.prod(sharding.mesh.shape[axis] for axis in axes)
            layout = Layout(sharding.mesh, axes, (count // shards,) * shards)
            return ShardedData(jax.tree.map(functools.partial(_split_by_rows, layout), arrays), layout)
    return None


def may_be_split(arrays: PyTree) -> bool:
    """Whether `arrays` lie on a mesh with auto axes, where a trace does not show whether they are sharded."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(arrays))
    return any(mesh.shape[axis] > 1 for mesh in meshes for axis in mesh.auto_axes)


def _sharding(leaf: Array) -> Any:
    return jax.typeof(leaf).sharding if isinstance(leaf, jax.core.Tracer) else leaf.sharding


def _split_by_rows(layout: Layout, leaf: Array) -> Array:
    if any(getattr(_sharding(leaf), "spec", ())[:1]):
        return leaf
    place = jax.sharding.reshard if isinstance(layout.mesh, jax.sharding.AbstractMesh) else jax.device_put
    return place(leaf, NamedSharding(layout.mesh, layout._by_rows))
