"""The sizes of the rows' gradients and losses, from which every metric starts."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from o2bjax import _numerics as nx
from o2bjax.solver.bundle._lagrangian import Lagrangian
from o2bjax.solver.bundle._state import Probe

FEW_ROWS = 8
"""Fewer gradients than this say nothing about a coordinate's scale."""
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
        each = jax.vmap(jax.value_and_grad(loss), (None, 0), axis_size=sample.count)
        losses, gradients = each(probe.nearby, sample.arrays)
        gradients *= jnp.sqrt(sample.weights)[:, None]
        if rows > sample.count:
            # The blocks show the columns that the sample has missed. Neighbours are compared, as rows may be sorted.
            gradients = jnp.vstack([gradients, jnp.diff(probe.of_loss.slopes, axis=0) * (rows / 8) ** 0.5])
        gradients = jnp.where(jnp.isfinite(gradients), gradients, 0)
        largest = jnp.abs(gradients).max(axis=0)  # Dividing by this first keeps the squares from overflowing.
        sizes = largest * jnp.linalg.norm(nx.divide(gradients, largest), axis=0)
        sizes = jnp.where((sizes > 0) & (rows >= FEW_ROWS), sizes, jnp.where(sizes.any(), sizes.max(), 1))
        size, deviation = sample.weights @ jnp.abs(losses), sample.weights @ jnp.abs(losses - sample.weights @ losses)
        return cls(
            gradients / sizes, sizes, jnp.where(deviation > _EQUAL * size, deviation, jnp.where(size > 0, size, 1))
        )


def singular_directions(rows: Array) -> tuple[Array, Array]:
    """A singular value for each column of `rows`, and the right singular vectors as columns.

    A Gram matrix would square the condition number, and lose the direction between a time and its square.
    """
    rows = jnp.pad(rows, [(0, max(rows.shape[1] - len(rows), 0)), (0, 0)])
    _, values, vectors = jnp.linalg.svd(jnp.linalg.qr(rows, mode="r"))
    return values, vectors.T
