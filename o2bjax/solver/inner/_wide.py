"""Inner problems in too many dimensions for a matrix. They are solved for the weights, of which there are few."""

import numpy as np

from o2bjax.solver.inner._interior_point import InteriorPoint
from o2bjax.solver.inner._maxima import Maxima
from o2bjax.solver.inner._model import ACCURACY, Mixture, Planes
from o2bjax.solver.problem import Space, Vector

_MOST_NEWTON_STEPS = 12  # Any weights give a true bound, so a slow inner problem is cut short.
_STEP_LENGTHS = 0.25 ** np.arange(6)  # A Newton step is tried at these lengths, since it may cross kinks.
_MOST_TURNS = 30  # The penalty's map and the domain's take at most this many turns, as they may converge slowly.
_AGREEMENT = 1e-6  # The two maps need agree no better than this, since any slope gives a true bound.
_STUCK_SHARE = 0.01  # A coordinate on a kink or a bound counts this much in the curvature, since it may come loose.
_NO_CURVATURE = 1e-14  # Smaller eigenvalues, as a share of the largest, are rounding.


def open_coordinates(space: Space) -> np.ndarray:
    """The coordinates that neither the domain nor an L2 penalty confines, so that the cuts alone must do it."""
    return ~np.isfinite(space.widths) & (space.l2 == 0) & (space.lower < space.upper)


class WideModel:
    """A `CutModel` with a diagonal metric. Its few `open_coordinates` must have no bound and no penalty."""

    def __init__(self, space: Space, root: Vector) -> None:
        self._space, self._is_open, self.root = space, open_coordinates(space), root
        self.is_held = np.zeros(space.size, bool)

    def learn(self, step: Vector, turn: Vector) -> None:
        """One step says too little about so many dimensions."""

    def scattered(self, count: int, generator: np.random.Generator) -> None:
        """So few blocks cannot surround the minimum in so many dimensions."""

    def proximal(self, planes: Planes, centre: Vector, stiffness: float, unit: float) -> Mixture:
        return self._solve(planes, centre, stiffness, unit, None)

    def lowest(self, planes: Planes, centre: Vector, stiffness: float, unit: float, level: float) -> Mixture:
        return self._solve(planes, centre, stiffness, unit, level)

    def _solve(self, planes: Planes, centre: Vector, stiffness: float, unit: float, level: float | None) -> Mixture:
        """Newton's method on the dual, in which the weights fix the point through the proximal map."""
        space, is_open = self._space, self._is_open
        rows, steps = planes.slopes.reshape(-1, len(centre)), space.uniform_where_coupled(self.root**2 / stiffness)
        open_basis = np.sqrt(steps * stiffness * unit * ~self.is_held)[is_open]
        open_slopes, open_move = rows[:, is_open] * open_basis / unit, np.zeros(len(open_basis))
        at_centre = planes.value(centre) + space.penalty_at(centre)

        def response(weights: np.ndarray) -> tuple[Vector, float]:
            """The minimiser for given weights, and the dual objective. The open coordinates stay where they are."""
            slope = np.where(is_open, 0, weights.ravel() @ rows)
            u, _ = _joint_prox(space, centre - steps * slope, steps)
            dual = np.vdot(weights, planes.heights(u)) + space.penalty_at(u) + np.sum((u - centre) ** 2 / steps) / 2
            opened = weights.ravel() @ open_slopes
            return u, dual - (unit * (opened @ opened) / (2 * stiffness) if level is None else 0)

        weights, u, dual = np.zeros_like(planes.intercepts), centre, -np.inf
        for number in range(_MOST_NEWTON_STEPS):
            is_stuck = ((u == 0) & (space.l1 > 0)) | (u == space.lower) | (u == space.upper)
            # This is how far each coordinate moves for a unit of slope.
            give = np.where(is_open, 0, np.where(is_stuck, _STUCK_SHARE, 1) * steps / (1 + steps * space.l2))
            gram = (rows * give) @ rows.T / unit
            # Before there are any weights, the penalty's squares are the only pull on the point.
            pull = (gram @ weights.ravel()) if number else -(rows @ (give * space.l2 * centre)) / unit
            heights = planes.heights(u) / unit + pull.reshape(weights.shape)
            target, open_move = _maximise(heights, gram, open_slopes, stiffness, must_balance=level is not None)
            for length in _STEP_LENGTHS if number else [1.0]:
                tried = weights + length * (target - weights)
                if (found := response(tried))[1] > dual:
                    break
            else:
                break
            gain, weights, (u, dual) = found[1] - dual, tried, found
            if gain < ACCURACY * max(at_centre - dual, ACCURACY * unit) / 2:
                break
        point = u.copy()
        point[is_open] += open_basis * open_move
        return Mixture(point, weights, _joint_prox(space, centre - steps * (weights.ravel() @ rows), steps)[1])


def _joint_prox(space: Space, x: Vector, steps: Vector) -> tuple[Vector, Vector]:
    """The proximal map of the penalty and the domain together, and the slope of the penalty's norms there.

    Dykstra's (1983) method takes them in turn. One turn is exact for a box or for a ball around 0.
    """
    x, steps = x / (1 + steps * space.l2), steps / (1 + steps * space.l2)
    outside = np.zeros_like(x)
    for _ in range(_MOST_TURNS if space.groups else 1):
        slope = space.clipped((x - outside) / steps)
        shrunk = np.where(slope == (x - outside) / steps, 0, x - outside - steps * slope)
        u = space.project(shrunk + outside)
        outside += shrunk - u
        if np.linalg.norm(shrunk - u) <= _AGREEMENT * np.linalg.norm(u):
            break
    return u, slope


def _maximise(
    heights: np.ndarray, gram: np.ndarray, open_slopes: np.ndarray, stiffness: float, must_balance: bool
) -> tuple[np.ndarray, Vector]:
    """The weights that maximise `heights @ w − wᵀ gram w/2` with the open coordinates' term, and those coordinates."""
    curvatures, axes = np.linalg.eigh(gram)
    is_real = curvatures > _NO_CURVATURE * curvatures[-1]
    slopes = np.column_stack([axes[:, is_real] * np.sqrt(curvatures[is_real]), np.zeros(len(gram)), open_slopes])
    size, span = slopes.shape[1], is_real.sum() + 1
    cuts = Maxima(heights - heights.max(axis=1, keepdims=True), slopes.reshape(*heights.shape, size))
    method = InteriorPoint(
        np.zeros((size, size)), np.zeros(size), [cuts], np.where(np.arange(size) < span, 1, stiffness)
    )
    for _ in method.steps():
        if method.is_within(ACCURACY**2 * max(-cuts.value(method.z), 1)):
            break
    move = method.z[span:]
    if must_balance and len(move):
        method.stiffness = (np.arange(size) < span).astype(float)
        method.balance()
    return cuts.dual, move
