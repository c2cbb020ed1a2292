"""Prodigy: Adam's direction with a step size that it finds for itself."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree, Scalar, static
from o2bjax.learners._base import Learner

_LARGE_STEP_SIZE = 0.01  # Few networks tolerate a larger step size, so growth slows down as it is approached.


class ProdigyState(NamedTuple):
    step: Array
    start: PyTree
    offset: PyTree
    """The iterate less the start. The tiny first steps would be lost to rounding if they were added to the start."""
    squares: PyTree
    """v, the moving average of the squared gradients."""
    gradient_sum: PyTree
    """s, the discounted sum of the gradients."""
    progress: Array
    """r, the numerator of the distance estimate."""
    step_size: Array
    """d, the estimate of the distance to a minimum."""


class Prodigy(Learner):
    """Adam without momentum, whose step size grows to a lower bound on the distance to a minimum.

    This is Prodigy (Mishchenko and Defazio 2023) with a limit on the growth of the step size d. Unchecked, d leaps
    to its final value within twenty steps, which can stall a transformer for good. No regret bound is known.
    In round t, with the rate `γ = d √(1 − b2^t)`:

        v ← b2 v + (1 − b2) (d g)²
        s ← √b2 s + γ d g
        r ← √b2 r + γ d ⟨g, x0 − x⟩
        x ← x − γ (d g/(√v + d eps) + weight_decay x)
        d ← max(d, scale r/|s|₁), within the limits that `growth` and `max_step_size` set

    Attributes:
        scale: Multiplies the estimate of d. The paper has 1.
        initial_step_size: The first d. It never falls, so start well below a good learning rate.
        max_step_size: A cap on d. The default keeps a loss with no minimum from overflowing float32.
        growth: In one update d grows by at most this share, or by `(0.01/d)^⅓` times as much while it is below 0.01.
            That serves as a warm-up of fifty to a hundred steps. The paper has infinity.
        b2: The decay of the squared gradients.
        eps: Added to their root.
        weight_decay: Decoupled weight decay, which d multiplies.
        mask: Which leaves decay: booleans shaped like the point, or a function that makes them.
    """

    scale: Scalar = 2.0
    initial_step_size: Scalar = 1e-6
    max_step_size: Scalar = 1e6
    growth: Scalar = 0.03
    b2: Scalar = 0.999
    eps: Scalar = 1e-8
    weight_decay: Scalar = 0.0
    mask: PyTree = static(default=None)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("scale", "initial_step_size", "eps")
        self._require("max_step_size", lambda size: size > 0, "positive")
        self._require("growth", lambda share: share >= 0, "at least 0")
        self._require("b2", lambda b2: (b2 >= 0) & (b2 < 1), "at least 0 and below 1 (bfloat16 rounds 0.999 to 1)")
        self._require_non_negative("weight_decay")

    def init(self, x0: PyTree) -> ProdigyState:
        dtype = nx.wide_dtype(x0)
        offset, squares, gradient_sum = (nx.zeros_like(x0) for _ in range(3))
        progress = jnp.zeros((), dtype)
        step_size = jnp.minimum(self.initial_step_size, self.max_step_size).astype(dtype)
        return ProdigyState(nx.zero_count(), nx.widen(x0), offset, squares, gradient_sum, progress, step_size)

    def iterate(self, state: ProdigyState) -> PyTree:
        return nx.add_scaled(state.start, 1, state.offset)

    @property
    def hides_non_finite(self) -> bool:
        return False

    def update(self, state: ProdigyState, grad: PyTree, weight: Scalar = 1.0) -> ProdigyState:
        step, x, size = state.step + 1, self.iterate(state), state.step_size
        rate = size * jnp.sqrt(1 - self.b2 ** step.astype(size.dtype))
        # The product is scaled afterwards, because scaling the gradient first would make XLA store it.
        loss = nx.scale(weight * size, nx.dot(grad, state.offset))
        grad = nx.cast_like(nx.scale(weight * size, grad), x)
        squares = jax.tree.map(lambda old, g: self.b2 * old + (1 - self.b2) * g * g, state.squares, grad)
        direction = jax.tree.map(lambda g, square: g / (nx.sqrt(square) + size * self.eps), grad, squares)
        decay = optax.add_decayed_weights(self.weight_decay, self.mask)
        direction, _ = decay.update(direction, decay.init(x), x)

        discount = self.b2**0.5
        gradient_sum = nx.add_scaled(nx.scale(discount, state.gradient_sum), rate, grad)
        progress = discount * state.progress - rate * loss
        distance = nx.divide(progress, nx.sum_all(jax.tree.map(jnp.abs, gradient_sum)))
        offset = nx.add_scaled(state.offset, -rate, direction)
        is_limited = self.growth < jnp.inf  # A product with an infinite factor would make derivatives NaN.
        growth = jnp.where(is_limited, self.growth, 0) * jnp.maximum(_LARGE_STEP_SIZE / size, 1) ** (1 / 3)
        largest = jnp.minimum(jnp.where(is_limited, size * (1 + growth), jnp.inf), self.max_step_size)
        size = jnp.clip(self.scale * distance, size, largest)
        return nx.cast_like(ProdigyState(step, state.start, offset, squares, gradient_sum, progress, size), state)
