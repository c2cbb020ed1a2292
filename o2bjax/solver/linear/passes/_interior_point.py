"""Interior-point passes, for kinked losses with any penalty, when Newton's equations can be factorised.

A kink is a maximum over a slope that lies in an interval. Mehrotra's (1992) method keeps every such slope inside its
interval, and takes some twenty steps however the columns are scaled and however nearly the classes separate.
"""

from typing import Any

import numpy as np

from o2bjax.solver.interior import Kinks, complementarity, mehrotra_step
from o2bjax.solver.linear.passes._factors import newton_steps
from o2bjax.solver.linear.passes._hessian import NEAR
from o2bjax.solver.linear.problem import LinearProblem

_LEAST_STEP = 1e-10  # A step shorter than this shows that rounding has spoilt the equations.
_EXHAUSTED = 1e-18  # Once the barrier has shrunk by this factor, only rounding is left.


class InteriorPoint:
    """Minimises a problem with one output and a piecewise loss. It has the attributes of `Newton`.

    Attributes:
        barrier_gap: The complementarity, which is about the gap that the slopes prove.
    """

    def __init__(self, problem: LinearProblem, model: np.ndarray, scores: np.ndarray) -> None:
        self._problem, self.model, self.scores = problem, model, scores
        loss: Any = problem.loss
        pieces = [np.broadcast_arrays(*piece) for piece in loss.pieces(problem.targets)]
        self._targets, low, high = map(np.stack, zip(*pieces, strict=True))
        # The barrier weight of a row is capped at the median weight, or the light rows would keep every step short.
        shares = 1 / np.maximum(problem.weights, np.median(problem.weights) or problem.weights.mean())
        self._terms, margin = [Kinks(low, high, loss.smoothing, problem.weights, shares)], problem.score_scale
        barriers = [margin * np.where(np.isfinite(high - low), (high - low) / 2, margin)]
        if problem.l1:
            strengths = np.full_like(model[:-1], problem.l1)
            self._terms.append(Kinks(-strengths, strengths))
            # Each coefficient starts with the same barrier as a row.
            barriers.append(margin * problem.slope_scale * problem.total_weight / len(scores))
        starts = zip(self._terms, self._arguments(), barriers, strict=True)
        self._pairs = [term.start(arguments, barrier, margin) for term, arguments, barrier in starts]
        self._first = complementarity(self._terms[:1], self._pairs[:1])
        self.slopes, self.is_zero = self._terms[0].slopes(self._pairs[0]).sum(axis=0), np.zeros(model.shape, bool)

    def _arguments(self) -> list[np.ndarray]:
        return [self.scores - self._targets, self.model[:-1]][: len(self._terms)]

    def step(self, accuracy: float) -> bool:
        """Makes a pass, and returns whether another could gain anything."""
        problem, terms, l2 = self._problem, self._terms, self._problem.per_coordinate(self._problem.l2)

        def of_l1(values: list[np.ndarray]) -> Any:
            return np.append(values[1], [[0.0]], axis=0) if problem.l1 else 0

        curvatures = [term.curvatures(pairs) for term, pairs in zip(terms, self._pairs, strict=True)]
        of_rows = curvatures[0].sum(axis=0)
        step_for = newton_steps(problem, of_rows, l2 + of_l1(curvatures))

        def newton(slopes: list[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
            step, movement = step_for(slopes[0].sum(axis=0), l2 * self.model + of_l1(slopes))
            return step, [movement, step[:-1]][: len(terms)]

        self.model, self._pairs, length = mehrotra_step(terms, self._pairs, self._arguments(), newton, self.model)
        self.scores, self.slopes = problem.scores(self.model), terms[0].slopes(self._pairs[0]).sum(axis=0)
        if problem.l1:
            # Curvature from the rows grows as fast as the L1 term's at a zero coefficient, so the threshold for a zero
            # is the geometric mean of its first and its present value.
            present = problem.rows.column_squares(problem.weights * of_rows)[:-1]
            first = problem.curvature_scale * problem.column_squares[:-1, None]
            self.is_zero[:-1] = terms[1].curvatures(self._pairs[1]) > np.sqrt(present * first)
        self.barrier_gap = complementarity(terms, self._pairs)
        self.may_prove = self.barrier_gap <= NEAR * accuracy
        return bool(length > _LEAST_STEP and self.barrier_gap > _EXHAUSTED * self._first)
