"""A run cut into chunks. Every chunk is a call of the unbroken run's own program, so no bit can differ."""

from typing import Any, NamedTuple

import jax
import numpy as np

from o2bjax._settings import PyTree
from o2bjax.engine._checkpoint import Checkpoint, Contents
from o2bjax.engine._plan import Run
from o2bjax.engine._result import History, Progress, Result
from o2bjax.engine._sources import Source


class Position(NamedTuple):
    """A run between two chunks.

    Attributes:
        result: With the history so far. Its regret and certificate mean something only if `is_read`.
        bookmark: The feed's, for this step.
    """

    step: int
    result: Result
    is_read: bool
    bookmark: str = ""

    @property
    def has_failed(self) -> bool:
        """Whether this is a single run that has met a non-finite value. A sweep goes on regardless."""
        return not self.result.ok.ndim and not self.result.ok


class _Saved(NamedTuple):
    """What a checkpoint holds. These names are part of its format."""

    progress: Progress
    history: History | None


class Course:
    """Moves a run from one position to another, and gathers its history on the host."""

    def __init__(self, run: Run) -> None:
        self.run, self.start = run, int(run.start)
        self.stops = self.start + run.offsets.astype(np.int64)
        self.end, self.record_steps = int(self.stops[-1]), self.stops[: run.job.records]
        self._runs: tuple[Any, ...] = (slice(None),) * run.progress.ok.ndim
        self._history: PyTree = None

    def begin(self) -> Position:
        """The position before the first step. Reaching it compiles the program."""
        due = self.record_steps == self.start
        result = self._call(self.run.job.source, self.run.progress, self.start, self.start, due, read=False)
        self._history = jax.tree.map(np.array, result.history)
        return Position(self.start, self._with_history(result, self.start), False)

    def move(self, position: Position, stop: int, source: Source | None = None, *, read: bool) -> Position:
        """Runs on to step `stop`. `read` asks for the regret and the certificate there."""
        due = (self.record_steps > position.step) & (self.record_steps <= stop)
        result = self._call(source or self.run.job.source, position.result.progress, position.step, stop, due, read)
        if due.any():
            for kept, new in zip(jax.tree.leaves(self._history), jax.tree.leaves(result.history), strict=True):
                kept[*self._runs, due] = np.asarray(new)[*self._runs, due]
        return position._replace(step=stop, result=self._with_history(result, stop), is_read=read)

    def save(self, checkpoint: Checkpoint, position: Position) -> None:
        checkpoint.save(_Saved(position.result.progress, position.result.history), position.bookmark)

    def restore(self, checkpoint: Checkpoint, contents: Contents, first: Position) -> Position:
        """The position in a checkpoint. Its result lacks everything but the progress until it has been moved."""
        saved = checkpoint.unpack(contents, _Saved(first.result.progress, first.result.history))
        step = int(saved.progress.state.step.flat[0])
        if step > self.end:
            remedy = "Ask for at least that many steps, or choose another path."
            raise checkpoint.refusal(f"is at step {step:,}, past this run's last, {self.end:,}", remedy)
        if self._history is not None:
            theirs, ours = saved.history.steps[(0,) * len(self._runs)], self.record_steps[self.record_steps <= step]
            if not np.array_equal(theirs, ours):
                cause = f"has records at the steps {theirs.tolist()}, and this run wants them at {ours.tolist()}"
                raise checkpoint.refusal(cause, "Repeat that run's steps and record_at, or choose another path.")
            for kept, old in zip(jax.tree.leaves(self._history), jax.tree.leaves(saved.history), strict=True):
                kept[*self._runs, : len(ours)] = old
        return Position(step, first.result.replace(progress=saved.progress), False, contents.bookmark)

    def _call(self, source: Source, progress: Progress, step: int, stop: int, due: np.ndarray, read: bool) -> Result:
        run, count_type = self.run, self.run.offsets.dtype
        offsets = (np.clip(self.stops, step, stop) - step).astype(count_type)
        wanted = np.zeros(len(offsets), bool)
        wanted[: len(due)] = due
        wanted[-1] |= read  # the last leg always ends where the chunk does
        result = run.advance(run.job.replace(source=source), progress, np.asarray(step, count_type), offsets, wanted)
        jax.block_until_ready(result.ok)
        return result

    def _with_history(self, result: Result, step: int) -> Result:
        made = np.count_nonzero(self.record_steps <= step)
        return result.replace(history=jax.tree.map(lambda leaf: leaf[*self._runs, :made], self._history))
