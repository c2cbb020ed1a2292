"""Brings rows into a CPU's cache before the steps that read them.

Each step needs the one before, so steps that read random rows of a large table wait for memory in turn. A loop that
only touches those rows has many requests under way at once.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array

from o2bjax._numerics import row_of
from o2bjax._settings import PyTree

STEPS_AHEAD = 64  # The rows of this many steps must fit in a core's cache.
_WIDEST_ROW_BYTES = 4096  # The processor's own prefetching keeps up with a longer row.
_CACHED_TABLE_BYTES = 1 << 22  # A smaller table stays in the cache, so touching its rows is wasted work.
_CACHE_LINE_BYTES = 64


def worth_prefetching(tables: PyTree) -> list[Array]:
    """The large, unsharded leaves of `tables`. There are none before jax 0.12, where short loops are slow."""

    def gains(table: Array) -> bool:
        if not jnp.issubdtype(table.dtype, jnp.number) or any(jax.typeof(table).sharding.spec):
            return False
        row_bytes = math.prod(table.shape[1:]) * table.dtype.itemsize
        return row_bytes <= _WIDEST_ROW_BYTES and row_bytes * len(table) > _CACHED_TABLE_BYTES

    return list(filter(gains, jax.tree.leaves(tables))) if jax.__version_info__ >= (0, 12) else []


def after_prefetching(table: Array, rows: Array, low: Array, high: Array) -> Array:
    """`low`, once one entry has been read from each cache line of the rows numbered `rows[low:high]`."""

    def entries(i: Array) -> Array:
        return row_of(table, row_of(rows, i)).ravel()[:: _CACHE_LINE_BYTES // table.dtype.itemsize]

    seen = jax.lax.fori_loop(low + 1, high, lambda i, seen: seen + entries(i), entries(low))
    # No range ends below zero, but XLA does not know that, and so keeps the reads.
    return jnp.where(high < 0, (seen[0] != 0).astype(low.dtype), low)
