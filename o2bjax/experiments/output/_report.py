"""An experiment's results as a printed table, a CSV file and a summary."""

import dataclasses
import platform
from importlib import metadata
from typing import Any, NamedTuple

import numpy as np

from o2bjax import __version__
from o2bjax._csv import csv_bytes
from o2bjax.experiments._trials import Point
from o2bjax.experiments.config import Config
from o2bjax.experiments.problems import ExperimentProblem, Reference

VERSION = 1


def versions() -> dict[str, str]:
    libraries = {name: metadata.version(name) for name in ("jax", "jaxlib", "numpy", "scipy")}
    return {"o2bjax": __version__, **libraries, "python": platform.python_version()}


class Curve(NamedTuple):
    """One method's points, with the last one's answer and the domain over which its x* was found."""

    name: str
    domain: str
    points: list[Point]
    answer: list[float] | None

    @property
    def slope(self) -> float | None:
        """The least-squares slope of log gap against log horizon, over the later half of the horizons."""
        later = [(point.horizon, point.gap or 0.0) for point in self.points[(len(self.points) - 1) // 2 :]]
        if len(later) < 2 or min(gap for _, gap in later) <= 0 or len({point.varied for point in self.points}) > 1:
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
    def varied(self) -> str:
        return next(iter(self.config.vary), "")

    def curve_csv(self) -> bytes:
        return csv_bytes([Point._fields, *self.points])

    def wealth_csv(self) -> bytes:
        periods = range(1, self.problem.rows + 1)
        return csv_bytes([["period", *self.wealth], *zip(periods, *map(_finite, self.wealth.values()), strict=True)])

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
                "notes": list(problem.table.notes),
            },
            "references": [reference._asdict() for reference in problem.references.values()],
            "methods": [
                {
                    "name": curve.name,
                    "domain": curve.domain,
                    "slope": curve.slope,
                    "x": curve.answer,
                    "curve": [{k: v for k, v in point._asdict().items() if k != "method"} for point in curve.points],
                }
                for curve in self.curves
            ],
            "log_wealth": {name: _finite(values)[-1] for name, values in self.wealth.items()},
        }

    def text(self) -> str:
        sections = ["\n".join(map(_describe, self.problem.references.values())), *map(self._table, self.curves)]
        if self.wealth:
            rows = [[name, f"{values[-1]:.4f}", f"{np.exp(values[-1]):.4g}"] for name, values in self.wealth.items()]
            sections += [*map(self._holdings, self.curves), _aligned([["", "log-wealth", "wealth"], *rows])]
        return "\n\n".join(filter(None, sections))

    def _holdings(self, curve: Curve) -> str:
        if curve.answer is None:
            return ""
        held = sorted(zip(curve.answer, self.problem.table.columns, strict=True), reverse=True)
        shares = ", ".join(f"{name} {share:.1%}" for share, name in held[:10] if share >= 0.001)
        return f"{curve.name} found the log-wealth {-self.problem.objective(np.array(curve.answer)):.6f}: {shares}"

    def _table(self, curve: Curve) -> str:
        last = curve.points[-1]
        remarks = [f"{last.seeds:,} seed{'s' * (last.seeds > 1)}"]
        if len(self.problem.references) > 1:
            remarks.append(f"x* on {curve.domain}")
        if self.config.slopes and curve.slope is not None:
            remarks.append(f"slope {curve.slope:.2f}")
        if holds := next(filter(None, (point.certificate_holds for point in curve.points)), None):
            remarks.append(f"the certificate holds {holds}")
        rows = [[self.varied, "horizon", "mean gap", "95% interval", "regret/Σα", "bound", "certificate"]]
        for point in curve.points:
            interval = "" if point.gap_low is None else f"{_number(point.gap_low)} to {_number(point.gap_high)}"
            outcome = (
                ["diverged", f"{point.diverged} of {point.seeds}"] if point.diverged else [_number(point.gap), interval]
            )
            varied = "" if point.varied is None else f"{point.varied:g}"
            rows.append(
                [varied, f"{point.horizon:,}", *outcome, *map(_number, (point.regret, point.bound, point.certificate))]
            )
        columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
        return f"{curve.name} ({'; '.join(remarks)})\n" + _aligned(list(zip(*columns, strict=True)))


def _describe(reference: Reference) -> str:
    where = "" if reference.domain == "Unconstrained" else f" on {reference.domain}"
    if not reference.attained:
        return (
            f"The classes are separable, so F has no minimiser. Gaps are measured from its infimum, 0, and regret "
            f"against a point with F = {reference.accuracy:.1e} and norm {reference.norm:.4g} ({reference.solver})."
        )
    accuracy = "" if reference.accuracy is None else f", duality gap {reference.accuracy:.0e}"
    return f"F(x*) = {reference.optimum:.7g} and |x*| = {reference.norm:.4g}{where} ({reference.solver}{accuracy})"


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.2e}"


def _aligned(rows: list[Any]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("".join(cell.rjust(width + 2) for cell, width in zip(row, widths, strict=True)) for row in rows)


def _finite(values: np.ndarray) -> list[float | None]:
    return np.where(np.isfinite(values), values, None).tolist()  # type: ignore[call-overload]


def _spell_infinities(value: Any) -> Any:
    """A box may be infinite, and strict JSON has no such number."""
    if isinstance(value, dict):
        return {key: _spell_infinities(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_spell_infinities, value))
    return str(value) if isinstance(value, float) and not np.isfinite(value) else value
