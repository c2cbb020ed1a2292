"""Online play: a learner against a sequence of losses, with no conversion."""

import contextlib
import functools
import operator
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from o2bjax import _numerics as nx
from o2bjax import _tally
from o2bjax._inputs import as_point, checked_arrays, require_shaped_like, require_start
from o2bjax._numerics import row_of
from o2bjax._settings import PyTree, Settings, require_count, static
from o2bjax.certificates import DynamicRegretTerms, RegretTerms
from o2bjax.engine._calls import learner_calls, like_point, like_row
from o2bjax.engine._objective import LossFunction
from o2bjax.engine.data import as_source
from o2bjax.engine.loop import Loop, checked_loop, kept_if, scan
from o2bjax.learners import Learner, checked_init, checked_update
from o2bjax.losses import require_labels
from o2bjax.tracing import Call, Code, code_of, jit_by_code, traced


class PlayResult(NamedTuple):
    """The outcome of `play`. Arrays over time have one entry a round; the regrets are cumulative.

    Attributes:
        losses: The loss suffered in each round.
        regret: The losses so far less the comparator's, or None without a comparator.
        linearised_regret: `Σ ⟨g_t, x_t − u⟩` so far. Without a comparator u is the best point of the domain in
            hindsight at each time, and if the domain is unbounded too this is None.
        bound: The learner's bound against the same u, or None if it has none.
        bounded: What that bound controls: `linearised_regret`, unless the learner's documentation says otherwise.
        values: What `record` returned for each iterate.
        state: The learner's state after the last round.
        ok: False if a loss, a gradient or the last state was NaN or infinite.
    """

    losses: Array
    regret: Array | None
    linearised_regret: Array | None
    bound: Array | None
    bounded: Array | None
    values: PyTree
    state: Any
    ok: Array


class _Game(Settings):
    loss: LossFunction
    adversary: Any
    learner: Learner
    comparator: PyTree
    is_dynamic: bool = static()
    record: Callable[[PyTree], PyTree] | None
    hint: Callable[[PyTree], PyTree] | None

    def round(self, x0: PyTree, state: Any, memory: PyTree, t: Array) -> tuple[Any, PyTree, PyTree, PyTree]:
        """Returns the next state and memory, the round's regret terms, and the loss and record to log."""
        learner, x = self.learner, self.learner.iterate(state)
        memory, example = self.adversary(memory, x) if callable(self.adversary) else (None, row_of(self.adversary, t))
        value, grad = jax.value_and_grad(self.loss)(x, example)
        u = row_of(self.comparator, t) if self.is_dynamic else self.comparator
        terms = {
            "regret": RegretTerms.of_round(learner, x0, state, grad, 1.0),
            "true": None if u is None else value - self.loss(u, example),
            "dynamic": self._moving_terms(x, grad, t) if self.is_dynamic else None,
        }
        state = checked_update(learner, state, grad, value=value)
        if self.hint is not None:
            require_shaped_like("a hint", guess := self.hint(grad), grad)
            state = learner.hint(state, guess)
        return state, memory, terms, (value, None if self.record is None else self.record(x))

    def calls(self, x: PyTree, memory: PyTree) -> list[Call]:
        """Calls that run all of the user's code in the game."""
        calls = [
            *learner_calls(self.learner, x, is_monitored=True),
            (operator.call, self.record, x),
            (operator.call, self.hint, x),
        ]
        if not callable(self.adversary):
            return [*calls, (operator.call, self.loss, x, like_row(self.adversary))]
        choice = operator.call, self.adversary, memory, x
        return [*calls, choice, (operator.call, self.loss, x, traced(*choice)[1][1])]

    def _moving_terms(self, x: PyTree, grad: PyTree, t: Array) -> DynamicRegretTerms:
        u, before = row_of(self.comparator, t), row_of(self.comparator, jnp.maximum(t - 1, 0))
        return DynamicRegretTerms.of_round(self.learner.feasible_set, x, grad, u, before)

    def regrets(self, x0: PyTree, state: Any, totals: PyTree, rounds: Array) -> tuple[Array | None, ...]:
        learner, u = self.learner, self.comparator
        if u is None and not learner.feasible_set.bounded:
            return None, None, None, None
        u = totals["regret"].losses.best_point(learner.feasible_set) if u is None else u
        with nx.promoting():
            if self.is_dynamic:
                first = jax.tree.map(lambda leaf: leaf[0], u)
                regret = totals["dynamic"].read(totals["regret"], learner, x0, state, first, rounds)
            else:
                regret = totals["regret"].read(learner, x0, state, u, rounds)
        return totals["true"], regret.linearised, regret.bound, regret.bounded


@functools.partial(jit_by_code, static_argnums=(4, 5))
def _play(code: Code, game: _Game, x0: PyTree, memory: PyTree, rounds: int, loop: Loop) -> PlayResult:
    state, zero = checked_init(game.learner, x0), nx.zero_count()
    x0 = game.learner.iterate(state)

    def advance(state: Any, memory: PyTree, tally: PyTree, t: Array) -> tuple[PyTree, PyTree]:
        state, memory, terms, (value, recorded) = game.round(x0, state, memory, t)
        tally = _tally.add(tally, terms)
        return (state, memory, tally), (value, *game.regrets(x0, state, _tally.totals(tally), t + 1), recorded)

    def step(carry: PyTree, t: Array) -> PyTree:
        running, entry = advance(*carry[0], t=t)  # type: ignore[misc]
        write = functools.partial(jax.lax.dynamic_update_index_in_dim, index=t, axis=0)
        return running, jax.tree.map(write, carry[1], entry)

    running = state, memory, _tally.empty(jax.eval_shape(game.round, x0, state, memory, zero)[2])
    # An accelerator's loop runs past the last round. Those steps write to an extra row, as undoing them copies the log.
    log = jax.tree.map(lambda s: jnp.zeros((rounds + 1, *s.shape), s.dtype), jax.eval_shape(advance, *running, zero)[1])
    (state, _, tally), log = scan(
        step,
        (running, log),
        zero,
        zero + rounds,
        draw=lambda t: t,
        max_steps=rounds,
        loop=loop,
        keep_if=lambda counts, new, old: (kept_if(counts, new[0], old[0]), new[1]),
    )
    log = jax.tree.map(lambda column: column[:rounds], log)
    return PlayResult._make((*log, state, nx.all_finite((log[0], state, tally["regret"].losses))))


def play(
    loss: LossFunction,
    x0: PyTree,
    sequence: PyTree | Callable[[PyTree, PyTree], tuple[PyTree, PyTree]],
    learner: Learner,
    *,
    rounds: int | None = None,
    memory: PyTree = None,
    comparator: PyTree = None,
    record: Callable[[PyTree], PyTree] | None = None,
    hint: Callable[[PyTree], PyTree] | None = None,
) -> PlayResult:
    """Plays a learner through a sequence of losses, and measures its regret over time.

    Args:
        loss: A differentiable function of a point and one example.
        x0: The start.
        sequence: A pytree of arrays with one row a round, or an adaptive adversary: a function
            `(memory, x) -> (memory, example)` that sees the learner's point before it chooses.
        learner: Any online learner.
        rounds: How many rounds to play. An adversary needs it; otherwise the default is every row.
        memory: The adversary's first memory, such as a random key or a counter.
        comparator: The point to measure regret against. With a leading axis as long as the sequence, it is one
            point for each round, and the regrets are dynamic ones, which `Ader` and `OGD` on a domain bound.
        record: A function of the iterate, whose value in every round goes to `values`.
        hint: For an optimistic learner, a function from the last gradient to a guess of the next.

    Examples:
        >>> import jax.numpy as jnp, o2bjax as o2b
        >>> coins = jnp.array([1.0, -1.0, -1.0, -1.0])
        >>> game = o2b.play(lambda x, coin: coin * x, 0.0, coins, o2b.learners.OGD(1.0), comparator=1.0)
        >>> game.regret.tolist(), float(game.bound[-1])
        ([-1.0, 1.0, 2.0, 2.0], 2.5)
    """
    if not isinstance(learner, Learner):
        raise TypeError(f"learner must be an online learner with no conversion around it, got {learner!r}")
    if callable(sequence):
        if rounds is None:
            raise ValueError("an adversary has no length of its own: pass rounds=")
    else:
        rows: Any = as_source(() if sequence is None else sequence, 1, "sequential")
        sequence, rounds = rows.arrays, rows.count if rounds is None else rounds
        if require_count("rounds", rounds) > rows.count:
            raise ValueError(f"rounds={rounds}, but the sequence has only {rows.count} rows")
    rounds = require_count("rounds", rounds)
    require_start(x0)
    require_labels(loss, sequence)
    learner.check_start(x0)
    if hint is not None and not learner.takes_hints:
        warnings.warn(f"hint= has no effect, since {type(learner).__name__} ignores hints", stacklevel=2)
    if memory is not None and not callable(sequence):
        warnings.warn("memory= has no effect, since the sequence is no adversary", stacklevel=2)
    is_dynamic = False
    if comparator is not None:
        comparator, is_dynamic = _comparator(comparator, x0, rounds if callable(sequence) else rows.count)
    with jax.default_matmul_precision("highest"):  # The regret would be false if an accelerator rounded products.
        game = _Game(loss, sequence, learner, comparator, is_dynamic, record, hint)
        return _play(code_of(game.calls(like_point(x0), memory)), game, x0, memory, rounds, checked_loop("auto"))


def _comparator(comparator: PyTree, x0: PyTree, length: int) -> tuple[PyTree, bool]:
    """The comparator as arrays, and whether it has one point for each round of a sequence of that length."""
    comparator = checked_arrays("comparator", comparator)
    with contextlib.suppress(ValueError):
        return nx.widen(as_point("comparator", comparator, x0, leading=(length,))), True
    return nx.widen(as_point("comparator", comparator, x0)), False
