"""`partial_fit`: one step a row, in order, with nothing that depends on where the chunks begin and end.

A stream cannot be whitened beforehand. Instead each column is divided by the largest magnitude that it has had so far
(Ross, Mineiro and Langford 2013), and regression targets are standardised by their running mean and deviation.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from o2bjax import _numerics as nx
from o2bjax._numerics import row_of
from o2bjax._settings import PyTree, Settings, static
from o2bjax.conversions import Method, classic
from o2bjax.engine.loop import scan
from o2bjax.learners import AdaGrad
from o2bjax.linear_model._arrange import as_csr
from o2bjax.linear_model._preconditioning import with_intercept_column
from o2bjax.linear_model._problem import Problem
from o2bjax.linear_model._sparse_updates import Coordinates, Table, require_sparse_updates, run_sparsely
from o2bjax.losses import Loss
from o2bjax.weights import Polynomial

_STEP_SIZE = 1.5
_SETTLED_SIGN = 0.7  # under an L1 penalty, a coefficient that keeps its sign less than this is reported as 0


class _Columns(NamedTuple):
    largest: Array
    visits: Array
    sign: Array
    """The running mean of the iterate's sign."""
    base: Array
    """The model that the stream started from, for the penalty."""


class _Row(NamedTuple):
    first: Array
    last: Array
    target: Array
    base_score: Array
    weight: Array
    unit: Array
    """The size of a score of 1 in the learner's terms."""


class _Chunk(Settings):
    """Rows in CSR form, read `piece` entries at a time so that a row costs about its own length."""

    indices: Array
    values: Array
    rows: _Row
    loss: Loss
    l1: float
    l2: float
    piece: int = static()

    def _read(self, method: Method, table: Table, row: _Row, number: Array) -> tuple[Array, Array, Coordinates]:
        first = row.first + number * self.piece
        real = first + jnp.arange(self.piece) < row.last
        indices, values = (jax.lax.dynamic_slice_in_dim(a, first, self.piece) for a in (self.indices, self.values))
        indices, values = jnp.where(real, indices, len(table.cells) - 1), jnp.where(real, values, 0)[:, None]
        state, columns, _ = table.read(method, indices)
        columns = columns._replace(largest=jnp.maximum(columns.largest, abs(values)), visits=columns.visits + 1)
        return indices, values, Coordinates(state, columns)

    def step(self, method: Method, table: Table, row: _Row) -> Table:
        pieces = jnp.maximum(-((row.first - row.last) // self.piece), 1)

        def learned(part: Coordinates) -> Array:
            return row.unit * nx.divide(method.query(part.state), part.extras.largest)

        def add_score(number: Array, score: Array) -> Array:
            _, values, part = self._read(method, table, row, number)
            return score + (values * learned(part)).sum(axis=0)

        score = jax.lax.fori_loop(0, pieces, add_score, row.base_score)
        slope = row.weight * self.loss.derivative(score, row.target)

        def update(number: Array, latest: Table) -> Table:
            # Every piece starts from the same step count and total weight.
            before = Table(latest.cells, table.shared, table.structure)
            indices, values, part = self._read(method, before, row, number)
            (state, columns, _), coef = part, part.extras.base + learned(part)
            is_penalised = (indices < len(table.cells) - 2)[:, None]
            rarity = jnp.where(is_penalised, (state.step + 1).astype(jnp.float32) / columns.visits, 0)
            gradient = values * slope[None] + rarity * row.weight[None] * (self.l1 * jnp.sign(coef) + self.l2 * coef)
            columns = columns._replace(sign=columns.sign + 2 / (columns.visits + 1) * (jnp.sign(coef) - columns.sign))
            gradient = nx.divide(gradient, columns.largest).astype(jnp.float32)
            return before.write(indices, method.advance(state, gradient), columns)

        return jax.lax.fori_loop(0, pieces, update, table)


@jax.jit
def _learn(chunk: _Chunk, method: Method, table: Table, count: Array) -> tuple[Table, Array, _Columns]:
    def run(table: Table, _: PyTree, first: Array, last: Array) -> tuple[Table, None]:
        def step(table: Table, number: Array) -> Table:
            return chunk.step(method, table, row_of(chunk.rows, number))

        return scan(step, table, first, last, draw=lambda numbers: numbers), None

    table, _ = run_sparsely(method, run, table, None, count)
    state, columns, _ = table.unpack(method)
    return table, method.average(state), columns


class Experience(NamedTuple):
    """What a finished `fit` tells a stream that goes on from it."""

    rows: int
    column_scales: np.ndarray
    score_scale: float
    slope_scale: float


@dataclasses.dataclass
class Stream:
    """The state between calls. It holds plain arrays, so that it pickles."""

    method: Method
    base: np.ndarray
    leaves: list[np.ndarray]
    sums: np.ndarray
    """Weighted sums over the rows of 1, the length, the target and the target's deviation."""
    score_scale: float | None

    @classmethod
    def start(cls, model: np.ndarray, method: Method | None, experience: Experience | None) -> "Stream":
        own = method or classic(AdaGrad(_STEP_SIZE), Polynomial(1), average_only=True)
        require_sparse_updates(own)
        state, zeros = own.init(jnp.zeros(model.shape, jnp.float32)), np.zeros(model.shape, np.float32)
        columns = _Columns(zeros, zeros, np.sign(model), model)  # type: ignore[arg-type]
        if experience is not None:
            columns = columns._replace(largest=zeros + 3 * experience.column_scales[:, None])
        if experience is not None and method is None:
            # Steps as small as if the fitted rows had been streamed, or the first few would wreck the model.
            root = zeros + experience.slope_scale * experience.rows**0.5
            state = state._replace(learner=state.learner._replace(root=root))
        leaves = jax.device_get(jax.tree.leaves(Table.pack(state, columns)))
        return cls(own, model, leaves, np.zeros(4), None if experience is None else experience.score_scale)

    def _standardise(self, problem: Problem, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each row's center and unit for the scores, from the rows up to it, and the sums after the last."""
        targets, weights = problem.targets[:, 0], problem.weights.max(axis=1) + 1e-300

        def running(k: int, terms: np.ndarray | float) -> np.ndarray:
            sums[k] = (partial := np.cumsum(np.append(sums[k], weights * terms)))[-1]
            return partial[1:]

        sums = self.sums.copy()
        total = running(0, 1.0)
        # Every entry of a row takes a step, so long rows need short steps.
        unit = np.maximum(running(1, lengths) / total, 1) ** -0.5
        if problem.classifies or self.score_scale:
            return np.zeros(len(targets)), unit * (self.score_scale or 1), sums
        center = running(2, targets) / total * problem.fit_intercept
        return center, unit * running(3, np.abs(targets - center)) / total, sums

    def learn(self, problem: Problem) -> np.ndarray:
        """Takes a step on each row, and returns the model. The rows' weights are used as they are."""
        X = with_intercept_column(as_csr(problem.X).copy(), problem.fit_intercept)
        X.eliminate_zeros()
        center, unit, sums = self._standardise(problem, np.diff(X.indptr))
        count, piece = X.shape[0], _power_of_two(max(X.nnz / X.shape[0], 16))
        # The starting model is scored here, in float64. A regression takes it out of the targets altogether.
        base_scores = problem.scores(self.base)
        shift = 0 * base_scores if problem.classifies else base_scores
        per_row = problem.targets - center[:, None] - shift, base_scores - shift, problem.weights, unit
        ends = X.indptr.astype(np.int32)
        rows = _Row._make(_padded(a, count) for a in (ends[:-1], ends[1:], *(a.astype(np.float32) for a in per_row)))
        entries = (_padded(a, X.nnz + piece) for a in (X.indices.astype(np.int32), X.data.astype(np.float32)))
        chunk = _Chunk(*entries, rows, problem.loss, problem.l1, problem.l2, piece)  # type: ignore[call-arg, arg-type]
        table, average, columns = jax.device_get(_learn(chunk, self.method, self._table(problem), count))
        if not np.isfinite(average).all():
            raise FloatingPointError("partial_fit met a value too large for float32; the model is unchanged")
        self.leaves, self.sums = jax.tree.leaves(table), sums
        model = self.base + unit[-1] * average.astype(np.float64) / np.where(columns.largest, columns.largest, 1)
        if problem.l1:
            model[:-1] *= np.abs(columns.sign[:-1]) >= _SETTLED_SIGN
        model[-1] += center[-1]
        return model

    def _table(self, problem: Problem) -> Table:
        x = jax.ShapeDtypeStruct((problem.X.shape[1] + 1, problem.targets.shape[1]), jnp.float32)
        return jax.tree.unflatten(jax.tree.structure(_empty_table.eval_shape(self.method, x)), self.leaves)


@jax.jit
def _empty_table(method: Method, x: Array) -> Table:
    return Table.pack(method.init(x), _Columns(x, x, x, x))


def _power_of_two(at_least: float) -> int:
    return 1 << int(np.ceil(np.log2(at_least)))


def _padded(array: np.ndarray, at_least: int) -> np.ndarray:
    """Lengthens to a power of two, so that chunks of any size need few compiled programs."""
    length = _power_of_two(max(at_least, 1024))
    return np.pad(array, [(0, length - len(array))] + [(0, 0)] * (array.ndim - 1))
