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
from o2bjax.certificates._regret import LinearLosses
from o2bjax.learners import Learner

DISTANCES = (0.0, 0.1, 1.0, 10.0, 1000.0, -1.0)
"""How far the comparators lie from the start, along the direction that is best in hindsight."""

# The programs are tiny and run briefly, so optimising them would take far longer than it saves.
_QUICK_COMPILATION: dict[str, Any] = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):
    _QUICK_COMPILATION["xla_cpu_use_fusion_emitters"] = False
_jit = functools.partial(jax.jit, compiler_options=_QUICK_COMPILATION)


class View(NamedTuple):
    """What a sequence may look at when it chooses a gradient. Vectors are flat."""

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


class Lane(NamedTuple):
    """One game. An uneven one has random weights from 0 to 1, and the last gradient as a hint."""

    sequence: str
    learner: Learner
    x0: PyTree
    uneven: bool = False


class Table(NamedTuple):
    """All that a game carries from one round to the next."""

    state: Any
    first: PyTree
    tally: PyTree


class Outcome(NamedTuple):
    """One round's result. The last three have one entry a comparator."""

    x: Array
    outside: Array
    finite: Array
    bounded: Array
    bound: Array
    distance: Array


class History(NamedTuple):
    """Every lane's game: arrays have the axes (round, lane, ...)."""

    first: np.ndarray
    grads: np.ndarray
    weights: np.ndarray
    hints: np.ndarray
    outcomes: Any


def flat(tree: PyTree) -> Array:
    return ravel_pytree(nx.widen(tree))[0]


def _terms(learner: Learner, state: Any, grad: PyTree, weight: Any, first: PyTree) -> PyTree:
    bound_terms = learner.bound_terms(state, grad, weight, first) if learner.has_regret_bound else None
    return LinearLosses.of_round(first, learner.iterate(state), grad, weight), bound_terms


@_jit
@jax.vmap
def _open(learner: Learner, x0: PyTree) -> tuple[Table, Array]:
    state = learner.init(x0)
    first = learner.iterate(state)
    return Table(state, first, _tally.empty(jax.eval_shape(_terms, learner, state, x0, 1.0, first))), flat(first)


@_jit
@jax.vmap
def _round(learner: Learner, table: Table, grad: Array, weight: Array, hint: Array) -> tuple[Table, Outcome]:
    first, domain = table.first, learner.feasible_set
    unravel = ravel_pytree(nx.widen(first))[1]
    tally = _tally.add(table.tally, _terms(learner, table.state, unravel(grad), weight, first))
    state = learner.hint(learner.update(table.state, unravel(grad), weight), unravel(hint))
    losses, totals = _tally.totals(tally)

    def against(reach: Array) -> tuple[Array, Array, Array]:
        if not learner.has_regret_bound:
            return jnp.zeros(()), jnp.zeros(()), jnp.zeros(())
        u = domain.project(nx.add_scaled(first, -nx.divide(reach, jnp.linalg.norm(flat(losses.grad))), losses.grad))
        bounded = learner.bounded_regret(losses.regret(first, u), state, totals, first, u)
        return bounded, learner.regret_bound(state, totals, first, u), jnp.linalg.norm(flat(u) - flat(first))

    x = learner.iterate(state)
    outside = jnp.abs(flat(domain.project(x)) - flat(x)).max()
    outcome = Outcome(flat(x), outside, nx.all_finite((state, x)), *jax.vmap(against)(jnp.array(DISTANCES)))
    return Table(state, first, tally), outcome


class Games:
    """Several lanes, played in step."""

    def __init__(self, lanes: list[Lane]) -> None:
        self.lanes = lanes
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *((lane.learner, lane.x0) for lane in lanes))
        self.learners, starts = jax.device_put(stacked)
        self.opening, self.first = _open(self.learners, starts)

    def play(self, rounds: int, gradient_norm: float, rng: np.random.Generator) -> History:
        """Lets each lane's sequence choose the gradients."""
        first = np.asarray(self.first)
        noise = rng.normal(size=(rounds + 1, *first.shape))
        noise /= np.linalg.norm(noise, axis=-1, keepdims=True)
        uneven = np.array([lane.uneven for lane in self.lanes])
        weights = np.where(uneven, rng.uniform(-0.1, 1.2, (rounds, len(uneven))).clip(0, 1), 1).astype(first.dtype)
        grads, hints = np.zeros((2, rounds, *first.shape), first.dtype)

        table, x, grad_sum, outcomes = self.opening, first, np.zeros(first.shape), []
        for t in range(rounds):
            offsets = x.astype(float) - first
            for i, lane in enumerate(self.lanes):
                view = View(t, t / rounds, noise[t, i], noise[-1, i], offsets[i], grad_sum[i])
                grads[t, i] = gradient_norm * SEQUENCES[lane.sequence](view)
            hints[t] = grads[t] * (weights[t] * uneven)[:, None]
            table, outcome = _round(self.learners, table, grads[t], weights[t], hints[t])
            outcomes.append(jax.tree.map(np.asarray, outcome))
            x, grad_sum = outcomes[-1].x, grad_sum + grads[t]
        return History(first, grads, weights, hints, jax.tree.map(lambda *rows: np.stack(rows), *outcomes))

    def replay(self, table: Table, grads: np.ndarray, weights: np.ndarray, hints: np.ndarray) -> tuple[Table, Any]:
        """Plays given rounds from `table`, and returns the last table and the iterates."""
        iterates = []
        for feedback in zip(grads, weights, hints, strict=True):
            table, outcome = _round(self.learners, table, *feedback)
            iterates.append(outcome.x)
        return table, np.stack(iterates)
