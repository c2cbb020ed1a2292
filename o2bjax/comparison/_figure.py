"""The figure of a comparison."""

import collections
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from o2bjax._numerics import mean_and_interval
from o2bjax.comparison._table import Run, setting_label
from o2bjax.comparison.style import PANEL_HEIGHT, Legend, add_legend, draw_level, line_styles, tidy

_MOST_COLUMNS = 3  # More would not fit a page's width.
_LOG_SPAN = 8  # Numbers that span a smaller ratio are easier to read on a linear axis.


class Panel(NamedTuple):
    """What one pair of axes shows: the runs against a varied number, or against the steps if it is None."""

    runs: Sequence[Run]
    best: dict[str, dict[str, Any]]
    against: str | None
    title: str = ""


def panels_of(runs: Sequence[Run], best: dict[str, dict[str, Any]]) -> list[Panel]:
    """One for the steps, and one for each varied number with the others at their `best` values."""
    names = list({name: None for setting in best.values() for name, value in setting.items() if np.isscalar(value)})
    has_curves = len({(run.method, run.step) for run in runs}) > len(best)
    return [Panel(runs, best, against) for against in [None] * (has_curves or not names) + names]


def draw(panels: list[Panel], metric: str, title: str) -> Figure:
    columns = len(panels) if len(panels) <= _MOST_COLUMNS else 2 if len(panels) == 4 else _MOST_COLUMNS
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(max(4.2 * columns, 5.5), PANEL_HEIGHT + 2.8 * (rows - 1)), layout="constrained")
    lines = [_draw_panel(figure.add_subplot(rows, columns, n), panel, metric) for n, panel in enumerate(panels, 1)]
    figure.suptitle(title, fontsize=10, parse_math=False)
    legend: Legend = {}
    for method, line in lines[0].items():
        labels = {setting_label(panel.best[method]) for panel in panels}
        remarks = list(filter(None, labels)) if len(labels) == 1 else []
        if any(not run.ok for panel in panels for run in panel.runs if run.method == method):
            remarks.append("diverged where not shown")
        legend[line] = method + (f" ({'; '.join(remarks)})" if remarks else "")
    return add_legend(figure, legend)


def _draw_panel(axes: Any, panel: Panel, metric: str) -> dict[str, Any]:
    """Returns each method's line."""
    places, means, lines, name = [], [], {}, panel.against
    for (method, setting), style in zip(panel.best.items(), line_styles(), strict=False):
        own = [run for run in panel.runs if run.method == method]
        if name is None:
            x, band = _bands([run for run in own if run.setting == setting], metric, lambda run: run.step)
        else:
            x, band = _against_setting(own, setting, name, metric)
        if name is None or name in setting:
            lines[method] = axes.plot(x, band[0], **style)[0]
            axes.fill_between(x, *band[1:], color=style["color"], alpha=0.2, lw=0)
            places += x
        else:
            lines[method] = draw_level(axes, band[0][0], style)
        means += band[0].tolist()
    _set_scales(axes, places, means)
    axes.set_title(panel.title, fontsize=10, parse_math=False)
    axes.set_xlabel("step" if name is None else name, parse_math=False)
    axes.set_ylabel(metric + ("" if name is None else " at the last step"), parse_math=False)
    tidy(axes)
    return lines


def _against_setting(runs: list[Run], best: dict[str, Any], name: str, metric: str) -> tuple[list[float], np.ndarray]:
    last = max(run.step for run in runs)
    final = [run for run in runs if run.step == last and run.setting | {name: 0} == best | {name: 0}]
    return _bands(final, metric, lambda run: run.setting.get(name, 0))


def _bands(runs: list[Run], metric: str, place: Callable[[Run], float]) -> tuple[list[float], np.ndarray]:
    """The places in order, and the rows mean, low and high over the seeds at each."""
    samples = collections.defaultdict(list)
    for run in runs:
        samples[place(run)].append(run.metrics.get(metric, np.nan))
    band = np.transpose([mean_and_interval(samples[each], 0.95) for each in sorted(samples)])
    return sorted(samples), np.where(np.isfinite(band), band, np.nan)


def _set_scales(axes: Any, places: list[float], means: list[float]) -> None:
    positive = [place for place in places if place > 0]
    if positive and min(places) >= 0 and max(positive) >= _LOG_SPAN * min(positive):
        # A grid may hold 0, which then stands one decade below its least other value.
        axes.set_xscale(**{"value": "log"} if min(places) > 0 else {"value": "symlog", "linthresh": min(positive)})
    shown = [mean for mean in means if np.isfinite(mean)]
    if shown and min(shown) > 0 and max(shown) >= _LOG_SPAN * min(shown):
        axes.set_yscale("log")
        # A run that blew up without failing would otherwise flatten all the others.
        axes.set_ylim(min(shown) / 1.5, 1.5 * min(max(shown), 100 * np.median(shown)))
