"""Many seeds, crossed with a grid of settings."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from o2bjax._inputs import require_seed
from o2bjax._numerics import mean_and_interval
from o2bjax._settings import PyTree, is_traced, require_count
from o2bjax.conversions import Method, reseeded
from o2bjax.engine._batch_loss import BatchLoss
from o2bjax.engine._grid import flatten_grid
from o2bjax.engine._objective import LossFunction
from o2bjax.engine._options import Options, RecordAt
from o2bjax.engine._plan import Plan, is_start_function, prepare, start_for
from o2bjax.engine._program import Program
from o2bjax.engine._result import Progress, Result
from o2bjax.engine.data import Sampling, Source, as_source
from o2bjax.engine.loop import (
    MEMORY_BUDGET,
    Loop,
    Teams,
    cpu_workers,
    form_teams,
    runs_side_by_side,
    spread,
    unwrap_keys,
    wrap_keys,
)
from o2bjax.optax_adapter import MethodLike, as_method
from o2bjax.oracles import Oracle
from o2bjax.tracing import jit_by_code


class Band(NamedTuple):
    """A mean over seeds and the ends of its confidence interval."""

    mean: PyTree
    low: PyTree
    high: PyTree


class SweepResult(Result):
    """A `Result` whose leaves have leading axes: those of the grid, if any, and then the seeds."""

    def band(self, values: PyTree = None, confidence: float = 0.95, *, skip_failed: bool = False) -> Band:
        """The mean over the seeds, with Student's confidence interval, in float64.

        Args:
            values: Anything with this result's leading axes, such as `result.x`. By default, the recorded values.
            confidence: The interval's level.
            skip_failed: Leave out the runs that are not `ok`. Otherwise one such run makes its setting's band NaN.
        """
        if values is None:
            if self.history is None or self.history.values is None:
                raise ValueError("nothing was recorded: pass values to band, or record= to sweep")
            values = self.history.values
        ok, axis = np.asarray(self.ok), self.ok.ndim - 1

        def summarise(leaf: ArrayLike) -> Band:
            sample = np.asarray(leaf, np.float64)
            if sample.shape[: ok.ndim] != ok.shape:
                raise ValueError(f"values must have the sweep's leading axes {ok.shape}, got {sample.shape}")
            sound = ok.reshape(ok.shape + (1,) * (sample.ndim - ok.ndim))
            return Band(
                *mean_and_interval(np.where(sound, sample, np.nan), confidence, axis, sound | (not skip_failed))
            )

        return jax.tree.transpose(jax.tree.structure(values), None, jax.tree.map(summarise, values))


def sweep(
    loss: LossFunction | BatchLoss,
    x0: PyTree,
    data: PyTree | Callable[[Array], PyTree],
    method: MethodLike | Sequence[Any],
    *,
    steps: int,
    seeds: int | Sequence[int],
    batch_size: int = 1,
    sampling: Sampling = "iid",
    penalty: PyTree = None,
    variance_reduction: bool = False,
    oracle: Oracle | Sequence[Oracle] | None = None,
    record: Callable[..., PyTree] | None = None,
    record_at: RecordAt = None,
    record_state: Callable[[Any], PyTree] | None = None,
    regret: PyTree = None,
    certificate: Any = None,
    interval: float | None = None,
    resume: SweepResult | None = None,
    loop: Loop = "auto",
    memory_budget: int = MEMORY_BUDGET,
) -> SweepResult:
    """Runs `minimize` for many seeds and settings, in one compilation and on all the hardware.

    Seed s gives the run of `key=jax.random.key(s)`. A run that fails leaves the others unharmed.

    A CPU may make runs of up to 32 dimensions in the lanes of one vector register, which can change their last bits.
    Inside `jax.default_device`, a single process uses only that device.

    Args:
        loss: As in `minimize`, like every argument that is not described here.
        x0: The start of every run, or a function of a key, which gives each seed a start of its own.
        data: The examples.
        method: One method, or a grid: a list (or nested lists) of methods that differ only in their numbers.
        steps: Steps in each run.
        seeds: How many seeds, counting from 0, or the seeds themselves.
        batch_size: Examples a step.
        sampling: How rows are drawn.
        penalty: What to add to the mean loss.
        variance_reduction: Whether to correct the gradients by a pass in each epoch.
        oracle: One oracle, or a list of them that differ only in their numbers. Its axis comes before the grid's.
        record: A function of the answer.
        record_at: When to record.
        record_state: A function of the method's state.
        regret: The comparator.
        certificate: The certificates.
        interval: The level of the confidence intervals.
        resume: An earlier sweep over the same grid and seeds.
        loop: The hardware to shape the loop for. `"accelerator"` and `"kernel"` make the runs side by side.
        memory_budget: The bytes that the temporaries of such runs may take on each device, 512 MiB by default. A sweep
            that is estimated to need more is made a group of runs at a time.

    Examples:
        >>> import jax.numpy as jnp, o2bjax as o2b
        >>> loss, rows = lambda x, row: (x - row) ** 2, jnp.array([1.0, 2.0, 3.0])
        >>> grid = [o2b.classic(o2b.learners.OGD(step_size)) for step_size in (0.05, 0.1)]
        >>> runs = o2b.sweep(loss, 0.0, rows, grid, steps=10_000, seeds=4)
        >>> runs.x.shape, runs.band(runs.x).mean.round(1).tolist()
        ((2, 4), [2.0, 2.0])
    """
    options = Options(
        steps,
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
    return plan_sweep(loss, x0, as_source(data, batch_size, sampling), as_method(method), seeds, options).finish()


def plan_sweep(
    loss: LossFunction | BatchLoss,
    x0: PyTree,
    source: Source,
    grid: Method | Sequence[Any],
    seeds: int | Sequence[int],
    options: Options,
) -> Plan:
    """The plan of the runs that `sweep` makes."""
    resume = options.resume
    (methods, of_methods), (oracles, of_oracles) = flatten_grid(grid), flatten_grid(options.oracle, "oracles")
    keys, grid_shape = _keys(seed_numbers(seeds)), (*of_oracles, *of_methods)
    shape, key_type, first = (*grid_shape, len(keys)), jax.random.key_impl(keys), x0
    if has_several_starts := resume is None and is_start_function(x0):
        x0 = jax.vmap(functools.partial(start_for, x0, key_type=key_type))(jax.random.key_data(keys))
        first = jax.tree.map(lambda leaf: leaf[0], x0)
    program, start, offsets = prepare(
        loss, first, source, methods, key_type, dataclasses.replace(options, oracle=oracles[0])
    )
    program = program.replace(side_by_side=runs_side_by_side(math.prod(shape), program, options.loop))
    # NumPy does the host's bookkeeping without compiling anything.
    xp: Any = jnp if is_traced((methods, oracles)) else np
    settings = jax.tree.map(lambda *leaves: xp.stack(leaves), *itertools.product(oracles, methods))
    setting_of_run = np.repeat(np.arange(math.prod(grid_shape)), len(keys)).reshape(shape)
    if resume is None:
        progress = _begin(program, settings, x0, jax.random.key_data(keys), grid_shape, has_several_starts)
    elif resume.ok.shape != shape:
        raise ValueError(f"resume holds runs of shape {resume.ok.shape}, but this grid and these seeds make {shape}")
    elif not is_traced((keys, resume)) and np.any(np.asarray(jax.random.key_data(keys)) != resume.progress.key_data):
        raise ValueError("resume holds runs with other seeds; pass the same seeds, in the same order")
    else:
        progress = resume.progress

    teams = _teams(program, methods[0], progress, shape)

    def advance(program: Program, progress: Progress, *span: PyTree) -> SweepResult:
        each, how = (setting_of_run, unwrap_keys(source.colocate(progress))), (options.loop, options.memory_budget)
        if teams is None:
            runs = spread(_advance, (program, settings, span), each, shape, *how)
        else:
            task = _advance_team_with_one_seed if teams.share_a_seed else _advance_team
            shared = program.replace(side_by_side=teams.members.shape[1], in_lanes=True), settings, span
            runs = teams.collect(spread(task, shared, teams.deal(each, shape), teams.members.shape[:1], *how), shape)
        return SweepResult(**vars(wrap_keys(runs)))

    return Plan(advance, program, progress, start, offsets, x0, has_several_starts)


def _teams(program: Program, method: Method, progress: Progress, shape: tuple[int, ...]) -> Teams | None:
    workers = cpu_workers(program, program.loop)
    if not workers or (teams := form_teams(math.prod(shape[:-1]), shape[-1], workers)) is None:
        return None
    one_run = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[len(shape) :], leaf.dtype), progress)
    return teams if program.suits_lanes(method, one_run) else None


@jax.jit
def _keys(seeds: np.ndarray) -> Array:
    return jax.vmap(jax.random.key)(seeds)


def _pick(program: Program, settings: PyTree, index: Array) -> tuple[Program, Method]:
    oracle, method = jax.tree.map(lambda leaf: leaf[0 if len(leaf) == 1 else index], settings)
    return program.replace(oracle=oracle), method


@functools.partial(jit_by_code, static_argnums=(4, 5))
def _begin(
    program: Program,
    settings: PyTree,
    x0: PyTree,
    key_data: Array,
    grid_shape: tuple[int, ...],
    has_several_starts: bool,
) -> Progress:
    """Initialises each setting once for each start, then copies that state to the seeds and gives each its key."""

    def begin(index: Array) -> Progress:
        unseeded = jax.random.key_data(jax.random.key(0, impl=program.key_type))
        at = functools.partial(Program.begin, *_pick(program, settings, index))
        if has_several_starts:
            return jax.lax.map(lambda start: at(start, unseeded), x0)  # type: ignore[no-any-return]
        return jax.tree.map(lambda leaf: leaf[None], at(x0, unseeded))  # type: ignore[no-any-return]

    def for_each_seed(leaf: Array) -> Array:
        return jnp.broadcast_to(
            leaf.reshape(*grid_shape, *leaf.shape[1:]), (*grid_shape, len(key_data), *leaf.shape[2:])
        )

    begun = jax.lax.map(begin, jnp.arange(math.prod(grid_shape)))
    keys = jnp.broadcast_to(key_data, (*grid_shape, *key_data.shape))
    runs = jax.tree.map(for_each_seed, begun)
    reseed: Any = functools.partial(reseeded, key_type=program.key_type)
    for _ in keys.shape[:-1]:
        reseed = jax.vmap(reseed)
    return runs._replace(state=reseed(runs.state, keys), oracle_state=reseed(runs.oracle_state, keys), key_data=keys)


def _advance(shared: PyTree, run: PyTree) -> Result:
    (program, settings, (start, *rest)), (index, progress) = shared, wrap_keys(run)
    # Sharing one step counter keeps it unbatched, so schedules and weights are computed once for all the runs.
    progress = progress.at_step(start)
    return unwrap_keys(Program.advance(*_pick(program, settings, index), progress, start, *rest))


def _advance_team(shared: PyTree, team: PyTree) -> Result:
    return jax.vmap(_advance, (None, 0))(shared, team)


def _advance_team_with_one_seed(shared: PyTree, team: PyTree) -> Result:
    key_data = team[1].key_data[0]
    return jax.vmap(lambda index, progress: _advance(shared, (index, progress._replace(key_data=key_data))))(*team)


def seed_numbers(seeds: int | Sequence[int]) -> np.ndarray:
    if np.ndim(seeds) == 0:
        return np.arange(require_count("seeds", seeds))
    require_count("the number of seeds", np.size(seeds))
    return np.array([require_seed("each of seeds", seed) for seed in np.asarray(seeds)])
