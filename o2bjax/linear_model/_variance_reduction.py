"""The gradients that the method is given: SAGA's (Defazio, Bach and Lacoste-Julien 2014), with damped slopes.

One slope is stored for each row. A step refreshes those of a batch and corrects their mean gradient, so the noise
vanishes at the optimum. Damping the slopes, as in Point-SAGA (Defazio 2016), makes that true of losses with kinks too,
and keeps any step size stable.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from o2bjax._settings import PyTree, Settings
from o2bjax.conversions import Method
from o2bjax.engine import _indices
from o2bjax.engine._scan import scan
from o2bjax.engine._sources import row_of
from o2bjax.linear_model._batches import DenseRows, SparseRows
from o2bjax.linear_model._sparse_updates import Table, run_sparsely
from o2bjax.losses import Loss


class Batch(NamedTuple):
    rows: DenseRows | SparseRows
    targets: Array
    weights: Array
    reach: Array


class Columns(NamedTuple):
    """For each coordinate. A rare one is charged more at each visit, so that it pays the same in an epoch."""

    mean_gradient: Array
    rarity: Array
    l1: Array
    l2: Array


class Memory(NamedTuple):
    """What goes from one stage to the next, besides the method's state."""

    slopes: Array
    columns: Columns


class VarianceReduction(Settings):
    """Runs a method on the batches in shuffled epochs.

    Attributes:
        step_size: The step that the damping and the penalty's proximal map allow for.
    """

    loss: Loss
    batches: Batch
    step_size: Array

    def _gradient(self, x: Array, columns: Columns, slopes: Array, number: Array) -> tuple[Array, Columns, Array]:
        batch, previous, count = *row_of((self.batches, slopes), number), len(slopes)
        damping = self.step_size * count * batch.weights * batch.reach + 1e-30
        fresh = self.loss.damped_derivative(batch.rows.scores(x), batch.targets, previous, damping)
        change = batch.rows.gradient(batch.weights * (fresh - previous))
        mean = columns.mean_gradient + change
        gradient = count * change + columns.rarity * mean
        # The gradient mapping: a plain step along it is a proximal step on the penalty.
        l1, l2 = columns.rarity * columns.l1, columns.rarity * columns.l2
        gradient += jnp.clip(x / self.step_size - gradient, -l1, l1) + l2 * x
        slopes = jax.lax.dynamic_update_index_in_dim(slopes, fresh, number, 0, allow_negative_indices=False)
        return gradient / (1 + self.step_size * l2), columns._replace(mean_gradient=mean), slopes

    def run(self, method: Method, state: Any, memory: Memory, key: Array, epochs: Array) -> tuple[Any, Memory]:
        count = len(memory.slopes)

        def draw(steps: Array) -> Array:
            return _indices.shuffled_rows(key, *_indices.first_position(steps, 1, count), count)

        if isinstance(self.batches.rows, SparseRows):
            return self._run_sparse(method, state, memory, draw, epochs * count)

        def step(carry: PyTree, number: Array) -> PyTree:
            state, (slopes, columns) = carry
            gradient, columns, slopes = self._gradient(method.query(state), columns, slopes, number)
            return method._advance(state, gradient), Memory(slopes, columns)

        def settle(carry: PyTree) -> PyTree:
            return method._settle(carry[0]), carry[1]

        return scan(step, (state, memory), state.step, state.step + epochs * count, draw=draw, settle=settle)

    def _run_sparse(self, method: Method, state: Any, memory: Memory, draw: Any, steps: Array) -> tuple[Any, Memory]:
        def step(carry: tuple[Table, Array], number: Array) -> tuple[Table, Array]:
            table, slopes = carry
            indices = row_of(self.batches.rows, number).columns
            part, columns, _ = table.read(method, indices)
            gradient, columns, slopes = self._gradient(method.query(part), columns, slopes, number)
            return table.write(indices, method._advance(part, gradient), columns), slopes

        def run(table: Table, slopes: Array, first: Array, last: Array) -> tuple[Table, Array]:
            return scan(step, (table, slopes), state.step + first, state.step + last, draw=draw)

        table, slopes = run_sparsely(method, run, Table.pack(state, memory.columns), memory.slopes, steps)
        final, columns, _ = table.unpack(method)
        return final, Memory(slopes, memory.columns._replace(mean_gradient=columns.mean_gradient))
