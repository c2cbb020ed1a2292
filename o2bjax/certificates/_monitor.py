"""The interface between the loop and whatever is measured along it."""

import abc
from typing import Any, Literal, NamedTuple, Protocol

from jax import Array

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree, Settings
from o2bjax.conversions import Method
from o2bjax.penalties import Minorant, Penalty, ZeroEvidence


class Objective(Protocol):
    """What a monitor may ask about the function being minimised."""

    @property
    def regime(self) -> Literal["exact", "iid", "epochs"]:
        """Whether gradients are exact, from independent samples, or from passes over the rows."""

    @property
    def finite(self) -> bool:
        """Whether the objective can be evaluated by a full pass."""

    @property
    def penalty(self) -> Penalty | None:
        """What the objective adds to the mean loss. Everything else here, and in a `Round`, is of the loss alone."""

    @property
    def steps_in_first_pass(self) -> int:
        """How many steps can be made before a row comes up again, if the rows are visited in passes, and else 0."""

    def value(self, x: PyTree) -> Array:
        """The mean loss, by a full pass."""

    def tangent(self, x: PyTree) -> tuple["Tangent", PyTree]:
        """The mean loss and its gradient by a full pass, and the mean of the absolute values of the rows' gradients."""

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
        zeros: Under a sparse penalty, the running statistics that decide which entries of the answer are set to 0.
    """

    method: Method
    objective: Objective
    origin: PyTree
    state: Any
    step: Array
    zeros: ZeroEvidence | None = None

    @property
    def answer(self) -> PyTree:
        """The method's average, with exact zeros put in if the penalty is a sparse one."""
        average, penalty = self.method.average(self.state), self.objective.penalty
        if self.zeros is None or penalty is None:
            return average
        return self.zeros.applied_to(average, penalty, self.method.feasible_set)


class Round(NamedTuple):
    """What one step saw of the loss.

    Attributes:
        query: The point at which the gradient was taken.
        value: The batch's mean loss there.
        grad: Its gradient.
        by_epoch: Under shuffled or sequential passes, and for a monitor that sets `needs_epochs`, the batch's
            tangent with each row weighted by the number of its epoch.
        corrected: Under variance reduction, a less noisy estimate of the mean loss's gradient.
        plane: Under a penalty, the plane below it whose slope the method gets.
        from_oracle: Under an oracle, the gradient that the method gets in place of the true one.
    """

    query: PyTree
    value: Array
    grad: PyTree
    by_epoch: Tangent | None = None
    corrected: PyTree = None
    plane: Minorant | None = None
    from_oracle: PyTree = None

    @property
    def estimate(self) -> PyTree:
        """The best estimate of the mean loss's gradient that the round has."""
        return self.grad if self.corrected is None else self.corrected

    @property
    def fed(self) -> PyTree:
        """The gradient that the method is given."""
        return self._with_plane(self.estimate if self.from_oracle is None else self.from_oracle)

    @property
    def unbiased(self) -> PyTree:
        """What `fed` would be without an oracle. A bound on the objective must rest on this."""
        return self._with_plane(self.estimate)

    def _with_plane(self, grad: PyTree) -> PyTree:
        return grad if self.plane is None else nx.add_scaled(self.plane.slope, 1, grad)


class Monitor(Settings, abc.ABC):
    """Something that is read from sums over the rounds. The loop keeps those sums only for the monitors it is given.

    To write a certificate, subclass it, declare the settings as annotated fields, and write `terms` and `report`.

    The loop refuses arithmetic narrower than float32, and makes the gap infinite after a NaN or an overflow. It takes a
    negative gap, unless that holds only in expectation, as proof that the loss is not convex.
    """

    needs_epochs = False
    """Whether `terms` reads `Round.by_epoch` and `report` makes a pass over the data."""

    covers_penalty = False
    """Whether the report includes `Objective.penalty`. If not, a run with a penalty is refused."""

    @property
    def speaks_of_population(self) -> bool:
        """Whether the report is about the population that the rows came from, so that the rows may change."""
        return False

    def check(self, method: Method, objective: Objective) -> None:
        """Raises `ValueError` for a run that the theory behind this monitor does not cover."""

    @abc.abstractmethod
    def terms(self, run: Snapshot, round_: Round) -> PyTree:
        """This round's terms, given the run before its update.

        They are arrays, which the loop adds up with compensation. Of one wrapped in `Largest` it keeps the maximum.
        """

    @abc.abstractmethod
    def report(self, run: Snapshot, totals: PyTree) -> Any:
        """The `Certificate` for `run.answer`, given the totals of `terms` so far."""


def is_monitor(node: Any) -> bool:
    return isinstance(node, Monitor)
