"""The rows of a comparison, which its table and its figure both read."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np


class Run(NamedTuple):
    """What one seed of one setting of a method had reached at one step.

    Attributes:
        gradients: How many gradients of an example it had evaluated by then, if that is known.
    """

    method: str
    setting: dict[str, Any]
    seed: int
    step: int
    ok: bool
    metrics: dict[str, float]
    gradients: float | None = None

    @property
    def label(self) -> str:
        return setting_label(self.setting)


def setting_label(setting: dict[str, Any]) -> str:
    shown = {name: f"{value:.8g}" if isinstance(value, float) else value for name, value in setting.items()}
    return ", ".join(f"{name}={value}" for name, value in shown.items())


def runs_of(
    method: str, setting: dict[str, Any], seeds: Sequence[int], steps: Any, ok: Any, metrics: dict[str, Any]
) -> Iterator[Run]:
    """The rows for one setting. Each metric has the axes (seeds, steps), as `ok` may. A run that failed has NaN."""
    ok = np.broadcast_to(np.reshape(ok, (len(seeds), -1)), (len(seeds), len(steps)))
    values = {name: np.where(ok, np.asarray(each, float), np.nan) for name, each in metrics.items()}
    for place, record in np.ndindex(len(seeds), len(steps)):
        measured = {name: float(each[place, record]) for name, each in values.items()}
        yield Run(method, setting, seeds[place], int(steps[record]), bool(ok[place, record]), measured)
