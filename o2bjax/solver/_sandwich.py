"""The sandwich estimate `H⁻¹ B H⁻¹` of a minimiser's covariance (Huber 1967; White 1980; Liang and Zeger 1986).

B is the covariance of the mean gradient, and H is the Hessian of the expected loss. Automatic differentiation misses
the curvature that kinks give the expected loss, so with kinks H comes from finite differences (Powell 1991).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from o2bjax import _numerics as nx
from o2bjax.solver.problem import FlatLoss, Problem, Table, in_batches, noise
from o2bjax.tracing import jit_by_code

_JITTER = 1e-13  # The point is moved by this share, since automatic differentiation may give NaN exactly on a kink.
_SAMPLE_ROWS = 4096  # This many rows give the scale of the losses.
_SINGULAR = 1e-13  # An eigenvalue below this share of the largest is the rounding of a sum over the rows.
_FLAT = 1e-8  # In whitened coordinates, a curvature below this share of the largest counts as 0.
# A coordinate is not identified if its squared components along flat directions sum to more than this.
_INVOLVED = 1e-8
_BANDWIDTH = 1.8  # A difference spans this times n^(1/6) standard errors each way, as in Hall and Sheather (1988).
_MOST_ADJUSTMENTS, _MISFIT = 40, 1.2  # The bandwidths are adjusted this often, or until they are within this factor.
_MOST_GROWTH = 100  # One adjustment changes a bandwidth by at most this factor.
_ROTATIONS = 4  # The differences are taken along this many sets of axes, which averages out their noise.
_SMOOTH = 0.9  # A loss is smooth if its second derivative explains this share of each difference.
_FEW = 4  # With kinks, the error of a coordinate whose effective sample size is below this is underestimated.
_NODES = 4  # Gauss-Legendre quadrature with this many nodes integrates the second derivative along a difference.


class Sandwich(NamedTuple):
    """The estimate, on flat vectors.

    Attributes:
        is_identified: Whether the loss determines each coordinate. The covariance of the others means nothing.
        is_rare: Whether too few rows determine it for differences to show its curvature.
        step: Newton's step from the point toward the minimiser.
        is_finite: Whether the losses and their gradients were finite.
    """

    covariance: Array
    is_identified: Array
    is_rare: Array
    step: Array
    is_finite: Array


def sandwich(problem: Problem, table: Table, x: Array, clusters: Any, cluster_count: int) -> Sandwich:
    """`clusters` gives each row a number below `cluster_count`, or is None."""
    return jit_by_code(_sandwich, (4,), is_large=True)(problem, table, x, clusters, cluster_count)  # type: ignore[no-any-return]


def _sandwich(problem: Problem, table: Table, x: Array, clusters: Any, cluster_count: int) -> Sandwich:
    loss, table = problem.loss, table.normalised()
    x += noise(x.shape, 0) * (_JITTER * jnp.abs(x) + _JITTER**2)
    sample, rows = table.sample(_SAMPLE_ROWS), 1 / jnp.square(table.weights).sum()
    losses = loss.each(x, sample.arrays, sample.count)
    scale = sample.weights @ jnp.abs(losses - sample.weights @ losses)
    scale = jnp.where(scale > 0, scale, sample.weights @ jnp.abs(losses) + ~losses.any()) / rows

    def gradient(x: Array) -> Array:
        return table.tangents(loss, x[None, None]).slopes[0, 0]

    def of_scores(function: Callable[[Array, Any, Any], Any], shared: Any = None) -> Any:
        """Adds up a function of the rows' weighted gradients, their clusters and `shared`."""

        def of_chunk(chunk: Table, loss: FlatLoss, x: Array, shared: Any) -> Any:
            arrays, numbers = chunk.arrays
            gradients = jax.vmap(jax.grad(loss), (None, 0))(x, arrays)
            return function(
                jnp.where(chunk.weights[:, None] > 0, chunk.weights[:, None] * gradients, 0), numbers, shared
            )

        return table.replace(arrays=(table.arrays, clusters)).summed(of_chunk, (loss, x, shared), 1, 8 * len(x))

    slope, along = jax.linearize(gradient, x)
    hessian, spread = in_batches(along, jnp.eye(len(x))), of_scores(lambda scores, *_: scores.T @ scores)
    # Whitening by this matrix puts each coordinate roughly in units of its standard error.
    sizes = jnp.sqrt(jnp.abs(jnp.diagonal(both := spread + scale * hessian)))
    sizes = jnp.where(sizes > 0, sizes, 1)
    values, vectors = jnp.linalg.eigh(both / jnp.outer(sizes, sizes))
    is_kept = values > _SINGULAR * values[-1]
    axes = (vectors * (is_kept / jnp.sqrt(jnp.where(is_kept, values, 1)))) @ vectors.T / sizes

    second, fourth = of_scores(lambda scores, _, axes: [((scores @ axes.T) ** k).sum(axis=0) for k in (2, 4)], axes)
    # The effective sample size along each axis. A rare category has few rows, however long the table is.
    counts = nx.divide(second**2, fourth)
    bandwidths = jnp.minimum(_BANDWIDTH * counts ** (1 / 6), jnp.sqrt(counts) / 2)
    wanted = jnp.where(second > _FLAT, bandwidths * jnp.sqrt(second), 0)
    curvature, has_kinks = _curvature(gradient, x, axes, axes @ hessian @ axes.T, wanted, scale)

    values, turned = jnp.linalg.eigh(curvature)
    is_curved = values > _FLAT * values[-1]
    inverse = axes.T @ (turned * nx.divide(is_curved, values)) @ turned.T @ axes
    flat = (
        sizes[:, None]
        * (axes.T @ turned)
        * (~is_curved & (jnp.square(is_kept * (turned.T @ vectors)).sum(axis=1) > 0.5))
    )
    involved = jnp.square(nx.divide(flat, jnp.linalg.norm(flat, axis=0))).sum(axis=1) + jnp.square(vectors) @ ~is_kept

    if clusters is None:
        covariance = of_scores(lambda scores, _, inverse: (moves := scores @ inverse).T @ moves, inverse)
    else:
        moves = of_scores(lambda scores, numbers, _: jax.ops.segment_sum(scores, numbers, cluster_count)) @ inverse
        used = table.weights > 0
        groups, rows = jnp.count_nonzero(jax.ops.segment_sum(1 * used, clusters, cluster_count)), used.sum()
        covariance = moves.T @ moves * (groups / (groups - 1) * (rows - 1) / (rows - is_curved.sum()))
    is_rare = has_kinks & (counts < _FEW) & (wanted > 0)
    return Sandwich(covariance, ~(involved > _INVOLVED), is_rare, -inverse @ slope, nx.all_finite((losses, spread)))


def _curvature(
    gradient: Callable[[Array], Array], x: Array, axes: Array, hessian: Array, wanted: Array, scale: Array
) -> tuple[Array, Array]:
    """The Hessian of the expected loss along the rows of `axes`, and whether kinks make that differ from `hessian`.

    The width of each central difference is tuned until the gradient along its axis changes by `wanted`.
    """

    def turns(moves: Array) -> Array:
        return in_batches(lambda move: (gradient(x + move) - gradient(x - move)) / 2, moves) @ axes.T  # type: ignore[no-any-return]

    def adjusted(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        lengths, _, _, low, high, number = carry
        found = jnp.diagonal(turns(lengths[:, None] * axes))
        is_short = found < wanted
        low, high = jnp.where(is_short, lengths, low), jnp.where(is_short, high, lengths)
        guess = lengths * jnp.clip(jnp.nan_to_num(wanted / jnp.maximum(found, 0)), 1 / _MOST_GROWTH, _MOST_GROWTH)
        guess = jnp.where((guess > low) & (guess < high), guess, jnp.sqrt(low * high))
        is_done = (wanted == 0) | (jnp.abs(jnp.log(found / wanted)) < np.log(_MISFIT)) | (high < _MISFIT * low)
        return jnp.where(is_done, lengths, guess), found, is_done.all(), low, high, number + 1

    first = jnp.where(wanted > 0, wanted, _FLAT) * scale
    start = first, 0 * first, False, 0 * first, np.inf + first, 0
    lengths, found, *_ = jax.lax.while_loop(lambda carry: ~carry[2] & (carry[-1] < _MOST_ADJUSTMENTS), adjusted, start)
    moves = lengths[:, None] * axes

    nodes, weights = np.polynomial.legendre.leggauss(_NODES)

    def smooth_turn(move: Array) -> Array:
        return jax.lax.map(lambda node: jax.jvp(gradient, (x + node * move,), (move,))[1] @ move, nodes) @ weights / 2

    def by_differences() -> Array:
        def along_rotated(seed: Array) -> Array:
            rotation = jnp.linalg.qr(noise(hessian.shape, seed))[0]
            return rotation.T @ turns(rotation @ moves) / lengths[:, None]

        estimate = jax.lax.map(along_rotated, jnp.arange(_ROTATIONS)).mean(axis=0)
        # A short difference is the noisier of the two that estimate an entry.
        weighted = lengths[:, None] * estimate
        values, vectors = jnp.linalg.eigh((weighted + weighted.T) / (lengths[:, None] + lengths))
        # Noise can make an eigenvalue negative. The differences along the axes cannot be, so they stand in for it.
        values = jnp.where(values > _FLAT * values[-1], values, (found / lengths) @ jnp.square(vectors))
        return (vectors * values) @ vectors.T  # type: ignore[no-any-return]

    has_kinks = (in_batches(smooth_turn, moves) < _SMOOTH * found * lengths) & (wanted > 0)
    return jax.lax.cond(has_kinks.any(), by_differences, lambda: hessian), has_kinks.any()
