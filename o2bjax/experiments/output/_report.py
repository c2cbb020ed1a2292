"""An experiment's results, and its CSV files and summary."""

import dataclasses
import functools
import platform
from importlib import metadata
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from o2bjax import __version__
from o2bjax._csv import csv_bytes
from o2bjax.comparison import Comparison, Run, frame_bytes, runs_of, setting_label
from o2bjax.experiments._trials import Point, finite_or_none
from o2bjax.experiments.config import Config
from o2bjax.experiments.problems import ExperimentProblem

if TYPE_CHECKING:
    import pandas as pd

VERSION = 1


def versions() -> dict[str, str]:
    libraries = {name: metadata.version(name) for name in ("jax", "jaxlib", "numpy", "scipy")}
    return {"o2bjax": __version__, **libraries, "python": platform.python_version()}


class Curve(NamedTuple):
    """One method's points, with the last one's answer and the domain over which its x* was found.

    Attributes:
        settings: For each point, the varied numbers.
        by_seed: For each point, the metrics of every seed, if they were kept.
    """

    name: str
    domain: str
    points: list[Point]
    answer: list[Any] | None
    settings: list[dict[str, float]]
    by_seed: list[dict[str, list[float | None]]]

    def runs(self) -> list[Run]:
        """The rows of the comparison table. If per-seed values were not stored, their mean acts as a single seed."""
        runs: list[Run] = []
        for point, setting, by_seed in zip(self.points, self.settings, self.by_seed, strict=True):
            metrics = {
                name: np.array(values, float)[:, None] for name, values in (by_seed or {"gap": [point.gap]}).items()
            }
            ok = np.isfinite(metrics["gap"][:, 0])
            runs += runs_of(self.name, setting, range(len(ok)), [point.horizon], ok, metrics)
        return runs

    def scores(self) -> list[dict[str, float | None]]:
        """For each point, the means of the metrics that `Point` has no field for."""
        return [
            {
                name: finite_or_none(np.array(values, float).mean())
                for name, values in each.items()
                if name not in Point._fields
            }
            for each in self.by_seed
        ]

    @property
    def slope(self) -> float | None:
        """The least-squares slope of log gap against log horizon, over the later half of the horizons."""
        later = [(point.horizon, point.gap or 0.0) for point in self.points[(len(self.points) - 1) // 2 :]]
        if len(later) < 2 or min(gap for _, gap in later) <= 0 or self.settings[0] != self.settings[-1]:
            return None
        log_horizons, log_gaps = np.log(later).T
        return float(np.polyfit(log_horizons, log_gaps, 1)[0])


@dataclasses.dataclass(frozen=True)
class Report:
    """Everything that an experiment found.

    Attributes:
        wealth: The log-wealth over time of a portfolio's players and benchmarks, by name.
    """

    config: Config
    problem: ExperimentProblem
    curves: list[Curve]
    wealth: dict[str, np.ndarray]

    @property
    def points(self) -> list[Point]:
        return [point for curve in self.curves for point in curve.points]

    @property
    def has_seeds(self) -> bool:
        """Whether every seed's values are known, which they are not in a folder that 0.1.0 began."""
        return all(all(curve.by_seed) for curve in self.curves)

    @property
    def metric(self) -> str:
        return self.config.metric if self.has_seeds else "gap"

    @functools.cached_property
    def comparison(self) -> Comparison:
        return Comparison([run for curve in self.curves for run in curve.runs()])

    def best(self) -> "pd.DataFrame":
        return self.comparison.best(self.metric)

    def tables(self) -> dict[str, bytes]:
        """The CSV files, by name."""
        names = ["objective", *self.problem.scores(self.problem.x0)]
        rows = [
            [*point, setting_label(setting), *map(scores.get, names)]
            for curve in self.curves
            for point, setting, scores in zip(curve.points, curve.settings, curve.scores(), strict=True)
        ]
        files = {"curve.csv": csv_bytes([[*Point._fields, "setting", *names], *rows])}
        if self.has_seeds:
            files["seeds.csv"] = frame_bytes(self.comparison.to_frame().rename(columns={"step": "horizon"}))
            files["best.csv"] = frame_bytes(self.best().reset_index())
        if self.wealth:
            columns = range(1, self.problem.rows + 1), *map(finite_or_none, self.wealth.values())
            files["wealth.csv"] = csv_bytes([["period", *self.wealth], *zip(*columns, strict=True)])
        return files

    def summary(self) -> dict[str, Any]:
        problem = self.problem
        return {
            "version": VERSION,
            "versions": versions(),
            "config": _spell_infinities(self.config.model_dump()),
            "problem": {
                "description": problem.description,
                "rows": problem.rows,
                "features": problem.width,
                "D": float(problem.variables()["D"]()),
                "notes": problem.notes,
            },
            "references": [reference._asdict() for reference in problem.references.values()],
            "methods": [
                {
                    "name": curve.name,
                    "domain": curve.domain,
                    "slope": curve.slope,
                    "x": curve.answer,
                    "curve": [
                        {k: v for k, v in point._asdict().items() if k != "method"} | {"setting": setting} | scores
                        for point, setting, scores in zip(curve.points, curve.settings, curve.scores(), strict=True)
                    ],
                }
                for curve in self.curves
            ],
            "log_wealth": {name: finite_or_none(values[-1]) for name, values in self.wealth.items()},
        }


def overview(reports: dict[str, Report]) -> "pd.DataFrame":
    """Each method's best setting on each data set."""
    import pandas as pd

    return pd.concat({name: report.best() for name, report in reports.items()}, names=["data"])


def _spell_infinities(value: Any) -> Any:
    """A box may be infinite, and strict JSON has no such number."""
    if isinstance(value, dict):
        return {key: _spell_infinities(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_spell_infinities, value))
    return str(value) if isinstance(value, float) and not np.isfinite(value) else value
