"""Full-matrix AdaGrad, which undoes the scales and the correlations of the coordinates."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree, Scalar, require_count, static
from o2bjax._tally import Largest
from o2bjax.domains import Domain
from o2bjax.learners._base import Learner

_LARGEST_RANK = 1 << 10  # A step decomposes a matrix with this many rows, which takes about a second.
_FIRST_RIDGE = 1e-6  # Without a ridge, the rounding in a gradient would count as a new direction.


class FullMatrixState(NamedTuple):
    step: Array
    x: PyTree
    scales: Array
    """The diagonal of S: the largest size of each coordinate's gradient."""
    sketch: Array
    """C, such that `CᵀC + ridge × I` is at least `Σ ĝ ĝᵀ`."""
    ridge: nx.CompensatedSum
    """The multiple of the identity in G, which is `CᵀC + ridge × I`."""
    stability: nx.CompensatedSum
    """`Σ ĝᵀ G^(−1/2) ĝ`, each term with the G of its own round."""


class FullMatrixAdaGrad(Learner):
    """Full-matrix AdaGrad (Duchi, Hazan and Singer 2011): `x ← x − c S⁻¹ G^(−1/2) ĝ`, with `G = Σ ĝ ĝᵀ`.

    The gradients are normalised as `ĝ = S⁻¹g`, where the diagonal S holds the largest size that each coordinate's
    gradient has had (Ross, Mineiro and Langford 2013). When S grows, the earlier ĝ in G shrink to match.
    Rescaling a column of the data therefore changes nothing.
    With a `rank`, G is kept as that many directions and a ridge that covers the rest (Feinberg et al. 2023).

    The metric `S G^(1/2) S` is the geometric mean of `S²` and `S G S`, so it never shrinks. The regret is then at most
    `R² tr G^(1/2)/(2c) + (c/2) Σ ĝᵀ G_t^(−1/2) ĝ`, where R is the largest `|S (x_t − u)|`, as measured on the run.

    Attributes:
        step_size: c. It is in the units of the loss, and is best near the fall of the loss from the start.
        rank: None keeps all d directions, in d² numbers and d³ time a step, for d up to 1,024. Otherwise that is
            `rank × d` numbers and `rank² × d` time.
        domain: Must be left out; see `Constrained`.
    """

    step_size: Scalar = 1.0
    rank: int | None = static(default=None)
    domain: Domain | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_no_domain()
        self._require_positive("step_size")
        if self.rank is not None:
            self._set("rank", require_count("FullMatrixAdaGrad: rank", self.rank))

    def init(self, x0: PyTree) -> FullMatrixState:
        x = nx.widen(x0)
        size, dtype = nx.flat(x).size, nx.wide_dtype(x)
        rank = min(size, self.rank or size)
        if rank > _LARGEST_RANK:
            raise ValueError(
                f"FullMatrixAdaGrad keeps at most {_LARGEST_RANK:,} directions, and this would be {rank:,}. "
                "Give it a rank, such as rank=32."
            )
        zero = nx.CompensatedSum.zero(dtype=dtype)
        sketch = jnp.zeros((rank, size), dtype)
        return FullMatrixState(nx.zero_count(), x, jnp.zeros(size, dtype), sketch, zero.add(_FIRST_RIDGE), zero.add(0))

    def iterate(self, state: FullMatrixState) -> PyTree:
        return state.x

    def update(self, state: FullMatrixState, grad: PyTree, weight: Scalar = 1.0) -> FullMatrixState:
        (x, unravel), g = ravel_pytree(state.x), nx.flat(nx.cast_like(grad, state.x))
        # The scales leave the weights out, or weights that grow would shorten the steps.
        scales = jnp.where(weight > 0, jnp.maximum(state.scales, jnp.abs(g)), state.scales)
        normalised = nx.scale(weight, nx.divide(g, scales)).astype(x.dtype)
        # G ← G + ĝ ĝᵀ, on its factor C and in the new scales.
        stacked = jnp.concatenate([state.sketch * nx.divide(state.scales, scales)[None], normalised[None]])
        # A decomposition has no derivative where singular values repeat, as they do from the start.
        _, sizes, directions = jnp.linalg.svd(jax.lax.stop_gradient(stacked), full_matrices=False)
        # Frequent directions (Liberty 2013): what does not fit is taken from every direction and given to the ridge.
        rank = len(state.sketch)
        dropped = jnp.sum(sizes[rank:] ** 2)
        squares, directions = jnp.maximum(sizes[:rank] ** 2 - dropped, 0), directions[:rank]
        ridge = state.ridge.add(dropped)

        # The move is G^(−1/2) ĝ. Outside the kept directions, G is the ridge alone.
        along = nx.matmul(directions, normalised)
        move = nx.matmul(along / jnp.sqrt(squares + ridge.value), directions)
        if rank < x.size:
            move += (normalised - nx.matmul(along, directions)) / jnp.sqrt(ridge.value)
        x = nx.add_scaled(x, -self.step_size, nx.divide(move, scales))
        sketch, stability = jnp.sqrt(squares)[:, None] * directions, state.stability.add(nx.dot(normalised, move))
        return FullMatrixState(state.step + 1, unravel(x), scales, sketch, ridge, stability)

    def bound_terms(self, state: FullMatrixState, grad: PyTree, weight: Scalar, x0: PyTree) -> PyTree:
        return Largest(jnp.abs(nx.flat(nx.subtract(state.x, x0))))

    def regret_bound(self, state: FullMatrixState, totals: PyTree, x0: PyTree, comparator: PyTree) -> Array:
        (rank, size), ridge = state.sketch.shape, state.ridge.value
        reach = nx.norm(state.scales * (totals + jnp.abs(nx.flat(nx.subtract(comparator, x0)))))
        trace = jnp.sqrt(jnp.square(state.sketch).sum(axis=1) + ridge).sum() + (size - rank) * jnp.sqrt(ridge)
        return reach**2 * trace / (2 * self.step_size) + self.step_size * state.stability.value / 2
