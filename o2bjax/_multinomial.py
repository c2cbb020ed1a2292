"""Softmax cross-entropy, the one loss that couples a row's scores."""

import jax
import jax.numpy as jnp
import scipy.special

from o2bjax.losses import Loss, Values


class Multinomial(Loss):
    """Takes scores and one-hot labels with the classes on the last axis. Values keep that axis, with length 1."""

    def value(self, score: Values, label: Values) -> Values:
        log_softmax = jax.nn.log_softmax if isinstance(score, jax.Array) else scipy.special.log_softmax
        return -(label * log_softmax(score, axis=-1)).sum(axis=-1, keepdims=True)

    def derivative(self, score: Values, label: Values) -> Values:
        softmax = jax.nn.softmax if isinstance(score, jax.Array) else scipy.special.softmax
        return softmax(score, axis=-1) - label

    def conjugate(self, slope: Values, label: Values) -> Values:
        """The negative entropy of `slope + label`, which the caller keeps summing to 1."""
        return -scipy.special.entr(slope + label).sum(axis=-1, keepdims=True)

    def slope_range(self, label: Values) -> tuple[Values, Values]:
        return -label, 1 - label

    def damped_derivative(self, score: Values, label: Values, previous: Values, damping: Values) -> Values:
        """Goes part of the way from `previous` to the derivative, assuming the largest curvature on that way."""
        change = self.derivative(score, label) - previous
        before = previous + label
        p = jnp.clip(0.5, before + jnp.minimum(change, 0), before + jnp.maximum(change, 0))
        curvature = 2 * (p * (1 - p)).max(axis=-1, keepdims=True)
        # A probability cannot fall below 0, so it understates a score that is far too low. Its logarithm does not.
        shortfall = jnp.log(jnp.maximum(p, 1e-30)) - jax.nn.log_softmax(score)
        pull = (jnp.maximum(-change, 0) * shortfall).sum(axis=-1, keepdims=True)
        haste = jnp.maximum(curvature * pull / ((change**2).sum(axis=-1, keepdims=True) + 1e-30), 1)
        return previous + change * jnp.minimum(haste / (1 + damping * curvature), 1)
