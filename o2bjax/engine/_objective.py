"""A loss together with its source of examples: gradients for the loop, and full passes for certificates."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from o2bjax import _numerics as nx
from o2bjax import _tally
from o2bjax._settings import PyTree, Settings
from o2bjax.certificates import Tangent
from o2bjax.engine._batch_loss import BatchLoss, step_key
from o2bjax.engine.data import NoData, Regime, Rows, Source, first_position, positions
from o2bjax.oracles import Minibatch
from o2bjax.penalties import Penalty
from o2bjax.tracing import resolution

LossFunction: TypeAlias = Callable[[PyTree, PyTree], Array]

_PASS_ROWS = 1024  # A full pass takes this many rows at once, which bounds its memory.


def require_loss(loss: Any) -> None:
    if isinstance(loss, BatchLoss):
        raise TypeError("only minimize, sweep and drive take a BatchLoss; pass a function loss(x, example) here")
    if not callable(loss) or isinstance(loss, type):
        raise TypeError(f"loss must be a function loss(x, example) or an instance from o2bjax.losses, got {loss!r}")


def example_loss(loss: LossFunction, x: PyTree, example: PyTree) -> Array:
    """`loss(x, example)` in float32 or wider. It raises `TypeError` unless that is a scalar."""
    try:
        value = loss(x, example)
    except TypeError as error:
        error.add_note("The loss is called as loss(x, example), with one row of data, and must compute with jax.numpy.")
        raise
    if not isinstance(value, Array | float) or jnp.shape(value):
        got = jax.tree.map(jnp.shape, value)
        raise TypeError(
            f"loss(x, example) must return one number for one example, got the shape {got}. "
            "For a whole batch, a state or metrics, use o2bjax.BatchLoss."
        )
    return nx.widen(value)


class SampledObjective(Settings):
    """`F(x) = E loss(x, example) + penalty(x)`, with the source of examples and the key of one run."""

    loss: Any
    source: Source
    key: Any
    penalty: Penalty | None = None

    @property
    def regime(self) -> Regime:
        return self.source.regime

    @property
    def finite(self) -> bool:
        return isinstance(self.source, Rows | NoData)

    @property
    def steps_in_first_pass(self) -> int:
        return self.source.steps_in_first_pass

    def example_loss(self, x: PyTree, example: PyTree) -> Array:
        return example_loss(self.loss, x, example)

    def _each(self, x: PyTree, batch: PyTree) -> Array:
        return self.source.each(self.example_loss, x, batch)

    def mean_loss(self, x: PyTree, batch: PyTree) -> Array:
        return self.example_loss(x, batch) if self.source.batch_size == 1 else self._each(x, batch).mean()

    def for_oracle(self, batch: PyTree, step: Array, loss_state: PyTree) -> Minibatch:
        """The batch as an oracle sees it. A `BatchLoss` sees one example as a batch of one."""
        examples, size = self.source.whole(batch), self.source.batch_size
        if not isinstance(self.loss, BatchLoss):
            return Minibatch(lambda x: self.mean_loss(x, batch), self.example_loss, examples, size, step)
        key = step_key(self.key, step)

        def of_batch(x: PyTree, examples: PyTree = examples) -> Array:
            return self.loss.evaluate(x, examples, jax.random.clone(key), loss_state)[0]  # type: ignore[no-any-return]

        return Minibatch(
            of_batch, lambda x, one: of_batch(x, jax.tree.map(lambda leaf: leaf[None], one)), examples, size, step
        )

    def probe_losses(self, x: PyTree) -> Array:
        if isinstance(self.source, NoData):
            return self.example_loss(x, None)[None]
        return self._each(x, self.source.probe_batch())

    def resolution(self, x: PyTree) -> float:
        return resolution(self.probe_losses, x)

    def by_epoch(self, x: PyTree, batch: PyTree, step: Array, value: Array, grad: PyTree) -> Tangent:
        """The batch's tangent with each row weighted by the number of its epoch."""
        assert isinstance(self.source, Rows)
        size, count = self.source.batch_size, self.source.count
        weights = positions(step, size, count)[0].astype(value.dtype) + 1
        if count % size == 0:
            return Tangent(weights.sum(), weights.sum() * value, nx.scale(weights.sum(), grad))
        return self._tangent(x, batch, weights)

    def _tangent(self, x: PyTree, batch: PyTree, weights: Array) -> Tangent:
        value, grad = jax.value_and_grad(lambda x: nx.dot(weights, self._each(x, batch)))(x)
        return Tangent(weights.sum(), value, nx.widen(grad))

    def _full_pass(self, part: Callable[[Array, Array], PyTree]) -> PyTree:
        """Sums `part(indices, is_real)` over chunks of `range(count)`. `is_real` is False on the last one's padding."""
        assert isinstance(self.source, Rows)
        count = self.source.count
        size = min(count, _PASS_ROWS)

        def terms(first: Array) -> PyTree:
            places = first + jnp.arange(size)
            return part(jnp.minimum(places, count - 1), places < count)

        firsts = jnp.arange(0, count, size)
        empty = _tally.empty(jax.eval_shape(terms, firsts[0]))
        return _tally.totals(
            jax.lax.scan(lambda tally, first: (_tally.add(tally, terms(first)), None), empty, firsts)[0]
        )

    def value(self, x: PyTree) -> Array:
        source = self.source
        if not isinstance(source, Rows):
            return self.example_loss(x, None)
        return self._full_pass(lambda rows, real: nx.dot(real, self._each(x, source.take(rows)))) / source.count

    def gradient(self, x: PyTree) -> PyTree:
        """The gradient of the mean loss, by a full pass."""
        source = self.source
        assert isinstance(source, Rows)
        total = self._full_pass(lambda rows, real: self._tangent(x, source.take(rows), real.astype(nx.wide_dtype(x))))
        return nx.scale(1 / source.count, total.grad)

    def tangent(self, x: PyTree) -> tuple[Tangent, PyTree]:
        def of_example(x: PyTree, example: PyTree) -> tuple[Tangent, PyTree]:
            value, grad = jax.value_and_grad(self.example_loss)(x, example)
            return Tangent(jnp.ones_like(value), value, nx.widen(grad)), nx.absolute(grad)

        source = self.source
        if not isinstance(source, Rows):
            return of_example(x, None)

        def part(rows: Array, real: Array) -> PyTree:
            each = jax.vmap(of_example, (None, 0))(x, source.as_arrays(source.take(rows)))
            return jax.tree.map(lambda leaf: leaf.sum(0, where=jnp.expand_dims(real, range(1, leaf.ndim))), each)

        return nx.scale(1 / source.count, self._full_pass(part))

    def rest_of_epoch(self, x: PyTree, step: Array) -> Tangent:
        source = self.source
        assert isinstance(source, Rows)
        epoch, visited = first_position(step, source.batch_size, source.count)

        def part(places: Array, real: Array) -> Tangent:
            owed = real & (visited > 0) & (places >= visited.astype(places.dtype))
            batch = source.take(source.row_at(self.key, epoch, places))
            return self._tangent(x, batch, jnp.where(owed, epoch + 1, 0).astype(nx.wide_dtype(x)))

        return self._full_pass(part)
