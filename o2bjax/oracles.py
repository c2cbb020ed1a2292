"""Oracles say how a step gets its gradient. `minimize`, `sweep`, `drive` and `compare` take one as `oracle=`."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree, Scalar, Settings

__all__ = ["Clipped", "Minibatch", "Oracle", "TwoPoint"]

_MOST_TIES = 64  # If the two losses tie in all of this many first steps, a small radius counts as lost to rounding.


class Minibatch(NamedTuple):
    """The examples of one step.

    Attributes:
        mean_loss: Their mean loss, as a function of the point.
        loss: The loss, as a function of the point and one example.
        examples: A pytree whose leading axis runs over the examples, or None with `data=None`.
        size: How many they are.
        step: The number of steps made before this one.
    """

    mean_loss: Callable[[PyTree], Array]
    loss: Callable[[PyTree, PyTree], Array]
    examples: PyTree
    size: int
    step: Array


class Oracle(Settings, abc.ABC):
    """Estimates the loss and its gradient. Subclass it, declare the settings as annotated fields, and write `estimate`.

    Regret and certificates are read from the true gradients of the batches, so they hold however wrong an oracle is.
    """

    evaluations: ClassVar[float] = 1
    """How many gradients or values it takes of each example, which `compare` counts."""

    def init(self, x0: PyTree) -> Any:
        """The first state: any pytree of arrays, or by default None."""
        return None

    def draw(self, key: Array, like: PyTree) -> Any:
        """The random numbers of one step, for points shaped like `like`. By default they are the step's key itself.

        The loop calls this for many steps at once, which is far quicker than using a key in `estimate`.
        """
        return key

    @abc.abstractmethod
    def estimate(self, batch: Minibatch, x: PyTree, drawn: Any, state: Any) -> tuple[Array, PyTree, Any]:
        """The loss at the query point `x`, the gradient that the method gets, and the next state."""


def _normal(key: Array, like: PyTree) -> PyTree:
    flat, unravel = ravel_pytree(nx.zeros_like(like))
    return unravel(jax.random.normal(key, flat.shape, flat.dtype))


class TwoPoint(Oracle):
    """Bandit feedback (Shamir 2017): `d (f(x + r u) − f(x − r u))/(2r) × u` for a random unit vector u in d dimensions.

    It is unbiased for the loss averaged over a ball of radius r, and never differentiates. Both points use the same
    batch, and they may lie outside the domain by r.

    Attributes:
        radius: r. One so small that it is lost in the rounding of the point or of the loss fails the run.
    """

    radius: Scalar
    evaluations = 2

    def __post_init__(self) -> None:
        self._require_positive("radius")

    def init(self, x0: PyTree) -> Array:
        """Whether the two values have ever differed."""
        return jnp.array(False)

    def draw(self, key: Array, like: PyTree) -> PyTree:
        direction = _normal(key, like)
        return nx.scale(nx.divide(1, nx.norm(direction)), direction)

    def estimate(self, batch: Minibatch, x: PyTree, drawn: PyTree, state: Array) -> tuple[Array, PyTree, Array]:
        ends = [nx.cast_like(nx.add_scaled(nx.widen(x), sign * self.radius, drawn), x) for sign in (1, -1)]
        ahead, behind = map(batch.mean_loss, ends)
        is_lost, has_differed = nx.max_all(nx.absolute(nx.subtract(*ends))) == 0, state | (ahead != behind)
        with nx.promoting():
            # A loss may really be flat, so equal values fail the run only if the radius is also tiny.
            is_small = self.radius < jnp.finfo(ahead.dtype).eps ** 0.5 * jnp.maximum(nx.max_all(nx.absolute(x)), 1)
            is_lost |= is_small & ~has_differed & (batch.step >= _MOST_TIES)
            slope = nx.flat(drawn).size * (ahead - behind) / (2 * self.radius)
        return jnp.where(is_lost, jnp.nan, (ahead + behind) / 2), nx.scale(slope, drawn), has_differed


class Clipped(Oracle):
    """The mean of the examples' gradients, each shortened to at most `norm`, with optional noise (Abadi et al. 2016).

    It keeps no account of privacy, and claims none: its random numbers are not secure. Clipping biases the gradient.
    `o2bjax.learners.Clipped` is another thing, which clips the batch's mean and pays for that in its bound.

    Attributes:
        norm: The greatest length of an example's gradient.
        noise: Gaussian noise of `noise × norm` is added to each entry of the sum, before that is divided into a mean.
    """

    norm: Scalar
    noise: Scalar = 0.0

    def __post_init__(self) -> None:
        self._require_positive("norm")
        self._require_non_negative("noise")

    def draw(self, key: Array, like: PyTree) -> PyTree:
        return _normal(key, like)

    def estimate(self, batch: Minibatch, x: PyTree, drawn: PyTree, state: None) -> tuple[Array, PyTree, None]:
        def clipped(example: PyTree) -> tuple[Array, PyTree]:
            value, grad = jax.value_and_grad(batch.loss)(x, example)
            return value, nx.scale(self.norm / jnp.maximum(nx.norm(grad), self.norm), nx.widen(grad))

        with nx.promoting():
            each = jax.vmap(clipped, axis_size=batch.size)(batch.examples)
            value, grad = jax.tree.map(lambda leaf: leaf.mean(axis=0), each)
            return value, nx.add_scaled(grad, self.noise * self.norm / batch.size, drawn), None
