"""Tests a proof's two premises: that the loss is convex, and that a slope lost in rounding is 0."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from o2bjax import _numerics as nx
from o2bjax.solver._status import Status, naming
from o2bjax.solver.bundle._lagrangian import Lagrangian
from o2bjax.solver.bundle._state import BundleState, Cuts
from o2bjax.solver.bundle.models import singular_directions
from o2bjax.solver.problem import UNRESOLVED, Space, Tangents, block_tangents, in_batches, noise

# Each block is tested at no fewer than `_LEAST_TRIALS` points, and all together at about `_ALL_TRIALS`.
_LEAST_TRIALS, _ALL_TRIALS = 8, 256
_TESTED_BLOCKS = 64  # The sample is split into at most this many blocks.
_TESTED_ENTRIES = 1 << 17  # In many dimensions there are fewer blocks, so that the points hold about this many numbers.
_DECADES = (-4, 3)  # The trial points are these powers of ten away, in units of the point's own size.
_SECOND_LENGTH = 0.9  # A failed test counts only if it also fails at this share of the same move.
_CANCELLATION = 64  # A loss near 0 may be off by this many roundings of the size that it had at the start.
_LENGTHS = np.outer([1, -1], 10.0 ** np.arange(17)).ravel()  # The step lengths tried along a flat direction.


def is_clearly_above(excess: Array, sizes: Array, first_sizes: Any, epsilon: float) -> Array:
    """Whether a tangent exceeds a value by far more than the rounding of terms with these `sizes` explains."""
    return excess > epsilon**0.5 * sizes + _CANCELLATION * epsilon * first_sizes + np.finfo(float).tiny / epsilon


def is_contradicted(cuts: Cuts, heights: Array, best: Tangents, first: Tangents, point: Array, epsilon: float) -> Array:
    """Whether a cut of a function is above its block's value at the best `point`."""
    sizes = cuts.sizes + best.sizes + ((jnp.abs(cuts.slopes) + jnp.abs(best.slopes)) * jnp.abs(point)).sum(axis=-1)
    return is_clearly_above(heights - best.values, sizes, first.sizes, epsilon).any()


def fault_of(lagrangian: Lagrangian, are_refuted: list[Array], otherwise: Any) -> Array:
    """The status for the first function that was found not to be convex, or not to be affine in an `Equal`."""
    statuses: list[Any] = [Status.NOT_CONVEX, Status.PENALTY_NOT_CONVEX][: lagrangian.objectives]
    for place, each in enumerate(lagrangian.constraints):
        statuses.append(naming(Status.NOT_AFFINE if each.is_equality else Status.CONSTRAINT_NOT_CONVEX, place))
    return jnp.select(are_refuted, list(map(int, statuses)), otherwise)


def test_convexity(state: BundleState, space: Space, lagrangian: Lagrangian) -> tuple[list[Array], Array]:
    """Whether each function's tangents at points far and near contradict each other, and whether the loss's are flat.

    The passes stay close to one minimum, and would not notice that there is another.
    """
    loss, sample, epsilon = lagrangian.loss, lagrangian.sample, lagrangian.epsilon
    best, blocks = state.best.point, min(sample.count, _TESTED_BLOCKS)
    trials = max(min(_ALL_TRIALS, _TESTED_ENTRIES // space.size) // blocks, _LEAST_TRIALS)
    blocks = min(blocks, max(_TESTED_ENTRIES // (trials * space.size), 1))
    shape = trials, blocks, space.size
    # Half of the moves are sparse, since convexity along the other coordinates could hide concavity along one.
    density = jnp.where(jnp.arange(shape[0])[:, None, None] % 2, min(2 / space.size, 0.5), 1)
    decades = np.mean(_DECADES) + np.ptp(_DECADES) / 2 * noise((*shape[:2], 1), -1 % 2**32)
    moves = noise(shape, -2 % 2**32) * (jnp.abs(noise(shape, -3 % 2**32)) < density) + epsilon**0.5 * noise(shape, 0)
    moves *= (jnp.abs(best) + state.metric.units) * 10**decades
    # A far tangent can be wrong by rounding alone, as that of `log(1 + exp(z))` is just before it overflows.
    points = space.around(space.project(best), jnp.stack([moves, _SECOND_LENGTH * moves]))
    origin = space.project(0 * best)
    others = [_is_refuted(state, lagrangian, place, points, origin) for place in range(1, len(lagrangian.functions))]
    points = jnp.concatenate([jnp.broadcast_to(state.best.nearby, (2, 1, *shape[1:])), points], axis=1)
    found = block_tangents(sample, loss, points.reshape(-1, *shape[1:]))
    values, slopes, sizes = jax.tree.map(lambda leaf: leaf.reshape(2, -1, *leaf.shape[1:]), found)

    def every_pair(slopes: Array, points: Array) -> Array:
        return jnp.einsum("libd,ljbd->lijb", slopes, points)

    # Far away, a flat loss may still be a difference of large numbers, so the slopes at the start count too.
    usual = jnp.abs(state.first.of_loss.slopes).sum(axis=0) / blocks
    sizes += ((jnp.abs(slopes) + usual) * jnp.abs(points)).sum(axis=-1)
    excess = (values - (slopes * points).sum(axis=-1))[:, :, None] + every_pair(slopes, points) - values[:, None]
    sizes = sizes[:, :, None] + sizes[:, None] + every_pair(jnp.abs(slopes), jnp.abs(points))
    is_above = is_clearly_above(excess, sizes, state.first.of_loss.sizes.sum() / blocks, epsilon)
    is_refuted = is_above.all(axis=0).any() | is_above[:, 0].any()
    is_flat = ~slopes.any() & state.best.of_loss.values.any() & jnp.any(points != best)
    return [is_refuted, *others], is_flat & (not others)


def _is_refuted(state: BundleState, lagrangian: Lagrangian, place: int, points: Array, origin: Array) -> Array:
    """Tests a penalty or a constraint by derivatives along lines, which cost the same for any number of entries."""
    function, usual = lagrangian.functions[place], jnp.abs(state.first.tangents[place].slopes)
    shape = jax.eval_shape(function.terms, state.best.point).shape
    size = points.shape[-1]
    usual = (usual + jnp.abs(state.best.tangents[place].slopes)).reshape(-1, *shape, size).sum(axis=0)

    def is_above(ends: Array) -> Array:
        (value, change), other = jax.jvp(function.terms, (ends[0],), (ends[1] - ends[0],)), function.terms(ends[1])
        sizes = (
            jnp.abs(value) + jnp.abs(change) + jnp.abs(other) + function.bound_sizes + usual @ jnp.abs(ends).sum(axis=0)
        )
        excess = value + change - other
        return is_clearly_above(
            jnp.abs(excess) if function.is_equality else excess, sizes, 0.0, lagrangian.epsilon
        ).any()

    points = points.reshape(2, -1, size)
    best = jnp.broadcast_to(state.best.nearby, points.shape)
    # A count of nonzero entries is flat at every random point. The origin may be a kink, so it gives no tangent.
    ends = jnp.stack([points.at[0, 0].set(origin), best, jnp.roll(points, 1, axis=1)])
    pairs = jnp.stack([jnp.stack([best, points, points]), ends], axis=-2)
    found = in_batches(is_above, pairs.reshape(-1, 2, size)).reshape(3, 2, -1)
    return found[0].any() | found.all(axis=1).any()  # type: ignore[no-any-return]


def falls_along_a_flat_direction(
    state: BundleState, space: Space, lagrangian: Lagrangian, of_loss: Array, places: Any
) -> Array:
    """Whether the loss really falls along a direction in which the slopes of all the cuts are lost in rounding.

    It does not between columns that are exactly collinear, and it does between a large time and its square.
    `of_loss` holds the loss's slopes along the coordinates at `places`.
    """
    best, others = state.best, (cuts.slopes[..., places] for cuts in state.cuts[1:])
    slopes = jnp.concatenate([each.reshape(-1, len(places)) for each in (of_loss, *others)])
    is_free = space.is_unbounded & (space.l1 == 0) & (best.point > space.lower) & (best.point < space.upper)
    sizes = jnp.abs(slopes).max(axis=0)
    is_free = (is_free & ~space.is_open)[places] & (sizes > 0)
    spreads, directions = singular_directions(jnp.vstack([nx.divide(slopes, sizes) * is_free, jnp.diag(~is_free)]))
    directions *= spreads < UNRESOLVED * spreads[0]

    def falls() -> Array:
        # A cut that has not been mixed shows the slope, which a mixture may have cancelled with rounding.
        slope = nx.divide(best.of_loss.slopes.sum(axis=0)[places], sizes)
        direction = directions @ (slope @ directions + np.finfo(float).eps ** 2)
        direction = nx.divide(direction / jnp.abs(direction).max(), sizes)
        steepness = jnp.abs(of_loss).sum(axis=1).mean(axis=0)
        move = jnp.zeros(space.size).at[places].set(direction * state.metric.scale / (steepness @ jnp.abs(direction)))
        points = jnp.clip(best.point + np.append(0, _LENGTHS)[:, None] * move, space.lower, space.upper)
        values = in_batches(lambda x: lagrangian.sample.mean(lagrangian.loss, x), points)
        # Rounding the point alone may change the loss by this much.
        rounding = np.finfo(float).epsneg * jnp.abs(points[:, places]) @ steepness
        return jnp.any(values[0] - values > rounding + state.gap + best.rounding)

    return jax.lax.cond(directions.any(), falls, lambda: jnp.array(False))  # type: ignore[no-any-return]
