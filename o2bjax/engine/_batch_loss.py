"""Losses of networks, which take a whole batch, a random key and a state, and report metrics."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from o2bjax import _numerics as nx
from o2bjax import _tally
from o2bjax._inputs import checked_arrays, key_parts
from o2bjax._random import KeyStream
from o2bjax._settings import PyTree, Settings, require_count
from o2bjax.engine.data import Sampler, Source, as_source
from o2bjax.engine.loop import Loop, checked_loop, scan
from o2bjax.tracing import Code, code_of, jit_by_code


class BatchLoss(Settings):
    """A loss that sees the whole batch, as BatchNorm needs, and gets a key, as dropout does.

    Pass it to `minimize`, `sweep` or `drive` in place of a loss of one example.

    Certificates, `interval` and variance reduction need a loss of one example, and refuse it.

    Attributes:
        function: `function(x, batch, key, state)` returns the batch's mean loss, or `(loss, new state, metrics)`.
            The batch has a leading axis of `batch_size`. The key is new in each step, and depends on the run's key
            and the step's number alone. The metrics are any pytree of arrays, or None.
        state: What the first step gets, such as BatchNorm's statistics. It is carried along and not optimised.

    Examples:
        >>> import jax.numpy as jnp, o2bjax as o2b
        >>> def function(x, batch, key, seen):
        ...     return jnp.mean((x - batch) ** 2), seen + len(batch), {"largest": batch.max()}
        >>> loss, method = o2b.BatchLoss(function, state=0), o2b.classic(o2b.learners.OGD(0.5))
        >>> result = o2b.minimize(loss, 0.0, jnp.arange(4.0), method, steps=100, batch_size=4, sampling="sequential")
        >>> round(float(result.x), 1), int(result.loss_state), float(result.metrics["largest"])
        (1.5, 400, 3.0)
    """

    function: Callable[[PyTree, PyTree, Array, PyTree], Any]
    state: PyTree = None

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"BatchLoss needs a function(x, batch, key, state), got {self.function!r}")
        self._set("state", checked_arrays("state", self.state))

    def evaluate(self, x: PyTree, batch: PyTree, key: Array, state: PyTree) -> tuple[Array, tuple[PyTree, PyTree]]:
        """Returns `(loss, (new state, metrics))`, after checking the form of what the function returned."""
        try:
            returned = self.function(x, batch, key, state)
        except TypeError as error:
            error.add_note("The function of a BatchLoss is called as function(x, batch, key, state).")
            raise
        parts = returned if isinstance(returned, tuple) else (returned, state, None)
        if len(parts) != 3 or not isinstance(parts[0], Array | float) or jnp.shape(parts[0]):
            raise TypeError(
                "the function of a BatchLoss must return one number, or (one number, state, metrics); "
                f"got {_described(returned)}"
            )
        value, new_state, metrics = parts
        if _described(new_state) != _described(state):
            raise TypeError(
                "the function of a BatchLoss must return a state like the one that it gets, "
                f"{_described(state)}; got {_described(new_state)}"
            )
        return nx.widen(value), jax.tree.map(jnp.asarray, (new_state, metrics))


def _described(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: f"{jax.typeof(leaf).dtype}{list(jnp.shape(leaf))}", tree)


def step_key(key: Array, step: Array) -> Array:
    """The key that a batch loss gets in a step."""
    return jax.random.fold_in(KeyStream.LOSS.of(key), step)


class Carried(NamedTuple):
    """What a run keeps between steps for a `BatchLoss`. The field names are part of the checkpoint format.

    Attributes:
        state: The loss's state.
        metrics: Those of the last step.
        tally: The totals of the metrics since the last record.
        steps: The number of steps in those totals.
    """

    state: PyTree
    metrics: PyTree
    tally: PyTree
    steps: Array

    @classmethod
    def first(cls, state: PyTree, metric_shapes: PyTree) -> "Carried":
        metrics = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), metric_shapes)
        return cls(state, metrics, _tally.empty(metrics), nx.zero_count())

    def after(self, state: PyTree, metrics: PyTree) -> "Carried":
        return Carried(state, metrics, _tally.add(self.tally, metrics), self.steps + 1)

    def mean_metrics(self) -> PyTree:
        return jax.tree.map(lambda total: total / self.steps.astype(total.dtype), _tally.totals(self.tally))

    def restarted_if(self, condition: Array) -> "Carried":
        tally, steps = nx.select(condition, (_tally.empty(self.metrics), 0), (self.tally, self.steps))
        return self._replace(tally=tally, steps=steps)


def refresh_statistics(
    loss: BatchLoss,
    x: PyTree,
    state: PyTree,
    data: PyTree | Callable[[Array], PyTree],
    *,
    batch_size: int,
    steps: int = 500,
    key: Array | None = None,
) -> PyTree:
    """The state of `loss` after more batches with the parameters held at `x`. It takes no gradient.

    BatchNorm gathers its statistics at the query points, so they are stale at the average. Refresh them before you
    evaluate or ship it. This is pure, so it also works inside `record`.

    Args:
        loss: The loss that was trained, with BatchNorm in its training mode.
        x: The average: `result.x`, or what `averaged_params` returns.
        state: The statistics at the end of training, such as `result.loss_state`.
        data: The training examples, as `minimize` takes them. Rows are drawn at random.
        batch_size: As in training.
        steps: The number of batches. With a momentum m, the share `m^steps` of the stale statistics remains, which is
            below 1% for Flax's 0.99. For 0.9, fifty are enough.
        key: The key for the rows and for the loss. It is `jax.random.key(0)` by default.

    Examples:
        >>> import jax.numpy as jnp, o2bjax as o2b
        >>> loss = o2b.BatchLoss(lambda x, batch, key, mean: (x**2, 0.9 * mean + 0.1 * (x * batch).mean(), None))
        >>> round(float(o2b.refresh_statistics(loss, 3.0, 0.0, jnp.ones(8), batch_size=4)), 3)
        3.0
    """
    if not isinstance(loss, BatchLoss):
        raise TypeError(f"loss must be an o2bjax.BatchLoss, whose function returns the new statistics; got {loss!r}")
    source, state = as_source(data, batch_size, "iid"), checked_arrays("state", state)
    key_data, key_type = key_parts(key)
    arguments = loss.replace(state=None), source, x, state, key_data
    code = code_of([(functools.partial(_one_batch, key_type), arguments[:2], *arguments[2:])])
    return _refreshed(code, *arguments, require_count("steps", steps), key_type, checked_loop("auto"))


def _one_batch(key_type: Any, parts: tuple[BatchLoss, Source], x: PyTree, state: PyTree, key_data: Array) -> Any:
    (loss, source), key = parts, jax.random.wrap_key_data(key_data, impl=key_type)
    example = (
        source.sample(key)
        if isinstance(source, Sampler)
        else nx.row_of(getattr(source, "arrays", None), nx.zero_count())
    )
    batch = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (source.batch_size, *jnp.shape(leaf))), example)
    return loss.evaluate(x, batch, step_key(key, nx.zero_count()), state)


@functools.partial(jit_by_code, static_argnums=(7, 8))
def _refreshed(
    code: Code,
    loss: BatchLoss,
    source: Source,
    x: PyTree,
    state: PyTree,
    key_data: Array,
    steps: Array,
    key_type: Any,
    loop: Loop,
) -> PyTree:
    # Each use wraps the key anew, because JAX's key-reuse checker rejects a key that nested loops capture.
    key = functools.partial(jax.random.wrap_key_data, key_data, impl=key_type)

    def step(state: PyTree, ticket: PyTree) -> PyTree:
        number, rows = ticket
        return loss.evaluate(x, source.whole(source.fetch(rows)), step_key(key(), number), state)[1][0]

    return scan(step, state, 0 * steps, steps, draw=lambda numbers: (numbers, source.draw(key(), numbers)), loop=loop)
