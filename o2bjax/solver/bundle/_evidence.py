"""Tests a proof's two premises: that the loss is convex, and that a slope lost in rounding is 0."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from o2bjax import _numerics as nx
from o2bjax.solver.bundle._scales import singular_directions
from o2bjax.solver.bundle._state import BundleState
from o2bjax.solver.problem import UNRESOLVED, FlatLoss, Space, Table, block_tangents, in_batches, noise

_LEAST_TRIALS, _ALL_TRIALS = 8, 256  # Each block is tested at the first number of points, or enough for the second.
_TESTED_BLOCKS = 64  # The sample is dealt into at most this many blocks.
_DECADES = (-4, 3)  # The trial points are these powers of ten away, in units of the point's own size.
_SECOND_LENGTH = 0.9  # A block must also fail at this share of a move.
_CANCELLATION = 64  # A loss near 0 may be off by this many roundings of the size that it had at the start.
_LENGTHS = np.outer([1, -1], 10.0 ** np.arange(17)).ravel()  # That direction is tried at these multiples of a unit.


def is_clearly_above(excess: Array, sizes: Array, first_sizes: Array, epsilon: float) -> Array:
    """Whether a tangent exceeds a value by far more than the rounding of terms with these `sizes` explains."""
    return excess > epsilon**0.5 * sizes + _CANCELLATION * epsilon * first_sizes + np.finfo(float).tiny / epsilon


def test_convexity(
    state: BundleState, space: Space, loss: FlatLoss, sample: Table, epsilon: float
) -> tuple[Array, Array]:
    """Whether tangents at points far and near contradict each other, and whether all of them are flat.

    The passes stay close to one minimum, and would not notice that there is another.
    """
    best, blocks = state.best.point, min(sample.count, _TESTED_BLOCKS)
    shape = max(_LEAST_TRIALS, _ALL_TRIALS // blocks), blocks, space.size
    # A bend along one coordinate would be lost among the rises along all the others, so some moves have few.
    density = jnp.where(jnp.arange(shape[0])[:, None, None] % 2, min(2 / space.size, 0.5), 1)
    decades = np.mean(_DECADES) + np.ptp(_DECADES) / 2 * noise((*shape[:2], 1), -1 % 2**32)
    moves = noise(shape, -2 % 2**32) * (jnp.abs(noise(shape, -3 % 2**32)) < density) + epsilon**0.5 * noise(shape, 0)
    moves *= (jnp.abs(best) + state.metric.units) * 10**decades
    # A far tangent can be wrong by rounding alone, as that of `log(1 + exp(z))` is just before it overflows.
    points = space.around(space.project(best), jnp.stack([moves, _SECOND_LENGTH * moves]))
    points = jnp.concatenate([jnp.broadcast_to(state.best.nearby, (2, 1, *shape[1:])), points], axis=1)
    found = block_tangents(sample, loss, points.reshape(-1, *shape[1:]))
    values, slopes, sizes = jax.tree.map(lambda leaf: leaf.reshape(2, -1, *leaf.shape[1:]), found)

    def every_pair(slopes: Array, points: Array) -> Array:
        return jnp.einsum("libd,ljbd->lijb", slopes, points)

    # Far away, a loss may be flat and yet be a difference of large numbers, which its own slope does not show.
    usual = jnp.abs(state.first.slopes).sum(axis=0) / blocks
    sizes += ((jnp.abs(slopes) + usual) * jnp.abs(points)).sum(axis=-1)
    excess = (values - (slopes * points).sum(axis=-1))[:, :, None] + every_pair(slopes, points) - values[:, None]
    sizes = sizes[:, :, None] + sizes[:, None] + every_pair(jnp.abs(slopes), jnp.abs(points))
    is_above = is_clearly_above(excess, sizes, state.first.sizes.sum() / blocks, epsilon)
    is_refuted = is_above.all(axis=0).any() | is_above[:, 0].any()
    return is_refuted, ~slopes.any() & state.best.values.any() & jnp.any(points != best)


def falls_along_a_flat_direction(state: BundleState, space: Space, loss: FlatLoss, sample: Table) -> Array:
    """Whether the loss really falls along a direction in which the slopes of all the cuts are lost in rounding.

    It does not between columns that are exactly collinear, and it does between a large time and its square.
    """
    best, slopes = state.best, state.cuts.slopes.reshape(-1, space.size)
    is_free = space.is_unbounded & (space.l1 == 0) & (best.point > space.lower) & (best.point < space.upper)
    sizes = jnp.abs(slopes).max(axis=0)
    is_free &= sizes > 0
    spreads, directions = singular_directions(jnp.vstack([nx.divide(slopes, sizes) * is_free, jnp.diag(~is_free)]))
    directions *= spreads < UNRESOLVED * spreads[0]

    def falls() -> Array:
        # A cut that has not been mixed shows the slope, which a mixture may have cancelled with rounding.
        direction = directions @ (nx.divide(best.slopes.sum(axis=0), sizes) @ directions + np.finfo(float).eps ** 2)
        direction = nx.divide(direction / jnp.abs(direction).max(), sizes)
        sizes_of_slopes = jnp.abs(best.slopes).sum(axis=0)
        unit = state.metric.scale / (jnp.abs(slopes).sum(axis=0) @ jnp.abs(direction) / len(state.cuts.slopes))
        points = jnp.clip(best.point + np.append(0, _LENGTHS)[:, None] * unit * direction, space.lower, space.upper)
        values = in_batches(lambda x: sample.weights @ loss.each(x, sample.arrays, sample.count), points)
        # Rounding the point alone may change the loss by this much.
        rounding = np.finfo(float).epsneg * jnp.abs(points) @ sizes_of_slopes
        return jnp.any(values[0] - values > rounding + state.gap + best.rounding)

    return jax.lax.cond(directions.any(), falls, lambda: jnp.array(False))  # type: ignore[no-any-return]
