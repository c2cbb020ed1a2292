"""What every method offers, and what the loop needs from it."""

import abc
from typing import Any, NamedTuple

import jax
from jax import Array

from o2bjax._settings import PyTree, Scalar, Settings
from o2bjax.conversions._average import PERIOD
from o2bjax.learners import Learner


class Feedback(NamedTuple):
    """The arguments of one `Learner.update`."""

    state: Any
    grad: PyTree
    weight: Scalar


class Method(Settings, abc.ABC):
    """A learner inside a conversion: a stochastic optimiser.

    Build one with `classic`, `anytime`, `schedule_free` or another conversion. Its state is a NamedTuple
    that counts updates in `step` and holds the learner's state in `learner`.
    """

    learner: Learner

    def __post_init__(self) -> None:
        self._require_type("learner", Learner, "an o2bjax.learners.Learner (see from_optax for an optimiser)")

    @abc.abstractmethod
    def init(self, x0: PyTree) -> Any:
        """The state before the first gradient."""

    @abc.abstractmethod
    def query(self, state: Any) -> PyTree:
        """Where to take the next gradient, in the dtypes of `x0`."""

    @abc.abstractmethod
    def average(self, state: Any) -> PyTree:
        """The method's answer so far, in the dtypes of `x0`."""

    def update(self, state: Any, grad: PyTree) -> Any:
        """The state after a gradient taken at `query(state)`."""
        return self._settle(self._advance(state, grad))

    @abc.abstractmethod
    def _advance(self, state: Any, grad: PyTree) -> Any:
        """The part of `update` that every step needs."""

    @abc.abstractmethod
    def _recentre(self, state: Any) -> Any:
        """The part of `update` that only every `PERIOD`-th step needs."""

    def _settle(self, state: Any) -> Any:
        """Recentres if it is due. The loop calls this between blocks, which keeps the branch out of its step."""
        return jax.lax.cond(state.step % PERIOD == 0, *_settling_branches, self, state)

    @abc.abstractmethod
    def _feedback(self, state: Any, grad: PyTree) -> Feedback:
        """What `update` passes to the learner."""

    def _theorem_weight(self, state: Any) -> Array | None:
        """The coming round's α_t in the conversion theorem, or None if that does not cover this method."""
        return None

    @property
    def _weights_reach_learner(self) -> bool:
        """Whether the learner's own regret bound speaks of the theorem's weighted regret."""
        return True


# Defined once, so that an update outside `jit` does not compile them anew on every call.
_settling_branches = (lambda method, state: method._recentre(state), lambda method, state: state)
