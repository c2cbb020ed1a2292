"""Learners that run one expert for each step size on a doubling grid, and learn which to follow."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree, Scalar, require_count, static
from o2bjax.domains import Domain
from o2bjax.learners._base import Learner
from o2bjax.learners._newton import OnlineNewtonStep, square_terms, sum_of_squares
from o2bjax.learners._ogd import OGD
from o2bjax.learners._simplex import AdaHedge

_SURROGATE_CURVATURE = 0.5  # The Newton step's γ, which is valid for MetaGrad's surrogate losses while |ηr| ≤ ½.
_VARIANCE_ROUNDINGS = 8  # V is read from a quadratic whose terms cancel, each wrong by this many machine epsilons.


class EnsembleState(NamedTuple):
    step: Array
    experts: Any
    """The experts' states, stacked along a leading axis."""
    master: Any
    """What mixes the experts: an `AdaHedge` state in Ader, and each expert's total surrogate loss in MetaGrad."""


class _Ensemble(Learner):
    domain: Domain
    gradient_bound: Scalar = 1.0
    experts: int = static(default=12)

    def __post_init__(self) -> None:
        self._require_domain()
        self._require_positive("gradient_bound")
        self._set("experts", require_count(f"{type(self).__name__}: experts", self.experts))
        if not self.domain.bounded:
            raise ValueError(f"{type(self).__name__} needs a bounded domain, whose diameter sets its step sizes")

    @property
    def _accepts_growing_bound(self) -> bool:
        return False

    def _halvings(self, like: PyTree) -> Array:
        return 0.5 ** jnp.arange(self.experts, dtype=nx.wide_dtype(like))

    def _diameter(self, like: PyTree) -> Array:
        """The domain's diameter, or 1 if it is a single point, where any step size will do."""
        diameter = self.domain.diameter(like).astype(nx.wide_dtype(like))
        return jnp.where(diameter > 0, diameter, 1)

    def _stacked(self, state: Any) -> Any:
        return jax.tree.map(lambda leaf: jnp.repeat(leaf[None], self.experts, axis=0), state)

    def _mixed(self, shares: Array, points: PyTree) -> PyTree:
        # Mixing the offsets from one expert keeps the point exact where they all agree.
        def mixed(leaf: Array) -> Array:
            spread = jnp.expand_dims(shares.astype(leaf.dtype), range(1, leaf.ndim))
            return leaf[0] + jnp.sum(spread * (leaf - leaf[:1]), axis=0)

        return self.domain.project(jax.tree.map(mixed, points))

    def _excess_losses(self, state: EnsembleState, grad: PyTree, weight: Scalar) -> Array:
        """Each expert's `⟨g, its point − the point played⟩`."""
        played = self.iterate(state)
        return nx.scale(weight, jax.vmap(lambda point: nx.dot(grad, nx.subtract(point, played)))(state.experts.x))


class Ader(_Ensemble):
    """Tracks a moving comparator without knowing how far it moves (Zhang, Lu and Zhou 2018).

    `AdaHedge` mixes experts that run `OGD` with the step sizes `2D/G`, `D/G`, `D/2G`, … Against any points of the
    domain along a path of length P, the regret is at most AdaHedge's plus the least of the experts'
    `(D²/2 + DP)/η + (η/2) Σ|g|²`. That is of the order `G√(T(D² + DP))`.

    Attributes:
        domain: A bounded set, of diameter D.
        gradient_bound: G. It only places the grid, and the bound holds for any gradients.
        experts: The size of the grid. Twelve cover a million rounds, and each further one four times as many.
    """

    def _step_sizes(self, like: PyTree) -> Array:
        return 2 * self._diameter(like) / self.gradient_bound * self._halvings(like)

    def init(self, x0: PyTree) -> EnsembleState:
        master = AdaHedge().init(jnp.zeros(self.experts, nx.wide_dtype(x0)))
        return EnsembleState(nx.zero_count(), self._stacked(OGD(1.0, self.domain).init(x0)), master)

    def iterate(self, state: EnsembleState) -> PyTree:
        return self._mixed(AdaHedge().iterate(state.master), state.experts.x)

    def update(self, state: EnsembleState, grad: PyTree, weight: Scalar = 1.0) -> EnsembleState:
        def descend(step_size: Array, expert: Any) -> Any:
            return OGD(step_size, self.domain).update(expert, grad, weight)

        experts = jax.vmap(descend)(self._step_sizes(self.iterate(state)), state.experts)
        master = AdaHedge().update(state.master, self._excess_losses(state, grad, weight))
        return EnsembleState(state.step + 1, experts, master)

    def bound_terms(self, state: EnsembleState, grad: PyTree, weight: Scalar, x0: PyTree) -> Array:
        return (weight * nx.norm(grad)) ** 2

    def regret_bound(self, state: EnsembleState, totals: PyTree, x0: PyTree, comparator: PyTree) -> Array:
        return self.dynamic_regret_bound(state, totals, x0, comparator, jnp.zeros_like(totals))

    def dynamic_regret_bound(
        self, state: EnsembleState, totals: PyTree, x0: PyTree, first: PyTree, path_length: Array
    ) -> Array:
        def of_expert(size: Array) -> Array | None:
            terms = {"stability": size * totals / 2}
            return OGD(size, self.domain).dynamic_regret_bound(state.experts, terms, x0, first, path_length)

        best = jnp.min(jax.vmap(of_expert)(self._step_sizes(x0)))  # type: ignore[arg-type]
        return best + AdaHedge().regret_bound(state.master, None, None, None)


class MetaGrad(_Ensemble):
    """Adapts to curvature without being told of it (van Erven, Koolen and van der Hoeven 2021).

    With `r(u) = ⟨g, u − x⟩`, an `OnlineNewtonStep` runs on the surrogate `ηr + (ηr)²` for each η in `1/2GD`, `1/4GD`, …
    It plays the mean of their points, weighted by `η exp(−that expert's total surrogate loss)`.

    With `V = Σr(u)²`, the regret is at most the least over the grid of
    `ηV + (ln experts + that Newton step's bound)/η`, which is of the order `√(V d ln T) + d ln T`. So the true
    regret is logarithmic on exp-concave losses, whatever their constant.

    Attributes:
        domain: A bounded set, of diameter D. Memory is d² for each expert, so it suits few dimensions.
        gradient_bound: G. With larger gradients the bound includes the price, and so stays true.
        experts: The size of the grid. Twelve cover four million rounds.
    """

    @property
    def _expert(self) -> OnlineNewtonStep:
        return OnlineNewtonStep(1 / _SURROGATE_CURVATURE, self.domain)

    def _rates(self, like: PyTree) -> Array:
        return self._halvings(like) / (2 * self.gradient_bound * self._diameter(like))

    def init(self, x0: PyTree) -> EnsembleState:
        surrogate_losses = nx.CompensatedSum.zero((self.experts,), nx.wide_dtype(x0))
        return EnsembleState(nx.zero_count(), self._stacked(self._expert.init(x0)), surrogate_losses)

    def iterate(self, state: EnsembleState) -> PyTree:
        tilts = jnp.log(self._halvings(state.master.value))
        return self._mixed(jax.nn.softmax(tilts - state.master.value), state.experts.x)

    def _surrogates(self, state: EnsembleState, grad: PyTree, weight: Scalar) -> tuple[Array, Array, Array]:
        """Each expert's η, its surrogate loss, and the factor `1 + 2ηr` in that loss's gradient."""
        rates = self._rates(self.iterate(state))
        scaled = rates * self._excess_losses(state, grad, weight).astype(rates.dtype)
        return rates, scaled + scaled**2, 1 + 2 * scaled

    def update(self, state: EnsembleState, grad: PyTree, weight: Scalar = 1.0) -> EnsembleState:
        rates, losses, factors = self._surrogates(state, grad, weight)
        # Under `vmap`, every expert would pay for the Newton step's projection whenever one needs it.
        experts = jax.lax.map(
            lambda each: self._expert.update(each[0], grad, each[1]), (state.experts, nx.scale(weight, rates * factors))
        )
        return EnsembleState(state.step + 1, nx.cast_like(experts, state.experts), state.master.add(losses))

    def bound_terms(self, state: EnsembleState, grad: PyTree, weight: Scalar, x0: PyTree) -> PyTree:
        rates, _, factors = self._surrogates(state, grad, weight)
        g = weight * nx.flat(grad)
        # If a gradient exceeds its bound, a surrogate may have less curvature than the Newton step assumes.
        shortfall = jnp.maximum(_SURROGATE_CURVATURE * factors**2 / 2 - 1, 0)
        projections = jax.vmap(lambda expert: self._expert.bound_terms(expert, grad, weight, x0)["projection"])
        return {
            "squares": square_terms(g, nx.flat(nx.subtract(self.iterate(state), x0))),
            "shortfall": shortfall * (rates * nx.norm(g) * self._diameter(x0)) ** 2,
            "projection": projections(state.experts),
        }

    def regret_bound(self, state: EnsembleState, totals: PyTree, x0: PyTree, comparator: PyTree) -> Array:
        def newton_bound(expert: Any, projection: PyTree) -> Array:
            return self._expert.regret_bound(expert, {"projection": projection}, x0, comparator)

        u, (constant, _, quadratic) = nx.flat(nx.subtract(comparator, x0)), totals["squares"]
        size = constant + nx.dot(nx.matmul(jnp.abs(quadratic), jnp.abs(u)), jnp.abs(u))
        variance = sum_of_squares(totals["squares"], u) + 2 * _VARIANCE_ROUNDINGS * jnp.finfo(u.dtype).eps * size
        # The tilted mean keeps every expert's loss above −ln experts, unless a gradient exceeded its bound.
        mixing = jnp.maximum(math.log(self.experts), -state.master.value)
        learning = jax.vmap(newton_bound)(state.experts, totals["projection"]) + totals["shortfall"]
        return jnp.min(self._rates(x0) * variance + (mixing + learning) / self._rates(x0))
