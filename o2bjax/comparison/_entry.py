"""One named entry of a comparison: its methods, its own options, and how it is run."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from o2bjax._settings import PyTree, Settings, require_count
from o2bjax.conversions import LinearDecay
from o2bjax.engine import DEFAULT_RECORDS, Options, SweepResult, flatten_grid, require_method, varied_settings
from o2bjax.engine.data import count_rows
from o2bjax.optax_adapter import as_method
from o2bjax.tracing import is_users_function
from o2bjax.weights import Suffix

_SHARED = "loss", "x0", "data", "seeds", "record"  # The runs could not be paired if these differed.


class Entry(NamedTuple):
    """What `compare` runs under one name.

    Attributes:
        grid_for: Gives the flat list of methods for a number of steps.
        needs_horizon: Whether that list depends on the number.
        options: The arguments for `sweep`, with `steps`.
    """

    grid_for: Callable[[int], list[Any]]
    needs_horizon: bool
    options: dict[str, Any]

    @classmethod
    def checked(cls, name: str, given: Any, options: dict[str, Any]) -> "Entry":
        """Builds and validates an entry, so that a mistake in any entry shows before the first one runs."""
        if isinstance(given, Mapping):
            if "method" not in given or any(key in given for key in _SHARED):
                raise TypeError(f'{name}: its dict must have the key "method", and none of {", ".join(_SHARED)}')
            given, options = given["method"], options | {key: given[key] for key in given if key != "method"}
        if "resume" in options:
            raise TypeError("compare cannot resume. Each of its results can, in sweep.")
        if "key" in options:
            raise TypeError("compare takes seeds in place of a key")
        steps, is_function = options["steps"], callable(given) and is_users_function(given)

        def grid_for(horizon: int) -> list[Any]:
            grid = flatten_grid(as_method(given(horizon) if is_function else given))[0]
            return grid if is_function else _with_horizon(grid, steps, horizon)  # type: ignore[no-any-return]

        try:
            for method in (grid := grid_for(steps)):
                require_method(method)
            flatten_grid(options.get("oracle"), "oracles")
            horizons = _horizons(options)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{name}: {error}") from None
        needs_horizon = is_function or any(_plans_for(grid, steps))
        for horizon in horizons * needs_horizon:
            try:
                grid_for(max(horizon, 1))
            except ValueError as error:
                raise ValueError(
                    f"{name} is run anew for each record, and cannot be made for {horizon} steps: {error}. "
                    "Choose later steps with record_at=."
                ) from None
        return cls(grid_for, needs_horizon, options)

    @property
    def settings(self) -> list[dict[str, Any]]:
        """The varied numbers of each combination of an oracle and a method."""
        oracles, methods = flatten_grid(self.options.get("oracle"), "oracles")[0], self.grid_for(self.options["steps"])
        return varied_settings([{"oracle": a, "method": b} for a, b in itertools.product(oracles, methods)])

    def run(self, sweep: Callable[..., SweepResult], options: dict[str, Any]) -> tuple[SweepResult, Any, np.ndarray]:
        """The sweep of the full length, the history with the axes (settings, seeds, records), and which runs are ok.

        A method tuned to its horizon is run afresh for each record, since only its final answer is meaningful.
        """
        steps, horizons = options["steps"], _horizons(options)
        if not self.needs_horizon or not horizons:
            return (result := sweep(self.grid_for(steps), **options)), *_on_host(result)

        def until(before: int, horizon: int) -> SweepResult:
            # Also recording at the previous horizon makes a `BatchLoss` average its metrics over the steps since then.
            return sweep(
                self.grid_for(max(horizon, 1)), **options | {"steps": horizon, "record_at": sorted({before, horizon})}
            )

        found = [_on_host(result := until(*pair)) for pair in itertools.pairwise([0, *horizons])]
        history = jax.tree.map(
            lambda *leaves: np.stack([leaf[:, :, -1] for leaf in leaves], 2), *(each[0] for each in found)
        )
        result = result if horizons[-1] == steps else sweep(self.grid_for(steps), **options)
        shaped = jax.tree.map(lambda leaf: jnp.reshape(leaf, result.ok.shape + leaf.shape[2:]), history)
        return dataclasses.replace(result, history=shaped), history, np.stack([each[1] for each in found], axis=2)

    def gradients(self, step: int, data: PyTree) -> float:
        """How many gradients of an example a run has evaluated after `step` steps."""
        size = 1 if data is None else self.options.get("batch_size", 1)
        oracle = flatten_grid(self.options.get("oracle"), "oracles")[0][0]
        if not self.options.get("variance_reduction"):
            return float(step * size * (1 if oracle is None else oracle.evaluations))
        rows = sum(data.layout.counts) if hasattr(data, "layout") else count_rows(data)
        return float(2 * step * size + math.ceil(step / math.ceil(rows / size)) * rows)


def _horizons(options: dict[str, Any]) -> list[int]:
    steps, record_at = require_count("steps", options["steps"], 0), options.get("record_at")
    return list(
        Options(steps, record_at=DEFAULT_RECORDS if record_at is None else record_at).record_offsets(steps).tolist()
    )


def _on_host(result: SweepResult) -> tuple[Any, np.ndarray]:
    """The history and `ok`, with one axis for all the settings."""
    axes = result.ok.ndim - 1
    return jax.tree.map(
        lambda leaf: np.reshape(np.asarray(leaf), (-1, *leaf.shape[axes:])), (result.history, result.ok)
    )  # type: ignore[no-any-return]


def _is_settings(node: Any) -> bool:
    return isinstance(node, Settings)


def _plans_for(node: Any, steps: int) -> Any:
    """Yields the `LinearDecay` schedules and `Suffix` weights inside `node` whose horizon equals `steps`."""
    for part in filter(_is_settings, jax.tree.leaves(node, _is_settings)):
        yield from [part] * (isinstance(part, LinearDecay | Suffix) and bool(np.array_equal(part.steps, steps)))
        yield from _plans_for(list(vars(part).values()), steps)


def _with_horizon(node: Any, steps: int, horizon: int) -> Any:
    def changed(part: Any) -> Any:
        if not any(plans := list(_plans_for(part, steps))):
            return part
        fields = {field.name: getattr(part, field.name) for field in dataclasses.fields(part) if field.init}
        return part.replace(**_with_horizon(fields, steps, horizon) | ({"steps": horizon} if plans[0] is part else {}))

    return jax.tree.map(changed, node, is_leaf=_is_settings)
