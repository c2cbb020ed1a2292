"""Softmax cross-entropy, the one loss that couples a row's scores."""

import jax
import jax.numpy as jnp
import scipy.special

from o2bjax._settings import PyTree
from o2bjax.losses import Loss, Values

_TINY = 1e-30  # This keeps a logarithm and a quotient finite when a probability, or its change, is 0.


class Multinomial(Loss):
    """Takes scores and one-hot labels with the classes on the last axis. Values keep that axis, with length 1."""

    is_coupled = is_smooth = True

    def __call__(self, x: PyTree, example: tuple[PyTree, Values]) -> jax.Array:
        return self.value(example[0] @ x, example[1])[0]

    def value(self, score: Values, label: Values) -> Values:
        log_softmax = jax.nn.log_softmax if isinstance(score, jax.Array) else scipy.special.log_softmax
        return -(label * log_softmax(score, axis=-1)).sum(axis=-1, keepdims=True)

    def derivative(self, score: Values, label: Values) -> Values:
        softmax = jax.nn.softmax if isinstance(score, jax.Array) else scipy.special.softmax
        return softmax(score, axis=-1) - label

    def curvature(self, score: Values, label: Values, slope: Values) -> Values:
        """The diagonal of the Hessian."""
        return (slope + label) * (1 - slope - label)

    def conjugate(self, slope: Values, label: Values) -> Values:
        """The negative entropy of `slope + label`, which the caller keeps summing to 1."""
        return -scipy.special.entr(slope + label).sum(axis=-1, keepdims=True)

    def slope_range(self, label: Values) -> tuple[Values, Values]:
        return -label, 1 - label

    def damped_derivative(self, score: Values, label: Values, previous: Values, damping: Values) -> Values:
        """Goes part of the way from `previous` to the derivative: the share `1/(1 + damping × curvature)`, or more.

        The curvature is a bound for the whole way, which makes that share safe.
        """
        change = self.derivative(score, label) - previous
        before = previous + label
        # On the way, each class bends the loss most at the probability that is nearest to ½.
        p = jnp.clip(0.5, before + jnp.minimum(change, 0), before + jnp.maximum(change, 0))
        curvature = 2 * (p * (1 - p)).max(axis=-1, keepdims=True)
        # A probability cannot fall below 0, so its change understates a score that is far too low. Its logarithm does
        # not, and so the share is raised by what the logarithms of the falling probabilities show.
        log_fall = jnp.log(jnp.maximum(p, _TINY)) - jax.nn.log_softmax(score)
        weighted_fall = (jnp.maximum(-change, 0) * log_fall).sum(axis=-1, keepdims=True)
        boost = jnp.maximum(curvature * weighted_fall / ((change**2).sum(axis=-1, keepdims=True) + _TINY), 1)
        return previous + change * jnp.minimum(boost / (1 + damping * curvature), 1)
