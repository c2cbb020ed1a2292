"""The runs of a comparison as a tidy table, and each method's best setting."""

import io
import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from o2bjax._csv import csv_bytes
from o2bjax._files import write_atomically
from o2bjax._numerics import mean_and_interval
from o2bjax.comparison._runs import Run  # Pickles made by 0.2.0 look the class up here.

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

FIGURE_FORMATS = "png", "pdf", "svg"
_FIXED_COLUMNS = "method", "setting", "seed", "step", "ok"

_SCORE = "(accuracy|acc|auc)"
_ROWS = "(train|training|test|val|valid|validation|eval|holdout)"
# The whole name must match, because a longer one such as `accuracy_drop` may be a loss.
_HIGHER_IS_BETTER = re.compile(
    rf"({_ROWS}[ _./-])?((balanced|roc)[ _-])?{_SCORE}([ _./-]{_ROWS})?(\[[\d, ]+\])?", re.IGNORECASE
)
_MENTIONS_SCORE = re.compile(rf"(\b|_){_SCORE}(\b|_)", re.IGNORECASE)


def _is_maximized(metric: str, maximize: bool | None) -> bool:
    """What the caller asked for, or else what the metric's name says."""
    if maximize is not None:
        return maximize
    if _HIGHER_IS_BETTER.fullmatch(metric):
        return True
    if _MENTIONS_SCORE.search(metric):
        warnings.warn(f"a lower {metric!r} is taken to be better; pass maximize=True or False", stacklevel=3)
    return False


class Comparison:
    """What `compare` returns.

    Attributes:
        metrics: The names of the measured columns. The first is the default for `best` and `plot`.
        results: Each method's `SweepResult`, whose axes are its settings in order and the seeds.
    """

    def __init__(self, runs: Sequence[Run], results: dict[str, Any] | None = None) -> None:
        self._runs, self.results = list(runs), results or {}
        self.metrics = list({name: None for run in runs for name in run.metrics})
        if clashes := set(self.metrics) & set(_FIXED_COLUMNS):
            raise ValueError(f"a record cannot be called {clashes.pop()!r}, since the table has such a column already")

    def __repr__(self) -> str:
        maximize = bool(_HIGHER_IS_BETTER.fullmatch(self.metrics[0]))
        aim = f"the {'highest' if maximize else 'lowest'} {self.metrics[0]}"
        return f"Each method's setting with {aim} at the last record:\n{self.best(maximize=maximize).to_string()}"

    def _column_of(self, setting: str) -> str:
        return f"setting {setting}" if setting in (*_FIXED_COLUMNS, *self.metrics) else setting

    def to_frame(self) -> "pd.DataFrame":
        """A row for each method, setting, seed and record.

        The columns are `method`, `setting` as text, each varied number, `seed`, `step`, `ok`, and the metrics.
        If a step costs some methods more than others, a last column counts the `gradients evaluated`.
        """
        import pandas as pd

        varied = {name: self._column_of(name) for run in self._runs for name in run.setting}
        columns = ["method", "setting", *varied.values(), "seed", "step", "ok", *self.metrics]
        rows = [
            [run.method, run.label, *(run.setting.get(name, np.nan) for name in varied), run.seed, run.step, run.ok]
            + [run.metrics.get(name, np.nan) for name in self.metrics]
            for run in self._runs
        ]
        frame = pd.DataFrame(rows, columns=columns)
        if len({run.gradients / run.step for run in self._runs if run.gradients}) > 1:
            frame["gradients evaluated"] = [run.gradients for run in self._runs]
        return frame

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Writes `to_frame()` to a file in which no name can pass for a spreadsheet's formula."""
        write_atomically(path, frame_bytes(self.to_frame()))

    def _metric(self, metric: str | None) -> str:
        if metric not in (None, *self.metrics):
            raise ValueError(f"there is no metric {metric!r}; the table has {', '.join(map(repr, self.metrics))}")
        return metric or self.metrics[0]

    def best(
        self, metric: str | None = None, *, maximize: bool | None = None, confidence: float = 0.95
    ) -> "pd.DataFrame":
        """Each method's best setting by the mean at its last record, in a row under its name, the best method first.

        A setting on which any seed failed is chosen only if every setting has a failure. Choosing on the seeds that
        are then reported flatters a large grid a little, so confirm a close result on new seeds.

        Args:
            metric: The column to judge by.
            maximize: Whether more is better. By default it is only for the names `accuracy`, `acc` and `AUC`, alone or
                with a word for the rows, as in `test_accuracy`.
            confidence: The level of the intervals, which are Student's.

        Returns:
            `mean`, `low` and `high` are over the seeds. `difference`, `difference_low` and `difference_high` are of
            each seed's value minus that of the best method on the same seed. `on_edge` says that the grid should be
            wider, since a chosen value other than 0 is the smallest or the largest in its grid.
        """
        import pandas as pd

        metric = self._metric(metric)
        sign = -1 if _is_maximized(metric, maximize) else 1

        def rank(values: pd.Series) -> float:
            """Less is better, and a failed seed puts its setting last."""
            return np.nan_to_num(sign * values.mean(skipna=False), nan=np.inf, posinf=np.inf)

        chosen = {}
        for method, by_setting in self._final_values(metric).items():
            chosen[method] = min(by_setting.items(), key=lambda pair: rank(pair[1]))
        order = sorted(chosen, key=lambda method: rank(chosen[method][1]))
        leader, rows = chosen[order[0]][1], []
        for method in order:
            label, values = chosen[method]
            # A deterministic method has a single run, which is paired with every seed of the other.
            own, other = (each if len(each) > 1 else each.iloc[0] for each in (values, leader))
            bands = (mean_and_interval(np.atleast_1d(each), confidence) for each in (values, own - other))
            rows.append([label, *(float(number) for band in bands for number in band), self._is_on_edge(method, label)])
        columns = ["setting", "mean", "low", "high", "difference", "difference_low", "difference_high", "on_edge"]
        return pd.DataFrame(rows, pd.Index(order, name="method"), columns)

    def _final_values(self, metric: str) -> "dict[str, dict[str, pd.Series]]":
        """For each method and setting, the metric at the last record by seed."""
        frame, found = self.to_frame().drop_duplicates(["method", "setting", "seed", "step"]), {}
        for method, rows in frame.groupby("method", sort=False):
            last = rows[rows["step"] == rows["step"].max()].set_index("seed")
            found[method] = {label: each[metric] for label, each in last.groupby("setting", sort=False)}
        return found

    def _settings(self, method: str) -> dict[str, dict[str, Any]]:
        return {run.label: run.setting for run in self._runs if run.method == method}

    def _is_on_edge(self, method: str, label: str) -> bool:
        settings = self._settings(method)
        for name, value in settings[label].items():
            # Arrays have no order, and a grid that ends at 0 cannot be widened there.
            if np.isscalar(value) and value != 0:
                grid = {each[name] for each in settings.values()}
                if len(grid) > 1 and value in (min(grid), max(grid)):
                    return True
        return False

    def plot(
        self,
        path: str | os.PathLike[str] | None = None,
        metric: str | None = None,
        *,
        maximize: bool | None = None,
        title: str = "",
        against: Literal["steps", "gradients"] = "steps",
    ) -> "Figure":
        """Draws each method's best setting against the steps, and the last record against each varied number.

        Args:
            path: A file to write, which ends in .png, .pdf or .svg.
            metric: The column to draw and to judge by.
            maximize: As in `best`.
            title: A line above the figure.
            against: `"gradients"` draws the curves against the number of per-example gradients, which is the fair
                cost where the batch sizes differ. Each function value that `TwoPoint` evaluates counts as one.
        """
        from o2bjax.comparison._figure import draw, panels_of

        suffix = None if path is None else Path(path).suffix[1:].lower()
        if suffix is not None and suffix not in FIGURE_FORMATS:
            raise ValueError(f"a figure's file must end in .png, .pdf or .svg, and {path} does not")
        metric = self._metric(metric)
        if against not in ("steps", "gradients"):
            raise ValueError(f'against must be "steps" or "gradients", got {against!r}')
        if against == "gradients" and self._runs[0].gradients is None:
            raise ValueError("this comparison has not counted its gradients; make it again with compare")
        panels = panels_of(*self._runs_and_best(metric, _is_maximized(metric, maximize)))
        figure = draw([panel._replace(counts_gradients=against == "gradients") for panel in panels], metric, title)
        if path is not None and suffix is not None:
            write_atomically(path, figure_bytes(figure, suffix))
        return figure

    def _runs_and_best(self, metric: str, maximize: bool | None) -> tuple[list[Run], dict[str, dict[str, Any]]]:
        labels = self.best(metric, maximize=maximize)["setting"]
        methods = dict.fromkeys(run.method for run in self._runs)
        return self._runs, {method: self._settings(method)[labels[method]] for method in methods}


def side_by_side(comparisons: dict[str, Comparison], metric: str, title: str) -> "Figure":
    """A panel for each comparison of the same methods, against the first varied number or else the steps."""
    from o2bjax.comparison._figure import draw, panels_of

    panels = []
    for name, comparison in comparisons.items():
        own = panels_of(*comparison._runs_and_best(metric, None))
        panels.append(next((panel for panel in own if panel.against), own[0])._replace(title=name))
    return draw(panels, metric, title)


def frame_bytes(frame: "pd.DataFrame") -> bytes:
    return csv_bytes([frame.columns, *frame.astype(object).where(frame.notna(), None).itertuples(index=False)])


def figure_bytes(figure: "Figure", suffix: str) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format=suffix, dpi=300)
    return file.getvalue()
