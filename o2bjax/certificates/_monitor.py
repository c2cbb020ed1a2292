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

    def probe_losses(self, x: PyTree) -> Array:
        """The losses of a few examples, which are the same throughout a run. It makes no full pass."""

    def resolution(self, x: PyTree) -> float:
        """The machine epsilon of the coarsest arithmetic between a point like `x` and its loss."""

    def rest_of_epoch(self, x: PyTree, step: Array) -> "Tangent":
        """The tangent at `x` of the rows that this epoch has yet to visit, weighted as in `Round.by_epoch`."""


class Tangent(NamedTuple):
    """Weighted sums of losses and of their gradients at one point, with the sum of the weights."""

    weight: Array
    value: Array
    grad: PyTree


class Snapshot(NamedTuple):
    """A run as it stands after some steps.

    Attributes:
        method: The method that is running.
        objective: The function that it minimises.
        origin: The learner's first iterate, in float32 or wider. Sums that are centred on it keep more digits.
        state: The method's state.
        step: The number of steps made.
    """

    method: Method
    objective: Objective
    origin: PyTree
    state: Any
    step: Array


class Round(NamedTuple):
    """What one step saw of the loss.

    Attributes:
        query: The point at which the gradient was taken.
        value: The batch's mean loss there.
        grad: Its gradient.
        by_epoch: Under shuffled or sequential passes, and for a monitor that sets `needs_epochs`, the batch's
            tangent with each row weighted by the number of its epoch.
    """

    query: PyTree
    value: Array
    grad: PyTree
    by_epoch: Tangent | None = None


class Monitor(Settings, abc.ABC):
    """Something that is read from sums over the rounds. The loop keeps those sums only for the monitors it is given.

    To write a certificate, subclass it, declare the settings as annotated fields, and write `terms` and `report`.
    """

    needs_epochs = False
    """Whether `terms` reads `Round.by_epoch` and `report` makes a pass over the data."""

    def check(self, method: Method, objective: Objective) -> None:
        """Raises `ValueError` for a run that the theory behind this monitor does not cover."""

    @abc.abstractmethod
    def terms(self, run: Snapshot, round_: Round) -> PyTree:
        """This round's terms, given the run before its update.

        They are arrays, which the loop adds up with compensation. Of one wrapped in `Largest` it keeps the maximum.
        """

    @abc.abstractmethod
    def report(self, run: Snapshot, totals: PyTree) -> Any:
        """The `Certificate` for `run.method.average(run.state)`, given the totals of `terms` so far."""


def is_monitor(node: Any) -> bool:
    return isinstance(node, Monitor)
