"""The weights α_t that a conversion puts on its rounds t = 1, 2, …"""

import abc
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from o2bjax._settings import Scalar, Settings

__all__ = ["FromFunction", "Polynomial", "PolynomialDecay", "Suffix", "Uniform", "Weights"]

# Above this, the weights of a run's first thousand steps span more than float32 can hold.
_MAX_POWER = 20
# Shrinking by this share keeps a product that should be whole, such as 0.3 × 10, from being rounded up.
_PRODUCT_ROUNDING = 2e-7


class Weights(Settings, abc.ABC):
    """A deterministic sequence of non-negative weights."""

    @abc.abstractmethod
    def __call__(self, step: ArrayLike) -> Array:
        """The weight of round `step`, which counts from 1."""

    def in_units(self, step: ArrayLike, pivot: ArrayLike) -> Array:
        """The weight, divided by a number that keeps those of steps near `pivot` far from overflow."""
        return self(step)

    def unit_ratio(self, old_pivot: ArrayLike, new_pivot: ArrayLike) -> Scalar:
        """What to multiply a weight from `in_units` by when its pivot changes."""
        return 1.0


class Uniform(Weights):
    """`α_t = 1`."""

    def __call__(self, step: ArrayLike) -> Array:
        return jnp.ones(jnp.shape(step))


class Polynomial(Weights):
    """`α_t = t^power`. Power 1 suits strongly convex losses and acceleration.

    Attributes:
        power: A number from −1 to 20.
    """

    power: Scalar = 1.0

    def __post_init__(self) -> None:
        self._require("power", lambda p: (p >= -1) & (p <= _MAX_POWER), f"from -1 to {_MAX_POWER}")

    def __call__(self, step: ArrayLike) -> Array:
        return jnp.asarray(step, float) ** self.power

    def in_units(self, step: ArrayLike, pivot: ArrayLike) -> Array:
        return self(jnp.divide(step, pivot))

    def unit_ratio(self, old_pivot: ArrayLike, new_pivot: ArrayLike) -> Array:
        return self.in_units(old_pivot, new_pivot)


class PolynomialDecay(Weights):
    """`α_t = t(t + 1)…(t + order − 1)` (Shamir and Zhang 2013), normally used with `average_only=True`.

    Round t then takes the share `(order + 1)/(t + order)` of the average.

    Attributes:
        order: A whole number from 0 to 20.
    """

    order: Scalar = 3.0

    def __post_init__(self) -> None:
        self._require("order", lambda k: np.isin(k, range(_MAX_POWER + 1)), f"one of 0, 1, …, {_MAX_POWER}")

    def __call__(self, step: ArrayLike) -> Array:
        return self.in_units(step, 1)

    def in_units(self, step: ArrayLike, pivot: ArrayLike) -> Array:
        offsets = jax.lax.broadcasted_iota(jnp.result_type(float), (*jnp.shape(step), _MAX_POWER), jnp.ndim(step))
        factors = (jnp.asarray(step, float)[..., None] + offsets) / jnp.asarray(pivot, float)
        return jnp.where(offsets < self.order, factors, 1).prod(axis=-1)

    def unit_ratio(self, old_pivot: ArrayLike, new_pivot: ArrayLike) -> Array:
        return jnp.divide(old_pivot, new_pivot) ** self.order


class Suffix(Weights):
    """Weight 1 on the last part of a run and 0 before it (Rakhlin, Shamir and Sridharan 2012).

    Use it with `average_only=True`, or the learner will stand still until that part begins.

    Attributes:
        steps: The length of the run.
        fraction: The part of it that is averaged.
    """

    steps: Scalar
    fraction: Scalar = 0.5

    def __post_init__(self) -> None:
        self._require_positive("steps")
        self._require("fraction", lambda f: (f > 0) & (f <= 1), "above 0 and at most 1")

    def __call__(self, step: ArrayLike) -> Array:
        averaged = jnp.ceil(self.fraction * self.steps * (1 - _PRODUCT_ROUNDING))
        return jnp.greater(step, jnp.asarray(self.steps - averaged).astype(int)).astype(float)


class FromFunction(Weights):
    """`α_t = function(t)`. Conversions also accept the bare function.

    Attributes:
        function: A JAX function of t, which it gets as a float. A negative value fails the run.
    """

    function: Callable[[Array], ArrayLike]

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"weights must be from o2bjax.weights or a function of t, got {self.function!r}")

    def __call__(self, step: ArrayLike) -> Array:
        weight = jnp.asarray(self.function(jnp.asarray(step, float)), float)
        return jnp.where(weight >= 0, weight, jnp.nan)
