"""Tests tangents against values. One above a value proves that the loss is not convex or its gradient is wrong."""

from typing import NamedTuple

import numpy as np

from o2bjax.solver.inner import Planes
from o2bjax.solver.problem import Cuts, Passes, Space, Vector

_TRIALS = 24  # Each block of the first chunk is tested at this many points or more.
_TRIAL_POINTS = 256  # If there are few blocks, each is tested at more points, to make up this number.
_DECADES = (-4, 3)  # The trial points are these powers of ten away, in units of the point's own size.
_CONFIRMATIONS = (1.0, 0.97, 0.94, 0.91)  # A block must fail at all these shares of a move.
_CANCELLATION = 64  # A loss near 0 may be off by this many roundings of the size that it had at the start.


class NotConvexError(Exception):
    """A value of the loss lies clearly below one of its tangents."""


class Values(NamedTuple):
    """Each block's value at a point of its own. `sizes` is a column with the size of the terms in each value."""

    points: np.ndarray
    values: Vector
    sizes: np.ndarray


def planes_of(cuts: Cuts, usual_slopes: np.ndarray | None = None) -> tuple[Planes, np.ndarray]:
    """One plane for each block, and the sizes of the terms in their intercepts.

    Far away, a loss may be flat and yet be a difference of large numbers, which its own slope does not show. The
    blocks' slopes at an ordinary point, `usual_slopes`, then give the size of those numbers.
    """
    planes = Planes((cuts.values - np.einsum("bd,bd->b", cuts.slopes, cuts.points))[:, None], cuts.slopes[:, None])
    steepness = np.abs(cuts.slopes) + (0 if usual_slopes is None else np.abs(usual_slopes))
    return planes, (cuts.sizes + np.einsum("bd,bd->b", steepness, np.abs(cuts.points)))[:, None]


def overshoot(
    planes: Planes, sizes: np.ndarray, at: Values, epsilon: float, first_sizes: Vector
) -> tuple[np.ndarray, np.ndarray]:
    """How far each plane is above its block's value, and the blocks where that is far more than rounding explains."""
    excess = planes.intercepts + (planes.slopes @ at.points[..., None])[..., 0] - at.values[:, None]
    excess = np.where(np.isfinite(excess), np.maximum(excess, 0), 0)
    margin = np.sqrt(epsilon) * (sizes + at.sizes) + _CANCELLATION * epsilon * first_sizes[:, None]
    margin += np.finfo(float).tiny / epsilon
    if np.any(excess > margin):  # This part of the margin is slow to work out and seldom needed.
        margin += np.sqrt(epsilon) * (np.abs(planes.slopes) @ np.abs(at.points)[..., None])[..., 0]
    return excess, np.any(excess > margin, axis=1)


def try_far_points(
    passes: Passes, space: Space, start: Vector, best: Vector, units: Vector, generator: np.random.Generator
) -> None:
    """Tests the tangents near `best` and at points far and near against each other, on the first chunk of rows.

    The passes stay close to one minimum, and would not notice that there is another.
    """
    shape = passes.trial_blocks, space.size

    def cuts_at(centre: Vector, moves: np.ndarray) -> Cuts:
        return passes.trial_cuts(centre, space.around(centre, moves))

    near, first = (cuts_at(x, passes.jitter(x, units, generator.normal(size=shape))) for x in (best, start))
    own, own_sizes = planes_of(near, first.slopes)
    at_best = Values(near.points, near.values, own_sizes)

    def refuted_blocks(far: Cuts) -> np.ndarray:
        theirs, their_sizes = planes_of(far, np.abs(near.slopes) + np.abs(first.slopes))
        tests = (own, own_sizes, Values(far.points, far.values, their_sizes)), (theirs, their_sizes, at_best)
        return np.any([overshoot(*test, passes.epsilon, first.sizes)[1] for test in tests], axis=0)

    for number in range(max(_TRIALS, _TRIAL_POINTS // shape[0])):
        moves = (
            generator.normal(size=shape) * (np.abs(best) + units) * 10 ** generator.uniform(*_DECADES, (shape[0], 1))
        )
        if number % 2:  # A bend along one coordinate would be lost among the rises along all the others.
            moves *= np.arange(space.size) == generator.integers(space.size, size=(shape[0], 1))
        # One tangent can be wrong by rounding alone, as that of `log(1 + exp(z))` is just before it overflows.
        is_refuted = np.ones(shape[0], bool)
        for length in _CONFIRMATIONS:
            is_refuted &= refuted_blocks(cuts_at(best, length * moves))
            if not is_refuted.any():
                break
        else:
            raise NotConvexError
