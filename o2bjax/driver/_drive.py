"""`drive`: checks its arguments, chooses a reader for the data, and starts the loop over chunks."""

import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array

from o2bjax._settings import PyTree, require_count
from o2bjax.certificates import is_monitor
from o2bjax.driver._checkpoint import Checkpoint
from o2bjax.driver._chunks import Callback, ChunkLoop
from o2bjax.driver._failures import warn_of_failed_runs
from o2bjax.driver._fingerprint import fingerprint
from o2bjax.driver.readers import IteratorReader, MemmapReader, Reader, has_memmap, is_iterator
from o2bjax.engine import (
    UNTIL_THE_DATA_ENDS,
    BatchLoss,
    LossFunction,
    Options,
    RecordAt,
    Result,
    is_start_function,
    plan_run,
    plan_sweep,
    seed_numbers,
)
from o2bjax.engine.data import Sampling, as_source, require_sampling
from o2bjax.engine.loop import MEMORY_BUDGET, Loop, under_transformation
from o2bjax.optax_adapter import MethodLike, as_method
from o2bjax.oracles import Oracle


def drive(
    loss: LossFunction | BatchLoss,
    x0: PyTree,
    data: Any,
    method: MethodLike | Sequence[Any],
    *,
    steps: int | None = None,
    key: Array | None = None,
    seeds: int | Sequence[int] | None = None,
    batch_size: int = 1,
    sampling: Sampling | None = None,
    penalty: PyTree = None,
    variance_reduction: bool = False,
    oracle: Oracle | Sequence[Oracle] | None = None,
    record: Callable[..., PyTree] | None = None,
    record_at: RecordAt = None,
    record_state: Callable[[Any], PyTree] | None = None,
    regret: PyTree = None,
    certificate: Any = None,
    interval: float | None = None,
    resume: Result | None = None,
    loop: Loop = "auto",
    memory_budget: int = MEMORY_BUDGET,
    tolerance: float | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: float | None = None,
    progress: Any = False,
    callbacks: Callback | Sequence[Callback] = (),
) -> Any:
    """Runs `minimize`, or `sweep` if `seeds` is given, a chunk at a time, and returns the same result bit for bit.

    Between chunks, which last a quarter of a second or more, it does what compiled code cannot. A run that stops
    early returns what `minimize` would for `result.step` steps, with the records made until then.

    Chunks are sized by the clock, so callbacks see other steps each time; use `record` for values at fixed steps. With
    several processes, process 0 shows the bar, and callbacks run on all of them.

    An iterator's first rows complete its short last batch, unless a certificate or an interval needs fresh rows. Pages
    of a memory map leave resident memory once they are read, except in copy-on-write mode and on Windows.

    Args:
        loss: As in `minimize` and `sweep`, like every argument that is not described here.
        x0: The start, or a function of a key.
        data: Whatever `minimize` takes, or a stream: an iterator of batches, each a pytree of arrays with any
            number of rows, or arrays among which is an `np.memmap`. A stream is read in constant memory.
        method: One method, or with `seeds` a grid of them.
        steps: How many steps to make. An iterator is read to its end if this is left out.
        key: The key of a single run.
        seeds: The seeds of a sweep.
        batch_size: Examples a step, however an iterator's rows arrive.
        sampling: By default `"iid"`. An iterator's rows are always taken in order.
        penalty: What to add to the mean loss.
        variance_reduction: Whether to correct the gradients by a pass in each epoch. A stream does not allow it.
        oracle: How a gradient is got.
        record: A function of the answer.
        record_at: When to record.
        record_state: A function of the method's state.
        regret: The comparator.
        certificate: The certificates.
        interval: The level of a confidence interval.
        resume: An earlier result to go on from.
        loop: The hardware to shape the loop for.
        memory_budget: The bytes for the temporaries of a sweep.
        tolerance: Stop once a certificate proves a gap this small, in every run of a sweep. One that holds only
            in expectation is refused. The gap is read four times for each doubling of the steps. Of several
            certificates, the smallest gap counts. A run whose loss is shown not to be convex makes all its steps.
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

    Examples:
        >>> import numpy as np, o2bjax as o2b
        >>> batches = (np.array([1.0, 2.0, 3.0]) for _ in range(1000))
        >>> result = o2b.drive(lambda x, row: (x - row) ** 2, 0.0, batches, o2b.classic(o2b.learners.OGD(0.05)))
        >>> int(result.step), round(float(result.x), 1)
        (3000, 2.0)
    """
    if under_transformation():
        raise TypeError("drive runs on the host, so it cannot be under jit, vmap or grad; minimize and sweep can")
    if seeds is not None and key is not None:
        raise ValueError("pass key= for one run or seeds= for a sweep, not both")
    method = as_method(method)
    if seeds is None and isinstance(method, list | tuple):
        raise ValueError("a grid of methods is a sweep: pass seeds=, such as seeds=1")
    if checkpoint is None and checkpoint_every is not None:
        warnings.warn("checkpoint_every has no effect without checkpoint=", stacklevel=2)
    batch_size = require_count("batch_size", batch_size)
    if (is_iterator(data) or has_memmap(data)) and seeds is not None and len(seed_numbers(seeds)) > 1:
        raise ValueError("a stream is read once, so it serves a grid of methods but not several seeds: pass seeds=1")
    options = Options(
        UNTIL_THE_DATA_ENDS if steps is None else steps,
        record,
        record_at,
        regret,
        certificate,
        resume,
        penalty,
        variance_reduction,
        loop,
        memory_budget,
        oracle,
        record_state,
        interval,
    )
    reader: Reader
    if is_iterator(data):
        uses_key = isinstance(loss, BatchLoss) or oracle is not None or is_start_function(x0)
        _refuse_for_iterator(None if uses_key else key, sampling, options)
        # A certificate and an interval need every row to be fresh.
        repeats_rows = interval is None and not jax.tree.leaves(certificate, is_monitor)
        sampling = "sequential"
        reader = IteratorReader(data, batch_size, to_the_end=steps is None, repeats_rows=repeats_rows)
    elif steps is None:
        raise ValueError("pass steps=; only an iterator has an end of its own")
    elif has_memmap(data):
        sampling = require_sampling(sampling or "iid")
        reader = MemmapReader(data, batch_size, sampling)
    else:
        sampling = sampling or "iid"
        reader = Reader(as_source(data, batch_size, sampling))
    if seeds is None:
        plan = plan_run(loss, x0, reader.source, method, key, options)  # type: ignore[arg-type]
    else:
        plan = plan_sweep(loss, x0, reader.source, method, seeds, options)
    file = None
    if checkpoint is not None:
        keys = {"key": None, "seeds": None} | {"key" if seeds is None else "seeds": plan.progress.key_data}
        resumed, point = (None, plan.x0) if resume is None else (resume.progress, _one_point(resume))
        shaping = keys | {"sampling": sampling, "resume": resumed, "oracle": oracle, "starts": None}
        if resume is None and is_start_function(x0):
            # Another device or release may round the random starts differently, so the function stands for them.
            first = (0,) * plan.has_several_starts
            shaping["starts"], point = x0, jax.tree.map(lambda leaf: jax.numpy.zeros_like(leaf[first]), point)
        digests = fingerprint(plan.program, method, point, reader.digest(), **shaping)
        file = Checkpoint(Path(checkpoint), digests)
    chunks = ChunkLoop(plan, reader, tolerance, file, checkpoint_every, callbacks)
    result = chunks.finish(progress, steps)
    if message := reader.warning(chunks.position.step):
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    if seeds is not None:
        warn_of_failed_runs(result, seed_numbers(seeds))
    return plan.with_premises(result)


def _refuse_for_iterator(key: Array | None, sampling: Sampling | None, options: Options) -> None:
    if sampling not in (None, "sequential"):
        raise ValueError(f"sampling={sampling!r} needs arrays or an np.memmap; an iterator's rows are taken in order")
    if key is not None:
        raise ValueError("key= has no effect on an iterator, whose rows are taken in order; leave it out")
    if not all(monitor.speaks_of_population for monitor in jax.tree.leaves(options.certificate, is_monitor)):
        raise ValueError(
            "certificate= needs rows that are sampled at random or can be read again, and an iterator's are neither. "
            "If they are independent draws, use HighProbability(..., fresh_rows=True). regret= works on any stream."
        )
    if options.steps is UNTIL_THE_DATA_ENDS and options.has_records and np.asarray(options.record_at).ndim == 0:
        raise ValueError("record_at must list the steps to record at, since without steps= the run has no known length")


def _one_point(result: Result) -> PyTree:
    """The answer of a single run, or that of a sweep's first run."""
    return jax.tree.map(lambda leaf: leaf[(0,) * result.ok.ndim], result.x)
