"""Interior-point passes, for kinked losses with any penalty, when Newton's equations can be factorised.

A kink is a maximum over a slope that lies in an interval. Mehrotra's (1992) method keeps every such slope inside its
interval, and takes some twenty steps however the columns are scaled and however nearly the classes separate.
"""

from collections.abc import Callable, Sequence

import numpy as np

from o2bjax.linear_model.prepare import Problem
from o2bjax.linear_model.steps.passes._factors import newton_steps
from o2bjax.linear_model.steps.passes._hessian import NEAR
from o2bjax.losses import EpsilonInsensitive, Hinge, Huber, Quantile, SquaredHinge

_TO_THE_BOUNDARY = 0.99  # A step goes this share of the way, so that every slope stays strictly inside.
_JAMMED = 1e-10  # A step shorter than this shows that rounding has spoilt the equations.
_EXHAUSTED = 1e-18  # Once the barrier has shrunk by this factor, only rounding is left.


class Kinks:
    """The terms `weights × max q (t − targets) − softness q²/2` over `ends[0] ≤ q ≤ ends[1]`, for arguments t.

    Attributes:
        slopes: The present q.
        size: The total weight of the barrier, which turns the complementarity into a mean.
    """

    def __init__(
        self,
        arguments: np.ndarray,
        targets: np.ndarray | float,
        ends: Sequence[np.ndarray | float],
        softness: float,
        weights: np.ndarray | float,
        margin: np.ndarray | float,
    ) -> None:
        """`margin` is how far the arguments are likely to move."""
        self._targets, self._softness, self._weights = targets, softness, weights + np.zeros_like(arguments)
        low, high = (end + np.zeros_like(arguments) for end in ends)
        self._has_end = np.isfinite(np.stack([low, high]))
        self.slopes = np.where(self._has_end.all(axis=0), (low + high) / 2, np.clip(0, low + margin, high - margin))
        self._room = np.where(self._has_end, [self.slopes - low, high - self.slopes], 1)
        self._signs = np.reshape([1, -1], (2,) + (1,) * arguments.ndim)
        self._prices = self._has_end * (np.maximum(-self._signs * self._residuals(arguments), 0) + margin)
        # Heavy terms get no more of the barrier than a typical one, or the light ones would keep every step short.
        self._shares = 1 / np.maximum(self._weights, np.median(self._weights) or self._weights.mean())
        self.size = float(np.sum(self._has_end * self._weights * self._shares))

    def _residuals(self, arguments: np.ndarray) -> np.ndarray:
        return arguments - self._targets - self._softness * self.slopes

    def complementarity(self, length: float = 0.0) -> float:
        """These terms' share of the gap after a step of this length: the room to each end, times that end's price."""
        room, prices = self._room, self._prices
        if length:
            room, prices = room + length * self._room_step, prices + length * self._price_step
        return float(np.sum(self._weights * room * prices))

    @property
    def curvatures(self) -> np.ndarray:
        return 1 / (self._softness + (self._prices / self._room).sum(axis=0))

    def aim(self, arguments: np.ndarray, barrier: float, is_corrector: bool) -> np.ndarray:
        """The slopes that a step would reach if the arguments stayed as they are."""
        self._wanted = self._has_end * (
            barrier * self._shares - (self._room_step * self._price_step if is_corrector else 0)
        )
        self._aim = self.curvatures * (
            self._residuals(arguments) + (self._signs * self._wanted / self._room).sum(axis=0)
        )
        return self.slopes + self._aim

    def follow(self, movement: np.ndarray) -> float:
        """Works out the steps that go with a move of the arguments, and returns how many would reach a boundary."""
        self._step = self._aim + self.curvatures * movement
        self._room_step: np.ndarray = self._has_end * self._signs * self._step
        self._price_step: np.ndarray = (self._wanted - self._prices * self._room_step) / self._room - self._prices
        outward = max(
            np.max(-self._room_step / self._room), np.max(-self._price_step / np.where(self._has_end, self._prices, 1))
        )
        return 1 / outward if outward > 0 else np.inf

    def move(self, length: float) -> None:
        self.slopes = self.slopes + length * self._step
        self._room, self._prices = self._room + length * self._room_step, self._prices + length * self._price_step

    def is_on_kink(self, stiffness: np.ndarray) -> np.ndarray:
        """Where the term has become stiffer than `stiffness`, which at the end is where the argument is its target."""
        return self.curvatures > stiffness


def _predict_and_correct(terms: Sequence[Kinks], direction: Callable[[float, bool], float]) -> float:
    """Moves the terms by one step, and returns its length. `direction` aims them at a barrier and makes them follow."""
    now, room = sum(term.complementarity() for term in terms), min(direction(0.0, False), 1)
    centring = min(sum(term.complementarity(room) for term in terms) / now, 1) ** 3
    length = min(_TO_THE_BOUNDARY * direction(centring * now / sum(term.size for term in terms), True), 1)
    for term in terms:
        term.move(length)
    return length


def has_known_kinks(problem: Problem) -> bool:
    return type(problem.loss) in (Hinge, SquaredHinge, Huber, EpsilonInsensitive, Quantile)


class InteriorPasses:
    """Minimises a problem with one output and a loss that `has_known_kinks`. Its attributes are `SmoothPasses`'s."""

    sharpness = 1.0

    def __init__(self, problem: Problem, model: np.ndarray, scores: np.ndarray) -> None:
        self._problem, self.model, self.scores = problem, model, scores
        loss, targets, margin = problem.loss, problem.targets, problem.score_scale
        pieces = [(targets, loss.slope_range(targets))]
        if isinstance(loss, EpsilonInsensitive):
            pieces = [(targets + loss.epsilon, (0.0, 1.0)), (targets - loss.epsilon, (-1.0, 0.0))]
        softness = {SquaredHinge: 0.5, Huber: 1.0}.get(type(loss), 0.0)  # type: ignore[call-overload]
        self._rows = [Kinks(scores, *piece, softness, problem.weights, margin) for piece in pieces]
        self._columns: list[Kinks] = []
        if problem.l1:
            # Each coefficient starts with the same barrier as a row, and counts as much as one.
            weight = problem.total_weight / len(targets)
            ends = -problem.l1 / weight, problem.l1 / weight
            self._columns = [Kinks(model[:-1], 0.0, ends, 0.0, weight, margin * problem.slope_scale / ends[1])]
            self._column_weight = weight
        self._l2 = problem.per_coordinate(problem.l2)
        self._first = sum(term.complementarity() for term in self._rows)
        self.slopes, self.is_zero = np.sum([term.slopes for term in self._rows], axis=0), np.zeros(model.shape, bool)

    def step(self, accuracy: float) -> bool:
        """Makes a pass, and returns whether another could gain anything."""
        problem, terms = self._problem, self._rows + self._columns
        bend, curvatures = self._l2.copy(), np.sum([term.curvatures for term in self._rows], axis=0)
        for term in self._columns:
            bend[:-1] += self._column_weight * term.curvatures
        step_for = newton_steps(problem, curvatures, bend)
        step = np.zeros_like(self.model)
        movement = np.zeros_like(self.scores)

        def direction(barrier: float, is_corrector: bool) -> float:
            slopes = np.sum([term.aim(self.scores, barrier, is_corrector) for term in self._rows], axis=0)
            of_penalty = self._l2 * self.model
            for term in self._columns:
                of_penalty[:-1] += self._column_weight * term.aim(self.model[:-1], barrier, is_corrector)
            step[:], movement[:] = step_for(slopes, of_penalty)
            return min(
                [term.follow(movement) for term in self._rows] + [term.follow(step[:-1]) for term in self._columns]
            )

        length = _predict_and_correct(terms, direction)
        self.model = self.model + length * step
        self.scores = problem.scores(self.model)
        self.slopes = np.sum([term.slopes for term in self._rows], axis=0)
        for term in self._columns:
            # The rows' curvature grows as fast as that of a coefficient at 0, so the line is drawn half way to it.
            present = problem.rows.column_squares(problem.weights * curvatures)[:-1]
            first = problem.curvature_scale * problem.column_squares[:-1, None]
            self.is_zero[:-1] = term.is_on_kink(np.sqrt(present * first) / self._column_weight)
        self.barrier_gap = sum(term.complementarity() for term in terms)
        self.may_prove = self.barrier_gap <= NEAR * accuracy
        return length > _JAMMED and self.barrier_gap > _EXHAUSTED * self._first
