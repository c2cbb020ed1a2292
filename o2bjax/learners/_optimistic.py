"""Learners that act on a guess of the coming gradient, and pay only for its error."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree, Scalar
from o2bjax.domains import Domain
from o2bjax.learners._base import Learner

_ADAPTIVE_FACTOR = 2.74  # The proof of the adaptive bound gives ½ + √5, and this rounds it up.


class OptimisticState(NamedTuple):
    step: Array
    anchor: PyTree
    """The point that the hinted step starts from: gradient descent's own iterate, or the start for FTRL."""
    grad_sum: PyTree
    """Σg for FTRL, and None for gradient descent."""
    hint: PyTree
    error: nx.CompensatedSum | None
    """The root of the sum of the hints' squared errors, if the step size adapts to it."""


class _Optimistic(Learner):
    step_size: Scalar | None = None
    domain: Domain | None = None
    initial_error: Scalar = 1e-6

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("initial_error")
        if self.step_size is not None:
            self._require_positive("step_size")
        elif not self.feasible_set.bounded:
            raise ValueError(f"{type(self).__name__}: give a step_size, or a bounded domain for the adaptive one")

    def init(self, x0: PyTree) -> OptimisticState:
        x = self.feasible_set.project(nx.widen(x0))
        error = nx.CompensatedSum.zero(dtype=nx.wide_dtype(x)) if self.step_size is None else None
        return OptimisticState(nx.zero_count(), x, None, nx.zeros_like(x), error)

    def hint(self, state: OptimisticState, guess: PyTree) -> OptimisticState:
        return state._replace(hint=nx.cast_like(guess, state.hint))

    def _step_from_anchor(self, state: OptimisticState, factor: Scalar, direction: PyTree) -> PyTree:
        """`Π(anchor − η × factor × direction)`."""
        size = self.step_size if state.error is None else self._diameter(state) / self._total_error(state.error)
        return self.feasible_set.project(nx.add_scaled(state.anchor, -factor * jnp.asarray(size), direction))

    def _diameter(self, state: OptimisticState) -> Array:
        return self.feasible_set.diameter(state.anchor)

    def _total_error(self, error: nx.CompensatedSum) -> Array:
        return nx.hypot(self.initial_error, error.value)

    def _hint_error(self, state: OptimisticState, grad: PyTree, weight: Scalar) -> Array:
        """`|g − h|`."""
        return nx.norm(nx.add_scaled(state.hint, -weight, grad))

    def _next_round(self, state: OptimisticState, grad: PyTree, weight: Scalar) -> OptimisticState:
        error = None if state.error is None else state.error.add_in_quadrature(self._hint_error(state, grad, weight))
        return state._replace(step=state.step + 1, hint=nx.zeros_like(state.hint), error=error)

    def bound_terms(self, state: OptimisticState, grad: PyTree, weight: Scalar, x0: PyTree) -> Array | None:
        return None if self.step_size is None else self._hint_error(state, grad, weight) ** 2

    def regret_bound(self, state: OptimisticState, totals: PyTree, x0: PyTree, comparator: PyTree) -> Array:
        if state.error is not None:
            return _ADAPTIVE_FACTOR * self._diameter(state) * self._total_error(state.error)
        size = jnp.asarray(self.step_size)
        return nx.norm(nx.subtract(comparator, x0)) ** 2 / (2 * size) + size * totals / 2


class OptimisticOGD(_Optimistic):
    """Optimistic gradient descent (Rakhlin and Sridharan 2013): play `Π(w − η h)`, then `w ← Π(w − η g)`.

    The guess h comes through `hint`, lasts one round, and is zero if none is given. With `E = Σ|g − h|²` the
    regret is at most `|u − x0|²/(2η) + (η/2) E` for a constant η, and `2.74 D √(e² + E)` for the adaptive one.

    Attributes:
        step_size: η. The default adapts as `D/√(e² + E)`, which needs a domain of diameter D.
        domain: The set to stay in; all of space by default.
        initial_error: e, which keeps the first adaptive step finite. The bound holds for any value.
    """

    def iterate(self, state: OptimisticState) -> PyTree:
        return self._step_from_anchor(state, 1.0, state.hint)

    def update(self, state: OptimisticState, grad: PyTree, weight: Scalar = 1.0) -> OptimisticState:
        return self._next_round(state, grad, weight)._replace(anchor=self._step_from_anchor(state, weight, grad))


class OptimisticFTRL(_Optimistic):
    """Optimistic follow-the-regularised-leader (Rakhlin and Sridharan 2013): play `Π(x0 − η (Σg + h))`.

    Hints and bounds are those of `OptimisticOGD`.

    Attributes:
        step_size: η. The default adapts as `D/√(e² + Σ|g − h|²)`, which needs a domain of diameter D.
        domain: The set to stay in; all of space by default.
        initial_error: e, which keeps the first adaptive step finite. The bound holds for any value.
    """

    def init(self, x0: PyTree) -> OptimisticState:
        return super().init(x0)._replace(grad_sum=nx.zeros_like(x0))

    def iterate(self, state: OptimisticState) -> PyTree:
        return self._step_from_anchor(state, 1.0, nx.add_scaled(state.grad_sum, 1, state.hint))

    def update(self, state: OptimisticState, grad: PyTree, weight: Scalar = 1.0) -> OptimisticState:
        return self._next_round(state, grad, weight)._replace(grad_sum=nx.add_scaled(state.grad_sum, weight, grad))
