"""Measures the shape of the objective on a sample of rows, from gradients alone.

The first guess is the spread of the gradients, which undoes the scales and correlations of the columns. Differences of
the mean gradient then correct it. They are taken over a wide span, so that they see kinks as well as curvature.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from o2bjax._settings import PyTree
from o2bjax.solver.problem._space import FlatLoss, Space, Vector
from o2bjax.tracing import jit_by_code

_NEGLIGIBLE = 64  # A direction whose gradients spread by fewer machine epsilons than this has only rounding in it.
_UNRESOLVED = 1e-11  # So has one whose spread is below this share, which the factorisation itself may have left.
_EQUAL = 1e-7  # Losses that differ by less than this share may differ only by rounding.
_UNSEEN = 1e-7  # A difference of gradients that is this much smaller than expected may be rounding.
_FEW_ROWS = 8  # Fewer gradients than this say nothing about a coordinate's scale.
_RISE = 0.02  # The differences span a move that raises the loss by about this share of its scale.
_LEAST_CURVATURE = 0.02  # This share of the gradients' spread is added, since a sample may miss the kinks.
_LARGEST_CORRECTION = 100  # A round that finds more than this factor spanned too much to be believed.
_SETTLED = 4  # A round that changes no curvature by more than this factor is the last.
_MOST_ROUNDS = 4  # A round costs 2d gradients of the sample. A metric that starts from an earlier one gets half.
_MOST_OVERSHOOTS = 12  # Up to this many further rounds shrink a direction that keeps spanning too much.
_OUT_OF_DATE = 10  # Once the loss has shrunk by this factor, an earlier metric misleads.
_SCORES_AT_ONCE = 1 << 19  # The rows times the points that are evaluated together, which bounds the memory.


class Metric(NamedTuple):
    """The shape of the objective near a point.

    Attributes:
        root: A matrix R such that `R Rᵀ` estimates the inverse Hessian, or just the diagonal of one.
        scale: The size of the differences between the rows' losses.
    """

    root: np.ndarray
    scale: float

    def coordinate_steps(self) -> Vector:
        """The inverse of the curvature along each coordinate."""
        return self.root**2 if self.root.ndim == 1 else 1 / np.square(np.linalg.inv(self.root)).sum(axis=0)


class _RowGradients(NamedTuple):
    """The losses and the gradients of some rows at one point."""

    losses: Vector
    gradients: np.ndarray

    @classmethod
    def at(cls, loss: FlatLoss, x: Vector, rows: PyTree) -> "_RowGradients":
        losses, gradients = map(np.asarray, _each_row(loss, x, rows))
        is_finite = np.isfinite(losses + gradients.sum(axis=1))
        return cls(losses, gradients) if is_finite.all() else cls(losses[is_finite], gradients[is_finite])

    @property
    def scale(self) -> float:
        """The mean deviation of the losses, which ignores a constant. If they are all equal, it is their size."""
        size = float(np.abs(self.losses).sum()) / max(len(self.losses), 1)
        deviation = float(np.abs(self.losses - np.median(self.losses)).mean()) if size else 0.0
        return (deviation if deviation > _EQUAL * size else size) or 1.0

    def sizes(self, at_least: Vector | float = 0.0) -> Vector:
        """The root mean square of each coordinate's gradient, with a stand-in where there is none."""
        sizes = np.sqrt(np.einsum("ij,ij->j", self.gradients, self.gradients) / max(len(self.gradients), 1))
        if np.isinf(sizes).any():  # Far up an exponential loss the squares overflow. The slower `hypot` forms none.
            sizes = np.hypot.reduce(self.gradients / np.sqrt(len(self.gradients)), initial=0)
        sizes = np.maximum(sizes, at_least)
        if len(self.gradients) < _FEW_ROWS:
            return np.full_like(sizes, sizes.max() or 1)
        return np.where(sizes > 0, sizes, sizes.max() or 1)


def diagonal_metric(loss: FlatLoss, x: Vector, rows: PyTree, least_spread: Vector | float) -> Metric:
    """A metric for many dimensions. `least_spread` stands in for the gradients of columns that the rows miss."""
    found = _RowGradients.at(loss, x, rows)
    return Metric(np.sqrt(found.scale) / found.sizes(least_spread), found.scale)


def full_metric(
    loss: FlatLoss,
    space: Space,
    x: Vector,
    rows: PyTree,
    least_spread: Vector | float,
    earlier: Metric | None,
    epsilon: float,
) -> Metric:
    """Like `diagonal_metric`, but a matrix. It starts from an `earlier` one, unless the loss has shrunk a lot."""
    found = _RowGradients.at(loss, x, rows)
    scale, sizes = found.scale, found.sizes(least_spread)
    mean = found.gradients.sum(axis=0) / max(len(found.gradients), 1)
    spreads, axes = np.zeros(len(x)), np.eye(len(x))
    if len(found.gradients) >= _FEW_ROWS:
        # A covariance matrix would square the condition number, and lose the direction between a time and its square.
        factor = np.linalg.qr((found.gradients - mean) / (sizes * np.sqrt(len(found.gradients))), mode="r")
        missed = np.sqrt(np.maximum((least_spread / sizes) ** 2 - np.square(factor).sum(axis=0), 0))
        axes, spreads, _ = np.linalg.svd(np.vstack([factor, np.diag(missed)]).T, full_matrices=False)
    variances = np.where(spreads > max(_NEGLIGIBLE * epsilon, _UNRESOLVED), spreads**2, 0)
    floor_root = sizes[:, None] * axes * np.sqrt(_LEAST_CURVATURE * variances / scale)
    if earlier is None or earlier.scale > _OUT_OF_DATE * scale:
        root, rounds = axes * np.sqrt(scale / np.where(variances > 0, variances, 1)) / sizes[:, None], _MOST_ROUNDS
    else:
        root, rounds = earlier.root, _MOST_ROUNDS // 2
    # Where the loss is flat, the penalty and the domain still limit how far it makes sense to move.
    confinement = np.sqrt(_LEAST_CURVATURE * (space.l1**2 / scale + scale / space.widths**2))
    span = np.sqrt(2 * _RISE * scale)
    # Each round measures the Hessian in the coordinates of `root`, where it would be the identity if that were right.
    for done in range(1, rounds + _MOST_OVERSHOOTS + 1):
        ends = x + span * np.concatenate([root.T, -root.T])
        turns = (np.asarray(_mean_gradients(loss, ends, rows)) - mean + space.l2 * (ends - x)) @ root / span
        # Outside its domain a loss such as `x log x` is NaN, which says nothing of its curvature inside.
        is_blind = ~np.isfinite(turns).all(axis=1)
        if is_blind.any():
            is_blind &= (space.project(ends) != ends).any(axis=1)
        turns[is_blind] = np.concatenate([np.eye(len(x)), -np.eye(len(x))])[is_blind]
        floor = np.concatenate([root.T @ floor_root, root.T * confinement], axis=1)
        curvatures, axes = np.linalg.eigh(_symmetric(turns[: len(x)], -turns[len(x) :]))
        # Where the sample shows no curvature at all, the guess stands.
        is_unseen = np.abs(curvatures) < _UNSEEN
        curvatures = np.where(is_unseen, np.maximum(1 - np.square(axes.T @ floor).sum(axis=1), 0), np.abs(curvatures))
        curvatures, axes = np.linalg.eigh((axes * curvatures) @ axes.T + floor @ floor.T)
        root = root @ axes / np.sqrt(np.maximum(curvatures, 1 / _LARGEST_CORRECTION))
        has_overshot = curvatures.max() >= _LARGEST_CORRECTION
        if np.abs(np.log(curvatures)).max() < np.log(_SETTLED) or (done >= rounds and not has_overshot):
            break
    return Metric(root, scale)


def _symmetric(forward: np.ndarray, backward: np.ndarray) -> np.ndarray:
    """The Hessian from its rows as measured on two sides, either of which may have overshot or not be finite."""
    is_sound = [
        (np.abs(side.diagonal()) < _LARGEST_CORRECTION) & np.isfinite(side).all(axis=1) for side in (forward, backward)
    ]
    count = np.sum(is_sound, axis=0)
    rows = sum(np.where(sound[:, None], side, 0) for sound, side in zip(is_sound, (forward, backward), strict=True))
    rows = np.where(np.outer(count, count) > 0, rows / np.maximum(count, 1)[:, None], 0)
    rows = np.clip(rows, -_LARGEST_CORRECTION, _LARGEST_CORRECTION)
    return (rows + rows.T) / 2 + np.diag(np.where(count > 0, 0, _LARGEST_CORRECTION))


def _count(rows: PyTree) -> int:
    return max((len(leaf) for leaf in jax.tree.leaves(rows)), default=1)


@jit_by_code
def each_loss(loss: FlatLoss, x: Array, rows: PyTree) -> Array:
    return jax.vmap(loss, (None, 0), axis_size=_count(rows))(x, rows)


@jit_by_code
def _each_row(loss: FlatLoss, x: Array, rows: PyTree) -> tuple[Array, Array]:
    return jax.vmap(jax.value_and_grad(loss), (None, 0), axis_size=_count(rows))(x, rows)


@jit_by_code
def _mean_gradients(loss: FlatLoss, points: Array, rows: PyTree) -> Array:
    together = min(max(_SCORES_AT_ONCE // _count(rows), 1), len(points))
    padded = jnp.pad(points, [(0, -len(points) % together), (0, 0)], mode="edge")
    return jax.lax.map(jax.grad(lambda x: each_loss(loss, x, rows).mean()), padded, batch_size=together)[: len(points)]
