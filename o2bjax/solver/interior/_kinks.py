"""Functions of one number with a kink: hinge and quantile losses, absolute values, and bounds."""

import copy
from collections.abc import Callable

import numpy as np

from o2bjax import _numerics as nx
from o2bjax.solver.interior._mehrotra import Pairs, Term, Values


class Kinks(Term):
    """`weights × max q t − smoothing q²/2` over `low ≤ q ≤ high`, for each argument t.

    One infinite end makes it the bound `t ≥ 0` or `t ≤ 0`. The slacks are the distances from q to the two ends.
    """

    _damping: Values = 0.0

    def __init__(
        self, low: Values, high: Values, smoothing: Values = 0.0, weights: Values = 1.0, shares: Values = 1.0
    ) -> None:
        """`shares` scales each kink's barrier parameter. A kink with `low == high` is left out."""
        xp = self._xp = nx.namespace(low, high)
        self._low, self._high, self._shares = low, high, shares
        self._is_used = low < high
        self._has_end = xp.isfinite(xp.stack([low, high])) & self._is_used
        self._smoothing = smoothing + ~self._is_used
        self._signs = np.reshape([1.0, -1.0], (2,) + (1,) * low.ndim)
        self.weights = weights * self._has_end
        self.count = (self.weights * shares).sum()

    def regularised(self, damping: Values) -> "Kinks":
        other = copy.copy(self)
        other._damping = damping
        return other

    def start(self, arguments: Values, barrier: Values, margin: Values) -> Pairs:
        """Pairs whose products are near `barrier`. `margin` is how far the arguments are likely to move."""
        xp, width, has_both = self._xp, self._high - self._low, self._has_end.all(axis=0)
        margin = xp.where(has_both, 2 * barrier / xp.where(has_both, width, 1), margin)
        dual = xp.maximum(-self._signs * arguments, 0) + margin
        slack = xp.where(has_both, width * (dual[::-1] / dual.sum(axis=0)), barrier / dual)
        return Pairs(xp.where(self._has_end, slack, 1), xp.where(self._has_end, dual, 1))

    def slopes(self, pairs: Pairs) -> Values:
        # Measuring from the nearer end keeps the digits of a slope that is almost on it.
        is_high = self._has_end[1] & (~self._has_end[0] | (pairs.slack[1] < pairs.slack[0]))
        return self._xp.where(is_high, self._high - pairs.slack[1], self._low + self._is_used * pairs.slack[0])

    def curvatures(self, pairs: Pairs) -> Values:
        """The derivative of each slope in its argument, in Newton's equations."""
        ratios = self._has_end * pairs.dual / pairs.slack
        return self._is_used / (self._smoothing + self._damping + ratios[0] + ratios[1])

    def curvature(self, pairs: Pairs, rows: Values) -> Values:
        """The term's part of the Newton matrix. Kinks along a leading axis have the same `rows`."""
        return (rows.T * self.curvatures(pairs).reshape(-1, len(rows)).sum(axis=0)) @ rows

    def aim(
        self, pairs: Pairs, arguments: Values, barrier: Values, predictor: Pairs
    ) -> tuple[Values, Callable[[Values], Pairs]]:
        slopes, curvatures = self.slopes(pairs), self.curvatures(pairs)
        pushes = self._has_end * (barrier * self._shares - predictor.slack * predictor.dual) / pairs.slack
        change = curvatures * (arguments - self._smoothing * slopes + pushes[0] - pushes[1])

        def follow(movement: Values) -> Pairs:
            slack = self._has_end * self._signs * (change + curvatures * movement)
            return Pairs(slack, pushes - pairs.dual * (self._has_end + slack / pairs.slack))

        return slopes + change, follow
