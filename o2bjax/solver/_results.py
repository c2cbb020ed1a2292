"""What `solve` and `certify` return."""

import dataclasses
import functools
import io
import os
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from o2bjax._files import write_atomically
from o2bjax._settings import PyTree
from o2bjax.solver._status import REASONS, Status, reason_for


class SearchResult(NamedTuple):
    """What a search found, as flat arrays.

    Attributes:
        history: The epochs, the best value and the gap after each pass, and then NaN.
        first_value: The objective at the start. Its distance above the minimum is between `floor` and `first_gap`.
        bound: The proved lower bound on the objective.
        violation: The largest constraint violation at `x`. `first_violation` is the same at the start.
    """

    x: Any
    value: Any
    gap: Any
    slope: Any
    epochs: Any
    status: Any
    history: Any
    first_value: Any
    first_gap: Any
    floor: Any
    bound: Any = -np.inf
    violation: Any = 0.0
    first_violation: Any = 0.0
    multipliers: Any = ()


class _Explained:
    """Turns a status into words."""

    x: PyTree
    epochs: Any
    status: Any
    _near_zero = "pass atol"

    @functools.cached_property
    def reason(self) -> Any:
        """Why the gap is not as small as was asked, or None. Stacked results give an array of these."""
        is_narrow = any(leaf.dtype.itemsize < 8 for leaf in jax.tree.leaves(self.x))
        in_float64 = ". The answer is rounded to float32 like x0, so a float64 x0 may do better" * is_narrow

        def words(status: int, epochs: float) -> str | None:
            return reason_for(status, near_zero=self._near_zero, epochs=epochs, in_float64=in_float64)

        return np.vectorize(words, otypes=[object])(self.status, self.epochs)[()]

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A result that release 0.2 pickled has a reason, and no status.
        reason = state.get("reason") or ""
        matches = (status for status, words in REASONS.items() if reason.split()[:4] == words.split()[:4])
        vars(self).update({"status": int(next(matches, Status.CONVERGED))} | state)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Proof(_Explained):
    """An interval that holds the true gap of a point: `floor ≤ F(point) − min F ≤ gap`. It is a pytree.

    Attributes:
        floor: How much lower the best point that was met is. It can be negative only if the given point violates a
            constraint, or if rounding has put it outside the domain.
        gap: The proved bound. It is infinite if nothing could be proved.
        x: The best point that was met, shaped like the one given.
        value: F at the point that was given, with the penalty.
        slope: The norm of the gradient that rounding has left uncancelled where the domain is unbounded. No point at
            the distance R from `x` is better than the given one by more than `gap + slope × R`.
        epochs: The passes over the data that it took.
        status: A number, which is 0 unless there is a `reason`.
        violation: The largest excess of a constraint at the point that was given, or 0.
        multipliers: As in `Solution`, at the best point.
        reason: Why `gap` is infinite or more than 1.5 times `floor`, or None. Read it outside any transformation.
    """

    floor: float
    gap: float
    x: PyTree
    value: float
    slope: float
    epochs: float
    status: int
    violation: float = 0.0
    multipliers: tuple[Any, ...] = ()
    _near_zero = "judge the gap by its absolute size"


class Trace(NamedTuple):
    """A solve as it stood after each pass. Under a transformation the arrays have a fixed length, and end in NaN.

    Attributes:
        epochs: The rows read so far, in units of the table.
        values: F at the best point so far.
        gaps: The bound on how far that is above the minimum. It is infinite until there is a proof.
    """

    epochs: np.ndarray
    values: np.ndarray
    gaps: np.ndarray


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Solution(_Explained):
    """An answer with its proof: `value − min F ≤ gap`. It is a pytree.

    Attributes:
        x: The answer, shaped like `x0`.
        value: F there, with the penalty.
        gap: The proved bound. It is infinite if nothing could be proved.
        converged: Whether `gap ≤ atol + rtol × |value|`, and the constraints hold to six digits.
        slope: As in `Proof`.
        epochs: The rows that were read, in units of the table.
        history: The values and the gaps along the way.
        status: A number, which is 0 unless there is a `reason`.
        violation: The largest excess of a constraint at `x`, or 0.
        multipliers: One for each constraint, shaped like its function's result. Raising a bound by a little lowers the
            minimum by that much times its multiplier.
        reason: Why it has not converged, or None. Read it outside any transformation.
    """

    x: PyTree
    value: float
    gap: float
    converged: bool
    slope: float
    epochs: float
    history: Trace = dataclasses.field(repr=False)
    status: int
    violation: float = 0.0
    multipliers: tuple[Any, ...] = ()

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Draws the history on a Matplotlib figure, which it returns, and saves to `path` if that is given."""
        from matplotlib import pyplot
        from matplotlib.figure import Figure

        figure = (pyplot.figure if path is None else Figure)(figsize=(6, 3.8), layout="constrained")
        axes, (epochs, values, gaps) = figure.subplots(), np.array(self.history)[:, ~np.isnan(self.history.epochs)]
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
