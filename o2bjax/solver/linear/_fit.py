"""Decides when a fit runs stochastic stages, when it makes Newton passes, and when it stops."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from o2bjax._threads import in_parallel
from o2bjax.conversions import Method
from o2bjax.solver.linear._evidence import falls_where_slopes_are_lost
from o2bjax.solver.linear.passes import (
    WorkingSet,
    dual_feasible,
    factoring_cost,
    is_small,
    suits_newton,
    suits_smoothing,
)
from o2bjax.solver.linear.problem import Bracket, LinearProblem, dual_value
from o2bjax.solver.linear.stages import MOST_EPOCHS, SAGA, DualCoordinateAscent

Tolerance: TypeAlias = Callable[[Bracket], float]

_STAGE_SHARE = 0.25  # A stage lasts this share of the epochs so far, so that checks take a shrinking part of the time.
_NEAR = 3e-3  # Stages give way to passes once one of them changes the objective by less than this share.
_LONGEST_WAIT = 24  # Passes also take over after this many epochs or, on a smooth loss, if as many more are needed.
_STUCK = 100  # Passes stop once this many have neither halved the gap nor lowered the objective by the tolerance.
_PROOF_PASSES = 10  # Once the model needs no more passes, at most this many are spent on its proof.
_REFUTATION = 1e-9  # A user's loss is refused if the objective falls below its bound by more than this share.


class Check(NamedTuple):
    """The best model's objective and gap after some epochs."""

    epoch: int
    objective: float
    gap: float


class Fit(NamedTuple):
    """A fitted model.

    Attributes:
        converged: Whether the gap is proved to be within the `target` that the tolerance asked for.
        is_near: Whether the gap to the best model in a ball around this one is within `target`. That is no proof.
        slopes: The derivatives of the rows' losses that prove the gap.
    """

    model: np.ndarray
    history: list[Check]
    converged: bool
    target: float
    is_near: bool
    slopes: np.ndarray


class _Part:
    """One independent part of a problem, such as one class against the rest.

    Attributes:
        is_stuck: Whether further passes from the present model would gain nothing.
        idle_passes: How many passes have been made since one halved the gap.
    """

    def __init__(self, outputs: slice, problem: LinearProblem, tolerance: Tolerance | None) -> None:
        self.outputs, self.bracket, self._tolerance = outputs, Bracket(problem), tolerance
        self._slopes: np.ndarray | None = None
        self._working_set: WorkingSet | None = None
        self._objectives: list[float] = []
        self.is_stuck, self.idle_passes = False, 0
        self._gap_to_halve, self._passes_since_near = np.inf, 0

    @property
    def target(self) -> float:
        return max(self._tolerance(self.bracket) if self._tolerance else 0.0, self.bracket.resolution)

    @property
    def is_near(self) -> bool:
        return self.bracket.objective - self.bracket.local_bound <= self.target

    @property
    def is_proved(self) -> bool:
        return self.bracket.objective - self.bracket.lower_bound <= self.target

    @property
    def is_done(self) -> bool:
        return self.is_proved or self.is_stuck or self._passes_since_near > _PROOF_PASSES

    def offer(self, model: np.ndarray, scores: np.ndarray, slopes: np.ndarray | None = None) -> float:
        """Takes a model from a stage or a warm start, and returns its objective."""
        before = self.bracket.objective
        objective = self.bracket.offer_model(model, scores)
        if objective < before:
            self._slopes, self._working_set = slopes, None
        self.is_stuck, self.idle_passes = False, 0
        return objective

    def make_pass(self, is_last: bool, moves_model: bool = True) -> None:
        bracket, problem, goes_on = self.bracket, self.bracket.problem, False
        # If rounding breaks a factorisation, the model and the bound merely stay as they are.
        with contextlib.suppress(np.linalg.LinAlgError):
            if self._working_set is None:
                slopes = problem.slopes(bracket.scores) if self._slopes is None else self._slopes
                self._working_set = WorkingSet(problem, bracket.model, bracket.scores, slopes, self._slopes is not None)
            goes_on = self._working_set.step(self.target)
            if moves_model:
                bracket.offer_model(self._working_set.model, self._working_set.scores, self._working_set.objective)
            if self._working_set.may_prove or is_last or not goes_on:
                bracket.offer_slopes(self._working_set.slopes)
            if self.is_near and not self.is_proved:
                bracket.offer_slopes(dual_feasible(problem, self._working_set.slopes))
        gap = bracket.objective - bracket.local_bound
        if gap < self._gap_to_halve / 2:
            self.idle_passes, self._gap_to_halve = 0, gap
        else:
            self.idle_passes += 1
        self._objectives.append(bracket.objective)
        has_stalled = self.idle_passes >= _STUCK and self._objectives[-_STUCK] - bracket.objective <= self.target
        self.is_stuck = not goes_on or has_stalled
        self._passes_since_near += self.is_near

    def prove(self) -> None:
        """Spends a few passes on the bound, and leaves the model as it is."""
        for _ in range(_PROOF_PASSES):
            if not self.is_done:
                self.make_pass(is_last=True, moves_model=False)


class _Fitting:
    """A fit in progress."""

    def __init__(
        self, problem: LinearProblem, tolerance: Tolerance | None, max_epochs: int, report: Callable[[Check], None]
    ) -> None:
        self._given, self.problem, self._max_epochs, self._report = problem, problem.winsorised(), max_epochs, report
        self.parts = [_Part(outputs, part, tolerance) for outputs, part in self.problem.independent_parts()]
        self.epoch, self.history = 0, list[Check]()

    @property
    def model(self) -> np.ndarray:
        return np.hstack([part.bracket.model for part in self.parts])

    @property
    def objective(self) -> float:
        return sum(part.bracket.objective for part in self.parts)

    @property
    def excess(self) -> float:
        """The largest ratio of a part's gap to its target."""
        return max(np.divide(part.bracket.objective - part.bracket.local_bound, part.target) for part in self.parts)

    @property
    def epochs_left(self) -> int:
        return self._max_epochs - self.epoch

    @property
    def is_done(self) -> bool:
        return all(part.is_done for part in self.parts)

    def offer(self, model: np.ndarray, slopes: np.ndarray | None = None) -> float:
        scores = self.problem.scores(model)
        arrays = (model, scores) if slopes is None else (model, scores, slopes)
        return sum(part.offer(*(array[:, part.outputs] for array in arrays)) for part in self.parts)

    def make_passes(self) -> None:
        while self.epochs_left and (open_parts := [part for part in self.parts if not part.is_done]):
            in_parallel(lambda part: part.make_pass(is_last=self.epochs_left == 1), open_parts)
            self.epoch += 1
            self.note()

    def note(self) -> None:
        """Records the objective and the gap, which are those of the problem as it was given."""
        objective, proved = self.objective, sum(part.bracket.lower_bound for part in self.parts)
        if self.problem is not self._given:
            objective = self._given.objective(self.model, np.hstack([part.bracket.scores for part in self.parts]))
            pairs = zip(self._given.independent_parts(), self.parts, strict=True)
            proved = sum(dual_value(given, part.bracket.slopes, near=part.bracket.model) for (_, given), part in pairs)
        if not self.problem.loss.is_built_in and proved > objective + _REFUTATION * abs(proved):
            raise ValueError(
                "the loss has gone below the bound from its conjugate, so that is wrong or it is not convex"
            )
        self.history.append(Check(self.epoch, objective, max(objective - proved, 0.0)))
        self._report(self.history[-1])


def fit(
    problem: LinearProblem,
    start: np.ndarray | None,
    *,
    max_epochs: int,
    tolerance: Tolerance | None,
    method: Method | None,
    seed: int,
    report: Callable[[Check], None],
) -> Fit:
    """Returns the best model that it meets, once its gap is within the tolerance, or with none after `max_epochs`."""
    fitting = _Fitting(problem, tolerance, max_epochs, report)
    if start is not None:
        fitting.offer(start)
    if method is None and tolerance is not None and _passes_suffice(problem):
        fitting.make_passes()
    else:
        _run_stages(fitting, method, seed, finishes=tolerance is not None)
    if not fitting.history:
        fitting.epoch = 1
        fitting.note()
    parts, history = fitting.parts, fitting.history
    converged, is_near = all(part.is_proved for part in parts), all(part.is_near for part in parts)
    if any(falls_where_slopes_are_lost(part.bracket) for part in parts):
        history, converged = [check._replace(gap=np.inf) for check in history], False
    slopes = np.hstack([part.bracket.slopes for part in parts])
    return Fit(fitting.model, history, converged, sum(part.target for part in parts), is_near, slopes)


def _passes_suffice(problem: LinearProblem) -> bool:
    """Whether Newton passes alone should do the fit, with no stochastic stages."""
    # The stages run in float32 with steps that suit a bounded curvature, and these losses may need more.
    if problem.loss.has_log_link or not problem.loss.is_built_in:
        return True
    cost = factoring_cost(problem)
    # A smooth loss takes few passes if they can factorise, or if an L1 penalty leaves them few of the columns.
    if suits_newton(problem) and (cost < np.inf or problem.l1):
        return True
    # On wide data the stages would leave so many columns in use that no working set could be factorised.
    if problem.l1 and not problem.l2 and cost == np.inf:
        return True
    return is_small(problem) or suits_smoothing(problem)


def _run_stages(fitting: _Fitting, method: Method | None, seed: int, finishes: bool) -> None:
    """Runs stages that grow longer. If it `finishes`, Newton passes take over once the stages seem near."""
    problem, objective = fitting.problem, fitting.objective
    stages = (
        DualCoordinateAscent(problem, fitting.model, seed)
        if problem.is_sparse and method is None
        else SAGA(problem, fitting.model, method, seed)
    )
    needed = np.inf
    while fitting.epochs_left:
        usual = min(max(int(_STAGE_SHARE * fitting.epoch), stages.least_epochs), MOST_EPOCHS)
        # Near the end, the stage runs for as long as the gap is predicted to need, which saves a check.
        length = int(min(needed if needed <= 2 * usual else usual, MOST_EPOCHS, fitting.epochs_left))
        excess = fitting.excess
        model = stages.advance(length)
        fitting.epoch += length
        if not np.isfinite(model).all():
            remedy = "Rescale the targets." if method is None else "Give method a smaller step size."
            raise FloatingPointError(f"the fit met a value too large for float32 in epoch {fitting.epoch}. {remedy}")
        slopes = stages.slopes
        before, objective = objective, fitting.offer(model, slopes)
        for part in fitting.parts:
            part.bracket.offer_slopes(slopes[:, part.outputs])
            if not finishes and not fitting.epochs_left:
                part.prove()
        fitting.note()
        if not finishes:
            continue
        needed = _epochs_needed(excess, fitting.excess, length)
        is_near = abs(objective - before) < _NEAR * fitting.objective
        is_slow = fitting.epoch >= _LONGEST_WAIT or (suits_newton(problem) and needed > _LONGEST_WAIT)
        if needed > usual and (is_near or (is_slow and method is None)):
            fitting.make_passes()
        if fitting.is_done:
            return


def _epochs_needed(before: float, after: float, epochs: int) -> float:
    """How many more epochs would close the gap, if these took its `excess` from `before` to `after`."""
    return float(np.ceil(epochs * np.log(after) / np.log(before / after))) if before > after > 1 else np.inf
