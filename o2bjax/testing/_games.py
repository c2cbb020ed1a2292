"""Plays a learner against many gradient sequences at once, so that one compiled round serves every check."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from o2bjax import _numerics as nx
from o2bjax import _tally
from o2bjax._settings import PyTree
from o2bjax.certificates import RegretTerms
from o2bjax.conversions import as_keyword
from o2bjax.engine import learner_calls, like_point
from o2bjax.learners import Learner
from o2bjax.tracing import Code, code_of

DISTANCES = (0.0, 0.1, 1.0, 10.0, 1000.0, -1.0)
"""How far the comparators lie from the start, along the direction that is best in hindsight."""

# The programs are tiny and run briefly, so optimising them would take far longer than it saves.
_QUICK_COMPILATION: dict[str, Any] = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):
    _QUICK_COMPILATION["xla_cpu_use_fusion_emitters"] = False
_jit = functools.partial(jax.jit, compiler_options=_QUICK_COMPILATION)


class View(NamedTuple):
    """What a sequence may look at when it chooses a gradient. Vectors are flat.

    Attributes:
        step: The number of rounds played.
        progress: Their share of the game.
        noise: A random unit vector, new in each round.
        drift: A random unit vector that is fixed for the game.
        offset: The iterate less the first one.
        grad_sum: The sum of the gradients so far.
    """

    step: int
    progress: float
    noise: np.ndarray
    drift: np.ndarray
    offset: np.ndarray
    grad_sum: np.ndarray


def _unit(vector: np.ndarray, fallback: np.ndarray) -> np.ndarray:
    length = np.linalg.norm(vector)
    return vector / length if 0 < length < np.inf else fallback


SEQUENCES: dict[str, Callable[[View], np.ndarray]] = {
    "zero": lambda view: 0 * view.noise,
    "random": lambda view: view.noise,
    "biased": lambda view: (view.noise + view.drift) / 2,
    "constant": lambda view: view.drift,
    "alternating": lambda view: view.drift * (-1) ** view.step,
    "flipping": lambda view: view.drift * (1 if view.progress < 0.3 else -1),
    "growing": lambda view: view.drift * 1e-4 ** (1 - view.progress),
    "spiky": lambda view: view.drift * (-1 if view.step % 37 == 36 else 0.01),
    "sparse": lambda view: view.noise * (view.noise > 0.5),
    "punishing": lambda view: _unit(view.offset, view.drift),
    "luring": lambda view: _unit(view.offset, view.drift) if view.step % 5 == 4 else _unit(view.grad_sum, view.drift),
}


class Matchup(NamedTuple):
    """One game. An uneven one has random weights from 0 to 1, and the last gradient as a hint."""

    sequence: str
    learner: Learner
    x0: PyTree
    uneven: bool = False


class GameState(NamedTuple):
    """All that a game carries from one round to the next."""

    state: Any
    first: PyTree
    tally: PyTree
    rounds: Array


class Outcome(NamedTuple):
    """One round's result. The last four fields have one entry for each comparator.

    Attributes:
        x: The next iterate.
        outside: The largest change that projecting x on the domain makes to an entry.
        finite: Whether x and the state are finite.
        bounded: The learner's `bounded_regret`.
        bound: Its `regret_bound`.
        reported: The bound that a run would report, which allows for rounding.
        distance: From the first iterate to the comparator.
    """

    x: Array
    outside: Array
    finite: Array
    bounded: Array
    bound: Array
    reported: Array
    distance: Array


class Transcript(NamedTuple):
    """Every matchup's game: arrays have the axes (round, matchup, ...)."""

    first: np.ndarray
    grads: np.ndarray
    weights: np.ndarray
    hints: np.ndarray
    outcomes: Any


@_jit
@jax.vmap
def _open(code: Code, learner: Learner, x0: PyTree) -> tuple[GameState, Array]:
    state = learner.init(x0)
    first = learner.iterate(state)
    terms = jax.eval_shape(RegretTerms.of_round, learner, first, state, x0, 1.0)
    return GameState(state, first, _tally.empty(terms), nx.zero_count()), nx.flat(first)


def updated(learner: Learner, state: Any, grad: PyTree, weight: Any = 1.0) -> Any:
    """`learner.update`. A learner that takes the loss's value is told the length of the gradient."""
    return learner.update(state, grad, weight, **as_keyword(nx.norm(grad) if learner.takes_value else None))


@_jit
@jax.vmap
def _round(
    code: Code, learner: Learner, game: GameState, grad: Array, weight: Array, hint: Array
) -> tuple[GameState, Outcome]:
    first, domain = game.first, learner.feasible_set
    unravel = ravel_pytree(nx.widen(first))[1]
    tally = _tally.add(game.tally, RegretTerms.of_round(learner, first, game.state, unravel(grad), weight))
    state = learner.hint(updated(learner, game.state, unravel(grad), weight), unravel(hint))
    totals = _tally.totals(tally)
    losses = totals.losses

    def against(reach: Array) -> tuple[Any, ...]:
        if not learner.has_regret_bound:
            return (jnp.zeros(()),) * 4
        u = domain.project(nx.add_scaled(first, -nx.divide(reach, jnp.linalg.norm(nx.flat(losses.grad))), losses.grad))
        with nx.promoting():
            stated = totals.as_stated(learner, first, state, u)
            reported = totals.with_rounding(stated, learner, first, game.rounds + 1)
        return stated.bounded, stated.bound, reported.bound, jnp.linalg.norm(nx.flat(u) - nx.flat(first))

    x = learner.iterate(state)
    outside = jnp.abs(nx.flat(domain.project(x)) - nx.flat(x)).max()
    outcome = Outcome(nx.flat(x), outside, nx.all_finite((state, x)), *jax.vmap(against)(jnp.array(DISTANCES)))
    return GameState(state, first, tally, game.rounds + 1), outcome


class Games:
    """Several games, played in step."""

    def __init__(self, matchups: list[Matchup]) -> None:
        self.matchups = matchups
        stacked = jax.tree.map(
            lambda *leaves: np.stack(leaves), *((matchup.learner, matchup.x0) for matchup in matchups)
        )
        self.learners, starts = jax.device_put(stacked)
        self._code = code_of(learner_calls(matchups[0].learner, like_point(matchups[0].x0), is_monitored=True))
        self.opening, self.first = _open(self._code, self.learners, starts)

    def play(self, rounds: int, gradient_norm: float, rng: np.random.Generator) -> Transcript:
        """Lets each matchup's sequence choose the gradients."""
        first = np.asarray(self.first)
        noise = rng.normal(size=(rounds + 1, *first.shape))
        noise /= np.linalg.norm(noise, axis=-1, keepdims=True)
        uneven = np.array([matchup.uneven for matchup in self.matchups])
        weights = np.where(uneven, rng.uniform(-0.1, 1.2, (rounds, len(uneven))).clip(0, 1), 1).astype(first.dtype)
        grads, hints = np.zeros((2, rounds, *first.shape), first.dtype)

        grad_sum: np.ndarray = np.zeros(first.shape)
        game, x, outcomes = self.opening, first, []
        for t in range(rounds):
            offsets = x.astype(float) - first
            for i, matchup in enumerate(self.matchups):
                view = View(t, t / rounds, noise[t, i], noise[-1, i], offsets[i], grad_sum[i])
                grads[t, i] = gradient_norm * SEQUENCES[matchup.sequence](view)
            hints[t] = grads[t] * (weights[t] * uneven)[:, None]
            game, outcome = _round(self._code, self.learners, game, grads[t], weights[t], hints[t])
            outcomes.append(jax.tree.map(np.asarray, outcome))
            x, grad_sum = outcomes[-1].x, grad_sum + grads[t]
        return Transcript(first, grads, weights, hints, jax.tree.map(lambda *rows: np.stack(rows), *outcomes))

    def replay(
        self, game: GameState, grads: np.ndarray, weights: np.ndarray, hints: np.ndarray
    ) -> tuple[GameState, Any]:
        """Plays given rounds from `game`, and returns the last game and the iterates."""
        iterates = []
        for feedback in zip(grads, weights, hints, strict=True):
            game, outcome = _round(self._code, self.learners, game, *feedback)
            iterates.append(outcome.x)
        return game, np.stack(iterates)
