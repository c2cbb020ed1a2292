"""The look of every figure. They are drawn without pyplot, so they need no display and touch no global state."""

import itertools
import textwrap
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

COLOURS = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"
"""Okabe and Ito's colours, which colour-blind readers can tell apart."""

PANEL_HEIGHT = 3.7
"""The height of a figure with one row of panels, in inches."""

_MARKERS = "os^Dv<>P"  # These keep the lines apart in print.
_CHARACTERS_AN_INCH = 15  # About this many fit in the legend's font, which decides its number of columns.

Legend: TypeAlias = dict[Any, str]


def line_styles() -> Iterator[dict[str, Any]]:
    for colour, marker in zip(itertools.cycle(COLOURS), itertools.cycle(_MARKERS)):
        yield {"color": colour, "marker": marker, "markersize": 4, "linewidth": 1.5}


def tidy(axes: Any) -> None:
    axes.grid(color="0.9", linewidth=0.6)
    axes.set_axisbelow(True)
    axes.tick_params(labelsize=9)
    axes.spines[["top", "right"]].set_visible(False)


def draw_level(axes: Any, level: float, style: dict[str, Any]) -> Any:
    """Draws a horizontal dashed line, for a method that does not depend on the quantity on the x axis."""
    across = np.linspace(0, 1, 9)
    flat = style | {"linewidth": 1.0, "markevery": [1, 7], "transform": axes.get_yaxis_transform()}
    return axes.plot(across, np.full_like(across, level), "--", **flat)[0]


def add_legend(figure: Any, legend: Legend) -> Any:
    """Puts the legend below the axes, and makes the figure taller to hold it."""
    labels = [textwrap.fill(label, 80) for label in legend.values()]
    columns = int(np.clip(_CHARACTERS_AN_INCH * figure.get_figwidth() // (max(map(len, labels)) + 7), 1, 3))
    figure.set_figheight(figure.get_figheight() + 0.19 * -(-len(labels) // columns))
    box = figure.legend(
        legend, ["-"] * len(labels), loc="outside lower center", ncols=columns, frameon=False, fontsize=8.5
    )
    for text, label in zip(box.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False)  # It is set here, because a legend drops labels that start with _.
    return figure
