"""Follow the regularised leader: play a multiple of the sum of all gradients."""

import abc
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree, Scalar, static
from o2bjax._tally import Largest
from o2bjax.domains import Domain
from o2bjax.learners._base import Learner, StepSize, regularisation_cost, schedule_rises, step_size_at
from o2bjax.learners._blocks import Blocks, divided


class FTRLState(NamedTuple):
    step: Array
    start: PyTree
    grad_sum: PyTree
    root: nx.CompensatedSum | None
    """`√(G² + Σ|g|²)`, if the step size adapts to it."""


class FTRL(Learner):
    """Follow the regularised leader, or dual averaging (Nesterov 2009; Xiao 2010): play `Π(x0 − η_t Σg)`.

    The regret is at most `|u − x0|²/(2η_T) + ½ Σ η_t |g_t|²`, with or without a domain. The bound is
    infinite once a schedule has risen.

    Attributes:
        step_size: η, or an Optax-style schedule. The default adapts as `c/√(G² + Σ|g|²)`.
        domain: The set to stay in; all of space by default.
        gradient_bound: G, for the adaptive step size. A larger gradient is used in full; the bound still holds.
        scale: c, for the adaptive step size. It is best near the distance to the optimum.
    """

    step_size: StepSize | None = None
    domain: Domain | None = None
    gradient_bound: Scalar = 1.0
    scale: Scalar = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("gradient_bound", "scale")
        if self.step_size is not None:
            self._require_step_size()

    def init(self, x0: PyTree) -> FTRLState:
        start = self.feasible_set.project(nx.widen(x0))
        root = None
        if self.step_size is None:
            root = nx.CompensatedSum.zero(dtype=nx.wide_dtype(start)).add(self.gradient_bound)
        return FTRLState(nx.zero_count(), start, nx.zeros_like(start), root)

    def _step_size(self, state: FTRLState) -> Array:
        if self.step_size is not None:
            return step_size_at(self.step_size, state.step)
        assert state.root is not None
        return self.scale / state.root.value

    def iterate(self, state: FTRLState) -> PyTree:
        return self.feasible_set.project(nx.add_scaled(state.start, -self._step_size(state), state.grad_sum))

    def update(self, state: FTRLState, grad: PyTree, weight: Scalar = 1.0) -> FTRLState:
        root = None if state.root is None else state.root.add_in_quadrature(weight * nx.norm(grad))
        return FTRLState(state.step + 1, state.start, nx.add_scaled(state.grad_sum, weight, grad), root)

    @property
    def coordinatewise(self) -> bool:
        return self.domain is None and self.step_size is not None and not callable(self.step_size)

    def bound_terms(self, state: FTRLState, grad: PyTree, weight: Scalar, x0: PyTree) -> PyTree:
        length = weight * nx.norm(grad)
        rose = schedule_rises(self.step_size, state.step) if callable(self.step_size) else Largest(jnp.zeros(()))
        return {"stability": self._step_size(state) * length * length / 2, "rose": rose}

    def regret_bound(self, state: FTRLState, totals: PyTree, x0: PyTree, comparator: PyTree) -> Array:
        last_size = self._step_size(state._replace(step=jnp.maximum(state.step - 1, 0)))
        divergence = nx.norm(nx.subtract(comparator, x0)) ** 2 / 2
        return regularisation_cost(divergence, last_size, totals["rose"]) + totals["stability"]


class Moments(NamedTuple):
    grad_sum: PyTree
    root: nx.CompensatedSum
    """The root of the sum of squared gradients."""


class ScaleFreeState(NamedTuple):
    step: Array
    start: PyTree
    moments: PyTree
    """One `Moments` for each block."""
    suffered: Array | None
    """The discounted sum of `⟨g, x − x0⟩`. Only `DiscountedFTRL` with a domain keeps it, for its bound."""


class _ScaleFree(Learner):
    step_size: Scalar = 1.0
    domain: Domain | None = None
    per_coordinate: bool = static(default=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("step_size")
        self._require_type("per_coordinate", bool, "True or False")
        if self.per_coordinate and not self.feasible_set.separable:
            name = type(self).__name__
            raise ValueError(
                f"{name}: Euclidean projection on the domain {self.domain} voids the bound of a per-coordinate "
                f"learner. Leave out per_coordinate, or use Constrained({name}(per_coordinate=True), domain)."
            )

    @property
    def _blocks(self) -> Blocks:
        return Blocks(self.per_coordinate)

    def init(self, x0: PyTree) -> ScaleFreeState:
        start = self.feasible_set.project(nx.widen(x0))
        moments = self._blocks.map(lambda x: Moments(nx.zeros_like(x), self._blocks.running_sum(x)), start)
        return ScaleFreeState(nx.zero_count(), start, moments, None)

    def iterate(self, state: ScaleFreeState) -> PyTree:
        def leader(start: PyTree, moments: Moments) -> PyTree:
            return nx.add_scaled(start, -self.step_size, divided(moments.grad_sum, moments.root.value))

        return self.feasible_set.project(self._blocks.map(leader, state.start, state.moments))

    def update(self, state: ScaleFreeState, grad: PyTree, weight: Scalar = 1.0) -> ScaleFreeState:
        def added(g: PyTree, moments: Moments) -> Moments:
            grad_sum, root = self._discounted(moments)
            return Moments(nx.add_scaled(grad_sum, 1, g), root.add_in_quadrature(self._blocks.norm(g)))

        moments = self._blocks.map(added, nx.scale(weight, grad), state.moments)
        return state._replace(step=state.step + 1, moments=moments)

    @abc.abstractmethod
    def _discounted(self, moments: Moments) -> Moments:
        """The sums of the earlier rounds, after any discount that one more round puts on them."""

    def _bound_on_bounded_set(self, distance: Array, diameter: Array, moments: Moments) -> Array:
        factor = distance**2 / (2 * self.step_size) + nx.hypot(self.step_size, 2 * diameter)
        return jnp.where(jnp.isfinite(diameter), factor * moments.root.value, jnp.inf)


class ScaleFreeFTRL(_ScaleFree):
    """SOLO FTRL (Orabona and Pál 2018): play `Π(x0 − c Σg/√V)`, where `V = Σ|g|²`.

    Multiplying every gradient by the same positive number changes nothing. The regret is at most
    `(|u − x0|²/(2c) + 2.75c) √V + 3.5 min(c√(T − 1), D) max|g|`, and on a domain of diameter D also at most
    `(|u − x0|²/(2c) + √(c² + 4D²)) √V`.

    Attributes:
        step_size: c. It is best near the distance to the optimum.
        domain: The set to stay in; all of space by default. The per-coordinate form needs a box.
        per_coordinate: Run one learner on each coordinate, and add up their bounds.
    """

    def _discounted(self, moments: Moments) -> Moments:
        return moments

    @property
    def coordinatewise(self) -> bool:
        return self.per_coordinate and self.domain is None

    def bound_terms(self, state: ScaleFreeState, grad: PyTree, weight: Scalar, x0: PyTree) -> PyTree:
        return self._blocks.map(lambda g: Largest(self._blocks.norm(g)), nx.scale(weight, grad))

    def regret_bound(self, state: ScaleFreeState, totals: PyTree, x0: PyTree, comparator: PyTree) -> Array:
        c = self.step_size

        def bound(u: PyTree, diameter: Array, moments: Moments, largest: Array) -> Array:
            distance, reach = self._blocks.norm(u), jnp.minimum(c * jnp.sqrt(jnp.maximum(state.step - 1, 0)), diameter)
            on_any_set = (distance**2 / (2 * c) + 2.75 * c) * moments.root.value + 3.5 * reach * largest
            return jnp.minimum(on_any_set, self._bound_on_bounded_set(distance, diameter, moments))

        diameters = self._blocks.diameters(self.feasible_set, x0)
        return nx.sum_all(self._blocks.map(bound, nx.subtract(comparator, x0), diameters, state.moments, totals))


class DiscountedFTRL(_ScaleFree):
    """`ScaleFreeFTRL` with a fading memory (Ahn, Zhang, Kook and Dai 2024), for the non-convex conversion.

    It plays `Π(x0 − c m/√v)`, where `m ← βm + g` and `v ← β²v + |g|²`. Per coordinate, that is Adam's step.
    On a domain of diameter D, the bound `(|u − x0|²/(2c) + √(c² + 4D²)) √v` controls the discounted regret
    `Σ β^(T−t) ⟨g_t, x_t − u⟩`. Nothing bounds the plain regret, so the average need not converge.

    Attributes:
        step_size: c.
        domain: The set to stay in; all of space by default. The per-coordinate form needs a box.
        per_coordinate: Run one learner on each coordinate, and add up their bounds.
        discount: β, above 0 and at most 1.
    """

    discount: Scalar = 0.99

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("discount", lambda beta: (beta > 0) & (beta <= 1), "above 0 and at most 1")

    def init(self, x0: PyTree) -> ScaleFreeState:
        return super().init(x0)._replace(suffered=None if self.domain is None else jnp.zeros((), nx.wide_dtype(x0)))

    def _discounted(self, moments: Moments) -> Moments:
        return nx.cast_like(nx.scale(self.discount, moments), moments)

    def update(self, state: ScaleFreeState, grad: PyTree, weight: Scalar = 1.0) -> ScaleFreeState:
        if state.suffered is None:
            return super().update(state, grad, weight)
        loss = weight * nx.dot(grad, nx.subtract(self.iterate(state), state.start))
        suffered = nx.cast_like(self.discount * state.suffered + loss, state.suffered)
        return super().update(state, grad, weight)._replace(suffered=suffered)

    @property
    def has_regret_bound(self) -> bool:
        return self.feasible_set.bounded

    def regret_bound(self, state: ScaleFreeState, totals: PyTree, x0: PyTree, comparator: PyTree) -> Array:
        if not self.has_regret_bound:
            return super().regret_bound(state, totals, x0, comparator)
        distances = self._blocks.map(self._blocks.norm, nx.subtract(comparator, x0))
        diameters = self._blocks.diameters(self.feasible_set, x0)
        return nx.sum_all(self._blocks.map(self._bound_on_bounded_set, distances, diameters, state.moments))

    def bounded_regret(
        self, regret: Array, state: ScaleFreeState, totals: PyTree, x0: PyTree, comparator: PyTree
    ) -> Array:
        grad_sum = self._blocks.map(lambda _, moments: moments.grad_sum, x0, state.moments)
        return nx.sum_all(state.suffered) - nx.dot(grad_sum, nx.subtract(comparator, x0))
