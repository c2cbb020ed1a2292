"""Inner problems in few enough dimensions to keep a matrix."""

import numpy as np

from o2bjax.solver.inner._interior_point import InteriorPoint
from o2bjax.solver.inner._maxima import Maxima
from o2bjax.solver.inner._model import ACCURACY, Mixture, Planes
from o2bjax.solver.inner._structure import Structure
from o2bjax.solver.problem import Space, Vector

_MOST_HALF_SPACES = 10  # This many are learned around a user's own domain for one probe.
_MOST_STIFFENING = 1e3  # A step that finds more than this times the expected curvature went too far to teach anything.
_MOST_SOFTENING = 10  # A step along which the loss is linear lowers the curvature by this factor, and not to 0.
_TIGHT = 0.1  # A proof is worked out to this share of the gap that is wanted.


class DenseModel:
    """A `CutModel` whose metric is a matrix, which it corrects as BFGS does."""

    def __init__(self, space: Space, root: np.ndarray) -> None:
        self._space, self._structure, self.root = space, Structure(space), root
        self.is_held = self._structure.is_held  # The array is shared, so that the search can hold more coordinates.

    def learn(self, step: Vector, turn: Vector) -> None:
        step_here, turn_here = np.linalg.solve(self.root, step), turn @ self.root
        expected, found = step_here @ step_here, step_here @ turn_here
        if not (0 < expected < np.inf and found < _MOST_STIFFENING * expected):
            return
        # Powell's (1978) damping keeps the matrix positive definite.
        missing = max(expected / _MOST_SOFTENING - found, 0)
        turn_here, found = turn_here + missing / expected * step_here, found + missing
        self.root = self.root + np.outer(step, step_here / np.sqrt(expected * found) - turn_here / found)

    def proximal(self, planes: Planes, centre: Vector, stiffness: float, unit: float) -> Mixture:
        for _ in range(_MOST_HALF_SPACES):
            problem = _Whitened(self._space, self._structure, planes, centre, self.root / np.sqrt(stiffness), unit, 1)
            for _ in problem.method.steps():
                if problem.method.is_within(ACCURACY * max(problem.fall(), ACCURACY)):
                    break
            found = problem.mixture()
            if not self._structure.excludes(found.point, ACCURACY * np.linalg.norm(found.point - centre)):
                break
        self._last_proximal = problem, np.sqrt(stiffness / unit)
        return found._replace(point=self._with_zeros(planes, centre, found, stiffness))

    def scattered(self, count: int, generator: np.random.Generator) -> np.ndarray:
        problem, scale = self._last_proximal
        spread = problem.basis @ problem.method.spread()[: problem.dimension] * scale
        return generator.normal(size=(count, spread.shape[1])) @ spread.T / np.sqrt(len(spread))

    def lowest(self, planes: Planes, centre: Vector, stiffness: float, unit: float, level: float) -> Mixture:
        space = self._space
        problem = _Whitened(space, self._structure, planes, centre, self.root, unit, stiffness)
        for _ in problem.method.steps():
            point = space.project(problem.point())
            room = (planes.value(point) + space.penalty_at(point) - level) / unit
            if room < 0:
                return problem.mixture()._replace(point=point)
            if problem.method.is_within(np.clip(room / 2, ACCURACY, _TIGHT)):
                break
        point = problem.point()
        self._structure.excludes(point, 0.0)
        problem.method.stiffness = 0.0
        problem.method.balance()
        return problem.mixture()._replace(point=space.project(point))

    def _with_zeros(self, planes: Planes, centre: Vector, found: Mixture, stiffness: float) -> Vector:
        """The minimiser after a short proximal gradient step, which puts it exactly on its kinks and bounds."""
        space = self._space
        if space.is_free and not space.groups:
            return found.point
        inverse_root = np.linalg.inv(self.root)
        slope = np.tensordot(found.weights, planes.slopes, 2)
        slope += stiffness * (inverse_root @ (found.point - centre)) @ inverse_root
        steps = space.uniform_where_coupled(0.5 / (stiffness * np.square(inverse_root).sum(axis=0)))
        stepped = space.project(space.prox(found.point - steps * slope, steps))
        is_placed = space.is_coupled | (stepped == 0) | (stepped == space.lower) | (stepped == space.upper)
        plain = space.project(found.point)
        exact = np.where(is_placed, stepped, plain)
        before, without, after = (planes.value(u) + space.penalty_at(u) for u in (centre, plain, exact))
        # The zeros may cost at most half of the fall that the step promises.
        return exact if before - after >= (before - without) / 2 else plain


class _Whitened:
    """One inner problem, for points `centre + basis @ z[:dimension]` and an objective that is measured in `unit`."""

    def __init__(
        self,
        space: Space,
        structure: Structure,
        planes: Planes,
        centre: Vector,
        root: np.ndarray,
        unit: float,
        stiffness: float,
    ) -> None:
        basis, equations = root * np.sqrt(unit), structure.equations()
        if len(equations):
            basis = basis @ np.linalg.qr((equations @ basis).T, mode="complete")[0][:, len(equations) :]
            basis[structure.is_held] = 0
            basis = basis if basis.size else np.zeros((len(centre), 1))
        self.basis, self.dimension = basis, basis.shape[1]
        self._space, self._centre, self._unit = space, centre, unit
        terms, linear, self._norm_slope = structure.terms(centre, basis, unit)
        padded = np.pad(basis, [(0, 0), (0, len(linear) - self.dimension)])
        hessian = (padded.T * (space.l2 / unit)) @ padded
        heights, slopes = planes.heights(centre), planes.slopes.reshape(-1, len(centre)) @ (padded / unit)
        self._cuts = Maxima((heights - heights.max(axis=1, keepdims=True)) / unit, slopes.reshape(*heights.shape, -1))
        linear += (space.l2 * centre / unit) @ padded
        self.method = InteriorPoint(
            hessian, linear, [self._cuts, *terms], stiffness * (np.arange(len(linear)) < self.dimension)
        )

    def point(self) -> Vector:
        return self._centre + self.basis @ self.method.z[: self.dimension]

    def fall(self) -> float:
        """How far the planes and the penalty are below their value at the centre, as a multiple of `unit`."""
        of_penalty = self._space.penalty_at(self._centre) - self._space.penalty_at(self.point())
        return of_penalty / self._unit - self._cuts.value(self.method.z)

    def mixture(self) -> Mixture:
        return Mixture(self.point(), self._cuts.dual, self._norm_slope())
