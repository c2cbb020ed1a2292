"""Where a run stands between two chunks, and how it moves on.

Every chunk is a call of the program that an unbroken run would use, so cutting a run into chunks changes no bit.
"""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from o2bjax._settings import PyTree
from o2bjax.driver._checkpoint import Checkpoint, Contents
from o2bjax.engine import Plan, Progress, Result, Stops
from o2bjax.engine.data import Source


class _Saved(NamedTuple):
    """What a checkpoint holds. These names are part of its format."""

    progress: Progress
    history: Any


@dataclasses.dataclass(frozen=True)
class Position:
    """A plan that has been carried out as far as `step`.

    Attributes:
        result: The result at that step, with the records made so far.
        records: Host arrays with room for the whole history. All the positions of a run share and fill them.
        has_readings: Whether the result's regret and certificates were computed. If not, they are zeros.
        bookmark: The reader's digest of the last batch, by which a checkpoint recognises an iterator.
    """

    plan: Plan
    step: int
    result: Result
    records: PyTree
    has_readings: bool = False
    bookmark: str = ""

    @classmethod
    def first(cls, plan: Plan) -> Self:
        """The position before the first step. Reaching it compiles the program."""
        start = int(plan.start)
        due = _record_steps(plan) == start
        result = _advance(plan, plan.program.source, plan.progress, start, start, due, read=False)
        return cls(plan, start, result, jax.tree.map(np.array, result.history))._at(start, result)

    @property
    def start(self) -> int:
        """The step at which the plan begins."""
        return int(self.plan.start)

    @property
    def end(self) -> int:
        """The step at which the plan ends."""
        return self.start + int(self.plan.offsets[-1])

    @property
    def has_failed(self) -> bool:
        """Whether this is a single run that has met a non-finite value. A sweep goes on regardless."""
        return not self.result.ok.ndim and not self.result.ok

    @property
    def _every_run(self) -> tuple[Any, ...]:
        """An index that takes the whole of a sweep's leading axes."""
        return (slice(None),) * self.plan.progress.ok.ndim

    def move(self, stop: int, source: Source | None = None, *, read: bool) -> Self:
        """Runs on to step `stop`. `read` asks for the regret and the certificates there."""
        plan, record_steps = self.plan, _record_steps(self.plan)
        due = (record_steps > self.step) & (record_steps <= stop)
        result = _advance(plan, source or plan.program.source, self.result.progress, self.step, stop, due, read)
        if due.any():
            for kept, new in zip(jax.tree.leaves(self.records), jax.tree.leaves(result.history), strict=True):
                kept[*self._every_run, due] = np.asarray(new)[*self._every_run, due]
        return self._at(stop, result, has_readings=read)

    def save(self, checkpoint: Checkpoint) -> None:
        checkpoint.save(_Saved(self.result.progress, self.result.history), self.bookmark)

    def restore(self, checkpoint: Checkpoint, contents: Contents) -> Self:
        """The position that a checkpoint holds. Its answer and reports are stale until `move` is called."""
        saved = checkpoint.unpack(contents, _Saved(self.result.progress, self.result.history))
        step, record_steps = int(saved.progress.step.flat[0]), _record_steps(self.plan)
        if step > self.end:
            remedy = "Ask for at least that many steps, or choose another path."
            raise checkpoint.refusal(f"is at step {step:,}, past this run's last, {self.end:,}", remedy)
        if self.records is not None:
            theirs, ours = saved.history.steps[(0,) * len(self._every_run)], record_steps[record_steps <= step]
            if not np.array_equal(theirs, ours):
                cause = f"has records at the steps {theirs.tolist()}, and this run wants them at {ours.tolist()}"
                raise checkpoint.refusal(cause, "Repeat that run's steps and record_at, or choose another path.")
            for kept, old in zip(jax.tree.leaves(self.records), jax.tree.leaves(saved.history), strict=True):
                kept[*self._every_run, : len(ours)] = old
        return self._at(step, self.result.replace(progress=saved.progress), bookmark=contents.bookmark)

    def _at(self, step: int, result: Result, **changes: Any) -> Self:
        """The position at `step`, whose result gets as its history the records that have been made by then."""
        made = np.count_nonzero(_record_steps(self.plan) <= step)
        history = jax.tree.map(lambda leaf: leaf[*self._every_run, :made], self.records)
        return dataclasses.replace(self, step=step, result=result.replace(history=history), **changes)


def _stop_steps(plan: Plan) -> np.ndarray:
    return int(plan.start) + plan.offsets.astype(np.int64)


def _record_steps(plan: Plan) -> np.ndarray:
    return _stop_steps(plan)[: plan.program.records]


def _advance(
    plan: Plan, source: Source, progress: Progress, step: int, stop: int, due: np.ndarray, read: bool
) -> Result:
    """Runs the plan's program from `step` to `stop`, making the records that are `due`."""
    count_type = plan.offsets.dtype
    # Every chunk has all of the plan's stops, so that it compiles nothing new. Those outside it take no steps.
    offsets = (np.clip(_stop_steps(plan), step, stop) - step).astype(count_type)
    is_record = np.pad(due, (0, len(offsets) - len(due)))
    is_read = np.append(is_record[:-1], is_record[-1] | read)  # The last stop is always where the chunk ends.
    stops = Stops(offsets, is_read, is_record)
    result = plan.advance(plan.program.replace(source=source), progress, np.asarray(step, count_type), stops)
    jax.block_until_ready(result.ok)
    return result
