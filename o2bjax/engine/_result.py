"""What a run returns."""

from typing import Any, NamedTuple

from jax import Array

from o2bjax._settings import PyTree, Settings, static
from o2bjax.certificates import Regret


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


class Progress(NamedTuple):
    """Everything that a run needs in order to go on."""

    state: Any
    ok: Array
    tallies: PyTree
    origin: PyTree
    """The learner's first iterate, if a monitor measures from it."""
    key_data: Array


class Premises(NamedTuple):
    """What a certificate assumes of every step, and so of a resumed run too."""

    structure: tuple[Any, ...]
    numbers: tuple[Any, ...] | None
    """The certificates' settings, unless they were traced."""

    def agree_with(self, other: "Premises") -> bool:
        comparable = self.numbers is not None and other.numbers is not None
        return self.structure == other.structure and (not comparable or self.numbers == other.numbers)


class Result(Settings):
    """The outcome of `minimize`. Pass it as `resume=` to go on.

    Attributes:
        x: The answer: the weighted average, shaped like `x0`.
        history: The records, if any were asked for.
        regret: The measured `Regret`, if it was asked for.
        certificate: A `Certificate` for each one that was asked for, in the same container.
    """

    x: PyTree
    history: History | None
    regret: Regret | None
    certificate: Any
    progress: Progress
    _premises: Premises | None = static(default=None)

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
        return self.state.step

    def __repr__(self) -> str:
        shown = ("x", "ok", "step", "history", "regret", "certificate")
        fields = (f"{name}={getattr(self, name)!r}" for name in shown if getattr(self, name) is not None)
        return f"{type(self).__name__}({', '.join(fields)})"
