"""Finds the exact zeros of a sparse answer. An average has none, since the iterates oscillate around 0."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree
from o2bjax.domains import Domain
from o2bjax.penalties._leaf import LeafPenalty
from o2bjax.penalties._penalty import Minorant, Penalty

# If a group's iterates keep one direction, its mean subgradient has the norm l1, up to rounding and the first few
# steps. The subgradient must fall short of that by this share before the group counts as oscillating around 0.
_LEAST_MARGIN = 1e-3


class ZeroEvidence(NamedTuple):
    """Running means for each coordinate, weighted by t² so that they forget the start. Checkpoints hold these names.

    Attributes:
        query: The mean of the query point.
        grad: The mean of the loss's gradient.
        variance: The variance of the query point.
        covariance: Its covariance with the gradient. Divided by the variance, this estimates the curvature.
        norm_slope: The mean slope of the penalty's norms, as the learner was given it.
        at_zero: The share of the rounds in which that slope was taken at 0.
    """

    query: PyTree
    grad: PyTree
    variance: PyTree
    covariance: PyTree
    norm_slope: PyTree
    at_zero: PyTree

    @classmethod
    def empty(cls, like: PyTree) -> "ZeroEvidence":
        return cls(*(nx.zeros_like(like) for _ in cls._fields))

    def add(self, step: Array, query: PyTree, grad: PyTree, plane: Minorant) -> "ZeroEvidence":
        """Welford's (1962) update, for the round that follows `step` others."""
        share = 3 / (step.astype(nx.wide_dtype(self.query)) + 3)
        query, grad = nx.cast_like((query, grad), (self.query, self.grad))
        moved, turned = nx.subtract((query, grad), (self.query, self.grad))
        spreads = (nx.scale(1 - share, jax.tree.map(jnp.multiply, moved, each)) for each in (moved, turned))
        at_zero = jax.tree.map(lambda leaf: (leaf == 0).astype(leaf.dtype), plane.point)
        latest = ZeroEvidence(query, grad, *spreads, plane.norm_slope, at_zero)  # type: ignore[call-arg]
        return nx.add_scaled(self, share, nx.subtract(latest, self))

    def applied_to(self, average: PyTree, penalty: Penalty, domain: Domain) -> PyTree:
        """`average` with 0 for each group that coordinate descent on the estimated objective would put there.

        A group is set to 0 if its iterates were 0 in most rounds, or if they oscillate around 0. They oscillate if
        the first-order gain from moving the group to 0 exceeds twice the second-order cost.
        """

        def zeroed(leaf: LeafPenalty, x: Array, *means: Array) -> Array:
            _, grad, variance, covariance, norm_slope, at_zero = means
            kink = leaf.l1 * leaf.norms(x)
            # The loss's slope and the penalty's each estimate the gain, and agree at a minimum. The smaller is used.
            gain = kink + jnp.minimum(-leaf.sums(norm_slope * x), leaf.sums((grad + leaf.l2 * x) * x))
            curvature = nx.divide(jnp.abs(leaf.sums(covariance)), leaf.sums(variance)) + leaf.l2
            oscillates = (gain > _LEAST_MARGIN * kink) & (gain > leaf.sums(curvature * x * x))
            is_mostly_zero = leaf.sums(at_zero - 0.5) > 0
            return jnp.where((leaf.l1 > 0) & (oscillates | is_mostly_zero), 0, x)

        sparse = penalty.map(zeroed, average, *self)
        return nx.cast_like(domain.project(sparse), average)
