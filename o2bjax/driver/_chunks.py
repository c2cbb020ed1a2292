"""The driver's loop: chunks sized by time, and what happens between them."""

import contextlib
import dataclasses
import numbers
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from o2bjax.driver._checkpoint import Checkpoint, agrees
from o2bjax.driver._failures import failure, warn_of_void_certificates
from o2bjax.driver._position import Position
from o2bjax.driver._stopping import Tolerance
from o2bjax.driver.readers import Reader
from o2bjax.engine import Plan, Result
from o2bjax.engine.data import Source
from o2bjax.engine.loop import gather, spans_processes

Callback: TypeAlias = Callable[[Any], Any]

CHUNK_SECONDS = 0.25  # This is long enough to hide the cost of a call, and short enough for a prompt Ctrl-C.
SAVE_SECONDS = 3.0  # A kill loses about this much work.
# Both times are stretched until a save, or a certificate read for a callback, takes at most this share of the time.
OVERHEAD = 0.01
# On an accelerator even one step costs a whole unrolled stride, so a chunk lasts at least this many strides.
STRIDES_A_CHUNK = 8


class ChunkLoop:
    """Takes a plan to its end, in chunks that are sized by the clock.

    Attributes:
        position: The last position at which the run had not failed. It is replaced in one assignment, so it can
            be saved after any interrupt.
    """

    def __init__(
        self,
        plan: Plan,
        reader: Reader,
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
        self.reader = reader
        self.checkpoint, self.checkpoint_every = checkpoint, checkpoint_every
        contents = checkpoint and checkpoint.read()  # Reading before compiling makes a refusal quick.
        self.position = Position.first(plan)
        self.tolerance = None if tolerance is None else Tolerance(tolerance, plan.program, self.position.result)
        self._warned: set[str] = set()
        self._saved_step: int | None = None
        self._plan_save(0.0)
        self._spans_processes = jax.process_count() > 1 and (plan.progress.ok.ndim > 0 or spans_processes(plan.program))
        self._is_writer = not self._spans_processes or jax.process_index() == 0
        if checkpoint and contents:
            self.position = self.position.restore(checkpoint, contents)
            self._saved_step = self.position.step
        if checkpoint and not self._is_agreed(self.position.step):
            raise checkpoint.refusal("is not the same for all processes", "Put it on a file system that they share.")

    def finish(self, progress: Any, steps: int | None) -> Result:
        """Runs to the end or to a stop. `steps` is the length of the progress bar, if it is known."""
        done = self.position.step - self.position.start
        try:
            self._open_reader()
            self._save()  # A path that cannot be written should fail now, and not an hour in.
            with _bar(self._is_writer if progress is True else progress, done, steps) as tick:
                self._loop(tick)
        finally:
            self.reader.close()
            self._save()
        self.reader.check()
        if not self.position.has_readings:
            self.position = self.position.move(self.position.step, read=True)
        result = self.position.result
        warn_of_void_certificates(result, self._warned)
        return result.replace(history=jax.device_put(result.history))

    def _open_reader(self) -> None:
        """Opens the reader with the first run's key, which is enough because a stream serves only one seed."""
        plan, step = self.position.plan, self.position.step
        key = plan.program.objective(np.asarray(plan.progress.key_data)[(0,) * plan.progress.ok.ndim]).key
        self.reader.open(key, self.position.start, step, self.position.end)
        if self.checkpoint and not agrees(self.position.bookmark, self.reader.bookmark(step)):
            cause = f"was made from other data: the iterator's rows up to step {step:,} differ"
            raise self.checkpoint.refusal(cause, "It must give the same rows again, from the first one on.")

    def _loop(self, tick: Callable[[int], Any]) -> None:
        # A chunk of zero steps recomputes a restored run's answer, and measures the fixed cost of a chunk.
        began = time.perf_counter()
        self.position = self.position.move(self.position.step, read=self._reads(self.position.step))
        seconds = max(CHUNK_SECONDS, (time.perf_counter() - began) / OVERHEAD)
        if self.position.has_failed:
            raise failure(self.position, self.position.step, self.reader.source)
        size, first_step = 1, self.position.step
        while not self._is_done():
            before = self.position
            source, stop = self._next_chunk(size)
            if stop == before.step:
                return
            began = time.perf_counter()
            reached = before.move(stop, source, read=self._reads(stop))
            took = time.perf_counter() - began
            if before.step == first_step and before.plan.program.loop != "cpu":
                seconds = max(seconds, took * STRIDES_A_CHUNK)
            fitting = max(int((stop - before.step) * seconds / took), 1)
            # A chunk that was cut short is mostly overhead, and understates the speed.
            size = fitting if fitting < stop - before.step else max(size, fitting)
            if reached.has_failed:
                raise failure(before, stop, source)
            self.position = dataclasses.replace(reached, bookmark=self.reader.bookmark(stop) if self.checkpoint else "")
            tick(stop - before.step)
            if reached.has_readings:
                warn_of_void_certificates(reached.result, self._warned)
            if time.perf_counter() >= self._next_save:
                self._save()
            answers = [callback(reached.result) for callback in self.callbacks]
            if any(map(_asks_to_stop, answers)):
                size = 0  # Leaving the loop here would keep the other processes waiting for the next chunk's end.

    def _next_chunk(self, size: int) -> tuple[Source, int]:
        """The source and the end of a chunk of at most `size` steps. An empty one ends the run, in all processes."""
        step = self.position.step
        source, limit = self.reader.at(step) if size else (self.reader.source, step)
        check = limit if self.tolerance is None else self.tolerance.next_check(step)
        return source, self._least(min(step + size, limit, check))

    def _least(self, number: int) -> int:
        """The smallest `number` in any process. Processes must cut the same chunks although their clocks differ."""
        return int(gather(np.array([number])).min()) if self._spans_processes else number

    def _is_agreed(self, number: int) -> bool:
        """Whether every process has the same `number`."""
        return self._least(number) == -self._least(-number)

    def _reads(self, step: int) -> bool:
        """Whether anyone will look at the regret and the certificate at this step."""
        is_check = self.tolerance is not None and self.tolerance.is_check(step)
        return is_check or bool(self.callbacks) or step == self.position.end

    def _is_done(self) -> bool:
        step, result = self.position.step, self.position.result
        is_proved = self.tolerance is not None and self.tolerance.is_check(step) and self.tolerance.is_met(result)
        return is_proved or step == self.position.end

    def _save(self) -> None:
        if self.checkpoint is None or not self._is_writer or self.position.step == self._saved_step:
            return
        began = time.perf_counter()
        try:
            self.position.save(self.checkpoint)
        except OSError:
            self.checkpoint = None  # The save on the way out would only fail again.
            raise
        self._saved_step = self.position.step
        self._plan_save(time.perf_counter() - began)

    def _plan_save(self, cost: float) -> None:
        wait = max(SAVE_SECONDS, cost / OVERHEAD) if self.checkpoint_every is None else self.checkpoint_every
        self._next_save = time.perf_counter() + wait


def _asks_to_stop(answer: Any) -> bool:
    """Whether a callback returned True, or a True for every run. Anything else that it returns is ignored."""
    parts = answer if isinstance(answer, list | tuple) and answer else [answer]
    return all(part is True or (getattr(part, "dtype", None) == np.bool_ and np.all(part)) for part in parts)


@contextlib.contextmanager
def _bar(progress: Any, done: int, total: int | None) -> Iterator[Callable[[int], Any]]:
    """Opens the progress bar that `progress` asks for, and gives the function that advances it."""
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
