"""The driver's loop: chunks sized by time, and what happens between them."""

import contextlib
import numbers
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from o2bjax.engine._checkpoint import Checkpoint
from o2bjax.engine._course import Course
from o2bjax.engine._failures import failure
from o2bjax.engine._feed import Feed
from o2bjax.engine._host import gather, spans_processes
from o2bjax.engine._plan import Run
from o2bjax.engine._result import Result
from o2bjax.engine._sources import Source
from o2bjax.engine._stopping import Tolerance

Callback: TypeAlias = Callable[[Any], Any]

CHUNK_SECONDS = 0.25
SAVE_SECONDS = 3.0
# Both are stretched until a save, or a certificate read for a callback, takes no more than this share of the time.
OVERHEAD = 0.01


class Driver:
    """Takes a run to its end.

    Attributes:
        position: The last sound one. It is replaced in one assignment, so it can be saved after any interrupt.
    """

    def __init__(
        self,
        run: Run,
        feed: Feed,
        tolerance: float | None,
        checkpoint: Checkpoint | None,
        checkpoint_every: float | None,
        callbacks: Callback | Sequence[Callback],
    ) -> None:
        self.callbacks = [callbacks] if callable(callbacks) else list(callbacks)
        if not all(map(callable, self.callbacks)):
            raise TypeError(f"callbacks must be functions of the result so far, got {callbacks!r}")
        if checkpoint_every is not None and not (isinstance(checkpoint_every, numbers.Real) and checkpoint_every >= 0):
            raise ValueError(f"checkpoint_every must be a number of seconds, got {checkpoint_every!r}")
        self.course, self.feed = Course(run), feed
        self.checkpoint, self.checkpoint_every = checkpoint, checkpoint_every
        contents = checkpoint and checkpoint.read()  # before anything is compiled, so that a refusal is quick
        self.position = self.course.begin()
        self.tolerance = None if tolerance is None else Tolerance(tolerance, run.job, self.position.result)
        self._saved_step: int | None = None
        self._plan_save(0.0)
        self._is_joint = jax.process_count() > 1 and (run.progress.ok.ndim > 0 or spans_processes(run.job))
        self._leads = not self._is_joint or jax.process_index() == 0
        if checkpoint and contents:
            self.position = self.course.restore(checkpoint, contents, self.position)
            self._saved_step = self.position.step
        if checkpoint and self._least(self.position.step) != -self._least(-self.position.step):
            raise checkpoint.refusal("is not the same for all processes", "Put it on a file system that they share.")

    def finish(self, progress: Any, steps: int | None) -> Result:
        """Runs to the end or to a stop. `steps` is the length of the progress bar, if it is known."""
        course = self.course
        try:
            self._open_feed()
            self._save()  # a path that cannot be written should fail now, and not an hour in
            with _bar(self._leads if progress is True else progress, self.position.step - course.start, steps) as tick:
                self._loop(tick)
        finally:
            self.feed.close()
            self._save()
        if not self.position.is_read:
            self.position = course.move(self.position, self.position.step, read=True)
        result = self.position.result
        return result.replace(history=jax.device_put(result.history))

    def _open_feed(self) -> None:
        run, step = self.course.run, self.position.step
        key = run.job.objective(np.asarray(run.progress.key_data)[(0,) * run.progress.ok.ndim]).key
        self.feed.open(key, self.course.start, step, self.course.end)
        if self.checkpoint and self.feed.bookmark(step) != self.position.bookmark:
            cause = f"was made from other data: the iterator's rows for step {step:,} differ"
            raise self.checkpoint.refusal(cause, "It must give the same rows again, from the first one on.")

    def _loop(self, tick: Callable[[int], Any]) -> None:
        began = time.perf_counter()
        self.position = self.course.move(self.position, self.position.step, read=self._reads(self.position.step))
        seconds = max(CHUNK_SECONDS, (time.perf_counter() - began) / OVERHEAD)
        if self.position.has_failed:
            raise failure(self.course, self.position, self.position.step, self.feed.source)
        size = 1
        while not self._is_done():
            before = self.position
            source, stop = self._next_chunk(size)
            if stop == before.step:
                return
            began = time.perf_counter()
            reached = self.course.move(before, stop, source, read=self._reads(stop))
            fitting = max(int((stop - before.step) * seconds / (time.perf_counter() - began)), 1)
            # A chunk that was cut short is mostly overhead, and understates the speed.
            size = fitting if fitting < stop - before.step else max(size, fitting)
            if reached.has_failed:
                raise failure(self.course, before, stop, source)
            self.position = reached._replace(bookmark=self.feed.bookmark(stop) if self.checkpoint else "")
            tick(stop - before.step)
            if time.perf_counter() >= self._next_save:
                self._save()
            answers = [callback(reached.result) for callback in self.callbacks]
            if any(np.asarray(answer).dtype == bool and np.all(answer) for answer in answers):
                size = 0

    def _next_chunk(self, size: int) -> tuple[Source, int]:
        """The source and the end of a chunk of at most `size` steps. An empty one ends the run, in all processes."""
        step = self.position.step
        source, limit = self.feed.at(step) if size else (self.feed.source, step)
        check = limit if self.tolerance is None else self.tolerance.next_check(step)
        return source, self._least(min(step + size, limit, check))

    def _least(self, number: int) -> int:
        """The least of the processes' numbers. Their clocks differ, and they must make the same calls."""
        return int(gather(np.array([number])).min()) if self._is_joint else number

    def _reads(self, step: int) -> bool:
        """Whether anyone will look at the regret and the certificate at this step."""
        is_check = self.tolerance is not None and self.tolerance.is_check(step)
        return is_check or bool(self.callbacks) or step == self.course.end

    def _is_done(self) -> bool:
        step, result = self.position[:2]
        is_proved = self.tolerance is not None and self.tolerance.is_check(step) and self.tolerance.is_met(result)
        return is_proved or step == self.course.end

    def _save(self) -> None:
        if self.checkpoint is None or not self._leads or self.position.step == self._saved_step:
            return
        began = time.perf_counter()
        try:
            self.course.save(self.checkpoint, self.position)
        except OSError:
            self.checkpoint = None  # the save on the way out would only fail again
            raise
        self._saved_step = self.position.step
        self._plan_save(time.perf_counter() - began)

    def _plan_save(self, cost: float) -> None:
        wait = max(SAVE_SECONDS, cost / OVERHEAD) if self.checkpoint_every is None else self.checkpoint_every
        self._next_save = time.perf_counter() + wait


@contextlib.contextmanager
def _bar(progress: Any, done: int, total: int | None) -> Iterator[Callable[[int], Any]]:
    """Gives a function that shows some more steps as done."""
    if hasattr(progress, "update"):
        progress.update(done)
        yield progress.update
    elif not isinstance(progress, bool | None):
        raise TypeError(f"progress must be True, False or a tqdm bar, got {progress!r}")
    elif progress:
        from tqdm.auto import tqdm

        with tqdm(total=total, initial=done, unit="step", unit_scale=True) as bar:
            yield bar.update
    else:
        yield lambda steps: None
