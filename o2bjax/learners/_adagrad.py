"""Gradient descent whose step size adapts to the gradients seen."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree, Scalar
from o2bjax.domains import Domain
from o2bjax.learners._base import Learner


class AdaGradState(NamedTuple):
    step: Array
    x: PyTree
    root: PyTree
    """The root of the sum of squared gradients: one compensated number, or one number a coordinate."""


class _AdaGrad(Learner):
    step_size: Scalar | None = None
    domain: Domain | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.step_size is not None:
            self._require_positive("step_size")

    def iterate(self, state: AdaGradState) -> PyTree:
        return state.x

    @property
    def has_regret_bound(self) -> bool:
        return self.feasible_set.bounded

    def _scale(self, diameter: Array) -> Scalar:
        """c, for a set or an interval of this diameter."""
        if self.step_size is not None:
            return self.step_size
        return jnp.where(jnp.isfinite(diameter), diameter / 2**0.5, 1)

    def _bound(self, diameter: Array, root: Array) -> Array:
        return (nx.divide(diameter**2, 2 * self._scale(diameter)) + self._scale(diameter)) * root


class AdaGradNorm(_AdaGrad):
    """AdaGrad with one step size (Streeter and McMahan 2010): `x ← Π(x − c g/√Σ|g|²)`.

    On a domain of diameter D the regret is at most `(D²/(2c) + c) √Σ|g|²`. Without one there is no bound.

    Attributes:
        step_size: c. The default is the best one, `D/√2`, or 1 on an unbounded domain.
        domain: The set to stay in; all of space by default.
    """

    def init(self, x0: PyTree) -> AdaGradState:
        x = self.feasible_set.project(nx.widen(x0))
        return AdaGradState(nx.zero_count(), x, nx.CompensatedSum.zero(dtype=nx.wide_dtype(x)))

    def update(self, state: AdaGradState, grad: PyTree, weight: Scalar = 1.0) -> AdaGradState:
        root = state.root.add_in_quadrature(weight * nx.norm(grad))
        moved = nx.add_scaled(state.x, -self._length(state.x, root, weight), grad)
        return AdaGradState(state.step + 1, self.feasible_set.project(moved), root)

    def _length(self, x: PyTree, root: nx.CompensatedSum, weight: Scalar) -> Array:
        return self._scale(self.feasible_set.diameter(x)) * nx.divide(weight, root.value)

    def step_length(self, state: AdaGradState, grad: PyTree, weight: Scalar) -> Array:
        return self._length(state.x, state.root.add_in_quadrature(weight * nx.norm(grad)), weight)

    def regret_bound(self, state: AdaGradState, totals: PyTree, x0: PyTree, comparator: PyTree) -> Array:
        if not self.has_regret_bound:
            return super().regret_bound(state, totals, x0, comparator)
        return self._bound(self.feasible_set.diameter(x0), state.root.value)


class AdaGrad(_AdaGrad):
    """Diagonal AdaGrad (Duchi, Hazan and Singer 2011): `x_i ← Π(x_i − c g_i/√Σ g_i²)` on each coordinate.

    On a box with sides D_i the regret is at most `Σ_i (D_i²/(2c) + c) √Σ g_i²`. Without one there is no bound.

    Attributes:
        step_size: c. The default is `D_i/√2` for each coordinate, or 1 where it is unbounded.
        domain: A box, or a product of boxes; all of space by default.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.feasible_set.separable:
            raise ValueError(
                f"AdaGrad: Euclidean projection on the domain {self.domain} voids the bound of a per-coordinate "
                "learner. Use AdaGradNorm, or Constrained(AdaGrad(domain=a box around it), domain)."
            )

    def init(self, x0: PyTree) -> AdaGradState:
        return AdaGradState(nx.zero_count(), self.feasible_set.project(nx.widen(x0)), nx.zeros_like(x0))

    def update(self, state: AdaGradState, grad: PyTree, weight: Scalar = 1.0) -> AdaGradState:
        grad = nx.cast_like(nx.scale(weight, grad), state.x)
        root = jax.tree.map(lambda r, g: nx.grow_root(r, g, state.step), state.root, grad)
        sides = self.feasible_set.sides(state.x)
        move = jax.tree.map(lambda g, r, side: self._scale(side) * nx.divide(g, r), grad, root, sides)
        return AdaGradState(state.step + 1, self.feasible_set.project(nx.add_scaled(state.x, -1, move)), root)

    def step_length(self, state: AdaGradState, grad: PyTree, weight: Scalar) -> PyTree:
        root = jax.tree.map(nx.hypot, state.root, nx.cast_like(nx.scale(weight, grad), state.x))
        return jax.tree.map(
            lambda r, side: self._scale(side) * nx.divide(weight, r), root, self.feasible_set.sides(root)
        )

    @property
    def coordinatewise(self) -> bool:
        return self.domain is None

    def regret_bound(self, state: AdaGradState, totals: PyTree, x0: PyTree, comparator: PyTree) -> Array:
        if not self.has_regret_bound:
            return super().regret_bound(state, totals, x0, comparator)
        return nx.sum_all(jax.tree.map(self._bound, self.feasible_set.sides(x0), state.root))
