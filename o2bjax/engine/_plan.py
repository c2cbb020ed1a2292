"""Checks the arguments that `minimize` and `sweep` share, and turns them into a job."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax import Array

from o2bjax._settings import PyTree, is_traced, require_count
from o2bjax.certificates._regret import RegretMonitor
from o2bjax.conversions import Method
from o2bjax.engine._job import Job, is_monitor
from o2bjax.engine._objective import LossFunction, SampledObjective
from o2bjax.engine._result import Premises, Progress, Result
from o2bjax.engine._scan import under_transformation
from o2bjax.engine._sources import Source

RecordAt: TypeAlias = int | Sequence[int] | np.ndarray | None

UNTIL_THE_DATA_ENDS = object()
"""As `steps`, as many as the counter can hold."""

_DEFAULT_RECORDS = 16


class Run(NamedTuple):
    """One run or a sweep, ready to go in one call or a chunk at a time.

    Attributes:
        advance: `Job.advance` with the method filled in, for the one run or for all of them.
    """

    advance: Callable[..., Result]
    job: Job
    progress: Progress
    start: Array | np.ndarray
    offsets: np.ndarray

    def finish(self) -> Any:
        wanted = np.ones(len(self.offsets), bool)
        return self.stamp(self.advance(self.job, self.progress, self.start, self.offsets, wanted))

    def stamp(self, result: Result) -> Any:
        """Notes on `result` what a run that resumes from it must keep."""
        return result.replace(_premises=_premises(self.job.source, self.job.monitors[1]))


def _premises(source: Source, certificate: PyTree) -> Premises | None:
    if certificate is None:
        return None
    kinds = tuple(type(monitor).__name__ for monitor in jax.tree.leaves(certificate, is_monitor))
    # Independent batches may change their size. Passes are counted in steps, so theirs may not.
    passes = [getattr(source, name, None) for name in ("sampling", "count", "batch_size") if source.regime == "epochs"]
    numbers = None if is_traced(certificate) else tuple(np.asarray(n).tobytes() for n in jax.tree.leaves(certificate))
    return Premises((kinds, source.regime, *passes), numbers)


def log_spaced(steps: int, count: int) -> np.ndarray:
    """`count` distinct steps from 1 to `steps`, as evenly spread on a log scale as whole numbers can be."""
    count = min(count, steps)
    ideal = np.rint(np.geomspace(max(steps, 1), 1, count)[::-1]).astype(np.int64)
    return np.maximum(ideal, np.arange(1, count + 1))


def record_offsets(steps: int, record: Any, record_at: RecordAt) -> np.ndarray:
    """The steps to record at, counted from the start of this call."""
    if record_at is None:
        return log_spaced(steps, 0 if record is None else _DEFAULT_RECORDS)
    if np.ndim(record_at) == 0:
        return log_spaced(steps, require_count("record_at", record_at))
    offsets = np.array([require_count("each of record_at", at, 0) for at in np.asarray(record_at)], np.int64)
    if np.any(np.diff(offsets) <= 0) or np.any(offsets > steps):
        raise ValueError(f"record_at must increase and end at or before steps={steps}, got {offsets.tolist()}")
    return offsets


def plan(
    loss: LossFunction,
    source: Source,
    method: Method,
    *,
    steps: int,
    key_type: Any,
    record: Callable[[PyTree], PyTree] | None,
    record_at: RecordAt,
    regret: PyTree,
    certificate: PyTree,
    resume: Result | None,
) -> tuple[Job, Array | np.ndarray, np.ndarray]:
    """Returns the job, with the `start` and the `offsets` to pass to `Job.advance`."""
    if not isinstance(method, Method):
        raise TypeError(f"method must be a learner inside a conversion, such as classic(learner); got {method!r}")
    if not callable(loss) or isinstance(loss, type):
        raise TypeError(f"loss must be a function loss(x, example) or an instance from o2bjax.losses, got {loss!r}")
    if record is not None and not callable(record):
        raise TypeError(f"record must be a function of the average, got {record!r}; record_at chooses the steps")
    if not all(map(is_monitor, jax.tree.leaves(certificate, is_monitor))):
        raise TypeError(f"certificate must come from o2bjax.certificates, such as LowerModel(); got {certificate!r}")
    regret_monitor = None if regret is None or regret is False else RegretMonitor(None if regret is True else regret)
    monitors = regret_monitor, certificate
    for monitor in jax.tree.leaves(monitors, is_monitor):
        monitor._check(method, SampledObjective(loss, source, jax.random.key(0)))

    count_type = jax.dtypes.canonicalize_dtype(int)
    start = np.zeros((), count_type) if resume is None else _resumed_step(resume, monitors)
    earlier = None if resume is None else resume._premises
    if earlier and (premises := _premises(source, certificate)) and not earlier.agree_with(premises):
        raise ValueError("a certificate covers every step, so resume with the same one, sampling and batch_size")
    room = np.iinfo(count_type).max - (0 if is_traced(start) else int(start))
    steps = room if steps is UNTIL_THE_DATA_ENDS else require_count("steps", steps, 0)
    if steps > room:
        raise ValueError(
            f"steps would take the run past {np.iinfo(count_type).max:,}, the limit of its {count_type} counter. "
            "Raise batch_size, or enable jax_enable_x64."
        )
    recorded = record_offsets(steps, record, record_at)
    offsets = recorded if steps in recorded else np.append(recorded, steps)
    max_steps = steps if under_transformation() else None
    return (
        Job(loss, source, monitors, record, len(recorded), key_type, max_steps),
        start,
        offsets.astype(count_type),
    )


def _resumed_step(resume: Result, monitors: PyTree) -> Array | np.ndarray:
    if not isinstance(resume, Result):
        raise TypeError(f"resume must be the result of an earlier run, got {type(resume).__name__}")
    counts = [len(jax.tree.leaves(part, is_monitor)) for part in monitors]
    earlier = [
        int(resume.regret is not None),
        len(jax.tree.leaves(resume.certificate, lambda n: hasattr(n, "holds"))),
    ]
    if counts != earlier:
        raise ValueError("regret= and certificate= need every step, so they must be the same as in the resumed run")
    return resume.step.ravel()[0] if is_traced(resume.step) else np.asarray(np.asarray(resume.step).flat[0])
