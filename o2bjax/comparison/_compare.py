"""`compare`: one sweep for each method, on the same seeds."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from o2bjax._settings import PyTree, Settings
from o2bjax.certificates import is_certificate
from o2bjax.comparison._entry import Entry
from o2bjax.comparison._runs import Run, runs_of
from o2bjax.comparison._table import Comparison
from o2bjax.engine import (
    DEFAULT_RECORDS,
    BatchLoss,
    LossFunction,
    SampledObjective,
    seed_numbers,
    sweep,
)
from o2bjax.engine.data import as_source
from o2bjax.penalties import as_penalty

_MOST_ENTRIES = 256  # A record with more numbers than this is a point and not a metric, and would flood the table.


class _ObjectiveRecord(Settings):
    """The default record: the mean loss over all the rows, plus the penalty."""

    objective: SampledObjective

    def __call__(self, x: PyTree) -> dict[str, Array]:
        penalty = self.objective.penalty
        return {"objective": self.objective.value(x) + (0 if penalty is None else penalty.value(x))}


class _InWrittenOrder(Settings):
    """Keeps the keys of a record in their order. JAX would sort them, but the first is the default metric."""

    record: Callable[..., PyTree]

    def __call__(self, *arguments: PyTree) -> PyTree:
        values = self.record(*arguments)
        return OrderedDict(values) if type(values) is dict else values


def compare(
    loss: LossFunction | BatchLoss,
    x0: PyTree,
    data: PyTree | Callable[[Array], PyTree],
    methods: Mapping[str, Any],
    *,
    steps: int,
    seeds: int | Sequence[int],
    record: Callable[..., PyTree] | None = None,
    **options: Any,
) -> Comparison:
    """Runs different methods and grids on the same seeds, so that they see the same rows and can be paired.

    Methods with different batch sizes see different rows, though a seed still gives them the same start.

    Args:
        loss: As in `sweep`, like `x0`, `data`, `steps` and `seeds`.
        x0: The start of every run.
        data: The examples.
        methods: For each name, one method or a grid of methods that differ only in their numbers. It may be a
            function of the number of steps that gives one, or a dict such as `{"method": grid, "batch_size": 32}`,
            whose other keys replace `steps` and the `options` for that name alone.
        steps: Steps in each run.
        seeds: How many seeds, or the seeds themselves.
        record: A function of the answer that returns a number, or a dict of numbers. By default it is the objective,
            if that can be evaluated. The metrics of a `BatchLoss`, regrets, certificates and `record_state` get
            columns too.
        **options: The other options of `sweep`, such as `batch_size`, `penalty` or `record_at`.

    Examples:
        >>> import jax.numpy as jnp, o2bjax as o2b
        >>> loss, rows = lambda x, row: (x - row) ** 2, jnp.array([1.0, 2.0, 3.0])
        >>> grid = [o2b.classic(o2b.learners.OGD(step_size)) for step_size in (0.0001, 0.1)]
        >>> methods = {"OGD": grid, "Last iterate": o2b.last_iterate(o2b.learners.OGD(0.4))}
        >>> table = o2b.compare(loss, 0.0, rows, methods, steps=1000, seeds=5)
        >>> table.best()["setting"].to_dict()
        {'OGD': 'step_size=0.1', 'Last iterate': ''}
    """
    if not isinstance(methods, Mapping) or not methods or not all(isinstance(name, str) for name in methods):
        raise TypeError('methods must be a dict from names to methods or grids, such as {"OGD": [first, second]}')
    entries = {name: Entry.checked(name, given, options | {"steps": steps}) for name, given in methods.items()}
    runs: list[Run] = []
    results = {}
    for name, entry in entries.items():
        own = entry.options | {"seeds": seeds, "record": _record(record, loss, data, entry.options.get("penalty"))}
        if own["record"] is None and own.get("record_at") is None:
            own["record_at"] = DEFAULT_RECORDS  # Without a record, a sweep keeps no history unless it is told when to.
        results[name], history, ok = entry.run(functools.partial(sweep, loss, x0, data), own)
        # Reading each result at once refuses an unusable record before the other methods have been waited for.
        found = _runs(name, entry.settings, seed_numbers(seeds).tolist(), history, ok)
        runs += [run._replace(gradients=entry.gradients(run.step, data)) for run in found]
    return Comparison(runs, results)


def _record(record: Any, loss: Any, data: PyTree, penalty: PyTree) -> Any:
    if callable(record):
        return _InWrittenOrder(record)
    return _objective_record(loss, data, penalty) if record is None and not isinstance(loss, BatchLoss) else record


def _objective_record(loss: LossFunction, data: PyTree, penalty: PyTree) -> _ObjectiveRecord:
    if callable(data):
        raise ValueError("the objective of a sampling function cannot be evaluated: pass record=, a function of x")
    return _ObjectiveRecord(SampledObjective(loss, as_source(data, 1, "sequential"), None, as_penalty(penalty)))


def _runs(name: str, settings: list[dict[str, Any]], seeds: list[int], history: Any, ok: np.ndarray) -> list[Run]:
    if history is None:
        raise ValueError("there is nothing to compare without a record: steps must be positive and record_at not empty")
    if not (metrics := _metrics(history)):
        raise ValueError("there is nothing to compare: pass record=, or let the BatchLoss return metrics")
    runs: list[Run] = []
    for place, setting in enumerate(settings):
        own = {column: values[place] for column, values in metrics.items()}
        runs += runs_of(name, setting, seeds, history.steps[0, 0], ok[place], own)
    return runs


def _metrics(history: Any) -> dict[str, np.ndarray]:
    """Every metric in a history, by name. A name that is already taken gets a prefix, such as "training"."""
    gaps = jax.tree.map(lambda certificate: certificate.gap, history.certificate, is_leaf=is_certificate)
    regret = {} if history.regret is None else {"regret": history.regret.linearised}
    others = {
        "training": columns_of(getattr(history, "metrics", None), "metric", ""),
        "built-in": columns_of(gaps, "certificate", "certificate ") | regret,
        "state": columns_of(history.states, "state", ""),
    }
    metrics = columns_of(history.values, "value", "")
    for word, columns in others.items():
        metrics |= {f"{word} {name}" if name in metrics else name: values for name, values in columns.items()}
    return metrics


def columns_of(tree: PyTree, unnamed: str, prefix: str) -> dict[str, np.ndarray]:
    """One array for each number in a record, by name. Its axes are the settings, the seeds and the records.

    A bare number is called `unnamed`, and so is one in a list, with its position. A dict's keys get `prefix` in front.
    """
    columns: dict[str, np.ndarray] = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        name = unnamed if not name else f"{unnamed} {name}" if name[0].isdigit() else prefix + name
        if leaf[0, 0, 0].size > _MOST_ENTRIES:
            raise ValueError(f"{name} has {leaf[0, 0, 0].size:,} entries, and a table takes up to {_MOST_ENTRIES}")
        columns |= {
            name + (str(list(index)) if index else ""): leaf[:, :, :, *index] for index in np.ndindex(leaf.shape[3:])
        }
    return columns
