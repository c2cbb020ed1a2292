"""The proof itself: from any weights on the cuts, a number that the objective cannot go below.

Every term is computed afresh here, so a poor solution of an inner problem can loosen the bound but not falsify it.
"""

from typing import NamedTuple

import numpy as np

from o2bjax.solver._bundle import Bundle
from o2bjax.solver.inner import Mixture
from o2bjax.solver.problem import Space, Vector

_FLAT = 1e-11  # A slope counts as 0 below this share of the gradients that it is a sum of, which is their rounding.


class Bound(NamedTuple):
    """`F(u) ≥ value − slope × |u − centre|` for every u in the domain. `loss_slope` is that of the mixed cuts."""

    value: float = -np.inf
    slope: float = 0.0
    loss_slope: Vector = np.zeros(0)


def rounding_share(epsilon: float) -> float:
    """The share of a term's size by which it may be wrong. Long sums in float64 add errors of their own."""
    return 8 * epsilon + 512 * float(np.finfo(float).eps)


def lower_bound(
    space: Space, bundle: Bundle, mixture: Mixture, centre: Vector, gradient_sizes: Vector, epsilon: float
) -> Bound:
    """The minimum over the domain of the mixed cuts plus the penalty.

    Args:
        space: The domain and the penalty.
        bundle: The cuts.
        mixture: The weights, and guesses at the minimiser and at the penalty's slope there.
        centre: The best point.
        gradient_sizes: For each coordinate, the usual sum of the sizes of the blocks' gradients.
        epsilon: The machine epsilon of the loss.
    """
    weights = np.maximum(mixture.weights, 0)
    weights = weights / weights.sum(axis=1, keepdims=True)
    height, slope = np.vdot(weights, bundle.planes.heights(centre)), np.tensordot(weights, bundle.planes.slopes, 2)
    # The penalty lies above the plane `norm_slope @ u + l2 @ (touch × u − touch²/2)`, whatever `touch` is.
    norm_slope, touch = space.clipped(mixture.norm_slope), mixture.point

    def total_slope() -> Vector:
        return slope + norm_slope + space.l2 * touch

    def is_open() -> np.ndarray:
        """Where the total slope points to a side on which the domain has no end."""
        return ~np.isfinite(space.extreme_point(-total_slope()))

    norm_slope = space.clipped(norm_slope - np.where(is_open() & (space.l2 == 0), total_slope(), 0))
    is_curved = (space.l2 > 0) & ~space.is_coupled
    best = np.clip(-(slope + norm_slope) / np.where(is_curved, space.l2, 1), space.lower, space.upper)
    touch = np.where(is_curved, best, touch)

    slope_sizes = np.tensordot(weights, np.abs(bundle.planes.slopes), 2) + np.abs(norm_slope) + np.abs(space.l2 * touch)
    left_over = np.where(is_open(), total_slope(), 0)
    if np.any(np.abs(left_over) > _FLAT * np.maximum(slope_sizes, gradient_sizes)):
        return Bound()
    closed = total_slope() - left_over
    way = np.where(closed == 0, 0, space.extreme_point(-closed) - centre)
    squares = space.l2 @ (touch * centre - touch * touch / 2)
    value = height + norm_slope @ centre + squares + closed @ way
    size = np.vdot(weights, bundle.sizes) + slope_sizes @ (
        np.abs(centre) + np.abs(way) + np.abs(touch) * (space.l2 > 0)
    )
    value -= rounding_share(epsilon) * size + np.abs(left_over) @ np.abs(centre)
    unknown = np.abs(left_over) + rounding_share(epsilon) * slope_sizes * (np.isinf(space.widths) & (space.l2 == 0))
    return Bound(float(value), float(np.linalg.norm(unknown)), slope) if np.isfinite(value) else Bound()
