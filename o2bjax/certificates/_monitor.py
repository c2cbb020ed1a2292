"""The interface between the loop and whatever is measured along it."""

import abc
from typing import Any, Literal, NamedTuple, Protocol

from jax import Array

from o2bjax._settings import PyTree, Settings
from o2bjax.conversions import Method


class Objective(Protocol):
    """What a monitor may ask about the function being minimised."""

    @property
    def regime(self) -> Literal["exact", "iid", "epochs"]:
        """Whether gradients are exact, from independent samples, or from passes over the rows."""

    @property
    def finite(self) -> bool:
        """Whether the objective can be evaluated by a full pass."""

    def value(self, x: PyTree) -> Array:
        """The objective, by a full pass."""

    def rest_of_epoch(self, x: PyTree, step: Array) -> "Tangent":
        """The tangent at `x` of the rows that this epoch has yet to visit, weighted as in `Round.by_epoch`."""


class Tangent(NamedTuple):
    """Weighted sums of losses and of their gradients at one point, with the sum of the weights."""

    weight: Array
    value: Array
    grad: PyTree


class Round(NamedTuple):
    """One step of a run, before the update."""

    state: Any
    value: Array
    grad: PyTree
    by_epoch: Tangent | None = None
    """The batch's tangent with each row weighted by the number of its epoch, if the monitor asked for it."""


class Monitor(Settings, abc.ABC):
    """Something read from sums over the rounds. The loop keeps those sums only for the monitors it is given."""

    _needs_epochs = False

    def _check(self, method: Method, objective: Objective) -> None:
        """Refuses a run that the theory behind this monitor does not cover."""

    @abc.abstractmethod
    def _terms(self, method: Method, x0: PyTree, round_: Round) -> PyTree:
        """This round's terms, for a tally. `x0` is the learner's first iterate."""

    @abc.abstractmethod
    def _report(self, method: Method, x0: PyTree, state: Any, totals: PyTree, objective: Objective) -> Any:
        """What to return to the user."""
