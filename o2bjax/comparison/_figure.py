"""The figure of a comparison."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from o2bjax._numerics import mean_and_interval
from o2bjax.comparison._table import Run
from o2bjax.comparison.style import Legend, add_legend, draw_level, line_styles, tidy

_MOST_PANELS = 4  # More would not fit a page's width.
_LOG_SPAN = 8  # Numbers that span a smaller ratio are easier to read on a linear axis.


def draw(runs: Sequence[Run], best: dict[str, dict[str, Any]], metric: str, title: str) -> Figure:
    """One panel for the steps, and one for each varied number with the others at their `best` values."""
    names = list({name: None for setting in best.values() for name, value in setting.items() if np.isscalar(value)})
    has_curves = len({(run.method, run.step) for run in runs}) > len(best)
    panels = ([None] * (has_curves or not names) + names)[:_MOST_PANELS]
    figure = Figure(figsize=(max(4.2 * len(panels), 5.5), 4.0), layout="constrained")
    legend: Legend = {}
    for axes, name in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        places, means = [], []
        for (method, setting), style in zip(best.items(), line_styles(), strict=False):
            own = [run for run in runs if run.method == method]
            if name is None:
                x, band = _bands([run for run in own if run.setting == setting], metric, lambda run: run.step)
            else:
                x, band = _against_setting(own, setting, name, metric)
            if name is None or name in setting:
                line = axes.plot(x, band[0], **style)[0]
                axes.fill_between(x, *band[1:], color=style["color"], alpha=0.2, lw=0)
                places += x
            else:
                line = draw_level(axes, band[0][0], style)
            means += band[0].tolist()
            if name == panels[0]:
                label = next(run.label for run in own if run.setting == setting)
                legend[line] = method + (f" ({label})" if label else "")
        _set_scales(axes, places, means)
        axes.set_xlabel("step" if name is None else name, parse_math=False)
        axes.set_ylabel(metric + ("" if name is None else " at the last step"), parse_math=False)
        tidy(axes)
    figure.suptitle(title, fontsize=10, parse_math=False)
    add_legend(figure, legend)
    return figure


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
