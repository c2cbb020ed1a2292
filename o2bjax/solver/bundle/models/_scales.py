"""The sizes of the rows' gradients and losses, from which every metric starts."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from o2bjax import _numerics as nx
from o2bjax.solver.bundle._lagrangian import Lagrangian
from o2bjax.solver.bundle._state import Probe
from o2bjax.solver.problem import block_tangents, noise, row_bytes

FEW_ROWS = 8
"""Fewer gradients than this say nothing about a coordinate's scale."""
_SKETCHED_BYTES = 1 << 25  # In many dimensions this much of the table is read, as a small sample misses most columns.
_SKETCH_ROWS, _SKETCH_ENTRIES = (16, 64), 1 << 22  # The rows are added up into so many sums, as far as memory allows.
# A loss below this many squared epsilons times its gradient's size is due to the perturbation of the start alone, and
# counts as 0.
_FIRST_JITTER = 100
_EQUAL = 1e-7  # Losses that differ by less than this share may differ only by rounding.


class Scales(NamedTuple):
    """What a sample of the rows shows at one point.

    Attributes:
        gradients: Rows whose Gram matrix is the second moment of the gradients, with each column divided by its size.
        sizes: The root mean square of each coordinate's gradient, with a stand-in where there is none.
        loss: The mean deviation of the losses, which ignores a constant. If they are all equal, it is their size.
    """

    gradients: Array
    sizes: Array
    loss: Array

    @classmethod
    def at(cls, probe: Probe, lagrangian: Lagrangian) -> "Scales":
        loss, sample, rows = lagrangian.loss, lagrangian.sample, lagrangian.rows
        if lagrangian.sizes[0].is_wide:
            losses, gradients = loss.each(probe.nearby, sample.arrays, sample.count), _sketched(probe, lagrangian)
        else:
            each = jax.vmap(jax.value_and_grad(loss), (None, 0), axis_size=sample.count)
            losses, gradients = each(probe.nearby, sample.arrays)
            gradients *= jnp.sqrt(sample.weights)[:, None]
        if rows > sample.count and not lagrangian.sizes[0].is_wide:
            # The blocks show the columns that the sample has missed. Neighbours are compared, as rows may be sorted.
            gradients = jnp.vstack([gradients, jnp.diff(probe.of_loss.slopes, axis=0) * (rows / 8) ** 0.5])
        gradients = jnp.where(jnp.isfinite(gradients), gradients, 0)
        largest = jnp.abs(gradients).max(axis=0)  # Dividing by this first keeps the squares from overflowing.
        sizes = largest * jnp.linalg.norm(nx.divide(gradients, largest), axis=0)
        sizes = jnp.where((sizes > 0) & (rows >= FEW_ROWS), sizes, jnp.where(sizes.any(), sizes.max(), 1))
        size, deviation = sample.weights @ jnp.abs(losses), sample.weights @ jnp.abs(losses - sample.weights @ losses)
        is_zero = ~probe.of_loss.sizes.any() | (size <= _FIRST_JITTER * lagrangian.epsilon**2 * sizes.sum())
        size = jnp.where(is_zero, sizes.max(), jnp.where(deviation > _EQUAL * size, deviation, size))
        return cls(gradients / sizes, sizes, size)


def _sketched(probe: Probe, lagrangian: Lagrangian) -> Array:
    """A few sums of many rows' gradients with random signs, which have their second moment (Charikar et al. 2002)."""
    table = lagrangian.table.sample(max(_SKETCHED_BYTES // row_bytes(lagrangian.table.arrays), lagrangian.sample.count))
    count = min(int(np.clip(_SKETCH_ENTRIES // len(probe.point), *_SKETCH_ROWS)), table.count)
    # Neighbouring rows go to different sums, since in a sorted table they share their coordinates.
    table = table.take(np.arange(table.count // count * count).reshape(-1, count).T.ravel())
    table = table.replace(weights=jnp.sqrt(table.weights) * jnp.sign(noise((table.count,), 1)))
    return block_tangents(table, lagrangian.loss, jnp.broadcast_to(probe.nearby, (1, count, len(probe.point)))).slopes[
        0
    ]


def singular_directions(rows: Array) -> tuple[Array, Array]:
    """A singular value for each column of `rows`, and the right singular vectors as columns.

    A Gram matrix would square the condition number, and lose the direction between a time and its square.
    """
    rows = jnp.pad(rows, [(0, max(rows.shape[1] - len(rows), 0)), (0, 0)])
    _, values, vectors = jnp.linalg.svd(jnp.linalg.qr(rows, mode="r"))
    return values, vectors.T
