"""An experiment's figures."""

import itertools
import textwrap
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from o2bjax.comparison import side_by_side
from o2bjax.comparison.style import COLOURS, PANEL_HEIGHT, Legend, add_legend, line_styles, tidy
from o2bjax.experiments._trials import Point
from o2bjax.experiments._wealth import BENCHMARKS
from o2bjax.experiments.output._report import Curve, Report

_GUARANTEES = {"regret": ("measured regret / Σα", ":"), "bound": ("bound", "--"), "certificate": ("certificate", "-.")}
# With more curves than these, the figure could not be read.
_MOST_CURVES_WITH_REGRET = 1
_MOST_CURVES_WITH_BOUNDS = 3


def convergence(report: Report) -> Figure:
    """Plots the gap with its bounds. If a number is varied or the metric is not the gap, plots the comparison."""
    if report.config.vary or report.metric != "gap":
        return report.comparison.plot(metric=report.metric, title=_title(report))
    axes = _axes(report)
    axes.set(xscale="log", yscale="log", xlabel="horizon T (steps)", ylabel=report.problem.gap_label)
    legend: Legend = {}
    for curve, style in zip(report.curves, line_styles(), strict=False):
        horizons, gaps, *band = (_column(curve.points, field) for field in ("horizon", "gap", "gap_low", "gap_high"))
        axes.fill_between(horizons, *band, color=style["color"], alpha=0.2, lw=0)  # type: ignore[arg-type]
        remarks = [f"slope {curve.slope:.2f}".replace("-", "−")] if report.config.slopes and curve.slope else []
        remarks += ["diverged where not shown"] * any(point.diverged for point in curve.points)
        legend[axes.plot(horizons, gaps, **style)[0]] = curve.name + (f" ({', '.join(remarks)})" if remarks else "")
    legend |= _draw_guarantees(axes, report.curves)
    if not any((point.gap or 0) > 0 for point in report.points):
        # A logarithmic axis cannot choose its limits without a positive value.
        axes.set(xlim=(1, 10 * report.points[-1].horizon), ylim=(1e-3, 1))
    return add_legend(axes.figure, legend)


def overview(reports: dict[str, Report]) -> Figure:
    first = next(iter(reports.values()))
    comparisons = {name: report.comparison for name, report in reports.items()}
    return side_by_side(comparisons, first.metric, first.config.title)


def wealth(report: Report) -> Figure:
    axes = _axes(report)
    axes.set(xlabel="period", ylabel="log-wealth", xmargin=0)
    benchmarks = {
        name: {"color": grey, "linestyle": dashes}
        for name, grey, dashes in zip(BENCHMARKS, ("0.0", "0.7", "0.4"), "--:", strict=True)
    }
    legend: Legend = {}
    for (name, values), colour in zip(report.wealth.items(), itertools.cycle(COLOURS[:-1])):
        style: Any = benchmarks.get(name, {"color": colour, "zorder": 3})
        legend[axes.plot(np.append(0, values), linewidth=0.9, **style)[0]] = name
    return add_legend(axes.figure, legend)


def _column(points: list[Point], field: str) -> np.ndarray:
    """One field of the points, with NaN for what a log axis cannot show."""
    values = np.array([getattr(point, field) for point in points], float)
    return np.where(values > 0, values, np.nan)


def _draw_guarantees(axes: Axes, curves: list[Curve]) -> Legend:
    """Draws the regret, bound and certificate lines, leaving some out when there are too many curves to read."""
    most = {"regret": _MOST_CURVES_WITH_REGRET, "bound": _MOST_CURVES_WITH_BOUNDS, "certificate": len(curves)}
    has_certificates = any(point.certificate for curve in curves for point in curve.points)
    legend: Legend = {}
    for field, (label, dashes) in _GUARANTEES.items():
        if len(curves) > most[field] or (has_certificates and len(curves) > 1 and field != "certificate"):
            continue
        colours = []
        for curve, style in zip(curves, line_styles(), strict=False):
            values = _column(curve.points, field)
            colours += [style["color"]] * bool(np.isfinite(values).any())
            marker = "_" if len(values) == 1 else None
            axes.plot(_column(curve.points, "horizon"), values, ls=dashes, color=style["color"], lw=1.2, marker=marker)
        if colours:
            legend[Line2D([], [], ls=dashes, lw=1.2, color=colours[0] if len(colours) == 1 else "0.3")] = label
    return legend


def _title(report: Report) -> str:
    return "\n".join(textwrap.fill(line, 64) for line in (report.config.title, report.problem.description) if line)


def _axes(report: Report) -> Axes:
    axes = Figure(figsize=(5.5, PANEL_HEIGHT), layout="constrained").subplots()
    axes.set_title(_title(report), fontsize=10, parse_math=False)
    tidy(axes)
    return axes
