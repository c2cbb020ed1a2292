"""Stochastic variance-reduced gradients (Johnson and Zhang 2013), for any loss on a finite table."""

from typing import NamedTuple

import jax

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree
from o2bjax.engine._objective import SampledObjective
from o2bjax.engine.data import Rows, Source


class Anchor(NamedTuple):
    """SVRG's snapshot: a recent query point and the full gradient there. Checkpoints store these field names."""

    point: PyTree
    grad: PyTree

    @classmethod
    def unset(cls, query: PyTree) -> "Anchor":
        """A stand-in with the right shapes. The loop sets the anchor before the first step."""
        return cls(query, nx.zeros_like(query))

    @classmethod
    def at(cls, query: PyTree, objective: SampledObjective) -> "Anchor":
        return cls(query, nx.cast_like(objective.gradient(query), nx.zeros_like(query)))

    def corrected(self, grad: PyTree, objective: SampledObjective, batch: PyTree) -> PyTree:
        """`grad − batch gradient at the anchor + full gradient there`. It is unbiased, and less noisy nearby."""
        there = jax.grad(objective.mean_loss)(self.point, batch)
        return nx.add_scaled(self.grad, 1, nx.subtract(nx.widen(grad), there))


def steps_between_anchors(source: Source) -> int:
    """The steps of one epoch."""
    if not isinstance(source, Rows):
        raise ValueError(
            "variance_reduction makes a pass over the data in each epoch, so data must be arrays in memory. "
            "solve takes memory-mapped arrays too."
        )
    return -(-source.count // source.batch_size)
