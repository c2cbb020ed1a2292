"""The steps of `partial_fit`: one for each row, in order, on just the columns that the row has.

A stream cannot be whitened beforehand. Instead each column is divided by the root mean square of the entries that it
has had so far (Ross, Mineiro and Langford 2013).
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from o2bjax import _numerics as nx
from o2bjax._numerics import put_row, row_of
from o2bjax._settings import PyTree, Scalar, Settings, static
from o2bjax.conversions import Method
from o2bjax.engine.loop import scan
from o2bjax.losses import Loss
from o2bjax.solver.linear.stages import PackedState
from o2bjax.tracing import Code

_TINY = float(jnp.finfo(jnp.float32).tiny)


class StreamColumns(NamedTuple):
    """What a stream keeps for each coordinate, beside the method's state.

    Attributes:
        scale: The root mean square of the column's non-zero entries.
        visits: How many there have been.
        sign: The running mean of the iterate's sign.
        base: The model that the stream started from, for the penalty.
    """

    scale: Array
    visits: Array
    sign: Array
    base: Array


class Row(NamedTuple):
    """What a step needs of one row. In each pair, one value is for the step and one for the progressive forecast.

    The forecast's value is computed from earlier rows only, so that it does not depend on the row's own target.

    Attributes:
        first: Where its entries begin. For a dense row it is the row's number.
        last: Where they end.
        base_scores: The part of its score that the learner does not give, as a pair.
        units: The factor from the learner's score to the real score, as a pair.
        slope_factor: What its gradient is multiplied by, besides its weight.
    """

    first: Array
    last: Array
    target: Array
    weight: Array
    base_scores: Array
    units: Array
    slope_factor: Array


class _Visit(NamedTuple):
    """Some entries of a row, and the state of their columns with the scales updated for those entries."""

    values: Array
    state: Any
    columns: StreamColumns


class Chunk(Settings):
    """Some rows, and the step that each of them takes.

    Attributes:
        values: The entries, in CSR form. If there are no `indices`, a matrix with a last column for the intercept.
        intercept: The intercept's coordinate, which follows the entries of every row.
        intercept_value: Its entry, which is 0 if no intercept is fitted.
        earlier_rows: The number of rows from which the initial column scales were computed.
        piece: Sparse rows are read this many entries at a time, so that each costs about its own length.
    """

    indices: Array | None
    values: Array
    rows: Row
    intercept: Array
    intercept_value: Array
    earlier_rows: Array
    loss: Loss
    penalties: tuple[Scalar, Scalar] | None
    piece: int = static()

    def _visit(self, method: Method, table: PackedState, values: Array, own: Sequence[Array]) -> _Visit:
        state, columns, _ = table.opened(method, own)
        values, visits = values[:, None], columns.visits + 1
        share, larger = 1 / (visits + self.earlier_rows), jnp.maximum(jnp.maximum(columns.scale, abs(values)), _TINY)
        square = (1 - share) * (columns.scale / larger) ** 2 + share * (values / larger) ** 2
        # Scales from `fit` average over zeros too, so without this floor the steps on a rare column would be too long.
        square = jnp.maximum(square, (values / larger) ** 2 / visits)
        return _Visit(values, state, columns._replace(scale=larger * jnp.sqrt(square), visits=visits))

    def _scores(self, method: Method, visit: _Visit) -> Array:
        """What these entries add to the score and to the forecast, in the learner's units."""
        entries = nx.divide(visit.values, visit.columns.scale)
        return jnp.stack([(entries * x).sum(axis=0) for x in (method.query(visit.state), method.average(visit.state))])

    def _slope_and_loss(self, row: Row, scores: Array) -> tuple[Array, Array]:
        """The derivative of the loss at the query's score, and the weighted loss of the average's forecast."""
        score, forecast = row.base_scores + row.units * scores
        return self.loss.derivative(score, row.target), (row.weight * self.loss.value(forecast, row.target)).sum()

    def _learn(
        self, method: Method, row: Row, visit: _Visit, slope: Array, features: Array
    ) -> tuple[list[Array], list[Any]]:
        """The leaves after the step, as `PackedState.closed` gives them. The first `features` entries are penalised."""
        (values, state, columns), inverse = visit, nx.divide(1, visit.columns.scale)
        gradient = values * slope[None]
        if self.penalties is not None:
            (l1, l2), coef = self.penalties, columns.base + row.units[:1] * method.query(state) * inverse
            is_penalised = (jnp.arange(len(values), dtype=features.dtype) < features)[:, None]
            rarity = jnp.where(is_penalised, (state.step + 1).astype(jnp.float32) / columns.visits, 0)
            gradient += rarity * (l1 * jnp.sign(coef) + l2 * coef)
            columns = columns._replace(sign=columns.sign + 2 / (columns.visits + 1) * (jnp.sign(coef) - columns.sign))
        gradient = ((row.slope_factor * row.weight)[None] * gradient * inverse).astype(jnp.float32)
        return PackedState.closed(method.advance(state, gradient), columns)

    def dense_step(
        self, method: Method, carry: tuple[PackedState, Array], row: Row
    ) -> tuple[tuple[PackedState, Array], Array]:
        """The carry holds a table whose cells are a list of leaves, and the row's values."""
        table, values = carry
        visit = self._visit(method, table, values, table.cells)  # type: ignore[arg-type]
        slope, loss = self._slope_and_loss(row, self._scores(method, visit))
        own, shared = self._learn(method, row, visit, slope, self.intercept)
        own = [jnp.where(visit.values != 0, new, old) for new, old in zip(own, table.cells, strict=True)]
        return (PackedState(own, shared, table.structure), row_of(self.values, row.last)), loss  # type: ignore[arg-type]

    def _coordinate(self, row: Row, entry: Array) -> Array:
        return jnp.where(entry < row.last, row_of(self.indices, entry), self.intercept)

    def _count(self, row: Row, first: Array) -> Array:
        return jnp.minimum(row.last + 1 - first, self.piece)

    def _read(self, method: Method, table: PackedState, row: Row, first: Array) -> _Visit:
        # Copying in a loop keeps the step one kernel, which XLA's gathers and scatters would break up.
        def copy(place: Array, copies: tuple[Array, Array]) -> tuple[Array, Array]:
            entry = first + place
            value = jnp.where(entry < row.last, row_of(self.values, entry), self.intercept_value)
            cell = row_of(table.cells, self._coordinate(row, entry))
            own = jax.lax.dynamic_update_index_in_dim(copies[1], cell, place, 1, allow_negative_indices=False)
            return put_row(copies[0], value, place), own

        _, leaves, outputs = table.cells.shape
        empty = jnp.zeros(self.piece, jnp.float32), jnp.ones((leaves, self.piece, outputs), jnp.float32)
        values, own = jax.lax.fori_loop(0, self._count(row, first), copy, empty)
        return self._visit(method, table, values, jnp.unstack(own))

    def sparse_step(self, method: Method, table: PackedState, row: Row) -> tuple[PackedState, Array]:
        """Returns the table after a step on the row, and the weighted loss of the forecast before it."""
        pieces = (row.last - row.first) // self.piece + 1

        def add_scores(number: Array, scores: Array) -> Array:
            return scores + self._scores(method, self._read(method, table, row, row.first + number * self.piece))

        def write(cells: Array, visit: _Visit, first: Array) -> tuple[Array, list[Any]]:
            own, shared = self._learn(method, row, visit, slope, row.last - first)

            def copy(place: Array, cells: Array) -> Array:
                return put_row(cells, jnp.stack(row_of(own, place)), self._coordinate(row, first + place))

            return jax.lax.fori_loop(0, self._count(row, first), copy, cells), shared

        def update(number: Array, cells: Array) -> Array:
            # Every piece starts from the same step count and total weight.
            before, first = PackedState(cells, table.shared, table.structure), row.first + number * self.piece
            return write(cells, self._read(method, before, row, first), first)[0]

        # Most rows have one piece, and that is read only once.
        visit = self._read(method, table, row, row.first)
        slope, loss = self._slope_and_loss(row, jax.lax.fori_loop(1, pieces, add_scores, self._scores(method, visit)))
        cells, shared = write(table.cells, visit, row.first)
        return PackedState(jax.lax.fori_loop(1, pieces, update, cells), shared, table.structure), loss


@jax.jit
def read_out(code: Code, method: Method, table: PackedState) -> Array:
    """The average, the scales and the signs of all the coordinates, stacked."""
    state, columns, _ = table.unpack(method)
    return jnp.stack([method.average(state), columns.scale, columns.sign])


@jax.jit
def learn_rows(
    code: Code, chunk: Chunk, method: Method, table: PackedState, first: Array, last: Array
) -> tuple[PackedState, Array, Array]:
    """Takes a step on each of these rows. Returns the table, its `read_out` and the forecasts' weighted loss."""

    def run(one_step: Callable[..., tuple[PyTree, Array]], start: PyTree) -> tuple[PyTree, Array]:
        def step(carry: tuple[PyTree, nx.CompensatedSum], row: Row) -> tuple[PyTree, nx.CompensatedSum]:
            state, loss = one_step(method, carry[0], row)
            return state, carry[1].add(loss.astype(jnp.float32))

        def draw(numbers: Array) -> PyTree:
            return jax.tree.map(lambda array: array.at[numbers].get(mode="clip"), chunk.rows)

        end, total = scan(step, (start, nx.CompensatedSum.zero(dtype=jnp.float32)), first, last, draw=draw)
        return end, total.value

    if chunk.indices is not None:
        table, total = run(chunk.sparse_step, table)
    else:
        apart = PackedState(list(jnp.unstack(table.cells[:-1], axis=1)), table.shared, table.structure)  # type: ignore[arg-type]
        (apart, _), total = run(chunk.dense_step, (apart, chunk.values[first]))
        table = PackedState(table.cells.at[:-1].set(jnp.stack(apart.cells, axis=1)), apart.shared, table.structure)
    return table, read_out(code, method, table), total
