"""Projected online gradient descent."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree, Scalar
from o2bjax.domains import Domain
from o2bjax.learners._base import Learner, StepSize, step_size_at


class OGDState(NamedTuple):
    step: Array
    x: PyTree


class OGD(Learner):
    """Projected online gradient descent (Zinkevich 2003): `x ← Π(x − η g)`.

    With a constant η the regret against u is at most `|u − x0|²/(2η) + (η/2) Σ|g|²`. A schedule that never
    rises has the bound `D²/(2η_T) + ½ Σ η_t |g_t|²` on a domain of diameter D, and none without a domain.
    On such a domain, a constant η pays `D P/η` more against a comparator that moves along a path of length P.

    Attributes:
        step_size: η, or an Optax-style schedule, whose first call gets 0.
        domain: The set to stay in; all of space by default.
    """

    step_size: StepSize
    domain: Domain | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_step_size()

    def init(self, x0: PyTree) -> OGDState:
        return OGDState(nx.zero_count(), self.feasible_set.project(nx.widen(x0)))

    def iterate(self, state: OGDState) -> PyTree:
        return state.x

    def update(self, state: OGDState, grad: PyTree, weight: Scalar = 1.0) -> OGDState:
        moved = nx.add_scaled(state.x, -self.step_length(state, grad, weight), grad)
        return OGDState(state.step + 1, self.feasible_set.project(moved))

    def step_length(self, state: OGDState, grad: PyTree, weight: Scalar) -> Array:
        return nx.scale(weight, step_size_at(self.step_size, state.step))

    @property
    def coordinatewise(self) -> bool:
        return self.domain is None

    @property
    def hides_non_finite(self) -> bool:
        return self.domain is not None

    @property
    def has_regret_bound(self) -> bool:
        return not callable(self.step_size) or self.feasible_set.bounded

    def bound_terms(self, state: OGDState, grad: PyTree, weight: Scalar, x0: PyTree) -> dict[str, Array]:
        size = step_size_at(self.step_size, state.step)
        length = weight * nx.norm(grad)
        terms = {"stability": size * length * length / 2}
        if callable(self.step_size):
            # Charging each rise of 1/η covers any schedule. A round with η = 0 costs at most D|g| instead.
            before = jnp.where(state.step > 0, step_size_at(self.step_size, jnp.maximum(state.step - 1, 0)), 0)
            terms["stiffening"] = jnp.maximum(nx.divide(1, size) - nx.divide(1, before), 0)
            terms["idle"] = jnp.where(size == 0, length, 0)
        return terms

    def regret_bound(self, state: OGDState, totals: PyTree, x0: PyTree, comparator: PyTree) -> Array:
        if not self.has_regret_bound:
            return super().regret_bound(state, totals, x0, comparator)
        if callable(self.step_size):
            diameter = self.feasible_set.diameter(x0)
            return diameter**2 * totals["stiffening"] / 2 + diameter * totals["idle"] + totals["stability"]
        return nx.norm(nx.subtract(comparator, x0)) ** 2 / (2 * self.step_size) + totals["stability"]

    def dynamic_regret_bound(
        self, state: OGDState, totals: PyTree, x0: PyTree, first: PyTree, path_length: Array
    ) -> Array | None:
        if not self.has_regret_bound or callable(self.step_size) or not self.feasible_set.bounded:
            return None
        moving = self.feasible_set.diameter(x0) * path_length / self.step_size
        return self.regret_bound(state, totals, x0, first) + moving


class StronglyConvexOGDState(NamedTuple):
    step: Array
    x: PyTree
    total_weight: nx.CompensatedSum


class StronglyConvexOGD(Learner):
    """Gradient descent for μ-strongly convex losses (Hazan, Agarwal and Kale 2007): `x ← Π(x − α g/(μ A))`.

    A is the total of the weights α so far. The bound `Σ α² |g|²/(2μA)` controls the linearised regret less
    `(μ/2) Σ α |x − u|²`, which is at least the true regret. With `α_t = t` the average converges as 1/T
    (Lacoste-Julien, Schmidt and Bach 2012).

    Attributes:
        strong_convexity: μ. The loss itself must contain the term that makes it so.
        domain: The set to stay in; all of space by default.
    """

    strong_convexity: Scalar
    domain: Domain | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("strong_convexity")

    def init(self, x0: PyTree) -> StronglyConvexOGDState:
        x = self.feasible_set.project(nx.widen(x0))
        return StronglyConvexOGDState(nx.zero_count(), x, nx.CompensatedSum.zero(dtype=nx.wide_dtype(x)))

    def iterate(self, state: StronglyConvexOGDState) -> PyTree:
        return state.x

    def step_length(self, state: StronglyConvexOGDState, grad: PyTree, weight: Scalar) -> Array:
        return nx.divide(weight, state.total_weight.add(weight).value) / self.strong_convexity

    def update(self, state: StronglyConvexOGDState, grad: PyTree, weight: Scalar = 1.0) -> StronglyConvexOGDState:
        x = self.feasible_set.project(nx.add_scaled(state.x, -self.step_length(state, grad, weight), grad))
        return StronglyConvexOGDState(state.step + 1, x, state.total_weight.add(weight))

    def moved_gradient(self, grad: PyTree, iterate: PyTree, query: PyTree) -> PyTree:
        return nx.add_scaled(nx.widen(grad), self.strong_convexity, nx.subtract(iterate, query))

    def bound_terms(self, state: StronglyConvexOGDState, grad: PyTree, weight: Scalar, x0: PyTree) -> PyTree:
        offset = nx.subtract(state.x, x0)
        return {
            "stability": weight * self.step_length(state, grad, weight) * nx.dot(grad, grad) / 2,
            "offsets": nx.scale(weight, offset),
            "squared_offsets": weight * nx.dot(offset, offset),
        }

    def regret_bound(self, state: StronglyConvexOGDState, totals: PyTree, x0: PyTree, comparator: PyTree) -> Array:
        return totals["stability"]

    def bounded_regret(
        self, regret: Array, state: StronglyConvexOGDState, totals: PyTree, x0: PyTree, comparator: PyTree
    ) -> Array:
        u = nx.subtract(comparator, x0)
        squared_distances = (
            totals["squared_offsets"] - 2 * nx.dot(totals["offsets"], u) + state.total_weight.value * nx.dot(u, u)
        )
        return regret - self.strong_convexity * squared_distances / 2
