"""Balls in the Euclidean, ℓ₁ and nuclear norms."""

from collections.abc import Callable
from typing import Any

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
        # A point inside is returned exactly, since subtracting and adding the centre would round it.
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
        lefts, values, rights = zip(*map(_decomposed, leaves), strict=True)
        rebuilt = list(map(_rebuilt, leaves, lefts, values, rights, function(list(values))))
        return jax.tree.unflatten(structure, rebuilt), nx.sum_all(values)

    def project(self, x: PyTree) -> PyTree:
        shrunk, norm = self._on_singular_values(L1Ball(_one_radius(self)).project, x)
        return nx.select(norm <= self.radius, x, shrunk)

    def diameter(self, like: PyTree) -> Array:
        return _diameter(self, like, None)

    def extreme_point(self, direction: PyTree) -> PyTree:
        return self._on_singular_values(L1Ball(_one_radius(self)).extreme_point, direction)[0]


@jax.custom_jvp
def _decomposed(matrix: Array) -> tuple[Array, Array, Array]:
    """The singular value decomposition. Only the values have a derivative, and `_rebuilt` accounts for the vectors."""
    return nx.svd(matrix)


@_decomposed.defjvp
def _decomposed_derivative(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Any, Any]:
    left, values, right = nx.svd(*primals)
    d_values = jnp.sum(nx.matmul(left.T, tangents[0]) * right, axis=1)
    return (left, values, right), (jnp.zeros_like(left), d_values, jnp.zeros_like(right))


@jax.custom_jvp
def _rebuilt(matrix: Array, left: Array, old: Array, right: Array, new: Array) -> Array:
    """`matrix` with `new` singular values. Those that stay positive must all have moved by the same amount."""
    return nx.matmul(left * new[None], right)


@_rebuilt.defjvp
def _rebuilt_derivative(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    """The formula of Candès, Sing-Long and Trzasko (2013), which holds where singular values repeat too."""
    (_, left, old, right, new), d_matrix, d_new = primals, tangents[0], tangents[-1]
    d_left, d_right = nx.matmul(d_matrix, right.T), nx.matmul(left.T, d_matrix)
    turns, kept = nx.matmul(left.T, d_left), nx.divide(new, old)
    both_stay = (new[:, None] > 0) & (new[None] > 0)
    symmetric = jnp.where(both_stay, 1, nx.divide(new[:, None] - new[None], old[:, None] - old[None]))
    skew = nx.divide(new[:, None] + new[None], old[:, None] + old[None])
    inside = (symmetric * (turns + turns.T) + skew * (turns - turns.T)) / 2
    inside = jnp.where(jnp.eye(len(new), dtype=bool), d_new[None], inside)
    from_left = nx.matmul(left, inside) + (d_left - nx.matmul(left, turns)) * kept[None]
    outside = nx.matmul(left * kept[None], d_right - nx.matmul(turns, right))
    return _rebuilt(*primals), nx.matmul(from_left, right) + outside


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
