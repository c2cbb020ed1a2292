"""An experiment's figures. They are drawn without pyplot, so they need no display and touch no global state."""

import io
import itertools
import textwrap
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from o2bjax.experiments._trials import Point
from o2bjax.experiments._wealth import BENCHMARKS
from o2bjax.experiments.output._report import Curve, Report

# Okabe and Ito's colours, with markers that keep the lines apart in print.
_COLOURS = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"
_MARKERS = "os^Dv<>P"
_GUARANTEES = {"regret": ("measured regret / Σα", ":"), "bound": ("bound", "--"), "certificate": ("certificate", "-.")}
_MOST_CURVES_WITH_REGRET = 1
_MOST_CURVES_WITH_BOUNDS = 3

Legend = dict[Any, str]


def convergence_png(report: Report) -> bytes:
    """The gap against the horizon or, if the config varies a number, against that at the last horizon."""
    axes = _axes(report)
    axes.set(xscale="log", yscale="log")
    legend: Legend = {}
    for curve, style in zip(report.curves, _styles(), strict=False):
        line = _draw_varied(axes, curve, style) if report.varied else _draw_gap(axes, curve.points, "horizon", style)
        remarks = [f"slope {curve.slope:.2f}".replace("-", "−")] if report.config.slopes and curve.slope else []
        remarks += ["diverged where not shown"] * any(point.diverged for point in curve.points)
        legend[line] = curve.name + (f" ({', '.join(remarks)})" if remarks else "")
    if report.varied:
        axes.set_xlabel(report.varied.replace("_", " "), parse_math=False)
        axes.set_ylabel(f"{report.problem.gap_label} after {report.config.steps:,} steps")
    else:
        legend |= _draw_guarantees(axes, report.curves)
        axes.set(xlabel="horizon T (steps)", ylabel=report.problem.gap_label)
    if not any((point.gap or 0) > 0 for point in report.points):
        axes.set(xlim=(1, 10 * report.config.steps), ylim=(1e-3, 1))  # a log axis cannot scale itself to nothing
    return _png(axes, legend)


def wealth_png(report: Report) -> bytes:
    axes = _axes(report)
    axes.set(xlabel="period", ylabel="log-wealth", xmargin=0)
    benchmarks = {
        name: {"color": grey, "linestyle": dashes}
        for name, grey, dashes in zip(BENCHMARKS, ("0.0", "0.7", "0.4"), "--:", strict=True)
    }
    legend: Legend = {}
    for (name, values), colour in zip(report.wealth.items(), itertools.cycle(_COLOURS[:-1])):
        style: Any = benchmarks.get(name, {"color": colour, "zorder": 3})
        legend[axes.plot(np.append(0, values), linewidth=0.9, **style)[0]] = name
    return _png(axes, legend)


def _styles() -> Iterator[dict[str, Any]]:
    for colour, marker in zip(itertools.cycle(_COLOURS), itertools.cycle(_MARKERS)):
        yield {"color": colour, "marker": marker, "markersize": 4, "linewidth": 1.5}


def _column(points: list[Point], field: str) -> np.ndarray:
    """With NaN for what a log axis cannot show."""
    values = np.array([getattr(point, field) for point in points], float)
    return np.where(values > 0, values, np.nan)


def _draw_gap(axes: Axes, points: list[Point], against: str, style: dict[str, Any]) -> Line2D:
    x = _column(points, against)
    axes.fill_between(x, _column(points, "gap_low"), _column(points, "gap_high"), color=style["color"], alpha=0.2, lw=0)
    return axes.plot(x, _column(points, "gap"), **style)[0]


def _draw_varied(axes: Axes, curve: Curve, style: dict[str, Any]) -> Line2D:
    points = [point for point in curve.points if point.horizon == curve.points[-1].horizon]
    if points[0].varied is not None:
        return _draw_gap(axes, points, "varied", style)
    across = np.linspace(0, 1, 9)
    flat: Any = style | {"linewidth": 1.0, "markevery": [1, 7], "transform": axes.get_yaxis_transform()}
    return axes.plot(across, np.full_like(across, _column(points, "gap")[0]), "--", **flat)[0]


def _draw_guarantees(axes: Axes, curves: list[Curve]) -> Legend:
    """Draws as many kinds as leave the figure readable."""
    most = {"regret": _MOST_CURVES_WITH_REGRET, "bound": _MOST_CURVES_WITH_BOUNDS, "certificate": len(curves)}
    has_certificates = any(point.certificate for curve in curves for point in curve.points)
    legend: Legend = {}
    for field, (label, dashes) in _GUARANTEES.items():
        if len(curves) > most[field] or (has_certificates and len(curves) > 1 and field != "certificate"):
            continue
        drawn = False
        for curve, style in zip(curves, _styles(), strict=False):
            values = _column(curve.points, field)
            drawn |= bool(np.isfinite(values).any())
            marker = "_" if len(values) == 1 else None
            axes.plot(_column(curve.points, "horizon"), values, ls=dashes, color=style["color"], lw=1.2, marker=marker)
        if drawn:
            legend[Line2D([], [], ls=dashes, lw=1.2, color=_COLOURS[0] if len(curves) == 1 else "0.3")] = label
    return legend


def _axes(report: Report) -> Axes:
    axes = Figure(figsize=(5.5, 4.0), layout="constrained").subplots()
    title = "\n".join(textwrap.fill(line, 64) for line in (report.config.title, report.problem.description) if line)
    axes.set_title(title, fontsize=10, parse_math=False)
    axes.grid(color="0.9", linewidth=0.6)
    axes.set_axisbelow(True)
    axes.tick_params(labelsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _png(axes: Axes, legend: Legend) -> bytes:
    figure: Any = axes.figure
    labels = [textwrap.fill(label, 80) for label in legend.values()]
    columns = int(np.clip(84 // (max(map(len, labels)) + 7), 1, 3))
    figure.set_figheight(3.7 + 0.19 * -(-len(labels) // columns))
    box = figure.legend(
        legend, ["-"] * len(labels), loc="outside lower center", ncols=columns, frameon=False, fontsize=8.5
    )
    for text, label in zip(box.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False)  # set here, because a legend drops labels that start with _
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=300)
    return file.getvalue()
