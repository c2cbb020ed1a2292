"""The steps of `partial_fit`: one for each row, in order, on just the columns that the row has.

A stream cannot be whitened beforehand. Instead each column is divided by the root mean square of the entries that it
has had so far (Ross, Mineiro and Langford 2013).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from o2bjax import _numerics as nx
from o2bjax._numerics import row_of
from o2bjax._settings import Scalar, Settings, static
from o2bjax.conversions import Method
from o2bjax.engine.loop import scan
from o2bjax.linear_model.prepare import put_row
from o2bjax.linear_model.steps._sparse_updates import Coordinates, Table
from o2bjax.losses import Loss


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
    """A row's numbers. The pairs hold one for the step, and one for the forecast that is made without the target.

    Attributes:
        first: Where its entries begin.
        last: Where they end.
        base_scores: The part of its score that the learner does not give, as a pair.
        units: The score that the learner calls 1, as a pair.
        haste: What its gradient is multiplied by, besides its weight.
    """

    first: Array
    last: Array
    target: Array
    weight: Array
    base_scores: Array
    units: Array
    haste: Array


class Chunk(Settings):
    """Rows in CSR form, read `piece` entries at a time so that a row costs about its own length.

    Attributes:
        intercept: The intercept's coordinate, which follows the entries of every row.
        intercept_value: Its entry, which is 0 if no intercept is fitted.
        earlier_rows: How many rows the first scales stand for.
    """

    indices: Array
    values: Array
    rows: Row
    intercept: Array
    intercept_value: Array
    earlier_rows: Array
    loss: Loss
    penalties: tuple[Scalar, Scalar] | None
    piece: int = static()

    def _coordinate(self, row: Row, entry: Array) -> Array:
        return jnp.where(entry < row.last, row_of(self.indices, entry), self.intercept)

    def _count(self, row: Row, first: Array) -> Array:
        return jnp.minimum(row.last + 1 - first, self.piece)

    def _read(self, method: Method, table: Table, row: Row, first: Array) -> tuple[Array, Coordinates]:
        # Copying in a loop keeps the step one kernel, which XLA's gathers and scatters would break up.
        def copy(place: Array, copies: tuple[Array, Array]) -> tuple[Array, Array]:
            entry = first + place
            value = jnp.where(entry < row.last, row_of(self.values, entry), self.intercept_value)
            return put_row(copies[0], value, place), put_row(
                copies[1], row_of(table.cells, self._coordinate(row, entry)), place
            )

        empty = jnp.zeros(self.piece, jnp.float32), jnp.ones((self.piece, *table.cells.shape[1:]), jnp.float32)
        values, cells = jax.lax.fori_loop(0, self._count(row, first), copy, empty)
        state, columns, _ = table.opened(method, cells)
        values, visits = values[:, None], columns.visits + 1
        share, larger = 1 / (visits + self.earlier_rows), jnp.maximum(columns.scale, abs(values))
        square = (1 - share) * nx.divide(columns.scale, larger) ** 2 + share * nx.divide(values, larger) ** 2
        scale = jnp.maximum(larger * jnp.sqrt(square), abs(values) * jax.lax.rsqrt(visits))
        return values, Coordinates(state, columns._replace(scale=scale, visits=visits))

    def step(self, method: Method, table: Table, row: Row) -> tuple[Table, Array]:
        """Returns the table after a step on the row, and the loss of the forecast before it."""
        pieces = (row.last - row.first) // self.piece + 1

        def add_scores(number: Array, scores: Array) -> Array:
            values, (state, columns, _) = self._read(method, table, row, row.first + number * self.piece)
            entries = nx.divide(values, columns.scale)
            return scores + jnp.stack([(entries * x).sum(axis=0) for x in (method.query(state), method.average(state))])

        score, forecast = row.base_scores + row.units * jax.lax.fori_loop(
            0, pieces, add_scores, jnp.zeros_like(row.base_scores)
        )
        slope = self.loss.derivative(score, row.target)

        def update(number: Array, latest: Table) -> Table:
            # Every piece starts from the same step count and total weight.
            before, first = Table(latest.cells, table.shared, table.structure), row.first + number * self.piece
            values, (state, columns, _) = self._read(method, before, row, first)
            gradient = values * slope[None]
            if self.penalties is not None:
                (l1, l2), coef = (
                    self.penalties,
                    columns.base + row.units[:1] * nx.divide(method.query(state), columns.scale),
                )
                is_penalised = (jnp.arange(self.piece, dtype=first.dtype) < row.last - first)[:, None]
                rarity = jnp.where(is_penalised, (state.step + 1).astype(jnp.float32) / columns.visits, 0)
                gradient += rarity * (l1 * jnp.sign(coef) + l2 * coef)
                columns = columns._replace(
                    sign=columns.sign + 2 / (columns.visits + 1) * (jnp.sign(coef) - columns.sign)
                )
            gradient = nx.divide((row.haste * row.weight)[None] * gradient, columns.scale).astype(jnp.float32)
            cells, shared = Table.closed(method.advance(state, gradient), columns)

            def copy(place: Array, all_cells: Array) -> Array:
                return put_row(all_cells, row_of(cells, place), self._coordinate(row, first + place))

            return Table(jax.lax.fori_loop(0, self._count(row, first), copy, latest.cells), shared, table.structure)

        return jax.lax.fori_loop(0, pieces, update, table), (row.weight * self.loss.value(forecast, row.target)).sum()


@jax.jit(donate_argnames="table")
def learn_rows(chunk: Chunk, method: Method, table: Table, first: Array, last: Array) -> tuple[Table, Array]:
    """Takes a step on each of these rows, and returns the weighted sum of the forecasts' losses too."""

    def step(carry: tuple[Table, nx.CompensatedSum], row: Row) -> tuple[Table, nx.CompensatedSum]:
        table, loss = chunk.step(method, carry[0], row)
        return table, carry[1].add(loss.astype(jnp.float32))

    def draw(numbers: Array) -> Row:
        return jax.tree.map(lambda array: array.at[numbers].get(mode="clip"), chunk.rows)

    table, total = scan(step, (table, nx.CompensatedSum.zero(dtype=jnp.float32)), first, last, draw=draw)
    return table, total.value
