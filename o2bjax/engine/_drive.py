"""The host-side driver: progress, callbacks, stopping, checkpoints and streams."""

import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array

from o2bjax._settings import PyTree, require_count
from o2bjax.conversions import Method
from o2bjax.engine._checkpoint import Checkpoint
from o2bjax.engine._driver import Callback, Driver
from o2bjax.engine._failures import warn_of_failed_runs
from o2bjax.engine._feed import Feed
from o2bjax.engine._fingerprint import fingerprint
from o2bjax.engine._iterated import Iterated, is_iterator
from o2bjax.engine._job import is_monitor
from o2bjax.engine._mapped import Mapped, is_mapped
from o2bjax.engine._minimize import one_run
from o2bjax.engine._objective import LossFunction
from o2bjax.engine._plan import UNTIL_THE_DATA_ENDS, RecordAt
from o2bjax.engine._result import Result
from o2bjax.engine._scan import under_transformation
from o2bjax.engine._sources import Sampling, as_source, require_sampling
from o2bjax.engine._sweep import many_runs, seed_numbers


def drive(
    loss: LossFunction,
    x0: PyTree,
    data: Any,
    method: Method | Sequence[Any],
    *,
    steps: int | None = None,
    key: Array | None = None,
    seeds: int | Sequence[int] | None = None,
    batch_size: int = 1,
    sampling: Sampling | None = None,
    record: Callable[[PyTree], PyTree] | None = None,
    record_at: RecordAt = None,
    regret: PyTree = None,
    certificate: Any = None,
    resume: Result | None = None,
    tolerance: float | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: float | None = None,
    progress: Any = False,
    callbacks: Callback | Sequence[Callback] = (),
) -> Any:
    """Runs `minimize`, or `sweep` if `seeds` is given, a chunk at a time, and returns the same result bit for bit.

    Between chunks, which last a quarter of a second or more, it does what compiled code cannot. A run that stops
    early returns what `minimize` would for `result.step` steps, with the records made until then.

    Args:
        loss: As in `minimize` and `sweep`, like every argument that is not described here.
        x0: The start.
        data: Whatever `minimize` takes, or a stream: an iterator of batches, each a pytree of arrays with any
            number of rows, or arrays among which is an `np.memmap`. A stream is read in constant memory.
        method: One method, or with `seeds` a grid of them.
        steps: How many steps to make. An iterator is read to its end if this is left out.
        key: The key of a single run.
        seeds: The seeds of a sweep.
        batch_size: Examples a step, however an iterator's rows arrive.
        sampling: By default `"iid"`. An iterator's rows are always taken in order.
        record: A function of the average.
        record_at: When to record.
        regret: The comparator.
        certificate: The certificates.
        resume: An earlier result to go on from.
        tolerance: Stop once a certificate proves a gap this small, in every run of a sweep. One that holds only
            in expectation is refused. The gap is read four times for each doubling of the steps.
        checkpoint: A file that is kept up to date, and that the same call carries on from if it exists.
        checkpoint_every: Seconds between saves: by default 3, or more if a save is slow. It is also saved at the
            start, at the end, on Ctrl-C and on an exception.
        progress: True for a progress bar, or a `tqdm` bar of your own to advance by the steps made.
        callbacks: Functions that get the result so far after each chunk. One that returns True stops the run.

    Returns:
        A `Result`, or with `seeds` a `SweepResult`.

    Raises:
        FloatingPointError: A single run met a NaN or an infinity. A sweep warns instead, and marks it in `ok`.
        CheckpointError: The checkpoint is damaged, too new, or another run's.
        OSError: The checkpoint could not be written. The one before it stays.
    """
    if under_transformation():
        raise TypeError("drive runs on the host, so it cannot be under jit, vmap or grad; minimize and sweep can")
    if seeds is not None and key is not None:
        raise ValueError("pass key= for one run or seeds= for a sweep, not both")
    if seeds is None and isinstance(method, list | tuple):
        raise ValueError("a grid of methods is a sweep: pass seeds=, such as seeds=1")
    batch_size = require_count("batch_size", batch_size)
    feed: Feed
    if (is_iterator(data) or is_mapped(data)) and seeds is not None and len(seed_numbers(seeds)) > 1:
        raise ValueError("a stream is read once, so it serves a grid of methods but not several seeds: pass seeds=1")
    if is_iterator(data):
        _refuse_for_iterator(steps, key, sampling, record, record_at, certificate)
        sampling, feed = "sequential", Iterated(data, batch_size, to_the_end=steps is None)
    elif steps is None:
        raise ValueError("pass steps=; only an iterator has an end of its own")
    else:
        sampling = require_sampling(sampling or "iid")
        feed = Mapped(data, batch_size, sampling) if is_mapped(data) else Feed(as_source(data, batch_size, sampling))
    options: dict[str, Any] = {
        "steps": UNTIL_THE_DATA_ENDS if steps is None else steps,
        "record": record,
        "record_at": record_at,
        "regret": regret,
        "certificate": certificate,
        "resume": resume,
    }
    if seeds is None:
        run = one_run(loss, x0, feed.source, method, key, **options)  # type: ignore[arg-type]
    else:
        run = many_runs(loss, x0, feed.source, method, seeds, **options)
    file = None
    if checkpoint is not None:
        keys = {"key": None, "seeds": None} | {"key" if seeds is None else "seeds": run.progress.key_data}
        resumed, point = (None, x0) if resume is None else (resume.progress, _one_point(resume))
        marks = fingerprint(run.job, method, point, feed.digest(), sampling=sampling, resume=resumed, **keys)
        file = Checkpoint(Path(checkpoint), marks)
    driver = Driver(run, feed, tolerance, file, checkpoint_every, callbacks)
    result = driver.finish(progress, steps)
    if remark := feed.remark(driver.position.step):
        warnings.warn(remark, RuntimeWarning, stacklevel=2)
    if seeds is not None:
        warn_of_failed_runs(result, seed_numbers(seeds))
    return run.stamp(result)


def _refuse_for_iterator(
    steps: int | None, key: Any, sampling: Sampling | None, record: Any, record_at: Any, certificate: Any
) -> None:
    if sampling not in (None, "sequential"):
        raise ValueError(f"sampling={sampling!r} needs arrays or an np.memmap; an iterator's rows are taken in order")
    if key is not None:
        raise ValueError("key= has no effect on an iterator, whose rows are taken in order; leave it out")
    if jax.tree.leaves(certificate, is_monitor):
        raise ValueError(
            "certificate= needs rows that are sampled at random or can be read again, and an iterator's are neither. "
            "regret= works on any stream."
        )
    if steps is None and (record is not None or record_at is not None) and np.ndim(record_at) == 0:
        raise ValueError("record_at must list the steps to record at, since without steps= the run has no known length")


def _one_point(result: Result) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[(0,) * result.ok.ndim], result.x)
