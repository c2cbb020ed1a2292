"""Gradient descent whose step size is the distance travelled, divided by the root of the summed squared gradients."""

import abc
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree, Scalar
from o2bjax.domains import Domain, Unconstrained
from o2bjax.learners._base import Learner

_FIRST_DISTANCE = 1e-6  # The authors' default. As a share of 1 + |x0|, it should be below the distance to the optimum.


class DistanceState(NamedTuple):
    step: Array
    start: PyTree
    offset: PyTree
    """The iterate less the start. Subtracting them would lose the tiny first steps."""
    projected: PyTree
    """The iterate, if there is a domain: adding the offset to the start could round to a point outside."""
    distance: Array
    """r, the largest norm of the offset so far."""
    root: nx.CompensatedSum
    """√v."""


class _DistanceOverGradients(Learner):
    domain: Domain | None = None
    initial_distance: Scalar | None = None
    max_distance: Scalar = 1e9

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("max_distance")
        if self.initial_distance is not None:
            self._require_positive("initial_distance")

    @abc.abstractmethod
    def _gradient_weight(self, distance: Array) -> Scalar:
        """What a gradient is multiplied by before its square joins v: 1 in DoG, and the distance r in DoWG."""

    def init(self, x0: PyTree) -> DistanceState:
        start, dtype = self.feasible_set.project(nx.widen(x0)), nx.wide_dtype(x0)
        distance = _FIRST_DISTANCE * (1 + nx.norm(start)) if self.initial_distance is None else self.initial_distance
        projected = None if isinstance(self.feasible_set, Unconstrained) else nx.widen(start)
        return DistanceState(
            nx.zero_count(),
            start,
            nx.zeros_like(x0),
            projected,
            jnp.array(distance, dtype),
            nx.CompensatedSum.zero(dtype=dtype),
        )

    def iterate(self, state: DistanceState) -> PyTree:
        return nx.add_scaled(state.start, 1, state.offset) if state.projected is None else state.projected

    def update(self, state: DistanceState, grad: PyTree, weight: Scalar = 1.0) -> DistanceState:
        r = jnp.minimum(state.distance, self.max_distance)
        weight = weight * self._gradient_weight(r)
        root = state.root.add_in_quadrature(weight * nx.norm(grad))
        offset, projected = nx.add_scaled(state.offset, -r * nx.divide(weight, root.value), grad), None
        if state.projected is not None:
            free = nx.add_scaled(state.start, 1, offset)
            projected = self.feasible_set.project(free)
            moved = nx.subtract(projected, state.start)
            # An entry that the projection left alone keeps its exact offset.
            offset = jax.tree.map(jnp.where, jax.tree.map(jnp.equal, projected, free), offset, moved)
        distance = jnp.maximum(state.distance, nx.norm(offset))
        return DistanceState(state.step + 1, state.start, offset, projected, distance, root)

    def bound_terms(self, state: DistanceState, grad: PyTree, weight: Scalar, x0: PyTree) -> PyTree:
        r = jnp.minimum(state.distance, self.max_distance)
        weighted = nx.scale(weight * r * self._gradient_weight(r), grad)
        return {"suffered": nx.dot(weighted, state.offset), "grad": weighted}

    def regret_bound(self, state: DistanceState, totals: PyTree, x0: PyTree, comparator: PyTree) -> Array:
        farthest = jnp.minimum(state.distance + nx.norm(nx.subtract(comparator, x0)), self.feasible_set.diameter(x0))
        return state.distance * (2 * farthest + state.distance) * state.root.value

    def bounded_regret(
        self, regret: Array, state: DistanceState, totals: PyTree, x0: PyTree, comparator: PyTree
    ) -> Array:
        return totals["suffered"] - nx.dot(totals["grad"], nx.subtract(comparator, x0))


class DoG(_DistanceOverGradients):
    """Distance over gradients (Ivgi, Hinder and Carmon 2023): `x ← Π(x − r g/√v)`, with `v = Σ|g|²`.

    r is the largest distance from the start so far. The bound `r (3r + 2|u − x0|) √v` controls the weighted regret
    `Σ r_t ⟨g_t, x_t − u⟩`. Nothing bounds the plain regret, so no rate follows for a conversion's average.
    Multiplying every gradient by the same positive number changes nothing.

    Attributes:
        domain: The set to stay in; all of space by default.
        initial_distance: The first r. The default is `1e-6 (1 + |x0|)`.
        max_distance: The cap on r in a step, which keeps the iterate finite. The bound holds under it.
    """

    def _gradient_weight(self, distance: Array) -> Scalar:
        return 1.0


class DoWG(_DistanceOverGradients):
    """Distance over weighted gradients (Khaled, Mishchenko and Jin 2023): `x ← Π(x − r²g/√v)`, with `v = Σ r²|g|²`.

    It is `DoG` with the early gradients discounted. The same bound controls `Σ r_t² ⟨g_t, x_t − u⟩`.

    Attributes:
        domain: The set to stay in; all of space by default.
        initial_distance: The first r. The default is `1e-6 (1 + |x0|)`.
        max_distance: The cap on r in a step, which keeps the iterate finite. The bound holds under it.
    """

    def _gradient_weight(self, distance: Array) -> Scalar:
        return distance
