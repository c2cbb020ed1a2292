"""Exponential weights on the probability simplex."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import xlogy

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree, Scalar
from o2bjax.domains import Domain, Simplex
from o2bjax.learners._base import Learner, StepSize, regularisation_cost, schedule_rises, step_size_at

# An entry that starts at zero starts here instead, so that it can still grow.
_SMALLEST_PRIOR = 1e-18


class ExponentialWeightsState(NamedTuple):
    step: Array
    prior: PyTree
    lag: PyTree
    """Each entry's total loss less the best entry's. A probability could underflow to 0 and never recover."""
    mixability_gap: nx.CompensatedSum | None
    """AdaHedge's Δ."""


def _smallest(tree: PyTree) -> Array:
    return -nx.max_all(jax.tree.map(jnp.negative, tree))


def _normalised(masses: PyTree) -> PyTree:
    return nx.cast_like(nx.scale(1 / nx.sum_all(masses), masses), masses)


class _ExponentialWeights(Learner):
    @property
    def feasible_set(self) -> Domain:
        return Simplex()

    def init(self, x0: PyTree) -> ExponentialWeightsState:
        prior = jax.tree.map(lambda p: jnp.maximum(p, _SMALLEST_PRIOR), Simplex().project(x0))
        return ExponentialWeightsState(nx.zero_count(), prior, nx.zeros_like(prior), None)

    def update(self, state: ExponentialWeightsState, grad: PyTree, weight: Scalar = 1.0) -> ExponentialWeightsState:
        losses = nx.add_scaled(state.lag, weight, grad)
        best = _smallest(losses)
        lag = nx.cast_like(jax.tree.map(lambda loss: loss - best, losses), losses)
        return state._replace(step=state.step + 1, lag=lag)


class ExponentiatedGradient(_ExponentialWeights):
    """Exponentiated gradient on the simplex (Kivinen and Warmuth 1997): play `x ∝ x0 exp(−η_t Σg)`.

    The regret is at most `KL(u, x0)/η_T + Σ η_t b_t²/8`, where b_t is the gradient's largest entry less its
    smallest. From a uniform start, such as the projection of zeros, KL is at most ln d. The bound is infinite
    once a schedule has risen.

    Attributes:
        step_size: η, or an Optax-style schedule, whose first call gets 0.
    """

    step_size: StepSize

    def __post_init__(self) -> None:
        self._require_step_size()

    def iterate(self, state: ExponentialWeightsState) -> PyTree:
        size = step_size_at(self.step_size, state.step)
        masses = jax.tree.map(lambda p, lag: p * jnp.exp(-size * lag).astype(p.dtype), state.prior, state.lag)
        return _normalised(masses)

    def bound_terms(self, state: ExponentialWeightsState, grad: PyTree, weight: Scalar, x0: PyTree) -> PyTree:
        span = weight * (nx.max_all(grad) - _smallest(grad))
        stability = step_size_at(self.step_size, state.step) * span * span / 8
        return {"stability": stability, "rose": schedule_rises(self.step_size, state.step)}

    def regret_bound(self, state: ExponentialWeightsState, totals: PyTree, x0: PyTree, comparator: PyTree) -> Array:
        divergence = nx.sum_all(jax.tree.map(lambda u, p: xlogy(u, u / p), nx.widen(comparator), state.prior))
        last_size = step_size_at(self.step_size, jnp.maximum(state.step - 1, 0))
        return regularisation_cost(jnp.maximum(divergence, 0), last_size, totals["rose"]) + totals["stability"]


class AdaHedge(_ExponentialWeights):
    """Exponential weights with nothing to tune (de Rooij, van Erven, Grünwald and Koolen 2014).

    With `K = −ln min x0`, which is ln d from a uniform start, and a mixability gap Δ that starts at 0:

        η = K/Δ,   x ∝ x0 exp(−η Σg),   Δ ← Δ + ⟨g, x⟩ + ln⟨x, exp(−η g)⟩/η

    The bound is 2Δ, which is at most `√(K Σ b_t²) + 2 max b_t` for gradients whose entries span b_t.
    Multiplying every gradient by the same positive number changes nothing.
    """

    def init(self, x0: PyTree) -> ExponentialWeightsState:
        return super().init(x0)._replace(mixability_gap=nx.CompensatedSum.zero(dtype=nx.wide_dtype(x0)))

    def _gap(self, state: ExponentialWeightsState) -> nx.CompensatedSum:
        assert state.mixability_gap is not None
        return state.mixability_gap

    def _temperature(self, state: ExponentialWeightsState) -> Array:
        """1/η. It is 0 while Δ is, and the learner then follows the leader."""
        return nx.divide(self._gap(state).value, -jnp.log(_smallest(state.prior)))

    def _masses(self, state: ExponentialWeightsState, temperature: Array) -> PyTree:
        # With a fused multiply-add the leader's lag may not be exactly 0, so the smallest lag identifies it.
        least = _smallest(state.lag)

        def mass(prior: Array, lag: Array) -> Array:
            leads = (lag <= least).astype(lag.dtype)
            return prior * jnp.where(temperature > 0, jnp.exp(-nx.divide(lag, temperature)), leads)

        return nx.cast_like(jax.tree.map(mass, state.prior, state.lag), state.prior)

    def iterate(self, state: ExponentialWeightsState) -> PyTree:
        return _normalised(self._masses(state, self._temperature(state)))

    def update(self, state: ExponentialWeightsState, grad: PyTree, weight: Scalar = 1.0) -> ExponentialWeightsState:
        after, temperature = super().update(state, grad, weight), self._temperature(state)
        growth = nx.sum_all(self._masses(after, temperature)) / nx.sum_all(self._masses(state, temperature))
        # The change in the lags is the gradient up to a constant, which the gap does not depend on.
        gap = nx.dot(self.iterate(state), nx.subtract(after.lag, state.lag))
        gap += temperature * jnp.log(jnp.where(temperature > 0, growth, 1))
        return after._replace(mixability_gap=self._gap(state).add(jnp.maximum(gap, 0)))

    def regret_bound(self, state: ExponentialWeightsState, totals: PyTree, x0: PyTree, comparator: PyTree) -> Array:
        return 2 * self._gap(state).value
