"""What `solve` and `certify` return."""

import dataclasses
import io
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from o2bjax._files import write_atomically
from o2bjax._settings import PyTree


@dataclasses.dataclass(frozen=True)
class Proof:
    """An interval that holds the true gap of a point: `floor ≤ F(point) − min F ≤ gap`.

    Attributes:
        floor: How much lower the best point that was met is. It can be negative only if rounding has put the given
            point outside the domain.
        gap: The proved bound. It is infinite if nothing could be proved.
        x: The best point that was met, shaped like the one given.
        value: F at the point that was given, with the penalty.
        slope: What rounding has left of the slope where the domain is unbounded. No point at the distance R from `x`
            is better than the given one by more than `gap + slope × R`.
        epochs: The passes over the data that it took.
        reason: Why `gap` is infinite or more than 1.5 times `floor`, or None.
    """

    floor: float
    gap: float
    x: PyTree
    value: float
    slope: float
    epochs: float
    reason: str | None = None


class Trace(NamedTuple):
    """A solve as it stood after each pass.

    Attributes:
        epochs: The rows read so far, in units of the table.
        values: F at the best point so far.
        gaps: The bound on how far that is above the minimum. It is infinite until there is a proof.
    """

    epochs: np.ndarray
    values: np.ndarray
    gaps: np.ndarray


@dataclasses.dataclass(frozen=True)
class Solution:
    """An answer with its proof: `value − min F ≤ gap`.

    Attributes:
        x: The answer, shaped like `x0`.
        value: F there, with the penalty.
        gap: The proved bound. It is infinite if nothing could be proved.
        converged: Whether `gap ≤ atol + rtol × |value|`.
        slope: As in `Proof`.
        epochs: The rows that were read, in units of the table.
        history: The values and the gaps along the way.
        reason: Why it has not converged, or None.
    """

    x: PyTree
    value: float
    gap: float
    converged: bool
    slope: float
    epochs: float
    history: Trace = dataclasses.field(repr=False)
    reason: str | None = None

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Draws the history on a Matplotlib figure, which it returns, and saves to `path` if that is given."""
        from matplotlib import pyplot
        from matplotlib.figure import Figure

        figure = (pyplot.figure if path is None else Figure)(figsize=(6, 3.8), layout="constrained")
        axes, (epochs, values, gaps) = figure.subplots(), self.history
        if np.isfinite(self.gap):
            axes.plot(epochs, values - self.value + self.gap, ".-", label="upper bound, from the final proof")
        above = np.where(values > values.min(), values - values.min(), np.nan)
        axes.plot(epochs, above, ".-", color="C1", label="lower bound, from the final value")
        axes.plot(
            epochs, np.where(np.isfinite(gaps), gaps, np.nan), "k*", markersize=10, label="gap proved at the time"
        )
        axes.set(xlabel="epochs", ylabel="distance above the minimum, F(x) − min F", yscale="log")
        axes.grid(alpha=0.3)
        axes.legend()
        if path is not None:
            figure.savefig(picture := io.BytesIO(), format=Path(path).suffix[1:] or "png", dpi=150)
            write_atomically(Path(path), picture.getvalue())
        return figure
