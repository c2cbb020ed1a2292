"""The options that `minimize`, `sweep` and `drive` share."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from o2bjax._inputs import checked_arrays
from o2bjax._settings import PyTree, is_traced, require_count
from o2bjax.certificates import Monitor, RegretMonitor, is_monitor
from o2bjax.engine._result import Result
from o2bjax.engine.loop import MEMORY_BUDGET, Loop, checked_loop
from o2bjax.penalties import as_penalty

RecordAt: TypeAlias = int | Sequence[int] | np.ndarray | None

UNTIL_THE_DATA_ENDS = object()
"""Given as `steps`, it asks for as many steps as the counter can hold."""

DEFAULT_RECORDS = 16


@dataclasses.dataclass(frozen=True)
class Options:
    """How long to run, what to add to the loss, what to measure and where to go on from, as in `minimize`."""

    steps: Any
    record: Callable[..., PyTree] | None = None
    record_at: RecordAt = None
    regret: PyTree = None
    certificate: PyTree = None
    resume: Result | None = None
    penalty: PyTree = None
    variance_reduction: bool = False
    loop: Loop = "auto"
    memory_budget: int = MEMORY_BUDGET
    oracle: Any = None
    record_state: Callable[[Any], PyTree] | None = None
    interval: Any = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "loop", checked_loop(self.loop))
        object.__setattr__(self, "memory_budget", require_count("memory_budget", self.memory_budget))
        object.__setattr__(self, "penalty", as_penalty(self.penalty))
        if not isinstance(self.variance_reduction, bool):
            raise TypeError(f"variance_reduction must be True or False, got {self.variance_reduction!r}")
        if self.record is not None and not callable(self.record):
            raise TypeError(
                f"record must be a function of the average, got {self.record!r}; record_at chooses the steps"
            )
        if self.record_state is not None and not callable(self.record_state):
            raise TypeError(f"record_state must be a function of the method's state, got {self.record_state!r}")
        is_level = isinstance(self.interval, float | np.floating | jax.Array) and not np.ndim(self.interval)
        if self.interval is not None and not (is_level and (is_traced(self.interval) or 0 < self.interval < 1)):
            raise ValueError(f"interval must be a level between 0 and 1, such as 0.95; got {self.interval!r}")
        if not all(map(is_monitor, jax.tree.leaves(self.certificate, is_monitor))):
            raise TypeError(
                f"certificate must come from o2bjax.certificates, such as LowerModel(); got {self.certificate!r}"
            )
        checked_arrays("regret", self.regret)
        if not isinstance(self.resume, Result | None):
            raise TypeError(f"resume must be the result of an earlier run, got {type(self.resume).__name__}")

    @property
    def monitors(self) -> tuple[Monitor | None, PyTree]:
        """The monitor of the regret, if there is one, and the certificates in the user's container."""
        if self.regret is None or self.regret is False:
            return None, self.certificate
        return RegretMonitor(None if self.regret is True else self.regret), self.certificate

    @property
    def has_records(self) -> bool:
        return any(each is not None for each in (self.record, self.record_state, self.record_at))

    def record_offsets(self, steps: int) -> np.ndarray:
        """The steps to record at, counted from the start of a call that makes `steps` of them."""
        if self.record_at is None:
            return _log_spaced(steps, DEFAULT_RECORDS if self.has_records else 0)
        if np.ndim(self.record_at) == 0:
            return _log_spaced(steps, require_count("record_at", self.record_at))
        offsets = np.array([require_count("each of record_at", at, 0) for at in np.asarray(self.record_at)], np.int64)
        if np.any(np.diff(offsets) <= 0) or np.any(offsets > steps):
            raise ValueError(f"record_at must increase and end at or before steps={steps}, got {offsets.tolist()}")
        return offsets


def _log_spaced(steps: int, count: int) -> np.ndarray:
    """`count` distinct steps from 1 to `steps`, as evenly spread on a log scale as whole numbers can be."""
    count = min(count, steps)
    ideal = np.rint(np.geomspace(max(steps, 1), 1, count)[::-1]).astype(np.int64)
    return np.maximum(ideal, np.arange(1, count + 1))
