"""A weighted sum of tangents, which lies below a convex objective."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree, Scalar
from o2bjax.certificates._monitor import Tangent
from o2bjax.certificates._rounding import Sizes
from o2bjax.domains import Domain
from o2bjax.penalties import Minorant, Penalty


class TangentSum(NamedTuple):
    """The function `value + ⟨grad, u − x0⟩ + weight × μ |u − x0|²/2` of u, for the strong convexity μ, if any.

    Attributes:
        lowest_seen: With exact gradients, the least value of the objective at a query inside the domain.
    """

    weight: Array
    value: Array
    grad: PyTree
    sizes: Sizes
    lowest_seen: Any = None

    @classmethod
    def of_one(cls, tangent: Tangent, point: PyTree, x0: PyTree, mu: Scalar | None) -> "TangentSum":
        """A tangent at `point` with its curvature, expanded about `x0` so that tangents can be added."""
        offset, grad = nx.subtract(nx.cast_like(point, x0), x0), nx.cast_like(tangent.grad, x0)
        value, grad_size = tangent.value - nx.dot(grad, offset), nx.absolute(grad)
        if mu is not None:
            curvature = mu * tangent.weight
            value, grad = value + curvature * nx.dot(offset, offset) / 2, nx.add_scaled(grad, -curvature, offset)
            grad_size = nx.add_scaled(grad_size, curvature, nx.absolute(offset))
        return cls(tangent.weight, value, grad, Sizes.of_round(grad_size, point, x0, jnp.abs(tangent.value)))

    def plus(self, other: "TangentSum") -> "TangentSum":
        return TangentSum(*nx.add_scaled(self[:4], 1, other[:4]), self.lowest_seen)  # type: ignore[call-arg]

    def mean_at(self, u: PyTree, x0: PyTree, mu: Scalar | None) -> tuple[Array, Array]:
        """The function at u divided by `weight`, and the size of the terms that make it up."""
        offset = nx.subtract(nx.cast_like(u, x0), x0)
        bend = 0.0 if mu is None else mu * nx.dot(offset, offset) / 2
        size = (jnp.abs(self.value) + self.sizes.against(u, x0, self.grad)) / self.weight
        return (self.value + nx.dot(self.grad, offset)) / self.weight + bend, size + bend

    def floor(self, x0: PyTree, domain: Domain, mu: Scalar | None) -> tuple[Array, Array]:
        """`mean_at` the function's minimiser over the domain."""
        downhill = nx.scale(-1 / self.weight, self.grad)
        lowest = domain.extreme_point(downhill) if mu is None else domain.project(nx.add_scaled(x0, 1 / mu, downhill))
        return self.mean_at(lowest, x0, mu)

    def penalised_floor(
        self, x0: PyTree, domain: Domain, mu: Scalar | None, penalty: Penalty, near: PyTree
    ) -> tuple[Array, Array]:
        """A lower bound on the function plus a penalty, which is tight when `near` is their minimiser."""
        near, curvature = nx.cast_like(near, x0), penalty.strong_convexity(x0)
        slope = nx.add_scaled(nx.scale(1 / self.weight, self.grad), 0.0 if mu is None else mu, nx.subtract(near, x0))
        total = curvature if mu is None else curvature + mu

        def under(plane: Minorant) -> tuple[Array, Array]:
            height = penalty.value(near) - penalty.height_above(plane, near)
            tangent = Tangent(self.weight, self.weight * height, nx.scale(self.weight, plane.slope))
            model = self.plus(TangentSum.of_one(tangent, near, x0, curvature))._replace(weight=self.weight)
            curved = model.floor(x0, domain, total)
            return nx.select(total > 0, curved, model.floor(x0, domain, None)) if domain.bounded else curved

        # The first plane touches the penalty. The second cancels more of the slope, which matters far from `near`.
        cancelling = penalty.map(lambda leaf, x, g: leaf.clipped(-g - leaf.l2 * x), near, slope)
        first, second = under(penalty.minorant(near, slope)), under(penalty.with_norm_slope(near, cancelling))
        return nx.select(first[0] > second[0], first, second)
