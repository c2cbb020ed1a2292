"""Full-matrix AdaGrad, which undoes the scales and the correlations of the coordinates."""

from typing import Any, NamedTuple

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
        sketch, dropped, move = _precondition(stacked, state.ridge.value)
        x = nx.add_scaled(x, -self.step_size, nx.divide(move, scales))
        ridge, stability = state.ridge.add(dropped), state.stability.add(nx.dot(normalised, move))
        return FullMatrixState(state.step + 1, unravel(x), scales, sketch, ridge, stability)

    def bound_terms(self, state: FullMatrixState, grad: PyTree, weight: Scalar, x0: PyTree) -> PyTree:
        return Largest(jnp.abs(nx.flat(nx.subtract(state.x, x0))))

    def regret_bound(self, state: FullMatrixState, totals: PyTree, x0: PyTree, comparator: PyTree) -> Array:
        (rank, size), ridge = state.sketch.shape, state.ridge.value
        reach = nx.norm(state.scales * (totals + jnp.abs(nx.flat(nx.subtract(comparator, x0)))))
        trace = jnp.sqrt(jnp.square(state.sketch).sum(axis=1) + ridge).sum() + (size - rank) * jnp.sqrt(ridge)
        return reach**2 * trace / (2 * self.step_size) + self.step_size * state.stability.value / 2


def _shrunk(sizes: Array, rank: int) -> tuple[Array, Array]:
    """Frequent directions (Liberty 2013): the squares that are kept, and what each gives up to the ridge."""
    dropped = jnp.sum(sizes[rank:] ** 2)
    return jnp.maximum(sizes[:rank] ** 2 - dropped, 0), dropped


@jax.custom_jvp
def _precondition(stacked: Array, ridge: Array) -> tuple[Array, Array, Array]:
    """The new sketch, the growth of the ridge, and the move `G^(−1/2) ĝ`, given the old sketch on top of ĝ."""
    return _from_decomposition(stacked, ridge, *nx.svd(stacked)[1:])


def _from_decomposition(stacked: Array, ridge: Array, sizes: Array, directions: Array) -> tuple[Array, Array, Array]:
    rank, normalised = len(stacked) - 1, stacked[-1]
    (squares, dropped), directions = _shrunk(sizes, rank), directions[:rank]
    along = nx.matmul(directions, normalised)
    move = nx.matmul(along / jnp.sqrt(squares + ridge + dropped), directions)
    if rank < len(normalised):  # Outside the kept directions, G is the ridge alone.
        move += (normalised - nx.matmul(along, directions)) / jnp.sqrt(ridge + dropped)
    return jnp.sqrt(squares)[:, None] * directions, dropped, move


@_precondition.defjvp
def _precondition_derivative(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Any, Any]:
    """The directions have no derivative where singular values repeat, as they do from the start, but G has one.

    Only `CᵀC` matters to later steps, so the sketch C gets a tangent that is correct for that product. The
    move's follows from the formula of Daleckii and Krein (1965) for a function of a symmetric matrix.
    """
    (stacked, ridge), (d_stacked, d_ridge) = primals, tangents
    rank, normalised = len(stacked) - 1, stacked[-1]
    left, sizes, directions = nx.svd(stacked)
    (squares, dropped), kept = _shrunk(sizes, rank), directions[:rank]
    lengths, d_rows = jnp.sqrt(squares), nx.matmul(left.T, d_stacked)

    d_sketch, d_dropped = d_rows[:rank], jnp.zeros_like(d_ridge)
    if rank < len(normalised):
        turns = nx.matmul(d_rows, directions.T)
        d_gram = sizes[:, None] * turns  # With its transpose, this is the change of stackedᵀ stacked in its eigenbasis.
        d_dropped = 2 * d_gram[rank, rank]
        inside = jnp.column_stack(
            [d_gram[:rank, :rank] - jnp.eye(rank, dtype=sizes.dtype) * d_dropped / 2, (d_gram + d_gram.T)[:rank, rank]]
        )
        outside = (d_rows - nx.matmul(turns, directions))[:rank]
        d_sketch = nx.matmul(nx.divide(1, lengths)[:, None] * inside, directions)
        d_sketch += nx.divide(lengths, sizes[:rank])[:, None] * outside

    # The eigenvalues of G^(1/2) are `roots` along the kept directions, and `floor` outside them.
    roots, floor = jnp.sqrt(squares + ridge + dropped), jnp.sqrt(ridge + dropped)
    along, d_along, d_floor_squared = nx.matmul(kept, normalised), nx.matmul(kept, d_stacked[-1]), d_ridge + d_dropped
    d_half = lengths[:, None] * d_sketch  # G changes by keptᵀ d_half, its transpose, and the change of the ridge.
    d_inside = nx.matmul(d_half, kept.T)
    d_inside = d_inside + d_inside.T + jnp.eye(rank, dtype=sizes.dtype) * d_floor_squared
    slopes = -1 / (roots[:, None] * roots[None] * (roots[:, None] + roots[None]))
    d_move = nx.matmul(d_along / roots + nx.matmul(slopes * d_inside, along), kept)
    if rank < len(normalised):
        rest, slopes = normalised - nx.matmul(along, kept), -1 / (roots * floor * (roots + floor))
        d_rest = d_stacked[-1] / floor + nx.matmul(slopes * along, d_half)
        d_move += d_rest - nx.matmul(nx.matmul(kept, d_rest), kept) - rest * d_floor_squared / (2 * floor**3)
        d_move += nx.matmul(slopes * nx.matmul(d_half, rest), kept)
    return _from_decomposition(stacked, ridge, sizes, directions), (d_sketch, d_dropped, d_move)
