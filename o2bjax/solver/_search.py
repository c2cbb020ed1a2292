"""What is known about a problem so far: its best point, its cuts, and a bound under its minimum."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from o2bjax.solver._bound import Bound, lower_bound, rounding_share
from o2bjax.solver._bundle import Bundle
from o2bjax.solver._sizing import Sizing
from o2bjax.solver.inner import CutModel, DenseModel, Mixture, WideModel
from o2bjax.solver.problem import Cuts, FlatLoss, Metric, Passes, RowTable, Space, Vector, diagonal_metric, full_metric

PASSES_TO_SETTLE = 2
"""While nothing is proved, this many passes are kept back for a last and looser proof."""

_DESCENT_CUTS = 4  # Until the proof a block keeps only this many cuts, since those far from the minimum seldom help.
_FAR = 1e14  # A point this many times larger than the start has lost the digits that the start had.
_ABSURD = 1e4  # A probe that is uphill by this many times the scale of the loss has cuts that swamp the others.
_REMEASURE_AFTER = 0.1  # The metric is out of date once the objective has fallen by this share of its scale.
_GROWTH = 1.1  # A step runs away if it makes the point this many times larger.
_MOST_ESCAPES = 3  # After this many steps that gain by running beyond `_FAR`, there seems to be no minimum.
_REFUTED = 1e-6  # A bound that is above a value by more than this share, which float32 could explain, is withdrawn.
_PROVABLE = 100  # A gap must be this many times the allowance for rounding to be worth pursuing.
_LEAST_GAP = np.finfo(float).tiny ** 0.5  # The inner problems divide by the wanted gap, and square the result.


class NoMinimumError(Exception):
    """The objective goes on falling far beyond any reasonable point."""


class Goal(NamedTuple):
    """When a search may stop: once its gap is at most `atol + rtol × |best value| + of_fall × (start − best value)`.

    Attributes:
        rounds_points: Whether each point is first rounded to the dtypes of the start, so that its value is that of
            the answer as it would be returned.
    """

    rtol: float
    atol: float
    max_epochs: float
    of_fall: float = 0.0
    rounds_points: bool = True

    def tolerance(self, value: float, first_value: float | None = None) -> float:
        return self.atol + self.rtol * abs(value) + (0 if first_value is None else self.of_fall * (first_value - value))


class Probe(NamedTuple):
    """A point and what a pass found there.

    Attributes:
        value: The objective, with the penalty.
        rounding: The most by which rounding may have changed `value`.
    """

    point: Vector
    value: float
    rounding: float
    cuts: Cuts

    @property
    def slope(self) -> Vector:
        return self.cuts.slopes.sum(axis=0)


class Search:
    """Makes the passes that the policies ask for, and keeps their findings.

    Attributes:
        first: The probe at the start.
        best: The lowest probe so far.
        bound: The highest bound under the minimum so far.
        epochs: The rows that have been read, in units of the table.
        history: The epochs, the best value and the gap, after each pass.
        sample: The rows on which the metric is measured.
        units: For each coordinate, a move that changes the objective by about the metric's scale.
        model: What solves the inner problems.
    """

    def __init__(
        self,
        loss: FlatLoss,
        space: Space,
        table: RowTable,
        start: Vector,
        goal: Goal,
        on_pass: Callable[["Search"], None],
    ) -> None:
        self.space, self.table, self.sizing = space, table, Sizing.of(space, table)
        self.loss = loss = loss.as_it_is_now(start, table.blank_row)
        self.passes = Passes(loss, table, space.size, self.sizing.blocks)
        self.generator, self.bound, self.epochs = np.random.default_rng(0), Bound(), 0.0
        self.history: list[tuple[float, float, float]] = []
        self.goal, self._on_pass, self._escapes = goal, on_pass, 0
        self._noise = self.generator.normal(size=(self.passes.blocks, space.size))
        self.sample = table.sample(self.sizing.sample_rows, np.random.default_rng(1))
        self._avoids_faces = False
        # The first pass needs units for its jitter, and the real metric needs that pass.
        rough = diagonal_metric(loss, start, self.sample, 0.0)
        self.units: Vector = table.first_process(np.fmin(rough.root * np.sqrt(rough.scale), 1))
        first = self._pass(start, None)
        if first is None:
            culprit = table.where_not_finite()
            raise FloatingPointError(
                f"{culprit} holds NaN or infinite values. Drop those rows or fill them in."
                if culprit
                else "the loss or its gradient is NaN or infinite at the start. Start from another point."
            )
        self.first = self.best = first
        self.bundle = Bundle(first.cuts, _DESCENT_CUTS, self.passes.epsilon)
        self.metric: Metric
        self.model: CutModel = (WideModel if self.sizing.is_wide else DenseModel)(space, np.empty(0))
        self.measure(start)
        self._first_size = first.cuts.sizes.sum() + self.metric.scale

    def begin(self) -> None:
        """Takes in the first pass, which may already show that the loss is not convex."""
        self.bundle.add(self.first.cuts, self.first.point, self.first.cuts.slopes)
        self._note()

    @property
    def gap(self) -> float:
        """A bound on how far the best point is above the minimum."""
        return max(self.best.value + self.best.rounding - self.bound.value, 0.0)

    @property
    def tolerance(self) -> float:
        return self.goal.tolerance(self.best.value, self.first.value)

    @property
    def wanted(self) -> float:
        """The gap to work toward: the tolerance, unless rounding puts that out of reach."""
        return max(self.tolerance, _PROVABLE * self.best.rounding, _LEAST_GAP)

    @property
    def epochs_left(self) -> float:
        return self.goal.max_epochs - self.epochs

    @property
    def goes_on(self) -> bool:
        """Whether another pass toward the wanted gap is called for."""
        kept_back = PASSES_TO_SETTLE if self.gap == np.inf and self.goal.max_epochs > 2 * PASSES_TO_SETTLE else 0
        return self.gap > self.wanted and self.epochs_left >= 1 + kept_back

    def measure(self, x: Vector) -> None:
        """Measures the metric at `x` afresh."""
        spread = self._block_spread()
        if self.sizing.is_wide:
            metric = diagonal_metric(self.loss, x, self.sample, spread)
        else:
            earlier = self.metric._replace(root=self.model.root) if self.model.root.size else None
            metric = full_metric(self.loss, self.space, x, self.sample, spread, earlier, self.passes.epsilon)
        self.metric = Metric(*self.table.first_process(metric))
        self.model.root, self._measured_at = self.metric.root, self.best.value
        self.units = np.sqrt(self.metric.scale * self.space.uniform_where_coupled(self.metric.coordinate_steps()))

    def _block_spread(self) -> Vector | float:
        """Half the spread of the rows' gradients as the blocks show it, for the columns that the sample has missed."""
        if self.sizing.sample_rows >= self.table.count:
            return 0.0
        slopes = self.best.cuts.slopes
        spread = np.sqrt(self.table.count * len(slopes) * slopes.var(axis=0)) / 2
        return np.where(np.isfinite(spread), spread, np.abs(slopes.sum(axis=0)))  # The variance may have overflowed.

    def remeasure_if_due(self) -> bool:
        """Measures the metric at the best point if it is out of date, and returns whether it was."""
        is_due = self._measured_at - self.best.value > _REMEASURE_AFTER * self.metric.scale
        if is_due:
            self.measure(self.best.point)
        return is_due

    def probe(self, point: Vector, moves: np.ndarray | None = None) -> Probe | None:
        """Makes a pass at a point of the domain, with the blocks' cuts taken after `moves` if there are any.

        If the loss there is not finite or absurdly high, nothing is kept and None is returned.
        """
        found, before = self._pass(point, moves), self.best
        if found is not None and found.cuts.values.sum() > before.value + _ABSURD * max(self.metric.scale, self.wanted):
            found = None
        if found is not None:
            self.bundle.add(found.cuts, found.point, self.best.cuts.slopes)
            if moves is None and found.value < before.value:
                self.best = found
            if self.space.penalty is None and not found.cuts.slopes.any():
                # Every block is flat here, as on rows that a hinge loss separates, so no point is lower.
                self.bound = Bound(float(found.cuts.values.sum() - found.rounding), 0.0, found.slope)
            if self.bound.value > self.best.value + self.best.rounding + _REFUTED * self.best.cuts.sizes.sum():
                self.withdraw_bound()
        self._note()
        self._watch_for_escape(before)
        return found

    def withdraw_bound(self) -> None:
        """Forgets what has been proved, in the history too, because a premise has turned out to be false."""
        self.bound, self.history = Bound(), [(epochs, value, np.inf) for epochs, value, _ in self.history]

    def _watch_for_escape(self, before: Probe) -> None:
        """Raises `NoMinimumError` if the best point keeps gaining by running away, or has run out of digits."""
        start, earlier, size = (max(np.abs(each.point).max(), 1) for each in (self.first, before, self.best))
        if self.space.domain.bounded or size <= _GROWTH * earlier or before.value - self.best.value <= self.tolerance:
            return
        self._escapes += size > _FAR * start
        if self._escapes >= _MOST_ESCAPES or (self.best.rounding > self._first_size and size > _FAR**0.5 * start):
            raise NoMinimumError

    def probe_outside(self, point: Vector) -> Probe:
        """Makes a pass at a point that rounding has put just outside the domain, and keeps nothing of it."""
        found = self._pass(point, None)
        if found is None:
            raise FloatingPointError("the loss is NaN or infinite at x, which is just outside the domain; project it")
        return found

    def _pass(self, point: Vector, moves: np.ndarray | None) -> Probe | None:
        """Reads every row once. It returns None if a value or a gradient is not finite."""
        self.epochs += 1
        jitter = self.passes.jitter(point, self.units, self._noise)
        moves = jitter if moves is None else moves
        points = self.space.around(point, moves)
        centre = self.space.around(point, jitter[:1])[0] if self._avoids_faces else point
        centre = self.space.representable(centre) if self.goal.rounds_points else centre
        cuts = self.passes.cuts(centre, points)
        is_undefined_on_face = np.isfinite(cuts.values).all() and not np.isfinite(cuts.centre_values).all()
        if is_undefined_on_face and self.history and not self._avoids_faces and self.epochs_left >= 1:
            # A loss such as `x log x` is NaN on the edge of its domain and nowhere else.
            self._avoids_faces = True
            return self._pass(point, moves)
        penalty = self.space.penalty_at(centre)
        size = cuts.sizes.sum() + np.abs(cuts.slopes).sum(axis=0) @ np.abs(centre) + penalty
        if not (cuts.is_finite and np.isfinite(size)):
            return None
        value = float(cuts.centre_values.sum() + penalty)
        return Probe(centre, value, rounding_share(self.passes.epsilon) * size, cuts)

    def prove(self, mixture: Mixture) -> Bound:
        """Works out what `mixture` proves, and keeps that if it is the best bound so far."""
        bound = lower_bound(self.space, self.bundle, mixture, self.centre, self.passes.epsilon)
        self.bound = max(self.bound, bound, key=lambda each: each.value)
        self.history[-1] = self.epochs, self.best.value, self.gap
        return bound

    @property
    def centre(self) -> Vector:
        """The best point, put back in the domain if rounding to float32 has taken it out."""
        return self.space.project(self.best.point)

    def _note(self) -> None:
        self.history.append((self.epochs, self.best.value, self.gap))
        self._on_pass(self)
