"""The learner inside `schedule_free_prodigy`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree, Scalar, static
from o2bjax.learners import Learner

_FIRST_STEP_SIZE = 1e-6


class ProdigyState(NamedTuple):
    step: Array
    start: PyTree
    offset: PyTree
    squares: PyTree
    gradient_sum: PyTree
    progress: Array
    """The discounted, weighted sum of `⟨grad, start − iterate⟩`."""
    step_size: Array


class Prodigy(Learner):
    """Adam without momentum, whose step size grows to a lower bound on the distance to a minimum.

    This is Prodigy (Mishchenko and Defazio 2023). `from_optax(optax.contrib.prodigy(...))` would hold an unused
    momentum, turn NaN on a first gradient of zero, and lose its tiny first steps to rounding at a large start.

    Attributes:
        b2: The decay of the squared gradients.
        eps: Added to their root.
        decay: A stateless transformation that adds weight decay to the direction.
    """

    b2: Scalar
    eps: Scalar
    decay: optax.GradientTransformation = static()

    def init(self, x0: PyTree) -> ProdigyState:
        dtype = nx.wide_dtype(x0)
        offset, squares, gradient_sum = (nx.zeros_like(x0) for _ in range(3))
        progress, step_size = jnp.zeros((), dtype), jnp.array(_FIRST_STEP_SIZE, dtype)
        return ProdigyState(nx.zero_count(), nx.widen(x0), offset, squares, gradient_sum, progress, step_size)

    def iterate(self, state: ProdigyState) -> PyTree:
        return nx.add_scaled(state.start, 1, state.offset)

    def update(self, state: ProdigyState, grad: PyTree, weight: Scalar = 1.0) -> ProdigyState:
        step, x, size = state.step + 1, self.iterate(state), state.step_size
        rate = size * jnp.sqrt(1 - self.b2 ** step.astype(size.dtype))
        grad = nx.cast_like(nx.scale(weight * size, grad), x)
        squares = jax.tree.map(lambda old, g: self.b2 * old + (1 - self.b2) * g * g, state.squares, grad)
        direction = jax.tree.map(lambda g, square: g / (nx.sqrt(square) + size * self.eps), grad, squares)
        direction, _ = self.decay.update(direction, self.decay.init(x), x)

        discount = self.b2**0.5
        gradient_sum = nx.add_scaled(nx.scale(discount, state.gradient_sum), rate, grad)
        progress = discount * state.progress - rate * nx.dot(grad, state.offset)
        distance = nx.divide(progress, nx.sum_all(jax.tree.map(jnp.abs, gradient_sum)))
        offset = nx.add_scaled(state.offset, -rate, direction)
        learned = ProdigyState(step, state.start, offset, squares, gradient_sum, progress, jnp.maximum(size, distance))
        return nx.cast_like(learned, state)
