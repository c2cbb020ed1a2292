"""The gradients that the method is given: SAGA's (Defazio, Bach and Lacoste-Julien 2014), with damped slopes.

One slope is stored for each row. A step refreshes those of a batch and corrects their mean gradient, so the noise
vanishes at the optimum. Damping the slopes, as in Point-SAGA (Defazio 2016), makes that true of losses with kinks too,
and keeps any step size stable.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from o2bjax._numerics import put_row, row_of
from o2bjax._settings import PyTree, Scalar, Settings
from o2bjax.conversions import Conversion, Method
from o2bjax.engine.loop import scan
from o2bjax.losses import Loss
from o2bjax.solver.linear.stages._batches import DenseRows, SparseRows
from o2bjax.solver.linear.stages._sparse_updates import PackedState, run_sparsely

_LEAST_DAMPING = 1e-30  # Padding has no weight, and a loss with kinks divides by the damping.


class Batch(NamedTuple):
    """What one step reads. With a leading axis it holds all the batches. `Batches` explains `reach`."""

    rows: DenseRows | SparseRows
    targets: Array
    weights: Array
    reach: Array


class Columns(NamedTuple):
    """What is kept for each coordinate.

    `rarity` is the inverse of the share of the batches that use the coordinate. A step multiplies the other three
    fields by it, which keeps a sparse update unbiased.
    """

    mean_gradient: Array
    rarity: Array
    l1: Array
    l2: Array


class Memory(NamedTuple):
    """What goes from one stage to the next, besides the method's state."""

    slopes: Array
    columns: Columns


class _Slopes(NamedTuple):
    stored: Array
    coming: Array
    """The next batch's slopes. Reading them after the write, not before it, spares XLA a copy of `stored`."""


class VarianceReduction(Settings):
    """Runs a method on the batches in shuffled epochs.

    Attributes:
        step_size: The step that the damping and the penalty's proximal map allow for.
    """

    loss: Loss
    batches: Batch
    step_size: Scalar

    def _gradient(self, x: Array, columns: Columns, slopes: _Slopes, ticket: Array) -> tuple[Array, Columns, _Slopes]:
        """The gradient for a step on the batch `ticket[0]`. `ticket[1]` is the batch after it."""
        batch, count = row_of(self.batches, ticket[0]), len(slopes.stored)
        damping = self.step_size * count * batch.weights * batch.reach + _LEAST_DAMPING
        fresh = self.loss.damped_derivative(batch.rows.scores(x), batch.targets, slopes.coming, damping)
        change = batch.rows.gradient(batch.weights * (fresh - slopes.coming))
        mean = columns.mean_gradient + change
        gradient = count * change + columns.rarity * mean
        # The gradient mapping: a plain step along it is a proximal step on the penalty.
        l1, l2 = columns.rarity * columns.l1, columns.rarity * columns.l2
        gradient = (gradient + jnp.clip(x / self.step_size - gradient, -l1, l1) + l2 * x) / (1 + self.step_size * l2)
        stored = put_row(slopes.stored, fresh, ticket[0])
        return gradient, columns._replace(mean_gradient=mean), _Slopes(stored, row_of(stored, ticket[1]))

    def run(self, method: Method, state: Any, memory: Memory, order: Array, epochs: Array) -> tuple[Any, Memory]:
        """Runs `epochs` epochs. `order` holds the batches' numbers for all of them, one after the other."""
        steps = epochs * len(memory.slopes)
        # A conversion recentres by its own count, so the blocks must follow it. Other states need not hold a count.
        start = state.step if isinstance(method, Conversion) else jnp.zeros_like(steps)
        slopes = _Slopes(memory.slopes, row_of(memory.slopes, order[0]))

        def draw(numbers: Array) -> Array:
            return order.at[(numbers - start)[:, None] + jnp.arange(2)[None]].get(mode="clip")

        def dense_step(carry: PyTree, ticket: Array) -> PyTree:
            state, columns, slopes = carry
            gradient, columns, slopes = self._gradient(method.query(state), columns, slopes, ticket)
            return method.advance(state, gradient), columns, slopes

        def settle(carry: PyTree) -> PyTree:
            return method.settle(carry[0]), *carry[1:]

        def sparse_step(carry: tuple[PackedState, _Slopes], ticket: Array) -> tuple[PackedState, _Slopes]:
            table, slopes = carry
            indices = row_of(self.batches.rows, ticket[0]).columns
            part, columns, _ = table.read(method, indices)
            gradient, columns, slopes = self._gradient(method.query(part), columns, slopes, ticket)
            return table.write(indices, method.advance(part, gradient), columns), slopes

        def sparse_leg(table: PackedState, slopes: _Slopes, first: Array, last: Array) -> tuple[PackedState, _Slopes]:
            return scan(sparse_step, (table, slopes), start + first, start + last, draw=draw)

        if isinstance(self.batches.rows, SparseRows):
            table, slopes = run_sparsely(method, sparse_leg, PackedState.pack(state, memory.columns), slopes, steps)
            state, columns, _ = table.unpack(method)
        else:
            carry = state, memory.columns, slopes
            state, columns, slopes = scan(dense_step, carry, start, start + steps, draw=draw, settle=settle)
        return state, Memory(slopes.stored, memory.columns._replace(mean_gradient=columns.mean_gradient))
