"""Interior points on just the rows that are near a kink (Portnoy and Koenker 1997).

The other rows lie on straight parts of the loss, so those on each part can be merged into their mean. By convexity
that never raises the objective, so the smaller problem's slopes prove a bound on the whole one.
"""

import dataclasses
from typing import Any

import numpy as np
import scipy.sparse

from o2bjax.solver.linear.passes._interior_point import InteriorPoint
from o2bjax.solver.linear.problem import LinearProblem, dense_if_cheap

_ROWS_PER_COLUMN = 4  # About one row for each column ends on a kink. This many leave room for a poor start.
_MOST_STEPS = 60  # An interior-point method that needs more steps than this is limited by rounding.
_INNER_ACCURACY = 0.2  # The smaller problem is solved to this share of the wanted gap.
_LENGTHS = 0.5 ** np.arange(6)  # Rather than try shorter steps, the next pass keeps more rows unmerged.
_GROUPS = 6  # Far rows are merged by their class and by the sign of their slope.


def near_row_count(problem: LinearProblem, scores: np.ndarray) -> int:
    """How many rows the first smaller problem has. A taller table has more rows that may cross a kink."""
    rows, columns = problem.X.shape
    curved = np.count_nonzero(_distances(problem, scores) < 0)
    return int(min(curved + max(_ROWS_PER_COLUMN * columns, np.sqrt(rows * columns)), rows))


def _distances(problem: LinearProblem, scores: np.ndarray) -> np.ndarray:
    return problem.loss.distance_to_kink(scores, problem.targets)[:, 0]  # type: ignore[attr-defined, no-any-return]


class PortnoyKoenker:
    """Minimises a problem that suits `InteriorPoint`, from a good start. Its attributes are `Newton`'s."""

    may_prove = True

    def __init__(self, problem: LinearProblem, model: np.ndarray, scores: np.ndarray) -> None:
        self._problem, self.model, self.scores = problem, model, scores
        self._count, self._is_near = near_row_count(problem, scores), np.zeros(len(scores), bool)

    @property
    def is_zero(self) -> np.ndarray:
        return self.model == 0

    def step(self, accuracy: float) -> bool:
        """Solves one smaller problem, and returns whether another could gain anything."""
        problem, slopes = self._problem, self._problem.slopes(self.scores)
        # A long row's score is likely to move further.
        distances = _distances(problem, self.scores) / np.sqrt(problem.row_sizes)
        self._is_near[np.argpartition(distances, self._count - 1)[: self._count]] = True
        near = np.flatnonzero(self._is_near)
        groups = 3 * (problem.classifies & (problem.targets[:, 0] > 0)) + np.sign(slopes[:, 0]).astype(int) + 1
        smaller, merged = self._merged(near, groups)
        passes = InteriorPoint(smaller, self.model, smaller.scores(self.model))
        for _ in range(_MOST_STEPS):
            if not passes.step(accuracy) or passes.barrier_gap <= _INNER_ACCURACY * accuracy * problem.is_penalised:
                break
        by_group = np.zeros((_GROUPS, 1))
        by_group[merged] = passes.slopes[len(near) :]
        self.slopes = by_group[groups]
        self.slopes[near] = passes.slopes[: len(near)]
        direction = np.where(passes.is_zero, 0, passes.model) - self.model
        movement = problem.scores(direction)
        has_crossed = (problem.slopes(self.scores + movement) != slopes)[:, 0] & ~self._is_near
        self._move(direction, movement)
        if has_crossed.sum() <= len(near):
            self._is_near |= has_crossed
        self._count = min(2 * len(near), len(slopes))
        return bool(has_crossed.any() or passes.barrier_gap > _INNER_ACCURACY**2 * accuracy)

    def _merged(self, near: np.ndarray, groups: np.ndarray) -> tuple[LinearProblem, np.ndarray]:
        """The problem with the far rows of each group merged, and the groups that have any."""
        problem, far_weights = self._problem, np.where(self._is_near, 0, self._problem.weights[:, 0])
        totals = np.bincount(groups, far_weights, _GROUPS)
        merged = np.flatnonzero(totals)
        means, targets = np.empty((len(merged), problem.X.shape[1])), np.empty((len(merged), 1))
        for place, group in enumerate(merged):
            shares = (groups == group) * far_weights / totals[group]
            means[place] = problem.rows.transposed_times(shares[:, None])[:-1, 0]
            targets[place] = shares @ problem.targets
        stack: Any = (lambda parts: scipy.sparse.vstack(parts, format="csr")) if problem.is_sparse else np.vstack
        smaller = dataclasses.replace(
            problem,
            X=dense_if_cheap(stack([problem.X[near], scipy.sparse.csr_array(means) if problem.is_sparse else means])),
            targets=np.vstack([problem.targets[near], np.sign(targets) if problem.classifies else targets]),
            weights=np.vstack([problem.weights[near], totals[merged, None]]),
        )
        return smaller, merged

    def _move(self, direction: np.ndarray, movement: np.ndarray) -> None:
        """Takes the best of a few step lengths. Merged rows that cross their kinks can make the whole step worse."""
        problem, best = self._problem, (np.inf, 0.0)
        for length in _LENGTHS:
            value = problem.objective(self.model + length * direction, self.scores + length * movement)
            if value > best[0]:
                break
            best = value, length
        if best[0] < problem.objective(self.model, self.scores):
            self.model, self.scores = self.model + best[1] * direction, self.scores + best[1] * movement
