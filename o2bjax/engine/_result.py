"""What a run returns."""

from typing import Any, NamedTuple

from jax import Array

from o2bjax._settings import PyTree, Settings, static
from o2bjax.certificates import PathSums, Regret
from o2bjax.engine._batch_loss import Carried
from o2bjax.engine._variance_reduction import Anchor
from o2bjax.penalties import ZeroEvidence


class History(NamedTuple):
    """What was recorded along a run. Every leaf has a leading axis with one entry a record.

    Attributes:
        steps: The number of steps made at each record.
        values: What `record` returned for the average.
        regret: The regret so far, if it was asked for.
        certificate: The certificate so far, if it was asked for.
    """

    steps: Array
    values: PyTree
    regret: Regret | None
    certificate: Any

    @property
    def states(self) -> PyTree:
        """What `record_state` returned for the method's state, if that was given."""
        return None


class HistoryWithMetrics(NamedTuple):
    """The `History` of a run on a `BatchLoss`.

    Attributes:
        metrics: The means of the loss's metrics over the steps since the record before.
    """

    steps: Array
    values: PyTree
    regret: Regret | None
    certificate: Any
    metrics: PyTree

    @property
    def states(self) -> PyTree:
        return None


class HistoryWithStates(NamedTuple):
    """The `History` of a run with `record_state`. Its `metrics` are None unless the loss is a `BatchLoss`."""

    steps: Array
    values: PyTree
    regret: Regret | None
    certificate: Any
    metrics: PyTree
    states: PyTree


class Progress(NamedTuple):
    """Everything that a run needs in order to go on. The field names are part of the checkpoint format.

    Attributes:
        state: The method's state.
        ok: Whether the run has stayed finite.
        tallies: The running totals of each monitor.
        origin: The point that the monitors measure from, if there are any monitors.
        key_data: The raw data of the run's key.
        steps_made: The number of steps made, or None if `state.step` counts them, as in every built-in method.
        landmark: The loss at one fixed point. A certificate uses it to detect that a resumed run changed objective.
        anchor: The snapshot point of variance reduction, and the full gradient there.
        zeros: Under a sparse penalty, the statistics that decide which entries of the answer are exactly zero.
        carried: The state and the metrics of a `BatchLoss`.
        refuted: For each certificate, whether any of its reports so far has shown that the loss is not convex.
        oracle_state: The state of the oracle.
        path_sums: The running sums from which the confidence interval is computed.
    """

    state: Any
    ok: Array
    tallies: PyTree
    origin: PyTree
    key_data: Array
    steps_made: Array | None = None
    landmark: Array | None = None
    anchor: Anchor | None = None
    zeros: ZeroEvidence | None = None
    carried: Carried | None = None
    refuted: PyTree = None
    oracle_state: PyTree = None
    path_sums: PathSums | None = None

    @property
    def step(self) -> Array:
        return self.state.step if self.steps_made is None else self.steps_made

    @property
    def loss_state(self) -> PyTree:
        return None if self.carried is None else self.carried.state

    def at_step(self, step: Array) -> "Progress":
        """The same progress, with `step` as its counter."""
        if self.steps_made is None:
            return self._replace(state=self.state._replace(step=step))
        return self._replace(steps_made=step)


class Premises(NamedTuple):
    """What a certificate assumes of every step, and so of a resumed run too."""

    structure: tuple[Any, ...]
    numbers: tuple[Any, ...] | None
    """The settings of the certificates and the penalty, unless they were traced."""
    loss: tuple[Any, ...] | None = None
    """The releases that traced the loss, a digest of that trace, and the loss's settings, if those are known."""

    def agree_with(self, other: "Premises") -> bool:
        comparable = self.numbers is not None and other.numbers is not None
        has_other_loss = self.loss and other.loss and self.loss[0] == other.loss[0] and self.loss != other.loss
        return (
            self.structure == other.structure
            and (not comparable or self.numbers == other.numbers)
            and not has_other_loss
        )


class Result(Settings):
    """The outcome of `minimize`. Pass it as `resume=` to go on.

    Attributes:
        x: The answer: the weighted average, shaped like `x0`, with exact zeros under a sparse penalty.
        history: The records, if any were asked for.
        regret: The measured `Regret`, if it was asked for.
        certificate: A `Certificate` for each one that was asked for, in the same container.
        interval: The ends `(low, high)` of a confidence interval for each entry of the minimiser, if it was asked for.
    """

    x: PyTree
    history: History | HistoryWithMetrics | HistoryWithStates | None
    regret: Regret | None
    certificate: Any
    progress: Progress
    _premises: Premises | None = static(default=None)
    interval: tuple[PyTree, PyTree] | None = None

    @property
    def ok(self) -> Array:
        """False if a loss, a gradient or the state was ever NaN or infinite."""
        return self.progress.ok

    @property
    def state(self) -> Any:
        """The method's state after the last step."""
        return self.progress.state

    @property
    def step(self) -> Array:
        """The number of steps made, those of resumed runs included."""
        return self.progress.step

    @property
    def loss_state(self) -> PyTree:
        """The state of a `BatchLoss` after the last step."""
        return self.progress.loss_state

    @property
    def metrics(self) -> PyTree:
        """The metrics of a `BatchLoss` in the last step. `history.metrics` has their means between the records."""
        return None if self.progress.carried is None else self.progress.carried.metrics

    def __repr__(self) -> str:
        shown = ("x", "interval", "ok", "step", "metrics", "history", "regret", "certificate")
        fields = (f"{name}={getattr(self, name)!r}" for name in shown if getattr(self, name) is not None)
        return f"{type(self).__name__}({', '.join(fields)})"
