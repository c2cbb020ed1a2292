"""The proof itself: from any weights on the cuts, a number that the objective cannot go below.

Every term is computed afresh here, so a poor solution of an inner problem can loosen the bound but not falsify it.
"""

from typing import NamedTuple

import numpy as np

from o2bjax.solver._bundle import Bundle
from o2bjax.solver.inner import Mixture
from o2bjax.solver.problem import Space, Vector

# A slope counts as 0 below this share of the gradients that it is a sum of, which is their rounding. Any more would
# hide a real slope, such as the one between the powers of a year.
_FLAT = 32 * np.finfo(float).eps
_REFINABLE = 1e-6  # A slope below this share may be an inner problem's rounding, which is worth refining away.
_REFINEMENTS = 3  # Each gains many digits, so a slope that outlasts this many is real.
_RIDGE = 1e-12  # This keeps the refinement's matrix regular when columns are collinear.


class Bound(NamedTuple):
    """`F(u) ≥ value − slope × |u − centre|` for every u in the domain. `loss_slope` is that of the mixed cuts."""

    value: float = -np.inf
    slope: float = 0.0
    loss_slope: Vector = np.zeros(0)


def rounding_share(epsilon: float) -> float:
    """The share of a term's size by which it may be wrong. Long sums in float64 add errors of their own."""
    return 8 * epsilon + 512 * float(np.finfo(float).eps)


def lower_bound(space: Space, bundle: Bundle, mixture: Mixture, centre: Vector, epsilon: float) -> Bound:
    """The minimum over the domain of the mixed cuts plus the penalty.

    Args:
        space: The domain and the penalty.
        bundle: The cuts.
        mixture: The weights, and guesses at the minimiser and at the penalty's slope there.
        centre: The best point.
        epsilon: The machine epsilon of the loss.
    """
    slopes, weights = bundle.planes.slopes, np.maximum(mixture.weights, 0)
    must_cancel = space.is_unrestricted
    for refinements_left in reversed(range(_REFINEMENTS + 1)):
        weights = weights / weights.sum(axis=1, keepdims=True)
        slope = np.tensordot(weights, slopes, 2)
        norm_slope, touch = _penalty_plane(space, slope, mixture)
        total = slope + norm_slope + space.l2 * touch
        left_over = np.where(_falls_for_ever(space, total), total, 0)
        slope_sizes = np.tensordot(weights, np.abs(slopes), 2) + np.abs(norm_slope) + np.abs(space.l2 * touch)
        if np.all(np.abs(left_over) <= _FLAT * slope_sizes):
            break
        if not refinements_left or not np.all(np.abs(left_over) <= _REFINABLE * slope_sizes):
            return Bound()
        must_cancel = must_cancel | (left_over != 0)
        weights = _refined(weights, slopes[..., must_cancel], left_over[must_cancel])
    # The cuts and the penalty's plane add up to one plane. It is read at the centre, and followed down to the edge.
    height, confined = np.vdot(weights, bundle.planes.heights(centre)), total - left_over
    to_edge = np.where(confined == 0, 0, space.extreme_point(-confined) - centre)
    squares = space.l2 @ (touch * centre - touch * touch / 2)
    value = height + norm_slope @ centre + squares + confined @ to_edge
    lengths = np.abs(centre) + np.abs(to_edge) + np.abs(touch) * (space.l2 > 0)
    size = np.vdot(weights, bundle.sizes) + slope_sizes @ lengths
    value -= rounding_share(epsilon) * size + np.abs(left_over) @ np.abs(centre)
    unknown = np.abs(left_over) + rounding_share(epsilon) * slope_sizes * (np.isinf(space.widths) & (space.l2 == 0))
    return Bound(float(value), float(np.linalg.norm(unknown)), slope) if np.isfinite(value) else Bound()


def _falls_for_ever(space: Space, slope: Vector) -> np.ndarray:
    """The coordinates along which a plane with this slope falls without ever leaving the domain."""
    return ~np.isfinite(space.extreme_point(-slope))


def _penalty_plane(space: Space, slope: Vector, mixture: Mixture) -> tuple[Vector, Vector]:
    """The mixture's `norm_slope` and point, changed to cancel `slope` where only the penalty can.

    The penalty lies above the plane `norm_slope @ u + l2 @ (touch × u − touch²/2)`, whatever the point `touch` is.
    """
    norm_slope = space.clipped(mixture.norm_slope)
    total = slope + norm_slope + space.l2 * mixture.point
    norm_slope = space.clipped(norm_slope - np.where(_falls_for_ever(space, total) & (space.l2 == 0), total, 0))
    is_curved = (space.l2 > 0) & ~space.is_coupled
    lowest = np.clip(-(slope + norm_slope) / np.where(is_curved, space.l2, 1), space.lower, space.upper)
    return norm_slope, np.where(is_curved, lowest, mixture.point)


def _refined(weights: np.ndarray, slopes: np.ndarray, left_over: Vector) -> np.ndarray:
    """The nearest weights whose mixed slope is less by `left_over`.

    An inner problem cancels the slope in its own coordinates, and the way back from those magnifies its rounding.
    """
    spread = (slopes - weights[:, None] @ slopes).reshape(weights.size, -1)
    covariance = (spread.T * weights.ravel()) @ spread
    scales = np.sqrt(np.where(covariance.diagonal() > 0, covariance.diagonal(), 1))
    correlation = covariance / np.outer(scales, scales) + _RIDGE * np.eye(len(scales))
    change = spread @ (np.linalg.solve(correlation, left_over / scales) / scales)
    return weights * np.maximum(1 - change.reshape(weights.shape), 0)
