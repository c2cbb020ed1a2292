"""Tests a loss against its own tangents, and estimates the rounding error in its value.

A convex loss lies above every tangent. A point below one proves that the loss is not convex or that its gradient
is wrong. Finding none proves nothing, but a wrong gradient seldom hides from moves of every length.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree, Scalar
from o2bjax.certificates._monitor import Snapshot
from o2bjax.certificates._rounding import ROUNDINGS, with_inner_size
from o2bjax.domains import Domain

CLEAR_MARGIN = 8
"""Evidence refutes a premise only if it is this many times what rounding could explain."""

LOSSES_PER_GAP = 2
"""A gap is a difference of two values of the loss, and each has its own rounding error."""

_RANDOM_DIRECTIONS = 3  # Every reading of a certificate tests each direction at every length, so there are few.
_LENGTHS = 0.125 ** np.arange(10)  # Moves are these shares of the domain's diameter, to find concavity at any scale.
_UNBOUNDED_REACH = 1000  # On an unbounded domain, the longest move is this many times 1 + |x|.
_PATTERN_LENGTH = 4099  # A direction repeats after this many entries, which keeps the program's constants small.


class Findings(NamedTuple):
    """What the probes found.

    Attributes:
        refuted: Whether some point lies clearly below a tangent.
        loss_error: The rounding error of the loss or its tangent, at the answer or the query. It covers the rounding
            of the loss's own sums, and the departure from the tangent when the point moves by a few epsilons. If a
            point is below a tangent by more than rounding, it is at least the depth that would refute convexity.
    """

    refuted: Array
    loss_error: Array


def probe(run: Snapshot, domain: Domain, strong_convexity: Scalar) -> Findings:
    """Tests the tangents at the start, at the coming query and at the answer, where a run is apt to sit on a kink."""
    query, answer = nx.cast_like(run.method.query(run.state), run.origin), nx.cast_like(run.answer, run.origin)
    return probe_points(run.objective, (run.origin, query, answer), domain, strong_convexity)


def probe_points(objective: Any, points: tuple[PyTree, ...], domain: Domain, mu: Scalar, *held: PyTree) -> Findings:
    """`probe` at a start, a query and an answer, for anything that has an objective's `probe_losses` and `resolution`.

    Both methods get `held` as further arguments. Those are not perturbed, but their rounding error is counted.
    """
    fixed: Any = jax.lax.stop_gradient((*points, domain, mu, held))
    return jax.lax.stop_gradient(_probe(objective, *fixed))


def landmark(run: Snapshot) -> Array:
    """The loss at a point that depends on the start alone. If that changes during a run, so has the objective."""
    point = run.method.feasible_set.project(nx.add_scaled(run.origin, 1, _direction(run.origin, jnp.zeros((), int))))
    return jax.lax.stop_gradient(nx.norm(run.objective.probe_losses(point)))


def _direction(like: PyTree, number: Array) -> PyTree:
    """One of a few fixed directions with normal entries."""
    generator = np.random.default_rng(0)

    def entries(leaf: Array) -> Array:
        patterns = generator.normal(size=(_RANDOM_DIRECTIONS, min(leaf.size, _PATTERN_LENGTH)))
        return jnp.resize(jnp.asarray(patterns, leaf.dtype)[number % _RANDOM_DIRECTIONS], leaf.shape)

    return jax.tree.map(entries, like)


def _probe(
    objective: Any, origin: PyTree, query: PyTree, answer: PyTree, domain: Domain, mu: Scalar, held: tuple[PyTree, ...]
) -> Findings:
    eps, travelled = objective.resolution(origin, *held), nx.subtract(answer, origin)
    # Each move is a direction's number and a signed length. The last number stands for the direction from the start to
    # the answer, and a length of 0 for a perturbation of each coordinate by a few machine epsilons.
    lengths = np.concatenate([[0], _LENGTHS, -_LENGTHS]).astype(nx.wide_dtype(origin))
    moves = tuple(grid.ravel() for grid in np.meshgrid(np.arange(_RANDOM_DIRECTIONS + 1), lengths))

    def mean_and_size(arguments: tuple[PyTree, ...]) -> tuple[Array, Array]:
        losses = objective.probe_losses(*arguments)
        return losses.mean(), jnp.abs(losses).mean()

    measure = jax.jit(lambda x: with_inner_size(mean_and_size, (x, *held)))

    def around(x: PyTree) -> tuple[Array, Array, Array, Array]:
        """The greatest depth beyond rounding, two estimates of `loss_error`, and the size of the loss at `x`."""
        (value, size), (grad, *_), inner_size = measure(x)
        reach = domain.diameter(x) if domain.bounded else _UNBOUNDED_REACH * (1 + nx.norm(x))

        def depth(move: tuple[Array, Array]) -> tuple[Array, Array, Array]:
            """How far the loss is below the tangent after a move, and the sizes of the terms there and in the loss."""
            number, length = move
            random = _direction(x, number)
            direction = nx.select(number == _RANDOM_DIRECTIONS, travelled, random)
            moved = domain.project(nx.add_scaled(x, nx.divide(length * reach, nx.norm(direction)), direction))
            nudged = nx.add_scaled(x, ROUNDINGS * eps, jax.tree.map(lambda a, b: a * jnp.sign(b), x, random))
            # The last number would repeat the first one's perturbation, so it goes the opposite way.
            nudged = nx.select(number == _RANDOM_DIRECTIONS, nx.add_scaled(x, -1, nx.subtract(nudged, x)), nudged)
            z = nx.select(length == 0, nudged, moved)
            (there, size_there), _, inner_size_there = measure(z)
            offset = nx.subtract(z, x)
            bend = mu * nx.dot(offset, offset) / 2
            terms = (
                size + size_there + bend + nx.dot(nx.absolute(grad), nx.add_scaled(nx.absolute(x), 1, nx.absolute(z)))
            )
            return value + nx.dot(grad, offset) + bend - there, terms, inner_size + inner_size_there

        depths, terms, inner_sizes = jax.lax.map(depth, moves)
        # A loss may be undefined just outside its domain, where a perturbed point can land.
        loss_error = jnp.max(jnp.abs(depths), where=(moves[1] == 0) & jnp.isfinite(depths), initial=0)
        rounding = eps * (ROUNDINGS * terms + inner_sizes) + loss_error
        unexplained = depths - CLEAR_MARGIN * rounding
        inconclusive = CLEAR_MARGIN * jnp.max(rounding, where=jnp.isfinite(depths) & (depths > rounding), initial=0)
        loss_error = jnp.maximum(loss_error, eps * inner_size)
        if domain.bounded:
            # Without strong convexity a tangent is extrapolated across the domain, and so is the error of its slope.
            # Each length of a move gives a bound on that error, and the least of those bounds is taken.
            across = (inner_sizes.reshape(len(lengths), -1)[1:] / np.abs(lengths[1:, None])).reshape(
                2, len(_LENGTHS), -1
            )
            loss_error = jnp.maximum(loss_error, jnp.where(mu > 0, 0, eps * across.min(axis=1).max()))
        return jnp.max(unexplained, where=jnp.isfinite(unexplained), initial=0), loss_error, inconclusive, size

    points = jax.tree.map(lambda *each: jnp.stack(each), origin, query, answer)
    unexplained, loss_errors, inconclusive, sizes = jax.lax.map(around, points)
    # A loss that has fallen to almost 0 may still be a difference of numbers as large as it was at the start.
    refuted = unexplained.max() > CLEAR_MARGIN * eps * sizes[0] + jnp.finfo(sizes.dtype).tiny / eps
    return Findings(refuted, jnp.maximum(loss_errors[1:].max(), inconclusive.max()))
