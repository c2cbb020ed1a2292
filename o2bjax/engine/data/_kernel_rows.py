"""Reads a row so that XLA keeps the loop's step as one kernel.

From jax 0.12.2, a step becomes ten times slower on a CPU if two of its operations could run side by side and each
touches a large array. XLA fuses a row's read into every operation that uses the row, so they all touch the data.
"""

import jax
import jax.numpy as jnp
from jax import Array

from o2bjax._numerics import row_of
from o2bjax._settings import PyTree

_FIRST_AFFECTED = (0, 12, 2)
_LARGE_BYTES = 1 << 18  # XLA counts an array of this size as large.
_NARROW_ROW = 32  # XLA repeats the product with a row this narrow in each operation that needs it.


def _is_large(array: Array) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.number) and array.size * array.dtype.itemsize >= _LARGE_BYTES)


def _in_turn(arrays: PyTree, row: Array) -> PyTree:
    leaves, structure = jax.tree.flatten(arrays)
    for place, leaf in enumerate(leaves):
        leaves[place] = row_of(leaf, row)
        if _is_large(leaf):
            leaves[place] = jax.lax.optimization_barrier(leaves[place])
            # No row is negative, but XLA does not know that, and so waits for this read before the next.
            row = jnp.where(row < 0, (leaves[place].ravel()[0] != 0).astype(row.dtype), row)
    return jax.tree.unflatten(structure, leaves)


def row_for_kernel(arrays: PyTree, row: Array, is_short: bool) -> PyTree:
    """`row_of`, with each large array read just once, and after the one before.

    XLA does not split a short step that reads one large array of wide rows, so that case skips the barrier's copy.
    """
    large = list(filter(_is_large, jax.tree.leaves(arrays)))
    is_spared = is_short and len(large) == 1 and large[0].size > _NARROW_ROW * len(large[0])
    if jax.__version_info__ < _FIRST_AFFECTED or not large or is_spared:
        return row_of(arrays, row)
    return jax.lax.platform_dependent(arrays, row, cpu=_in_turn, default=row_of)
