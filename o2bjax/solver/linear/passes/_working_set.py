"""Newton passes on the columns that matter. Under an L1 penalty those are few."""

import numpy as np

from o2bjax.solver.linear.passes._augmented_lagrangian import AugmentedLagrangian
from o2bjax.solver.linear.passes._factors import factoring_cost
from o2bjax.solver.linear.passes._interior_point import InteriorPoint
from o2bjax.solver.linear.passes._newton import Newton, suits_newton
from o2bjax.solver.linear.passes._portnoy_koenker import PortnoyKoenker, near_row_count
from o2bjax.solver.linear.problem import LinearProblem, dual_value

_SMALL = 1e9  # Up to this many operations a pass, stochastic stages would not repay their compilation.
_ROW_WORK = 2e4  # Besides its factorisation, a pass counts as this many operations for each row.
_ENTRY_WORK = 4e3  # A pass that does not factorise counts as this many for each entry of the data.
# After this many augmented Lagrangian passes, as on separable classes, the method is chosen again.
_SMOOTHED_PASSES = 20
_LEAST_SMOOTH_COLUMNS = 64  # For a smooth loss, a smaller working set would save less than changing it costs.
_LEAST_KINKED_COLUMNS = 512  # With kinks a change costs more, since the passes start afresh.
_COSTLY_TO_PICK = 2e5  # This many sparse entries make a working set costly to change.
_CHEAP = 4e9  # Up to this many operations for a factorisation, kinks are handled by interior points, not by smoothing.
_LARGE = 1e7  # Beyond this many entries that allowance grows with the data, since every other pass costs more too.
_FEW_ROWS = 0.5  # Merging the rows that are far from a kink pays if at most this share is left.
_SOLVED = 0.2  # A working set is chosen again once its own gap is this share of the whole problem's.


def _has_known_kinks(problem: LinearProblem) -> bool:
    return problem.loss.is_piecewise and not problem.loss.is_smooth


def is_small(problem: LinearProblem) -> bool:
    """Whether passes on all the rows are so cheap that no method could be worth compiling."""
    rows, outputs = problem.targets.shape
    iterating = _ENTRY_WORK * problem.rows.entries * outputs**0.5
    return bool(min(factoring_cost(problem) + _ROW_WORK * rows, iterating) <= _SMALL)


def suits_smoothing(problem: LinearProblem) -> bool:
    """Whether `AugmentedLagrangian` should go first. On large dense rows it takes less time than whitening them."""
    is_ridge = problem.l2 > 0 and not problem.l1 and problem.targets.shape[1] == 1
    return is_ridge and _has_known_kinks(problem) and not problem.is_sparse and not is_small(problem)


class WorkingSet:
    """Chooses the method of the passes for a problem that has no independent parts.

    With an L1 penalty it works on the nonzero coefficients and those nearest to entering, as celer does (Massias,
    Gramfort and Salmon 2018).

    Attributes:
        model: The latest model, with its exact zeros.
        scores: Its scores.
        objective: Its objective, if the pass has found that.
        slopes: The latest guess at the derivatives of the rows' losses at the optimum.
        may_prove: Whether those are worth the pass that a proof costs.
    """

    def __init__(
        self, problem: LinearProblem, model: np.ndarray, scores: np.ndarray, slopes: np.ndarray, is_near: bool
    ) -> None:
        """`is_near` says whether the model is near enough to the optimum to tell which rows will end on a kink."""
        self._problem, self.model, self.scores, self.slopes, self._is_near = problem, model, scores, slopes, is_near
        self._passes_made = 0
        # Extracting columns from a large sparse matrix costs several passes, so all that violate optimality are taken.
        self._takes_violators = problem.is_sparse and problem.rows.entries > _COSTLY_TO_PICK and suits_newton(problem)
        # Interior points start afresh on each working set, so they take all the columns if they can.
        takes_all = not problem.l1 or (_has_known_kinks(problem) and factoring_cost(problem) <= _CHEAP)
        self._begin(None if takes_all else self._wanted_columns(self._excess()))

    def _excess(self) -> np.ndarray:
        """By how much each column's gradient exceeds the L1 strength, which is its violation of optimality at 0."""
        gradient = self._problem.gradient(self.slopes) + self._problem.l2 * self.model
        return np.abs(gradient[:-1]).max(axis=1) - self._problem.l1

    def _wanted_columns(self, excess: np.ndarray) -> np.ndarray | None:
        """The columns in use and about as many of those nearest to entering, or None if that would be all of them."""
        is_used = self.model[:-1].any(axis=1)
        least = _LEAST_SMOOTH_COLUMNS if suits_newton(self._problem) else _LEAST_KINKED_COLUMNS
        count = max(2 * int(np.sum(is_used)), least)
        if self._takes_violators:
            count = max(count, 2 * int(np.sum(is_used | (excess > 0))))
        if count >= len(excess):
            return None
        # Dividing by a column's size gives how far the slopes are from making it enter.
        distances = -excess / np.sqrt(self._problem.column_squares[:-1] + np.finfo(float).tiny)
        return np.sort(np.argpartition(np.where(is_used, -np.inf, distances), count)[:count])

    def _begin(self, columns: np.ndarray | None) -> None:
        """Chooses the kind of pass for these columns, or for all of them, and starts it from the present model."""
        problem = self._problem
        self._part = part = problem if columns is None else problem.with_columns(columns)
        self._places = slice(None) if columns is None else np.append(columns, problem.X.shape[1])
        start = part, self.model[self._places], self.scores
        self._passes: Newton | InteriorPoint | PortnoyKoenker | AugmentedLagrangian
        if suits_newton(part):
            self._passes = Newton(*start)
            return
        cost = factoring_cost(part) if _has_known_kinks(part) else np.inf
        share = near_row_count(part, self.scores) / len(self.scores) if self._is_near and cost < np.inf else 1
        if share < _FEW_ROWS and share * cost <= _CHEAP * max(part.rows.entries / _LARGE, 1):
            self._passes = PortnoyKoenker(*start)
        elif cost <= _CHEAP and (self._is_near or not suits_smoothing(problem)):
            self._passes = InteriorPoint(*start)
        else:
            self._passes = AugmentedLagrangian(*start, self.slopes)

    def step(self, accuracy: float) -> bool:
        """Makes a pass toward a gap of `accuracy`, and returns whether another could gain anything."""
        self._passes_made += 1
        if self._passes_made == _SMOOTHED_PASSES and not self._is_near and suits_smoothing(self._problem):
            self._is_near = True
            self._begin(None)
        passes, problem = self._passes, self._problem
        goes_on = passes.step(accuracy)
        self.model = passes.model
        self.scores = passes.scores
        self.slopes = passes.slopes
        self.may_prove = passes.may_prove
        self.objective = passes.objective if isinstance(passes, Newton) else None
        if not problem.l1:
            return goes_on
        sparse, self.model = np.where(passes.is_zero, 0, passes.model), np.zeros_like(problem.null_model)
        self.model[self._places] = sparse
        self.scores = self.scores if np.array_equal(sparse, passes.model) else self._part.scores(sparse)
        if isinstance(self._places, slice) or (self._takes_violators and goes_on and not self.may_prove):
            return goes_on
        # The working set changes once a column outside it violates optimality and little is left to gain inside.
        excess = self._excess()
        inside, outside = max(excess[self._places[:-1]].max(), 0), np.delete(excess, self._places[:-1]).max()
        if outside <= 0:
            return goes_on
        if isinstance(passes, Newton):
            is_solved = inside <= outside
        else:
            objective = self._part.objective(sparse, self.scores)
            own_gap, whole_gap = (objective - dual_value(each, self.slopes) for each in (self._part, problem))
            is_solved = own_gap <= _SOLVED * whole_gap
        if is_solved or not goes_on:
            self._begin(self._wanted_columns(excess))
            return True
        return goes_on
