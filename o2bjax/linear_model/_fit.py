"""Alternates stages of the optimiser with checks of the duality gap."""

import contextlib
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from o2bjax.conversions import Method
from o2bjax.linear_model._dual_search import better_slopes
from o2bjax.linear_model._duality import PenaltyFloor, dual_value
from o2bjax.linear_model._preconditioning import Preconditioner
from o2bjax.linear_model._problem import Problem
from o2bjax.linear_model._stages import MOST_EPOCHS, EpochRunner

DEFAULT_TOL = 1e-3
_NEWTON_STEPS = 40
_TOKEN_STEPS = 2  # for a fit that is cut short far from the optimum
_CHEAP_SEARCH = 1e7  # operations in a Newton step
_SEARCH_RADIUS = 10.0  # without a penalty, in lengths of the preconditioned model


class Check(NamedTuple):
    """The best model's objective and gap after some epochs."""

    epoch: int
    objective: float
    gap: float


class Fit(NamedTuple):
    model: np.ndarray
    history: list[Check]
    converged: bool
    target: float
    """The gap that `tol` asked for."""
    preconditioner: Preconditioner


class _Certifier:
    """Keeps the best lower bound found for each independent part of the problem."""

    def __init__(self, problem: Problem, preconditioner: Preconditioner) -> None:
        self._problem, self._preconditioner = problem, preconditioner
        self._parts = list(problem.independent_parts())
        self._bounds = np.zeros(len(self._parts))

    @property
    def proved(self) -> float:
        return float(self._bounds.sum()) if self._problem.is_penalised else 0.0

    @property
    def believed(self) -> float:
        """`proved`, or without a penalty a bound on the models in a wide ball around the last one."""
        return float(self._bounds.sum())

    def _nearby_floor(self, model: np.ndarray) -> PenaltyFloor:
        length = np.linalg.norm(self._preconditioner.from_model(model)[:-1])
        radius = _SEARCH_RADIUS * (length + self._problem.score_scale)

        def floor(gradient: np.ndarray) -> float:
            return float(np.vdot(gradient, model) - radius * np.linalg.norm(self._preconditioner.pull_back(gradient)))

        return floor

    def improve(self, model: np.ndarray, scores: np.ndarray, slopes: np.ndarray, wanted: float, search: int) -> None:
        """Tries the optimiser's slopes and then up to `search` better ones, until the gap is at most `wanted`."""
        for k, (outputs, part) in enumerate(self._parts):
            own_model, own_scores, own_slopes = model[:, outputs], scores[:, outputs], slopes[:, outputs]
            floor = None if part.is_penalised else self._nearby_floor(own_model)
            enough = part.objective(own_model, own_scores) - wanted / len(self._parts)
            if self._bounds[k] >= enough and not search:
                continue
            better = better_slopes(part, own_model, own_scores, own_slopes)
            previous = -np.inf
            # If the search breaks down, the bound merely stays as it is.
            with np.errstate(all="ignore"), contextlib.suppress(np.linalg.LinAlgError):
                for candidate in itertools.chain([own_slopes], itertools.islice(better, search)):
                    value = dual_value(part, candidate, floor)
                    self._bounds[k] = np.fmax(self._bounds[k], value)
                    stalled = abs(value - previous) < 0.01 * (enough - value) < 0.001 * value
                    if self._bounds[k] >= enough or stalled:
                        break
                    previous = value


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
    """Returns the best of the stages' averages, stopping once its gap is at most `tol` × the null objective."""
    best = problem.null_model, problem.null_scores
    objective = problem.objective(*best)
    share = DEFAULT_TOL if tol is None else tol
    # One wild target can make up nearly all of the objective, and then any model would meet the tolerance.
    asked, target = share * objective, share * problem.robust_total(problem.loss.value(best[1], problem.targets))
    if start is not None:
        scores = problem.scores(start)
        if (warm := problem.objective(start, scores)) < objective:
            best, objective = (start, scores), warm
    preconditioner = Preconditioner.for_problem(problem)
    stages, certifier = EpochRunner(problem, preconditioner, best[0], method, seed), _Certifier(problem, preconditioner)
    history: list[Check] = []
    is_small = problem.X.shape[0] * best[0].size ** 2 <= _CHEAP_SEARCH
    objectives, epoch, next_search, converged = [objective], 0, 0, False
    while epoch < max_epochs and not (converged and tol is not None):
        length = min(max(epoch if converged else epoch // 4, 1), MOST_EPOCHS, max_epochs - epoch)
        model, epoch = stages.advance(length), epoch + length
        if not np.isfinite(model).all():
            remedy = "Rescale the targets." if method is None else "Give method a smaller step size."
            raise FloatingPointError(f"the fit met a value too large for float32 in epoch {epoch}. {remedy}")
        scores = problem.scores(model)
        objectives.append(problem.objective(model, scores))
        if objectives[-1] - certifier.believed > 1.5 * (objectives[-2] - certifier.believed):
            stages.slow_down()
        if objectives[-1] < objective:
            best, objective = (model, scores), objectives[-1]
        # The search is dear, and cannot succeed while the objective has far to fall.
        # A small problem can afford it anyway, to have a bound worth showing from the start.
        worthwhile = (tol is not None and _guess_gap(objectives) < target) or (is_small and not certifier.believed)
        promising = epoch >= next_search and worthwhile
        next_search = 4 * epoch // 3 if promising else next_search
        search = _NEWTON_STEPS if promising else 0
        if epoch == max_epochs:
            search = _NEWTON_STEPS if is_small or _guess_gap(objectives) < target else _TOKEN_STEPS
        # On unscaled data the stored slopes prove nothing for a long time, and trying them costs a pass.
        if search or certifier.believed > 0 or len(history).bit_count() == 1:
            certifier.improve(*best, stages.slopes, target, search)
        converged = objective - certifier.believed <= target
        history.append(Check(epoch, objective, max(objective - certifier.proved, 0.0)))
        report(history[-1])
    return Fit(best[0], history, objective - certifier.believed <= asked, asked, preconditioner)


def _guess_gap(objectives: list[float]) -> float:
    """What is left to gain if the last changes go on shrinking at their present rate."""
    changes = np.abs(np.diff(objectives[-3:]))
    rate = np.clip(changes[-1] / (changes[0] or 1), 0.25, 0.6)
    return float(changes[-1] * rate / (1 - rate))
