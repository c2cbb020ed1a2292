"""Online mirror descent, in a geometry of the user's choice."""

import abc
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree, Scalar, Settings
from o2bjax.domains import Domain, Unconstrained
from o2bjax.learners._base import Learner

_DIVERGENCE_ROUNDINGS = 8  # A divergence is a difference of terms, each wrong by up to this many machine epsilons.


class MirrorMap(Settings, abc.ABC):
    """A strongly convex function ψ, which sets the geometry of `MirrorDescent`.

    Subclass it and write `value`, `to_primal` and `dual_norm`. Override `strong_convexity` unless it is 1, and
    `feasible_set` if ψ lives on a domain.
    """

    @abc.abstractmethod
    def value(self, x: PyTree) -> Array:
        """ψ(x)."""

    @abc.abstractmethod
    def to_primal(self, dual: PyTree) -> PyTree:
        """The point of the domain that maximises `⟨dual, x⟩ − ψ(x)`."""

    @abc.abstractmethod
    def dual_norm(self, grad: PyTree) -> Array:
        """The dual of the norm in which ψ is strongly convex."""

    def to_dual(self, x: PyTree) -> PyTree:
        """∇ψ(x), by default from automatic differentiation."""
        return jax.grad(self.value)(x)

    @property
    def strong_convexity(self) -> Scalar:
        """The λ for which ψ is λ-strongly convex in its norm."""
        return 1.0

    @property
    def feasible_set(self) -> Domain:
        """Where ψ is finite."""
        return Unconstrained()


def _norm(x: PyTree, power: Scalar) -> Array:
    """The p-norm, in units of the largest entry so that no power overflows."""
    unit = jax.lax.stop_gradient(nx.max_all(nx.absolute(x)))
    total = nx.sum_all(jax.tree.map(lambda leaf: nx.divide(leaf, unit) ** power, nx.absolute(x)))
    return unit * jnp.where(total == 0, 1, total) ** (1 / power)


def _half_square_gradient(x: PyTree, power: Scalar) -> PyTree:
    x, length = nx.widen(x), _norm(x, power)

    def entry(leaf: Array) -> Array:
        size = length * jnp.where(leaf == 0, 1, nx.divide(jnp.abs(leaf), length)) ** (power - 1)
        return jnp.where(leaf == 0, _at_zero(leaf, power), jnp.sign(leaf) * size)

    return nx.cast_like(jax.tree.map(entry, x), x)


@jax.custom_jvp
def _at_zero(leaf: Array, power: Scalar) -> Array:
    """The value of `sign(x) |x|^(power − 1)` at 0, with its slope there. Below the power 2 it has none."""
    return jnp.zeros_like(leaf)


@functools.partial(_at_zero.defjvp, symbolic_zeros=True)
def _slope_at_zero(primals: tuple[Array, Scalar], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
    (leaf, power), zeros = primals, jnp.zeros_like(primals[0])
    if isinstance(tangents[0], SymbolicZero):
        return zeros, zeros
    return zeros, tangents[0] * jnp.where(power == 2, 1, jnp.where((power < 2) & (leaf == 0), jnp.nan, zeros))


class PNorm(MirrorMap):
    """`ψ(x) = ½|x|²_p`, which is (p − 1)-strongly convex in that norm (Gentile 2003).

    Attributes:
        p: Above 1 and at most 2. With `1 + 1/ln d`, the regret against a sparse point grows only as √ln d.
            Below 2, a run has no derivative in an entry of the start that is 0, and gives NaN for it.
    """

    p: Scalar

    def __post_init__(self) -> None:
        self._require("p", lambda p: (p > 1) & (p <= 2), "above 1 and at most 2")

    @property
    def _conjugate_power(self) -> Scalar:
        return self.p / (self.p - 1)

    def value(self, x: PyTree) -> Array:
        return _norm(x, self.p) ** 2 / 2

    def to_dual(self, x: PyTree) -> PyTree:
        return _half_square_gradient(x, self.p)

    def to_primal(self, dual: PyTree) -> PyTree:
        return _half_square_gradient(dual, self._conjugate_power)

    def dual_norm(self, grad: PyTree) -> Array:
        return _norm(grad, self._conjugate_power)

    @property
    def strong_convexity(self) -> Scalar:
        return self.p - 1


class MirrorDescentState(NamedTuple):
    step: Array
    x: PyTree
    dual: PyTree
    """∇ψ(x). It still tells apart entries of x that have underflowed."""


class MirrorDescent(Learner):
    """Online mirror descent (Nemirovski and Yudin 1983): `x ← argmin η⟨g, u⟩ + B(u, x)`.

    B is the Bregman divergence of a mirror map ψ that is λ-strongly convex, so the step is
    `x ← to_primal(∇ψ(x) − η g)`. The regret is at most `B(u, x0)/η + (η/2λ) Σ|g|²_*`, in the map's dual norm.

    Attributes:
        step_size: η, a number.
        mirror_map: `PNorm(p)`, or a `MirrorMap` of your own. Its domain is the learner's.
    """

    step_size: Scalar
    mirror_map: MirrorMap

    def __post_init__(self) -> None:
        self._require_positive("step_size")
        self._require_type("mirror_map", MirrorMap, "an o2bjax.learners.MirrorMap, such as PNorm(1.5)")

    @property
    def feasible_set(self) -> Domain:
        return self.mirror_map.feasible_set

    def init(self, x0: PyTree) -> MirrorDescentState:
        x = self.feasible_set.project(nx.widen(x0))
        return MirrorDescentState(nx.zero_count(), x, nx.widen(self.mirror_map.to_dual(x)))

    def iterate(self, state: MirrorDescentState) -> PyTree:
        return state.x

    def _is_steep(self, like: PyTree) -> Array:
        """Whether ∇ψ is infinite on the boundary, as the entropy's is. A step then never runs into the boundary."""
        domain, downward = self.feasible_set, jax.tree.map(lambda leaf: -jnp.ones_like(leaf), like)
        edge = domain.extreme_point(downward) if domain.bounded else domain.project(downward)
        return ~nx.all_finite(self.mirror_map.to_dual(edge))

    def update(self, state: MirrorDescentState, grad: PyTree, weight: Scalar = 1.0) -> MirrorDescentState:
        dual = nx.add_scaled(state.dual, -self.step_size * weight, grad)
        x = self.mirror_map.to_primal(dual)
        if not isinstance(self.feasible_set, Unconstrained):
            # The next step starts from the projected point. Under a steep map the unprojected dual gives the same
            # step, and it keeps the entries of x that have underflowed.
            dual = nx.select(self._is_steep(x), dual, nx.cast_like(self.mirror_map.to_dual(x), dual))
        return nx.cast_like(MirrorDescentState(state.step + 1, x, dual), state)

    def bound_terms(self, state: MirrorDescentState, grad: PyTree, weight: Scalar, x0: PyTree) -> Array:
        return (weight * self.mirror_map.dual_norm(grad)) ** 2

    def regret_bound(self, state: MirrorDescentState, totals: PyTree, x0: PyTree, comparator: PyTree) -> Array:
        psi, u = self.mirror_map, nx.widen(comparator)
        terms = jnp.stack([psi.value(u), -psi.value(x0), -nx.dot(psi.to_dual(x0), nx.subtract(u, x0))])
        divergence = terms.sum() + _DIVERGENCE_ROUNDINGS * jnp.finfo(terms.dtype).eps * jnp.abs(terms).sum()
        return divergence / self.step_size + self.step_size * totals / (2 * psi.strong_convexity)
