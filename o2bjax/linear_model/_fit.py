"""Decides when a fit runs stochastic stages, when it makes Newton passes, and when it stops."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from o2bjax._threads import in_parallel
from o2bjax.conversions import Method
from o2bjax.linear_model.certificate import Standing, dual_value
from o2bjax.linear_model.prepare import OwnLoss, Problem
from o2bjax.linear_model.steps import MOST_EPOCHS, DualAscent, EpochRunner
from o2bjax.linear_model.steps.passes import Finisher, cancelling, factoring_cost, is_smooth


class Check(NamedTuple):
    """The best model's objective and gap after some epochs."""

    epoch: int
    objective: float
    gap: float


class Fit(NamedTuple):
    """A fitted model.

    Attributes:
        target: The gap that `tol` asked for.
    """

    model: np.ndarray
    history: list[Check]
    converged: bool
    target: float


@dataclasses.dataclass(frozen=True)
class FitPolicy:
    """The thresholds of a fit.

    Attributes:
        small: Up to this many operations for a Newton pass, the passes do it all. Stages would have to be compiled.
        row_work: Besides its factorisation, a pass counts as this many operations for each row.
        entry_work: A pass that does not factorise counts as this many for each entry of the data.
        check_share: A stage lasts this share of the epochs so far, so that checks take a shrinking part of the time.
        near: Stages give way to passes once they seem to have less than this share of the objective left to gain.
        longest_wait: They also give way after this many epochs or, on a smooth loss, once they would need as many more.
        rates: The guess of what is left assumes that each stage gains between these shares of what the one before did.
        setback: A stage that multiplies the gap by this factor had too long a step.
        patience: Passes that cannot factorise give way to stages again after this many have not halved the gap.
        stuck: Passes that can factorise give up after this many have neither halved the gap nor gained the tolerance.
        least_objective: The tolerance multiplies at least this share of the objective at zero coefficients, so that an
            optimum of 0 can be reached.
        proof_passes: The passes that `tol=None` spends on the certificate alone, and that a fit without a penalty adds
            in the hope of a proof.
        refutation: A user's loss is refused if the objective falls below its bound by more than this share.
    """

    small: float = 1e9
    row_work: float = 2e4
    entry_work: float = 4e3
    check_share: float = 0.25
    near: float = 3e-3
    longest_wait: int = 24
    rates: tuple[float, float] = (0.25, 0.6)
    setback: float = 1.5
    patience: int = 6
    stuck: int = 100
    least_objective: float = 1e-6
    proof_passes: int = 10
    refutation: float = 1e-9


_POLICY = FitPolicy()


class _Part:
    """One independent part of a problem, such as one class against the rest.

    Attributes:
        is_stuck: Whether further passes from the present model would gain nothing.
        idle_passes: How many passes have been made since one halved the gap.
    """

    def __init__(self, outputs: slice, problem: Problem, tol: float | None) -> None:
        self.outputs, self.standing, self._tol = outputs, Standing(problem), tol or 0.0
        self._slopes: np.ndarray | None = None
        self._finisher: Finisher | None = None
        self._objectives: list[float] = []
        self.is_stuck, self.idle_passes = False, 0
        self._gap_to_halve, self._passes_since_believed = np.inf, 0

    @property
    def target(self) -> float:
        return max(self._tol * self.standing.yardstick(_POLICY.least_objective), self.standing.resolution)

    @property
    def is_believed(self) -> bool:
        return self.standing.objective - self.standing.believed <= self.target

    @property
    def is_proved(self) -> bool:
        return self.standing.objective - self.standing.proved <= self.target

    @property
    def is_done(self) -> bool:
        return self.is_proved or self.is_stuck or self._passes_since_believed > _POLICY.proof_passes

    def offer(self, model: np.ndarray, scores: np.ndarray, slopes: np.ndarray | None = None) -> float:
        """Takes a model from a stage or a warm start, and returns its objective."""
        before = self.standing.objective
        objective = self.standing.offer_model(model, scores)
        if objective < before:
            self._slopes, self._finisher = slopes, None
        self.is_stuck, self.idle_passes = False, 0
        return objective

    def make_pass(self, is_last: bool, moves_model: bool = True) -> None:
        standing, problem, goes_on = self.standing, self.standing.problem, False
        # If rounding breaks a factorisation, the model and the bound merely stay as they are.
        with contextlib.suppress(np.linalg.LinAlgError):
            if self._finisher is None:
                slopes = problem.slopes(standing.scores) if self._slopes is None else self._slopes
                self._finisher = Finisher(problem, standing.model, standing.scores, slopes, self._slopes is not None)
            goes_on = self._finisher.step(self.target)
            if moves_model:
                standing.offer_model(self._finisher.model, self._finisher.scores)
            if self._finisher.may_prove or is_last or not goes_on:
                standing.offer_slopes(self._finisher.slopes)
            if self.is_believed and not self.is_proved:
                standing.offer_slopes(cancelling(problem, self._finisher.slopes))
        gap = standing.objective - standing.believed
        if gap < self._gap_to_halve / 2:
            self.idle_passes, self._gap_to_halve = 0, gap
        else:
            self.idle_passes += 1
        self._objectives.append(standing.objective)
        has_stalled = (
            self.idle_passes >= _POLICY.stuck and self._objectives[-_POLICY.stuck] - standing.objective <= self.target
        )
        self.is_stuck = not goes_on or has_stalled
        self._passes_since_believed += self.is_believed

    def prove(self) -> None:
        """Spends a few passes on the bound, and leaves the model as it is."""
        for _ in range(_POLICY.proof_passes):
            if not self.is_done:
                self.make_pass(is_last=True, moves_model=False)


class _Fitting:
    """A fit in progress."""

    def __init__(self, problem: Problem, tol: float | None, max_epochs: int, report: Callable[[Check], None]) -> None:
        self._given, self.problem, self._max_epochs, self._report = problem, problem.tamed(), max_epochs, report
        self.parts = [_Part(outputs, part, tol) for outputs, part in self.problem.independent_parts()]
        self.epoch, self.history = 0, list[Check]()

    @property
    def model(self) -> np.ndarray:
        return np.hstack([part.standing.model for part in self.parts])

    @property
    def objective(self) -> float:
        return sum(part.standing.objective for part in self.parts)

    @property
    def excess(self) -> float:
        """The largest ratio of a part's gap to its target."""
        return max(np.divide(part.standing.objective - part.standing.believed, part.target) for part in self.parts)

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

    def make_passes(self, patience: float = np.inf) -> None:
        """Makes Newton passes until every part is done, or has spent `patience` of them without halving its gap."""
        while self.epochs_left and (
            open_parts := [p for p in self.parts if not p.is_done and p.idle_passes < patience]
        ):
            in_parallel(lambda part: part.make_pass(is_last=self.epochs_left == 1), open_parts)
            self.epoch += 1
            self.note()

    def note(self) -> None:
        """Records the objective and the gap, which are those of the problem as it was given."""
        objective, proved = self.objective, sum(part.standing.proved for part in self.parts)
        if self.problem is not self._given:
            objective = self._given.objective(self.model, np.hstack([part.standing.scores for part in self.parts]))
            pairs = zip(self._given.independent_parts(), self.parts, strict=True)
            proved = sum(
                dual_value(given, part.standing.slopes, near=part.standing.model) for (_, given), part in pairs
            )
        if isinstance(self.problem.loss, OwnLoss) and proved > objective + _POLICY.refutation * abs(proved):
            raise ValueError(
                "the loss has gone below the bound from its conjugate, so that is wrong or it is not convex"
            )
        self.history.append(Check(self.epoch, objective, max(objective - proved, 0.0)))
        self._report(self.history[-1])


def fit(
    problem: Problem,
    start: np.ndarray | None,
    *,
    max_epochs: int,
    tol: float | None,
    method: Method | None,
    seed: int,
    report: Callable[[Check], None],
) -> Fit:
    """Returns the best model that it meets, and stops once its gap is at most `tol` times its objective."""
    fitting = _Fitting(problem, tol, max_epochs, report)
    if start is not None:
        fitting.offer(start)
    if method is None and tol is not None and _passes_suffice(problem):
        fitting.make_passes()
    else:
        _run_stages(fitting, method, seed, finishes=tol is not None)
    if not fitting.history:
        fitting.epoch = 1
        fitting.note()
    target = sum(part.target for part in fitting.parts)
    return Fit(fitting.model, fitting.history, all(part.is_believed for part in fitting.parts), target)


def _passes_suffice(problem: Problem) -> bool:
    """Whether the fit should do without stages."""
    # The stages run in float32 with steps that suit a bounded curvature, and these losses may need more.
    if problem.has_log_link or isinstance(problem.loss, OwnLoss):
        return True
    (rows, outputs), cost = problem.targets.shape, factoring_cost(problem)
    # A smooth loss takes few passes if they can factorise, or if an L1 penalty leaves them few of the columns.
    if is_smooth(problem) and (cost < np.inf or problem.l1):
        return True
    # On wide data the stages would leave so many columns in use that no working set could be factorised.
    if problem.l1 and not problem.l2 and cost == np.inf:
        return True
    iterating = _POLICY.entry_work * problem.rows.entries * outputs**0.5
    return bool(min(cost + _POLICY.row_work * rows, iterating) <= _POLICY.small)


def _run_stages(fitting: _Fitting, method: Method | None, seed: int, finishes: bool) -> None:
    """Runs stages that grow longer. If it `finishes`, Newton passes take over whenever the stages seem near."""
    problem, objectives = fitting.problem, [fitting.objective]
    stages = (
        DualAscent(problem, fitting.model, seed)
        if problem.is_sparse and method is None
        else EpochRunner(problem, fitting.model, method, seed)
    )
    patience = np.inf if factoring_cost(problem) < np.inf or problem.l1 else _POLICY.patience
    next_passes, needed = 0, np.inf
    while fitting.epochs_left:
        usual = min(max(int(_POLICY.check_share * fitting.epoch), stages.least_epochs), MOST_EPOCHS)
        length, excess = int(min(usual, needed, fitting.epochs_left)), fitting.excess
        model = stages.advance(length)
        fitting.epoch += length
        if not np.isfinite(model).all():
            remedy = "Rescale the targets." if method is None else "Give method a smaller step size."
            raise FloatingPointError(f"the fit met a value too large for float32 in epoch {fitting.epoch}. {remedy}")
        slopes = stages.slopes
        objectives.append(fitting.offer(model, slopes))
        floor = sum(part.standing.believed for part in fitting.parts)
        if objectives[-1] - floor > _POLICY.setback * (objectives[-2] - floor):
            stages.slow_down()
        for part in fitting.parts:
            part.standing.offer_slopes(slopes[:, part.outputs])
            if not finishes and not fitting.epochs_left:
                part.prove()
        fitting.note()
        if not finishes:
            continue
        needed = _epochs_needed(excess, fitting.excess, length)
        is_near = _left_to_gain(objectives) < _POLICY.near * fitting.objective
        is_slow = fitting.epoch >= _POLICY.longest_wait or (is_smooth(problem) and needed > _POLICY.longest_wait)
        if fitting.epoch >= next_passes and needed > usual and (is_near or (is_slow and method is None)):
            fitting.make_passes(patience)
            next_passes = 2 * fitting.epoch
        if fitting.is_done:
            return


def _epochs_needed(before: float, after: float, epochs: int) -> float:
    """How many more epochs would close the gap, if these took its `excess` from `before` to `after`."""
    return float(np.ceil(epochs * np.log(after) / np.log(before / after))) if before > after > 1 else np.inf


def _left_to_gain(objectives: list[float]) -> float:
    """What is left to gain if the last changes go on shrinking at their present rate."""
    changes = np.abs(np.diff(objectives[-3:]))
    rate = np.clip(changes[-1] / (changes[0] or 1), *_POLICY.rates)
    return float(changes[-1] * rate / (1 - rate))
