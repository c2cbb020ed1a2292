"""The figure of a comparison."""

import collections
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from o2bjax._numerics import mean_and_interval
from o2bjax.comparison._runs import Run, setting_label
from o2bjax.comparison.style import PANEL_HEIGHT, Legend, add_legend, draw_level, line_styles, tidy

_MOST_COLUMNS = 3  # More would not fit a page's width.
_LOG_SPAN = 8  # Numbers that span a smaller ratio are easier to read on a linear axis.
_MOST_OVER_MEDIAN = 100  # A log axis is cut at this multiple of the median, so one huge run cannot flatten the rest.
_DEEPEST_BAND = 10  # A confidence band is cut off if it reaches more than this factor below the smallest mean.
_LOG_MARGIN = 1.5  # A logarithmic axis reaches this factor beyond its numbers.


class Panel(NamedTuple):
    """What one pair of axes shows: the runs against a varied number, or against the steps if it is None."""

    runs: Sequence[Run]
    best: dict[str, dict[str, Any]]
    against: str | None
    title: str = ""
    counts_gradients: bool = False


def panels_of(runs: Sequence[Run], best: dict[str, dict[str, Any]]) -> list[Panel]:
    """A panel for the steps, and one for each varied number with the others at their `best` values."""
    names = list({name: None for setting in best.values() for name, value in setting.items() if np.isscalar(value)})
    has_curves = len({(run.method, run.step) for run in runs}) > len(best)
    against_steps = [Panel(runs, best, None)] if has_curves or not names else []
    return against_steps + [Panel(runs, best, name) for name in names]


def draw(panels: list[Panel], metric: str, title: str) -> Figure:
    columns = len(panels) if len(panels) <= _MOST_COLUMNS else 2 if len(panels) == 4 else _MOST_COLUMNS
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(max(4.2 * columns, 5.5), PANEL_HEIGHT + 2.8 * (rows - 1)), layout="constrained")
    lines = [_draw_panel(figure.add_subplot(rows, columns, n), panel, metric) for n, panel in enumerate(panels, 1)]
    figure.suptitle(title, fontsize=10, parse_math=False)
    legend: Legend = {}
    for method, line in lines[0].items():
        labels = {setting_label(panel.best[method]) for panel in panels}
        remarks = [f"best: {label}" for label in labels if label] if len(labels) == 1 else []
        if any(not run.ok for panel in panels for run in panel.runs if run.method == method):
            remarks.append("diverged where not shown")
        legend[line] = method + (f" ({'; '.join(remarks)})" if remarks else "")
    return add_legend(figure, legend)


def _draw_panel(axes: Any, panel: Panel, metric: str) -> dict[str, Any]:
    """Draws a panel and returns each method's line, which is flat if the method does not vary the panel's number."""
    places, means, lows, lines, name = [], [], [], {}, panel.against
    cost = "gradients" if panel.counts_gradients else "step"
    for (method, setting), style in zip(panel.best.items(), line_styles(), strict=False):
        own = [run for run in panel.runs if run.method == method]
        is_level = name is not None and not np.isscalar(setting.get(name))
        if name is None or is_level:
            x, band = _bands([run for run in own if run.setting == setting], metric, attrgetter(cost))
        else:
            x, band = _against_setting(own, setting, name, metric)
        if is_level:
            band = band[:, -1:]
            lines[method] = draw_level(axes, band[0, 0], style)
        else:
            lines[method] = axes.plot(x, band[0], **style)[0]
            axes.fill_between(x, *band[1:], color=style["color"], alpha=0.2, lw=0)
            places += x
        means += band[0].tolist()
        lows += band[1].tolist()
    _set_scales(axes, places, means, lows)
    axes.set_title(panel.title, fontsize=10, parse_math=False)
    axes.set_xlabel(name or ("gradients evaluated" if panel.counts_gradients else "step"), parse_math=False)
    axes.set_ylabel(metric + ("" if name is None else " at the last step"), parse_math=False)
    tidy(axes)
    return lines


def _against_setting(runs: list[Run], best: dict[str, Any], name: str, metric: str) -> tuple[list[float], np.ndarray]:
    """The bands at the last record, over the settings that differ from `best` in nothing but `name`."""
    last = max(run.step for run in runs)
    final = [run for run in runs if run.step == last and run.setting | {name: 0} == best | {name: 0}]
    return _bands(final, metric, lambda run: run.setting[name])


def _bands(runs: list[Run], metric: str, place: Callable[[Run], float]) -> tuple[list[float], np.ndarray]:
    """The sorted x values, and three rows over them: the mean over the seeds, and the ends of its 95% interval."""
    samples = collections.defaultdict(list)
    for run in runs:
        samples[place(run)].append(run.metrics.get(metric, np.nan))
    band = np.transpose([mean_and_interval(samples[each], 0.95) for each in sorted(samples)])
    return sorted(samples), np.where(np.isfinite(band), band, np.nan)


def _set_scales(axes: Any, places: list[float], means: list[float], lows: list[float]) -> None:
    positive = [place for place in places if place > 0]
    if positive and min(places) >= 0 and max(positive) >= _LOG_SPAN * min(positive):
        if min(places) > 0:
            axes.set_xscale("log")
        else:
            axes.set_xscale("symlog", linthresh=min(positive))  # This puts 0 one decade below the least other value.
    shown = [mean for mean in means if np.isfinite(mean)]
    if shown and min(shown) > 0 and max(shown) >= _LOG_SPAN * min(shown):
        axes.set_yscale("log")
        bottom = min([*shown, *(low for low in lows if low > min(shown) / _DEEPEST_BAND)])
        axes.set_ylim(bottom / _LOG_MARGIN, _LOG_MARGIN * min(max(shown), _MOST_OVER_MEDIAN * np.median(shown)))
