"""The Polyak step size, which is set by the loss's value."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree, Scalar
from o2bjax.domains import Domain
from o2bjax.learners._base import Learner, StepSize, step_size_at


class PolyakState(NamedTuple):
    step: Array
    x: PyTree
    step_size: Array
    """The step size of the last update."""


class Polyak(Learner):
    """Polyak's (1969) step: `x ← Π(x − η g)` with `η = min((value − floor)₊/|g|², α max_step)`, for an unweighted g.

    It goes just so far that the loss's tangent reaches the floor. That needs no tuning if `floor` is the minimum of an
    exact objective, or if one point brings every example's loss down to it (Loizou et al. 2021). Otherwise the steps
    never shrink, and the average settles beside the minimiser; a `max_step` that decays cures that. It has no regret
    bound.

    Attributes:
        floor: The least value of the loss.
        max_step: A limit on the step size, or a schedule of limits.
        domain: The set to stay in; all of space by default.
    """

    floor: Scalar = 0.0
    max_step: StepSize = math.inf
    domain: Domain | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("floor", np.isfinite, "finite")
        if not callable(self.max_step):
            self._require("max_step", lambda limit: limit > 0, "positive")

    def init(self, x0: PyTree) -> PolyakState:
        x = self.feasible_set.project(nx.widen(x0))
        return PolyakState(nx.zero_count(), x, jnp.zeros((), nx.wide_dtype(x)))

    def iterate(self, state: PolyakState) -> PyTree:
        return state.x

    def update(
        self, state: PolyakState, grad: PyTree, weight: Scalar = 1.0, value: Scalar | None = None
    ) -> PolyakState:
        if value is None:
            raise TypeError(
                "Polyak needs the loss's value, as in tx.update(grads, state, params, value=loss). Of the combinators "
                "only Constrained passes it on, and a method of your own must take value= and pass it on."
            )
        length = nx.norm(grad)
        with nx.promoting():
            limit = jnp.where(weight > 0, weight * step_size_at(self.max_step, state.step), 0)
            step_size = jnp.minimum(nx.divide(nx.divide(jnp.maximum(value - self.floor, 0), length), length), limit)
            # At a zero gradient the step size takes its limit as g → 0, so that the step's derivative is right.
            step_size = jnp.where((length == 0) & (value > self.floor) & jnp.isfinite(limit), limit, step_size)
        step_size = step_size.astype(state.step_size.dtype)
        return PolyakState(
            state.step + 1, self.feasible_set.project(nx.add_scaled(state.x, -step_size, grad)), step_size
        )
