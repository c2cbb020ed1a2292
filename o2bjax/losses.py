"""Convex losses of a linear model's score, each with its derivative and its conjugate.

An instance is a loss for `minimize`: it takes `(x, (features, label))` and scores with `⟨x, features⟩`.
Classification losses read a label above 0 as +1 and any other as −1. The elementwise methods also take
NumPy arrays and then stay in NumPy, which is how certificates get float64.
"""

import abc
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree, Scalar, Settings

__all__ = ["EpsilonInsensitive", "Hinge", "Huber", "Logistic", "Loss", "Quantile", "Squared", "SquaredHinge"]

Values: TypeAlias = Any  # NumPy or JAX arrays


def _namespace(*values: Values) -> Any:
    return jnp if any(isinstance(value, jax.Array) for value in values) else np


def _sign(label: Values) -> Values:
    # 0 × label lets a NaN label through, and keeps the label's float type.
    with nx.promoting():
        return _namespace(label).where(label > 0, 1, -1).astype("float32") + 0 * label


class Loss(Settings, abc.ABC):
    """A convex function φ(score, label) of the score."""

    def __call__(self, x: PyTree, example: tuple[PyTree, Values]) -> jax.Array:
        """The loss of the linear model `x` on one `(features, label)` pair."""
        features, label = example
        with nx.promoting():  # Labels may be integers, or narrower than the point.
            return self.value(nx.dot(x, features), label)

    @abc.abstractmethod
    def value(self, score: Values, label: Values) -> Values:
        """φ, elementwise."""

    @abc.abstractmethod
    def derivative(self, score: Values, label: Values) -> Values:
        """A subgradient of φ in the score."""

    @abc.abstractmethod
    def conjugate(self, slope: Values, label: Values) -> Values:
        """`sup_score slope × score − φ(score)`, which is infinite outside `slope_range`."""

    @abc.abstractmethod
    def slope_range(self, label: Values) -> tuple[Values, Values]:
        """The least and the greatest derivative that φ has."""

    @abc.abstractmethod
    def damped_derivative(self, score: Values, label: Values, previous: Values, damping: Values) -> Values:
        """The slope q that φ has at `score − damping × (q − previous)`.

        This is the derivative of a smoothed φ. It equals `derivative` once `previous` does, and settles
        on a fractional slope where the score sits on a kink.
        """

    def _inside(self, slope: Values, label: Values, conjugate: Values) -> Values:
        lowest, highest = self.slope_range(label)
        return _namespace(conjugate).where((slope >= lowest) & (slope <= highest), conjugate, np.inf)


class _Piecewise(Loss):
    """`max q (score − target) − dead_zone |q| − softness q²/2` over the slopes q in `slope_range`."""

    _softness = 0.0

    @property
    def _dead_zone(self) -> Scalar:
        return 0.0

    def _target(self, label: Values) -> Values:
        return label

    def _beyond_dead_zone(self, residual: Values) -> Values:
        return residual

    def value(self, score: Values, label: Values) -> Values:
        slope = self.derivative(score, label)  # the maximiser, so differentiating this gives it back
        return slope * (self._beyond_dead_zone(score - self._target(label)) - self._softness * slope / 2)

    def derivative(self, score: Values, label: Values) -> Values:
        if self._softness:
            return self.damped_derivative(score, label, 0.0, 0.0)
        xp, (lowest, highest) = _namespace(score, label), self.slope_range(label)
        residual = self._beyond_dead_zone(score - self._target(label))
        return xp.where(residual > 0, highest, xp.where(residual < 0, lowest, 0 * residual))

    def conjugate(self, slope: Values, label: Values) -> Values:
        inside = slope * self._target(label) + self._dead_zone * abs(slope) + self._softness * slope**2 / 2
        return self._inside(slope, label, inside)

    def damped_derivative(self, score: Values, label: Values, previous: Values, damping: Values) -> Values:
        residual = self._beyond_dead_zone(score - self._target(label) + damping * previous)
        return _namespace(residual).clip(residual / (self._softness + damping), *self.slope_range(label))


def _against_label(label: Values, steepest: float) -> tuple[Values, Values]:
    xp, sign = _namespace(label), _sign(label)
    return xp.where(sign > 0, -steepest, 0 * sign), xp.where(sign > 0, 0 * sign, steepest)


class Hinge(_Piecewise):
    """`max(1 − label × score, 0)`."""

    def _target(self, label: Values) -> Values:
        return _sign(label)

    def slope_range(self, label: Values) -> tuple[Values, Values]:
        return _against_label(label, 1.0)


class SquaredHinge(Hinge):
    """`max(1 − label × score, 0)²`."""

    _softness = 0.5

    def slope_range(self, label: Values) -> tuple[Values, Values]:
        return _against_label(label, np.inf)


class Squared(_Piecewise):
    """`(score − label)²/2`."""

    _softness = 1.0

    def slope_range(self, label: Values) -> tuple[Values, Values]:
        return -np.inf, np.inf


class Huber(_Piecewise):
    """The squared loss for residuals up to `epsilon`, continued linearly (Huber 1964)."""

    epsilon: Scalar = 0.1
    _softness = 1.0

    def __post_init__(self) -> None:
        self._require_positive("epsilon")

    def slope_range(self, label: Values) -> tuple[Values, Values]:
        return -self.epsilon, self.epsilon


class EpsilonInsensitive(_Piecewise):
    """`max(|score − label| − epsilon, 0)`."""

    epsilon: Scalar = 0.1

    def __post_init__(self) -> None:
        self._require_non_negative("epsilon")

    @property
    def _dead_zone(self) -> Scalar:
        return self.epsilon

    def _beyond_dead_zone(self, residual: Values) -> Values:
        return residual - _namespace(residual).clip(residual, -self.epsilon, self.epsilon)

    def slope_range(self, label: Values) -> tuple[Values, Values]:
        return -1.0, 1.0


class Quantile(_Piecewise):
    """The pinball loss, whose minimiser is the labels' `quantile`."""

    quantile: Scalar = 0.5

    def __post_init__(self) -> None:
        self._require("quantile", lambda q: (q > 0) & (q < 1), "between 0 and 1")

    def slope_range(self, label: Values) -> tuple[Values, Values]:
        return -self.quantile, 1 - self.quantile


class Logistic(Loss):
    """`log(1 + exp(−label × score))`."""

    def value(self, score: Values, label: Values) -> Values:
        return _namespace(score, label).logaddexp(0, -_sign(label) * score)

    def derivative(self, score: Values, label: Values) -> Values:
        sign = _sign(label)
        if _namespace(score, label) is jnp:
            return -sign * jax.nn.sigmoid(-sign * score)
        return -sign * np.exp(-np.logaddexp(0, sign * score))

    def conjugate(self, slope: Values, label: Values) -> Values:
        xp = _namespace(slope, label)
        p_log_p = sum(p * xp.log(xp.where(p > 0, p, 1)) for p in (abs(slope), 1 - abs(slope)))
        return self._inside(slope, label, p_log_p)

    def slope_range(self, label: Values) -> tuple[Values, Values]:
        return _against_label(label, 1.0)

    def damped_derivative(self, score: Values, label: Values, previous: Values, damping: Values) -> Values:
        """One Newton step toward that slope, from the point of largest curvature on the way, which makes it safe."""
        xp, sign, slope = _namespace(score, label), _sign(label), self.derivative(score, label)
        low, high = xp.minimum(abs(slope), abs(previous)), xp.maximum(abs(slope), abs(previous))
        p = xp.clip(xp.clip(0.5, low, high), 1e-30, 1 - 1e-7)
        curvature = p * (1 - p)
        tangent = p - curvature * (sign * score + xp.log(p / (1 - p)))
        return -sign * xp.clip(abs(previous) + (tangent - abs(previous)) / (1 + damping * curvature), low, high)
