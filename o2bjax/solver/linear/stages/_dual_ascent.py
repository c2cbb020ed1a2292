"""Stages for sparse rows: one row a step, one entry at a time, and one number for each column.

Each step moves a row's stored slope toward its derivative and gives the change to a learner, whose point is the sum
of all the rows' gradients. That is dual coordinate ascent (Shalev-Shwartz and Zhang 2013). It needs a strong L2
penalty, so a weak one gets a proximal term, the *pull*, centred at the last epoch's model (the proximal point method).
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from o2bjax._numerics import aligned_zeros, put_row, round_up, row_of
from o2bjax._settings import Scalar, Settings
from o2bjax._threads import in_parallel
from o2bjax.conversions import Average
from o2bjax.engine.loop import scan
from o2bjax.learners import OGD
from o2bjax.losses import Loss
from o2bjax.solver.linear.problem import LinearProblem, Matrix, on_cpu, padded, row_chunks

_NEIGHBOURS = 16  # This many rows are visited together, since a jump to a random row costs more than the row does.
_DAMPING = 1.5  # With a mean damping above this, in units of the inverse curvature, an epoch achieves little.
_KINK_DAMPING = 0.05  # Kinks make the steps noisy, so on a tall table they get this limit, and so a stronger pull.
_TALL = 30  # A table is tall if it has more than this many rows for each column.
_LATE_CURVATURE = 0.1  # Near an optimum, the mean curvature of a classifier's loss is about this share of its scale.
_INTERCEPT_SHARE = 0.1  # The intercept gets this share of the damping.
_WEIGHT_POWER = 4  # Epoch t has the weight t to this power, so that the average forgets the first ones.
_COPIED_AT_ONCE = 1 << 18  # This many entries are shuffled at a time, so that the data is not copied twice.
_FEW_COLUMNS = 4096  # This many columns are enough to estimate the damping from.
_CANDIDATES = 30  # This many proximal weights are tried, each half the last, from one that is safe without a penalty.
# Padding has no weight, and a loss with kinks divides by the damping.
_LEAST_DAMPING = np.finfo(np.float32).tiny ** 0.5
_LEAST_PULL = np.finfo(np.float32).eps ** 4  # A column gets this share of the strongest pull, so its step is finite.


class _AscentState(NamedTuple):
    """What goes from one stage to the next.

    Attributes:
        sums: For each coordinate, `pull × anchor − gradient`, from which the model follows.
        anchor: The centre of the proximal term.
        slopes: The stored derivative of each row's loss.
    """

    sums: Array
    anchor: Array
    slopes: Array


class _Ascent(Settings):
    """Shuffled rows in CSR form, without the intercept's column. It is the last coordinate.

    Attributes:
        values: For each entry its value, and that times its coordinate's step.
        per_row: For each row its target, its weight and its damping.
        steps: For each coordinate, `1/(l2 + pull)`.
        pulls: For each coordinate, the weight of the proximal term.
    """

    ends: Array
    columns: Array
    values: tuple[Array, Array]
    per_row: tuple[Array, Array, Array]
    steps: Array
    pulls: Array
    loss: Loss
    l1: Scalar | None

    def _shrunk(self, sums: Array) -> Array:
        return sums if self.l1 is None else sums - jnp.clip(sums, -self.l1, self.l1)

    def model(self, sums: Array) -> Array:
        return self.steps * self._shrunk(sums).at[-1].set(sums[-1])

    def epoch(self, progress: _AscentState, order: Array, count: Array) -> _AscentState:
        """Visits the first `count` groups of neighbours in `order`, and then moves the anchor."""
        learner = OGD(1.0)

        def learn(point: Array, gradient: Array) -> Array:
            return learner.iterate(learner.update(learner.init(point), gradient))

        # XLA breaks up a kernel in which two operations on large arrays could run side by side. So a step gets its
        # row's numbers in the ticket, and the new slopes go into the same array as the sums, behind them.
        def step(carry: tuple[Array, Array], ticket: tuple[Array, ...]) -> tuple[Array, Array]:
            (cells, last_sum), (place, first, last, stored, target, weight, damping) = carry, ticket

            def add_score(entry: Array, score: Array) -> Array:
                return score + row_of(self.values[1], entry) * self._shrunk(row_of(cells, row_of(self.columns, entry)))

            def update(entry: Array, cells: Array) -> Array:
                column = row_of(self.columns, entry)
                return put_row(cells, learn(row_of(cells, column), row_of(self.values[0], entry) * change), column)

            score = jax.lax.fori_loop(first, last, add_score, self.steps[-1] * last_sum)
            fresh = self.loss.damped_derivative(score, target, stored, damping)
            change = weight * (fresh - stored)
            cells = jax.lax.fori_loop(
                first, jnp.where((change != 0).any(), last, first), update, put_row(cells, fresh, place)
            )
            return cells, learn(last_sum, change)

        def visit(carry: tuple[Array, Array], group: tuple[Array, ...]) -> tuple[Array, Array]:
            return jax.lax.fori_loop(0, _NEIGHBOURS, lambda row, carry: step(carry, row_of(group, row)), carry)

        def draw(numbers: Array) -> tuple[Array, ...]:
            groups = order.at[numbers].get(mode="clip")
            return tuple(array.at[groups].get(mode="promise_in_bounds") for array in grouped)

        sums, anchor, slopes = progress
        per_row = len(sums) + jnp.arange(len(slopes)), self.ends[:-1], self.ends[1:], slopes, *self.per_row
        grouped = [array.reshape(-1, _NEIGHBOURS, *array.shape[1:]) for array in per_row]
        cells, last_sum = scan(visit, (jnp.concatenate([sums, slopes]), sums[-1]), 0 * count, count, draw=draw)
        sums, slopes = cells[: len(sums)].at[-1].set(last_sum), cells[len(sums) :]
        model = self.model(sums)
        return _AscentState(sums + self.pulls * (model - anchor), model, slopes)


@jax.jit(donate_argnames=("progress", "average"))
def _epoch(
    ascent: _Ascent, progress: _AscentState, average: Average, order: Array, count: Array, weight: Array
) -> tuple[_AscentState, Average]:
    progress = ascent.epoch(progress, order, count)
    return progress, average.add((progress.anchor, progress.slopes), weight)


_empty_average = jax.jit(Average.empty)
_mean = jax.jit(lambda average: average.mean(average.anchor))


class DualCoordinateAscent:
    """Advances a fit a few epochs at a time, like `SAGA`. It averages the models at the ends of the epochs.

    Attributes:
        slopes: The average of the stored derivatives, which tends to the solution of the dual problem.
    """

    least_epochs = 3  # A check costs about as much as one of these epochs.

    def __init__(self, problem: LinearProblem, start: np.ndarray, seed: int) -> None:
        self._random, (rows, columns), self._epochs = np.random.default_rng(seed), problem.X.shape, 0
        self._order, self._columns = self._random.permutation(rows), columns
        self._groups = -(-rows // _NEIGHBOURS)
        most_rows, most_columns, entries = map(max, (rows, columns, problem.X.nnz), problem.room)
        self._places, self._width = round_up(-(-most_rows // _NEIGHBOURS)), round_up(most_columns + 1)
        length = self._places * _NEIGHBOURS
        self._offset = problem.target_center
        pulls = _proximal_weights(problem)
        steps = 1 / (pulls + problem.per_coordinate(problem.l2))
        steps[-1] *= problem.fit_intercept
        ends, indices, values, reach = _shuffled(problem.X, self._order, steps[:, 0], length, round_up(max(entries, 1)))
        weights = problem.weights[self._order]
        per_row = problem.targets[self._order] - self._offset, weights, weights * (reach[:, None] + steps[-1])
        targets, weights, damping = (padded(array, length) for array in per_row)
        damping += _LEAST_DAMPING
        arrays: tuple[Any, ...] = ends, indices, values, (targets, weights, damping)
        l1: Any = np.float32(problem.l1) if problem.l1 else None
        self._ascent = on_cpu(_Ascent(*arrays, self._widened(steps), self._widened(pulls), problem.loss, l1))  # type: ignore[call-arg]

        anchor, self.slopes = start.copy(), np.zeros_like(problem.targets)
        anchor[-1] -= self._offset
        sums = pulls * anchor
        if start[:-1].any():
            self.slopes = problem.slopes(problem.scores(start))
            sums -= problem.gradient(self.slopes)
        progress = _AscentState(self._widened(sums), self._widened(anchor), padded(self.slopes[self._order], length))
        self._progress = on_cpu(progress)
        self._average = _empty_average((self._progress.anchor, self._progress.slopes))

    def _widened(self, array: np.ndarray) -> Any:
        """Adds unused coordinates before the intercept's, so that data sets of nearly one size share a program."""
        widened = padded(array[:-1], self._width)
        widened[-1] = array[-1]
        return widened

    def advance(self, epochs: int) -> np.ndarray:
        """Runs some epochs, and returns the average as a model."""
        for _ in range(epochs):
            self._epochs += 1
            order = padded(self._random.permutation(self._groups), self._places, np.int32)
            numbers = on_cpu((order, np.int32(self._groups), np.float32(self._epochs) ** _WEIGHT_POWER))
            self._progress, self._average = _epoch(self._ascent, self._progress, self._average, *numbers)
        coordinates, slopes = jax.device_get(_mean(self._average))
        self.slopes = np.empty_like(self.slopes)
        self.slopes[self._order] = slopes[: len(self._order)]
        model = np.vstack([coordinates[: self._columns], coordinates[-1] + self._offset])
        if self._ascent.l1 is not None:
            # Averaging blurs the zeros of an L1 penalty.
            model[:-1] *= np.array(self._progress.anchor)[: self._columns] != 0
        return model


def _shuffled(X: Matrix, order: np.ndarray, steps: np.ndarray, rows: int, entries: int) -> tuple[Any, ...]:
    """The padded `ends`, `columns` and `values` of `_Ascent`, and how far a step on each row moves its score."""
    ends, reach = np.full(rows + 1, X.nnz, np.int32), np.empty(len(order))
    ends[0], ends[1 : len(order) + 1] = 0, np.cumsum(np.diff(X.indptr)[order])
    columns, values, stepped = (aligned_zeros((entries,), kind) for kind in (np.int32, np.float32, np.float32))
    steps = steps.astype(np.float32)

    def fill(chunk: slice) -> None:
        part, places = X[order[chunk]], slice(ends[chunk.start], ends[chunk.stop])
        columns[places], values[places] = part.indices, part.data
        np.multiply(steps.take(part.indices), values[places], out=stepped[places])
        part.data *= stepped[places]
        reach[chunk] = part.sum(axis=1)

    in_parallel(fill, row_chunks(len(order), X.nnz // len(order), _COPIED_AT_ONCE))
    return ends, columns, (values, stepped), reach


def _proximal_weights(problem: LinearProblem) -> np.ndarray:
    """The least proximal weights, in proportion to the columns' sizes, that keep the rows' mean damping in bounds."""
    squares = problem.column_squares / problem.total_weight
    curvature = problem.curvature_scale * problem.total_weight * (_LATE_CURVATURE if problem.classifies else 1)
    rows, has_kinks = len(problem.targets), getattr(problem.loss, "smoothing", None) == 0
    allowed = (_KINK_DAMPING if has_kinks and rows > _TALL * len(squares) else _DAMPING) * rows / curvature
    stride = max(len(squares) // _FEW_COLUMNS, 1)
    sample = np.maximum(np.sort(squares[:-1])[::-stride], np.finfo(np.float32).tiny)
    # No column may take more than its share, or one on a large scale would leave the others no step.
    candidates = len(squares) / allowed * 0.5 ** np.arange(_CANDIDATES)
    loads = stride * (sample / (problem.l2 + candidates[:, None] * sample)).sum(axis=1)
    pull = candidates[max(int(np.sum(loads <= allowed)) - 1, 0)]
    pulls = pull * np.maximum(squares, squares.max() * _LEAST_PULL)
    pulls[-1] = max(pull, 1 / (_INTERCEPT_SHARE * allowed))
    return pulls[:, None]
