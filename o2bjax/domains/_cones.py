"""The cone of positive semidefinite matrices."""

import jax
import jax.numpy as jnp
from jax import Array

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree
from o2bjax.domains._base import Domain


class PositiveSemidefinite(Domain):
    """Symmetric matrices with no negative eigenvalue. A projection costs an eigendecomposition.

    Every leaf must be a square matrix, or a stack of them along its leading axes.
    """

    @property
    def bounded(self) -> bool:
        return False

    def check_start(self, x0: PyTree) -> None:
        for shape in map(jnp.shape, jax.tree.leaves(x0)):
            if len(shape) < 2 or shape[-1] != shape[-2]:
                raise ValueError(
                    f"PositiveSemidefinite holds square matrices, but a leaf has the shape {shape}. "
                    "Product gives each leaf a domain."
                )

    def project(self, x: PyTree) -> PyTree:
        self.check_start(x)
        return jax.tree.map(lambda leaf: _symmetric(_positive_part(_symmetric(leaf))), nx.widen(x))

    def diameter(self, like: PyTree) -> Array:
        return jnp.asarray(jnp.inf)

    def extreme_point(self, direction: PyTree) -> PyTree:
        def farthest(leaf: Array) -> Array:
            ray = self.project(leaf)
            return jnp.where(ray == 0, ray, jnp.sign(ray) * jnp.inf)

        return jax.tree.map(farthest, direction)

    def support(self, direction: PyTree) -> Array:
        return jnp.where(nx.norm(self.project(direction)) > 0, jnp.inf, 0)


def _symmetric(matrix: Array) -> Array:
    return (matrix + matrix.mT) / 2


@jax.custom_jvp
def _positive_part(matrix: Array) -> Array:
    values, vectors = jnp.linalg.eigh(matrix)
    # A matrix inside the cone is returned exactly, since rebuilding it would round it.
    clipped = nx.matmul(vectors * jnp.maximum(values, 0)[..., None, :], vectors.mT)
    return jnp.where(values[..., :1, None] >= 0, matrix, clipped)


@_positive_part.defjvp
def _positive_part_derivative(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """The formula of Daleckii and Krein (1965), which holds where eigenvalues repeat too."""
    values, vectors = jnp.linalg.eigh(*primals)
    kept, sizes = (each[..., None] + each[..., None, :] for each in (jnp.maximum(values, 0), jnp.abs(values)))
    turned = nx.divide(kept, sizes) * nx.matmul(vectors.mT, nx.matmul(tangents[0], vectors))
    return _positive_part(*primals), nx.matmul(vectors, nx.matmul(turned, vectors.mT))
