"""The state of `partial_fit`. Nothing in it depends on where the chunks begin and end.

The state of every column stays on the host, and a chunk fetches only the columns that it has. Regression targets are
standardised by their running mean and deviation, and columns that lie far from 0 are centred.
"""

import dataclasses
import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array

from o2bjax._numerics import PERIOD, aligned_zeros, round_up
from o2bjax.conversions import Method, classic
from o2bjax.learners import AdaGrad, COCOBBackprop
from o2bjax.linear_model._centring import FIRST_ROWS, Centring
from o2bjax.linear_model._streaming import Chunk, Row, StreamColumns, learn_rows, read_out
from o2bjax.solver.linear.problem import LinearProblem, Matrix, cpu, padded, renumbered, row_chunks
from o2bjax.solver.linear.stages import BY_STEP, PackedState, require_sparse_updates, steps_code
from o2bjax.weights import FromFunction

_STEP_SIZE = 1.5  # AdaGrad's default step size.
_LONG_STEP_SIZE = 1.0  # Its step size for a large file, where gradient noise costs more than a slow start.
_RARE = 100  # Above this many columns per entry of the first row, most columns are rare and COCOB replaces AdaGrad.
_CAUTION = 5.0  # COCOB's steps on a column stay small until the column has occurred in about this many rows.
_FIRST_WEALTH = 3.0  # COCOB's initial wealth, as a multiple of the score unit that AdaGrad uses.
_SETTLED_SIGN = 0.7  # Under an L1 penalty, a coefficient is reported as 0 if |mean of its sign| is below this.
_LOG_STEP = 0.3  # Under a log link, the first steps change a score by about this much.
_PIECES = (16, 128)  # Sparse rows are read in pieces of a fixed size in this range, so the loop stays one XLA kernel.
_LEAST_LENGTH = 1024  # Shorter arrays are padded to this, so that all small chunks share a program.
_LEAST_ENTRIES = 1 << 16  # Dense rows are padded to this many entries instead, which costs less if they are wide.
_PART_ENTRIES = 1 << 18  # Dense rows are prepared about this many entries at a time, so that they stay in the cache.
_TINY = 1e-300


class Experience(NamedTuple):
    """The statistics of a `fit` that `partial_fit` needs to continue it. `column_scales` are taken about `centres`."""

    rows: int
    column_scales: np.ndarray
    score_scale: float
    slope_scale: float
    centres: np.ndarray | None = None


class _Opening(NamedTuple):
    """What is needed to replay the first chunks: arguments of `Stream.start`, and each X, targets, weights, total."""

    method: Method | None
    is_long: bool
    chunks: tuple[tuple[Matrix, np.ndarray, np.ndarray, float], ...] = ()


class _Fetched(NamedTuple):
    """X restricted to the columns in `used`, those columns' state, and the positions of the centred ones among them."""

    X: Matrix
    used: Any
    cells: np.ndarray
    centred: np.ndarray


class _Sums(NamedTuple):
    """Weighted sums over the rows so far, and the unweighted number of those rows."""

    weight: Any = 0.0
    length: Any = 0.0
    target: Any = 0.0
    deviation: Any = 0.0
    slope: Any = 0.0
    count: Any = 0.0


@jax.jit
def _first_table(state: Any, model: Array, scales: Array) -> PackedState:
    return PackedState.pack(state, StreamColumns(scales, 0 * scales, jnp.sign(model), model))


_recentred = jax.jit(lambda code, table, method: table.recentred(method))


@dataclasses.dataclass
class Stream:
    """The state between calls. It holds plain arrays, so that it pickles.

    Attributes:
        base: The initial model. The method learns a correction to add to it.
        leaves: The leaves of the `PackedState`. The first is the per-column state, and the second the step count.
        sums: The fields of `_Sums`, each for every output.
        score_scale: The typical size of a score in the fit that this stream continues, if there was one.
        earlier_rows: The number of rows in that fit.
        boldness: A factor on the unit in which the learner measures scores, and so on the size of its steps.
        scales_slopes: Whether gradients are rescaled so that the loss derivatives have a mean size of about 1.
        forecasts: The weighted sum of the progressive validation losses, and the sum of their weights.
        centring: The means of the columns that are centred, if any are.
        opening: The first chunks, kept until they have enough rows to show which columns to centre.
    """

    method: Method
    base: np.ndarray
    leaves: list[np.ndarray]
    sums: Any
    score_scale: float | None
    earlier_rows: int = 0
    boldness: float = 1.0
    scales_slopes: bool = False
    forecasts: tuple[float, float] = (0.0, 0.0)
    centring: Centring | None = None
    opening: _Opening | None = None

    @classmethod
    def start(
        cls,
        problem: LinearProblem,
        model: np.ndarray,
        method: Method | None,
        experience: Experience | None,
        is_long: bool,
    ) -> "Stream":
        """A new stream that starts from `model`. `problem` is the first chunk, and `is_long` marks a large file."""
        is_fresh = method is None and experience is None
        length = max(int(np.count_nonzero(problem.X[:1].toarray() if problem.is_sparse else problem.X[0])), 1)
        bets = is_fresh and not is_long and len(model) > _RARE * length
        learner = COCOBBackprop(_CAUTION) if bets else AdaGrad(_LONG_STEP_SIZE if is_long else _STEP_SIZE)
        own = method or classic(learner, BY_STEP, average_only=True)
        require_sparse_updates(own)
        with jax.default_device(cpu()):
            zeros, scales = np.zeros(model.shape, np.float32), np.zeros((len(model), 1))
            state = own.init(jnp.asarray(zeros))
            if experience is not None:
                scales = experience.column_scales[:, None]
            if bets:
                state = state._replace(
                    learner=state.learner._replace(ledgers=state.learner.ledgers._replace(unit=zeros + 1))
                )
            elif method is None:
                # A regressor's slopes are unbounded, so the first steps on a long row must not overshoot its target.
                root = 1.0 if problem.classifies else length**0.5
                # After a fit, steps must be as small as if its rows had been streamed, or they would wreck the model.
                root = root if experience is None else experience.slope_scale * experience.rows**0.5
                state = state._replace(learner=state.learner._replace(root=zeros + np.float32(root)))
            table = _first_table(state, model.astype(np.float32), (zeros + scales).astype(np.float32))
        scale, rows = (None, 0) if experience is None else (experience.score_scale, experience.rows)
        leaves = [np.array(leaf) for leaf in jax.tree.leaves(table)]
        stream = cls(own, model, leaves, _Sums(), scale, rows, _FIRST_WEALTH if bets else 1.0, is_fresh)
        if problem.fit_intercept and experience is not None:
            stream.centring = Centring.fixed_at(experience.centres)
        elif problem.fit_intercept:
            stream.opening = _Opening(method, is_long)
        return stream

    def ready_for(self, problem: LinearProblem) -> "Stream":
        """The stream that should learn this chunk. If columns turn out to need centring, earlier rows are replayed."""
        if self.opening is None:
            return self
        method, is_long, chunks = self.opening
        matrices = [*(chunk[0] for chunk in chunks), problem.X]
        if sum(X.shape[0] for X in matrices) < FIRST_ROWS:
            return self
        if is_long:  # A file is often sorted by date, so rows are sampled from the whole chunk, not its start.
            matrices[-1] = problem.X[:: max(problem.X.shape[0] // FIRST_ROWS, 1)]
        centring = Centring.of_first_rows(matrices)
        if centring is None or not chunks:
            return dataclasses.replace(self, centring=centring, opening=None)
        earlier = [dataclasses.replace(problem, X=X, targets=y, weights=weights) for X, y, weights, _ in chunks]
        stream = Stream.start(earlier[0], self.base, method, None, is_long)
        stream.centring, stream.opening = centring, None
        for part, (*_, total) in zip(earlier, chunks, strict=True):
            stream.learn(part, total)
        return stream

    def __getstate__(self) -> dict[str, Any]:
        state = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return state | {"sums": tuple(self.sums)}

    @functools.cached_property
    def _structure(self) -> Any:
        x = jax.ShapeDtypeStruct(self.base.shape, jnp.float32)
        return jax.tree.structure(jax.eval_shape(lambda x: _first_table(self.method.init(x), x, x), x))

    def _table(self, cells: np.ndarray) -> PackedState:
        return jax.tree.unflatten(self._structure, [cells, *self.leaves[1:]])  # type: ignore[no-any-return]

    def _center_and_unit(self, problem: LinearProblem, sums: _Sums) -> tuple[Any, Any]:
        """The offset and the scale that map the learner's scores to the real ones, given these running sums."""
        total = sums.weight + _TINY
        # Every non-zero entry of a row moves the score, so rows with many entries need smaller steps.
        unit = self.boldness * np.maximum(sums.length / total, 1) ** -0.5
        if self.score_scale:
            return 0 * unit, unit * self.score_scale
        mean = sums.target / total * problem.fit_intercept
        if problem.loss.has_log_link:
            return np.log(np.where(mean > 0, mean, 1)), unit
        return (mean, unit * sums.deviation / total) if problem.fits_residuals else (0 * unit, unit)

    def _rows(self, problem: LinearProblem, base_scores: np.ndarray, before: _Sums) -> tuple[Row, _Sums]:
        """Each row's `Row`, scaled by the running statistics up to that row, and the sums after the last row."""
        X, weights, targets = problem.X, problem.weights.max(axis=1, keepdims=True), problem.targets

        def running(start: Any, terms: np.ndarray) -> np.ndarray:
            return np.cumsum(np.vstack([start + np.zeros(terms.shape[1]), terms]), axis=0)

        ends = X.indptr if problem.is_sparse else np.arange(len(X) + 1)
        entries = np.diff(ends) if problem.is_sparse else (X != 0).sum(axis=1, dtype=np.int32)
        lengths = entries[:, None] + problem.fit_intercept
        sums = _Sums(running(before.weight, weights), running(before.length, weights * lengths))
        if problem.fits_residuals:
            # The base model's scores are subtracted in float64, so that the float32 loop sees accurate residuals.
            targets, base_scores = targets - base_scores, 0 * base_scores
        if not problem.classifies:
            means = targets * np.exp(-base_scores) if problem.loss.has_log_link else targets
            sums = sums._replace(target=running(before.target, weights * means))
            centers = self._center_and_unit(problem, sums)[0][1:]
            # Under a log link the first derivative is 0 up to rounding, so it is measured one typical step away.
            slopes = problem.loss.derivative(base_scores + centers + _LOG_STEP * problem.loss.has_log_link, targets)
            deviations = running(before.deviation, weights * np.abs(targets - centers))
            sums = sums._replace(deviation=deviations, slope=running(before.slope, weights * np.abs(slopes)))
        sums = sums._replace(count=before.count + np.arange(len(ends))[:, None])
        centers, units = (np.stack([each[1:], each[:-1]], axis=1) for each in self._center_and_unit(problem, sums))
        if problem.fits_residuals:
            targets, centers = targets - centers[:, 0], centers - centers[:, :1]
        slopes = (sums.weight if problem.classifies else sums.slope)[1:]
        slope_factor = (
            sums.count[1:] / np.where(slopes > 0, slopes, np.inf) if self.scales_slopes else np.ones_like(weights)
        )
        numbers: list[Any] = [targets, problem.weights, base_scores[:, None] + centers, units, slope_factor]
        rows = Row._make([ends[:-1], ends[1:], *numbers])
        return rows, _Sums._make(each[-1].copy() if np.ndim(each) else each for each in sums)

    def _recentring_rows(self, step: int, count: int) -> list[int]:
        """After how many of the next rows to recentre the average. That touches every column, so it is done seldom."""
        # The steps are powers of two, because that is where fast-growing averaging weights are rescaled.
        least = max(PERIOD, len(self.base) * isinstance(getattr(self.method, "weights", None), FromFunction))
        return [2**k - step for k in range(step.bit_length(), (step + count).bit_length()) if 2**k >= least]

    def _fetch(self, X: Matrix, needs_all: bool = False) -> _Fetched:
        """Fetches the columns that X uses and those that are centred. If it uses many, it gets them all."""
        cells, width = self.leaves[0], X.shape[1]
        centred = np.empty(0, np.intp) if self.centring is None else self.centring.columns
        if needs_all or not scipy.sparse.issparse(X) or X.nnz >= width / 2:
            return _Fetched(X, slice(width + 1), cells, centred)
        X, used, centred = renumbered(X, centred)
        used, fetched = np.append(used, width), aligned_zeros((_length(len(used) + 2), *cells.shape[1:]))
        cells.take(used, axis=0, out=fetched[: len(used)], mode="clip")
        return _Fetched(X, used, fetched, centred)

    def learn(self, problem: LinearProblem, total: float) -> tuple[float, np.ndarray | None]:
        """Takes a step on each row. Returns the new model's mean loss on them, and the model if it has all columns.

        Args:
            problem: A chunk, which if it is sparse has no stored zeros. The rows' weights are used as they are.
            total: The sum of its sample weights.
        """
        count, centring = problem.X.shape[0], self.centring
        pauses = self._recentring_rows(int(self.leaves[1]), count)
        X, used, cells, centred = self._fetch(problem.X, needs_all=bool(pauses))
        given, base, problem = problem, self.base[used], dataclasses.replace(problem, X=X)
        code, table = steps_code(problem.loss, self.method, self.base.shape[1]), self._table(cells)
        sums, losses = _Sums(*self.sums), list[Array]()
        size = count if problem.is_sparse else min(count, round_up(_PART_ENTRIES // X.shape[1] + 1, 1))
        # The steps on one part of a dense chunk run in the background while the next part is prepared.
        for start in range(0, count, size):
            rows, stop = slice(start, start + size), min(start + size, count)
            targets, weights = problem.targets[rows], problem.weights[rows]
            part = dataclasses.replace(problem, X=X[rows] if size < count else X, targets=targets, weights=weights)
            base_scores = _scores(part.X, base) if base.any() else np.zeros_like(targets)
            if centring is not None:
                deviations, centring = centring.centred(part, centred)
                part = dataclasses.replace(part, X=deviations)
            numbers, sums = self._rows(part, base_scores, sums)
            chunk, ends = self._chunk(part, numbers, size), [start, *(at for at in pauses if start < at <= stop), stop]
            with jax.default_device(cpu()):
                for leg, span in enumerate(itertools.pairwise(np.array(ends, np.int32) - start)):
                    table = _recentred(code, table, self.method) if leg else table
                    table, readings, loss = learn_rows(code, chunk, self.method, table, *span)
                    losses.append(loss)
        model = self._model(problem, readings, base, sums, centring, centred)
        if not np.isfinite(model).all():
            raise FloatingPointError("partial_fit met a value too large for float32; the model is unchanged")
        cells, *shared = map(np.asarray, jax.tree.leaves(table))
        if not self.leaves[0].flags.writeable:
            self.leaves[0] = self.leaves[0].copy()
        all_cells = self.leaves[0]
        if not isinstance(used, slice):  # Viewing each column's state as one item makes the scatter much faster.
            as_item = np.dtype((np.void, cells[0].nbytes))
            all_cells, cells = (each.reshape(len(each), -1).view(as_item)[:, 0] for each in (all_cells, cells))
        all_cells[used], self.leaves[1:], self.sums = cells[: len(base)], map(np.array, shared), sums
        self.forecasts = self.forecasts[0] + sum(map(float, losses)), self.forecasts[1] + total
        self.centring = centring
        if self.opening is not None:
            kept = given.X.copy(), given.targets, given.weights, total
            self.opening = self.opening._replace(chunks=(*self.opening.chunks, kept))
        # A dot product of the weights would wake the threads of BLAS, which then spin on the other cores.
        lost = np.sum(problem.weights * problem.loss.value(_scores(X, model), problem.targets))
        return float(lost / total), model if isinstance(used, slice) else None

    def _chunk(self, problem: LinearProblem, rows: Row, room: int) -> Chunk:
        """The arrays for the compiled steps, padded to at least `room` rows."""
        X, length = problem.X, _length(room)
        rows = Row._make(padded(array, length, np.int32 if array.ndim == 1 else np.float32) for array in rows)
        if problem.is_sparse:
            entries = padded(X.indices, _length(X.nnz + 2), np.int32), padded(X.data, _length(X.nnz + 2))
            piece = int(np.clip(round_up(X.nnz // X.shape[0] + 2, 1), *_PIECES))
        else:
            values = aligned_zeros((round_up(max(room, _LEAST_ENTRIES // X.shape[1]), 1), X.shape[1] + 1))
            values[: len(X), :-1], values[: len(X), -1] = X, problem.fit_intercept
            entries, piece = (None, values), 0
        numbers = np.int32(X.shape[1]), np.float32(problem.fit_intercept), np.float32(self.earlier_rows)
        penalties = (np.float32(problem.l1), np.float32(problem.l2)) if problem.is_penalised else None
        return Chunk(*entries, rows, *numbers, problem.loss, penalties, piece)  # type: ignore[arg-type]

    def _model(
        self,
        problem: LinearProblem,
        readings: Array,
        base: np.ndarray,
        sums: _Sums,
        centring: Centring | None,
        centred: np.ndarray,
    ) -> np.ndarray:
        average, scales, signs = np.asarray(readings)[:, : len(base)]
        center, unit = self._center_and_unit(problem, sums)
        model = base + unit * average.astype(np.float64) / np.where(scales, scales, 1)
        if problem.l1:
            model[:-1] *= np.abs(signs[:-1]) >= _SETTLED_SIGN
        if centring is not None:
            centring.restore(problem, model, base, centred)
        model[-1] += center
        return model  # type: ignore[no-any-return]

    def _readings(self, cells: np.ndarray) -> Array:
        with jax.default_device(cpu()):
            return read_out(steps_code(None, self.method, self.base.shape[1]), self.method, self._table(cells))  # type: ignore[no-any-return]

    def model(self, problem: LinearProblem) -> np.ndarray:
        """The whole model. Only the loss and the settings of `problem` matter."""
        return self._model_of(problem, self._fetch(np.empty((0, len(self.base) - 1))))

    def scores(self, problem: LinearProblem, X: Matrix) -> np.ndarray:
        """The scores that `model` would give, at a cost that does not grow with the columns."""
        fetched = self._fetch(X)
        return _scores(fetched.X, self._model_of(problem, fetched))

    def _model_of(self, problem: LinearProblem, fetched: _Fetched) -> np.ndarray:
        readings, base = self._readings(fetched.cells), self.base[fetched.used]
        return self._model(problem, readings, base, _Sums(*self.sums), self.centring, fetched.centred)

    def experience(self, problem: LinearProblem) -> Experience:
        """The statistics to pass to a new stream when the user has replaced the model."""
        sums, scales = _Sums(*self.sums), np.asarray(self._readings(self.leaves[0]))[1]
        deviation = float(np.mean(sums.deviation / sums.weight)) if problem.fits_residuals else 1.0
        slope = float(np.mean((sums.slope if np.any(sums.slope) else sums.weight) / int(self.leaves[1])))
        centres = np.zeros(len(self.base) - 1)
        if self.centring is not None:
            centres[self.centring.columns] = self.centring.means
        rows = self.earlier_rows + int(self.leaves[1])
        return Experience(rows, scales[:, 0], self.score_scale or deviation or 1.0, slope, centres)


def _scores(X: Matrix, model: np.ndarray) -> np.ndarray:
    """Dense rows are widened to float64 a few at a time, so that the copy stays in the cache."""
    pieces = [X] if scipy.sparse.issparse(X) else [X[rows] for rows in row_chunks(*X.shape)]
    return np.concatenate([piece @ model[:-1] for piece in pieces]) + model[-1]  # type: ignore[no-any-return]


def _length(at_least: int) -> int:
    """A power of two, so that chunks of any size need few compiled programs."""
    return round_up(max(at_least, _LEAST_LENGTH), 1)
