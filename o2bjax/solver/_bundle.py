"""The cuts that are kept from the passes."""

import numpy as np

from o2bjax.solver._convexity import NotConvexError, Values, overshoot, planes_of
from o2bjax.solver.inner import Planes
from o2bjax.solver.problem import Cuts, Vector

_REMEMBERED = 2  # A new cut is tested against this many earlier passes. Each takes as much memory as a cut.


class Bundle:
    """For each block, some planes that lie below its share of the mean loss.

    Attributes:
        capacity: The most planes that a block keeps.
        planes: The planes.
        sizes: For each plane, the size of the terms in its intercept, to which the rounding of that is relative.
        weights: How much each plane has mattered lately.
    """

    def __init__(self, first: Cuts, capacity: int, epsilon: float) -> None:
        self.capacity, self._epsilon, self._first_sizes = capacity, epsilon, first.sizes
        blocks, size = first.slopes.shape
        self.planes = Planes(np.empty((blocks, 0)), np.empty((blocks, 0, size)))
        self.sizes, self.weights = np.empty((blocks, 0)), np.empty((blocks, 0))
        self._seen: list[Values] = []

    def add(self, cuts: Cuts, centre: Vector, usual_slopes: np.ndarray) -> None:
        """Keeps a pass's cuts, once they and the older ones have been tested against each other's values.

        `usual_slopes` is as in `planes_of`. A failed test raises `NotConvexError`.
        """
        new, sizes = planes_of(cuts, usual_slopes)
        own = Values(cuts.points, cuts.values, sizes)
        for values in (*self._seen, Values(centre[None], cuts.centre_values, sizes)):
            new = self._held_under(new, sizes, values)
        self.planes, self._seen = self._held_under(self.planes, self.sizes, own), [*self._seen, own][-_REMEMBERED:]
        arrays, added = (*self.planes, self.sizes, self.weights), (*new, sizes, np.ones_like(sizes))
        if self.sizes.shape[1] < self.capacity:
            intercepts, slopes, self.sizes, self.weights = (np.hstack(pair) for pair in zip(arrays, added, strict=True))
            self.planes = Planes(intercepts, slopes)
            return
        # The two lightest planes of each block make room by becoming their mixture, which is below the loss too.
        blocks = np.arange(len(sizes))
        lightest, second = np.argsort(self.weights, axis=1, kind="stable")[:, :2].T
        together = self.weights[blocks, lightest] + self.weights[blocks, second]
        share = self.weights[blocks, lightest] / np.maximum(together, np.finfo(float).tiny)
        for array, newest in zip(arrays, added, strict=True):
            mixed = (share * array[blocks, lightest].T + (1 - share) * array[blocks, second].T).T
            array[blocks, second], array[blocks, lightest] = mixed, newest[:, 0]
        self.weights[blocks, second] = together

    def replace_steeper(self, cuts: Cuts, coordinates: np.ndarray) -> None:
        """Puts a pass's cuts in the place of those that are steeper along any of the marked coordinates."""
        new, sizes = planes_of(cuts)
        is_steeper = np.any(np.abs(self.planes.slopes[..., coordinates]) > np.abs(new.slopes[..., coordinates]), axis=2)
        blocks = np.nonzero(is_steeper)[0]
        for array, newest in zip((*self.planes, self.sizes), (*new, sizes), strict=True):
            array[is_steeper] = newest[blocks, 0]
        self.weights[is_steeper] = 0

    def _held_under(self, planes: Planes, sizes: np.ndarray, values: Values) -> Planes:
        """`planes`, lowered by any rounding that has put them above `values`."""
        excess, is_refuted = overshoot(planes, sizes, values, self._epsilon, self._first_sizes)
        if is_refuted.any():
            raise NotConvexError
        return planes._replace(intercepts=planes.intercepts - excess)
