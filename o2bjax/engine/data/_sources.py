"""Where examples come from: rows of arrays, a sampling function, or nowhere."""

import abc
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, TypeAlias, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from o2bjax._inputs import checked_rows
from o2bjax._numerics import row_of
from o2bjax._settings import PyTree, Settings, require_count, static
from o2bjax.engine.data import _indices
from o2bjax.engine.data._kernel_rows import row_for_kernel
from o2bjax.engine.data._shards import Layout, ShardedBatch, ShardedData, as_sharded, deal, may_be_split

Sampling: TypeAlias = Literal["iid", "shuffle", "sequential"]
Regime: TypeAlias = Literal["exact", "iid", "epochs"]

PROBE_EXAMPLES = 128  # A certificate evaluates these a few hundred times, which must stay cheap.


class Source(Settings, abc.ABC):
    """Supplies each step's batch in two stages: random work for a block of steps, then a cheap look-up."""

    batch_size: int = static()

    @property
    def needs_key(self) -> bool:
        return True

    @property
    @abc.abstractmethod
    def regime(self) -> Regime:
        """What certificates may assume about the gradients."""

    @property
    def steps_in_first_pass(self) -> int:
        """How many steps can be made before a row comes up again, if the rows are visited in passes, and else 0."""
        return 0

    @property
    def read_at_random(self) -> PyTree:
        """The arrays on one device of which a step reads just the row that its ticket names, if that is random."""
        return None

    @abc.abstractmethod
    def draw(self, key: Array, steps: Array) -> PyTree:
        """A ticket for each of `steps`, which count from 0: the step's row numbers, or else its examples."""

    def fetch(self, ticket: PyTree) -> PyTree:
        """The example for a ticket, or a stack of examples if `batch_size` is above 1."""
        return ticket

    def fetch_for_step(self, ticket: PyTree, is_short: bool) -> PyTree:
        """`fetch`, in the way that suits a step of the loop. A short step has only a few operations."""
        return self.fetch(ticket)

    def probe_batch(self) -> PyTree:
        """A stack of examples that depends on the data alone, on which a certificate tests the loss."""
        raise NotImplementedError(f"{type(self).__name__} has no examples to test a loss on")

    def each(self, function: Callable[[PyTree, PyTree], Array], x: PyTree, batch: PyTree) -> Array:
        """`function(x, example)` for each example of a stack."""
        return jax.vmap(function, (None, 0))(x, batch)

    def whole(self, batch: PyTree) -> PyTree:
        """What `fetch` returned, as plain arrays with a leading axis of `batch_size`."""
        return (
            jax.tree.map(lambda leaf: jnp.expand_dims(leaf, 0), batch)
            if self.batch_size == 1
            else self.as_arrays(batch)
        )

    def as_arrays(self, stack: PyTree) -> PyTree:
        """A stack of examples as plain arrays."""
        return stack

    def colocate(self, progress: PyTree) -> PyTree:
        """Moves `progress` to the devices that hold the examples."""
        return progress


class NoData(Source):
    """A deterministic objective: the loss gets None as its example."""

    @property
    def needs_key(self) -> bool:
        return False

    @property
    def regime(self) -> Regime:
        return "exact"

    def draw(self, key: Array, steps: Array) -> None:
        return None


class Sampler(Source):
    """Examples from a function of a key."""

    sample: Callable[[Array], PyTree]

    @property
    def regime(self) -> Regime:
        return "iid"

    def draw(self, key: Array, steps: Array) -> PyTree:
        def batch(step: Array) -> PyTree:
            step_key = jax.random.fold_in(key, step)
            if self.batch_size == 1:
                return self.sample(step_key)
            return jax.vmap(self.sample)(jax.random.split(step_key, self.batch_size))

        return jax.vmap(batch)(steps)

    def probe_batch(self) -> PyTree:
        return jax.vmap(self.sample)(jax.random.split(jax.random.key(0), PROBE_EXAMPLES))


class Rows(Source):
    """Examples from the first `count` rows of a pytree of arrays."""

    arrays: PyTree
    count: int = static()
    sampling: Sampling = static()

    @property
    def needs_key(self) -> bool:
        return self.sampling != "sequential"

    @property
    def regime(self) -> Regime:
        if self.count == 1 or (self.sampling != "iid" and self.batch_size % self.count == 0):
            return "exact"
        return "iid" if self.sampling == "iid" else "epochs"

    @property
    def steps_in_first_pass(self) -> int:
        return 0 if self.sampling == "iid" else self.count // self.batch_size

    @property
    def read_at_random(self) -> PyTree:
        is_one_random_row = self.batch_size == 1 and self.sampling != "sequential"
        return self.arrays if is_one_random_row and not may_be_split(self.arrays) else None

    def row_at(self, key: Array, epoch: Array, place: Array) -> Array:
        """The row that a pass visits at `place`."""
        if self.sampling == "shuffle":
            return _indices.shuffled_rows(key, epoch, place, self.count)
        return place.astype(jnp.int32)

    def draw(self, key: Array, steps: Array) -> Array:
        if self.sampling == "iid":
            rows = _indices.independent_rows(key, steps, self.batch_size, self.count)
        else:
            rows = self.row_at(key, *_indices.positions(steps, self.batch_size, self.count))
        return rows[:, 0] if self.batch_size == 1 else rows

    def fetch_for_step(self, ticket: Array, is_short: bool) -> PyTree:
        if self.batch_size == 1 and not may_be_split(self.arrays):
            return row_for_kernel(self.arrays, ticket, is_short)
        return self.fetch(ticket)

    def fetch(self, ticket: Array) -> PyTree:
        if self.batch_size == 1 and may_be_split(self.arrays):
            # XLA would all-gather a sharded array to slice one row, but it fetches two rows from their shards.
            return jax.tree.map(lambda pair: pair[0], self.take(jnp.stack([ticket, ticket])))
        if self.batch_size == 1:
            return row_of(self.arrays, ticket)
        if self.sampling == "sequential" and self.batch_size == self.count:
            return jax.tree.map(lambda leaf: leaf[: self.count], self.arrays)
        return self.take(ticket)

    def probe_rows(self) -> np.ndarray:
        """Evenly spaced row numbers."""
        return np.linspace(0, self.count - 1, min(self.count, PROBE_EXAMPLES)).astype(np.int64)

    def probe_batch(self) -> PyTree:
        return self.take(jnp.asarray(self.probe_rows(), jnp.int32))

    def take(self, rows: Array) -> PyTree:
        return jax.tree.map(lambda leaf: leaf.at[rows].get(mode="promise_in_bounds"), self.arrays)


class ShardedRows(Rows):
    """Rows that are split among devices. Each device works on a share of every batch."""

    layout: Layout
    read_at_random = None

    def fetch_for_step(self, ticket: Array, is_short: bool) -> PyTree:
        return super().fetch_for_step(ticket, is_short) if len(self.layout.counts) == 1 else self.fetch(ticket)

    def fetch(self, ticket: Array) -> PyTree:
        if self.batch_size == 1:
            return self.layout.row(self.arrays, ticket)
        if self.sampling == "sequential" and self.batch_size == self.count:
            return self.layout.whole(self.arrays)
        return self.take(ticket)

    def take(self, rows: Array) -> ShardedBatch:
        return self.layout.take(self.arrays, rows)

    def each(self, function: Callable[[PyTree, PyTree], Array], x: PyTree, batch: ShardedBatch) -> Array:
        return self.layout.map(function, x, batch)

    def as_arrays(self, stack: ShardedBatch) -> PyTree:
        return self.layout.without_padding(stack)

    def colocate(self, progress: PyTree) -> PyTree:
        return self.layout.replicate(progress)


def count_rows(data: PyTree) -> int:
    """The common length of the leaves of `data`."""
    lengths = {}
    for path, leaf in jax.tree.leaves_with_path(data, lambda node: hasattr(node, "todense")):
        name = "data" + jax.tree_util.keystr(path)
        if hasattr(leaf, "todense"):
            method = "toarray" if hasattr(leaf, "toarray") else "todense"
            raise TypeError(
                f"{name} is a sparse matrix. Make it dense with .{method}(). "
                "o2bjax.linear_model takes SciPy's sparse matrices, and so does solve with one of o2bjax.losses."
            )
        if isinstance(leaf, Iterator):
            raise TypeError(f"{name} is an iterator. Only o2bjax.drive takes one, and only as the whole of data.")
        if not np.shape(leaf):
            raise ValueError(f"{name} must be an array with one row an example, got {leaf!r}")
        lengths[name] = np.shape(leaf)[0]
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{name} has {length}" for name, length in lengths.items())
        raise ValueError(f"the leaves of data must have the same number of rows, but {listed}")
    if not any(lengths.values()):
        raise ValueError("data has no rows")
    return max(lengths.values())


def require_sampling(sampling: Sampling) -> Sampling:
    if sampling not in get_args(Sampling):
        raise ValueError(f"sampling must be one of {get_args(Sampling)}, got {sampling!r}")
    return sampling


def shard_rows(data: PyTree, devices: Sequence[Any] | None = None) -> ShardedData:
    """Deals any number of rows over the devices, for data-parallel mini-batches in `minimize` and `drive`.

    With several processes, all must call it, each with its own rows. They are numbered in the order of the
    processes, and never leave their host except as part of a batch.

    Args:
        data: A pytree of arrays with one row an example.
        devices: The devices to use; all of them by default.

    Returns:
        A pytree to pass as `data`.

    Examples:
        >>> import numpy as np, o2bjax as o2b
        >>> rows, method = o2b.shard_rows(np.array([1.0, 2.0, 3.0])), o2b.classic(o2b.learners.OGD(0.05))
        >>> options = {"steps": 1000, "batch_size": 3, "sampling": "sequential"}
        >>> round(float(o2b.minimize(lambda x, row: (x - row) ** 2, 0.0, rows, method, **options).x), 1)
        2.0
    """
    count = count_rows(data)
    return deal(checked_rows("data", data), count, jax.devices() if devices is None else devices)


def as_source(data: Any, batch_size: int, sampling: Sampling) -> Source:
    """Checks what the user passed as `data`, and moves arrays to the device."""
    if isinstance(data, Source):
        return data
    batch_size = require_count("batch_size", batch_size)
    require_sampling(sampling)
    if data is None:
        if batch_size != 1 or sampling == "shuffle":
            warnings.warn("batch_size and sampling have no effect with data=None", stacklevel=3)
        return NoData(1)
    if callable(data):
        if sampling != "iid":
            raise ValueError(f'sampling="{sampling}" needs rows; a sampling function only gives "iid" examples')
        return Sampler(batch_size, data)
    if not isinstance(data, ShardedData):
        count = count_rows(data)
        arrays = jax.tree.map(jnp.asarray, checked_rows("data", data))
        data = as_sharded(arrays, count)
        if data is None:
            return Rows(batch_size, arrays, count, sampling)
    return ShardedRows(batch_size, data.arrays, sum(data.layout.counts), sampling, data.layout)
