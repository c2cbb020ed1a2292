"""Balls in the Euclidean, ℓ₁ and nuclear norms."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree, Scalar, static
from o2bjax.domains._base import Domain
from o2bjax.domains._simplices import project_on_simplex
from o2bjax.domains._slices import Axis, on_slices, on_vector, require_axis, slice_sizes


class Ball(Domain):
    """The Euclidean ball `|x − center| ≤ radius`.

    Attributes:
        radius: A positive number.
        center: A number, or a pytree shaped like the points.
        axis: If given, each leaf has one such set for each of its slices along this axis, or tuple of axes.
    """

    radius: Scalar = 1.0
    center: PyTree = None
    axis: Axis = static(default=None)

    def __post_init__(self) -> None:
        self._require_positive("radius")
        if self.center is not None:
            self._require("center", np.isfinite, "finite")
        require_axis(self, self.axis)

    def _shift(self, x: PyTree, sign: int) -> PyTree:
        return x if self.center is None else nx.add_scaled(x, sign, self._spread("center", x))

    def project(self, x: PyTree) -> PyTree:
        def shortened(offset: PyTree) -> PyTree:
            length = nx.norm(offset)
            inside = length <= _one_radius(self)
            # Dividing first keeps radius / length from underflowing.
            divisor = jnp.where(inside, 1, length)
            return jax.tree.map(lambda a: jnp.where(inside, a, a / divisor * self.radius).astype(a.dtype), offset)

        x = nx.widen(x)
        offset = self._shift(x, -1)
        nearest = on_slices(shortened, offset, self.axis)
        if self.center is None:
            return nearest
        # A point inside keeps its bits, which shifting there and back would round.
        return jax.tree.map(
            lambda a, b, kept, moved: jnp.where(a == b, kept, moved), offset, nearest, x, self._shift(nearest, 1)
        )

    def diameter(self, like: PyTree) -> Array:
        return _diameter(self, like, self.axis)

    def extreme_point(self, direction: PyTree) -> PyTree:
        def stretched(part: PyTree) -> PyTree:
            # As in `project`, dividing first keeps radius / length from underflowing or overflowing.
            length = nx.norm(part)
            return nx.scale(self.radius, jax.tree.map(lambda leaf: nx.divide(leaf, length), part))

        return self._shift(on_slices(stretched, direction, self.axis), 1)


class L1Ball(Domain):
    """The set `Σ|x_i| ≤ radius`.

    Attributes:
        radius: A positive number.
        axis: If given, each leaf has one such set for each of its slices along this axis, or tuple of axes.
    """

    radius: Scalar = 1.0
    axis: Axis = static(default=None)

    def __post_init__(self) -> None:
        self._require_positive("radius")
        require_axis(self, self.axis)

    def project(self, x: PyTree) -> PyTree:
        def shrunk(vector: Array) -> Array:
            on_surface = jnp.sign(vector) * project_on_simplex(jnp.abs(vector), _one_radius(self))
            return jnp.where(jnp.abs(vector).sum() <= self.radius, vector, on_surface)

        return on_vector(shrunk, x, self.axis)

    def diameter(self, like: PyTree) -> Array:
        return _diameter(self, like, self.axis)

    def extreme_point(self, direction: PyTree) -> PyTree:
        def corner(vector: Array) -> Array:
            chosen = jax.nn.one_hot(jnp.argmax(jnp.abs(vector)), vector.size, dtype=vector.dtype)
            return chosen * jnp.sign(vector) * self.radius

        return on_vector(corner, direction, self.axis)


class NuclearBall(Domain):
    """Matrices whose singular values add up to at most `radius`. A projection costs a singular value decomposition.

    Every leaf must be a matrix, and the sum runs over all of them.
    """

    radius: Scalar = 1.0

    def __post_init__(self) -> None:
        self._require_positive("radius")

    def check_start(self, x0: PyTree) -> None:
        if shapes := [jnp.shape(leaf) for leaf in jax.tree.leaves(x0) if jnp.ndim(leaf) != 2]:
            raise ValueError(
                f"NuclearBall holds matrices, but a leaf has the shape {shapes[0]}. Product gives each leaf a domain."
            )

    def _on_singular_values(self, function: Callable[[list[Array]], list[Array]], x: PyTree) -> tuple[PyTree, Array]:
        """`x` with its singular values replaced, and the sum of the old ones."""
        self.check_start(x)
        leaves, structure = jax.tree.flatten(nx.widen(x))
        lefts, values, rights = zip(*(jnp.linalg.svd(leaf, full_matrices=False) for leaf in leaves), strict=True)
        parts = zip(lefts, function(list(values)), rights, strict=True)
        rebuilt = [nx.matmul(left * new[None], right) for left, new, right in parts]
        return jax.tree.unflatten(structure, rebuilt), nx.sum_all(values)

    def project(self, x: PyTree) -> PyTree:
        shrunk, norm = self._on_singular_values(L1Ball(_one_radius(self)).project, x)
        return nx.select(norm <= self.radius, x, shrunk)

    def diameter(self, like: PyTree) -> Array:
        return _diameter(self, like, None)

    def extreme_point(self, direction: PyTree) -> PyTree:
        return self._on_singular_values(L1Ball(_one_radius(self)).extreme_point, direction)[0]


def _diameter(ball: Ball | L1Ball | NuclearBall, like: PyTree, axis: Axis) -> Array:
    """`2 radius √n`, for a product of n balls."""
    return 2 * sum(count for count, _ in slice_sizes(like, axis)) ** 0.5 * jnp.asarray(_one_radius(ball))


def _one_radius(domain: Ball | L1Ball | NuclearBall) -> Scalar:
    """The radius. It is checked on use, since a stack of domains that `vmap` will take apart holds an array."""
    if jnp.ndim(domain.radius):
        raise ValueError(
            f"{type(domain).__name__}: radius must be one number, got the shape {jnp.shape(domain.radius)}"
        )
    return domain.radius
