"""What a certificate says, and why it may say nothing."""

import enum
from typing import Literal, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from o2bjax._settings import Scalar, Settings, is_traced, static

Holds = Literal["always", "with probability", "in expectation"]


class Fault(enum.IntEnum):
    """Why a certificate claims nothing. The numbers are stored in checkpoints."""

    NONE = 0
    NO_STEPS = 1
    NOT_FINITE = 2
    OVERFLOW = 3
    NOT_CONVEX = 4
    BOUND_EXCEEDED = 5
    OBJECTIVE_CHANGED = 6
    ROWS_REUSED = 7
    NOT_CONVEX_CONCAVE = 8
    UNBOUNDED = 9


_REASONS = {
    Fault.NO_STEPS: "no round has had any weight yet",
    Fault.NOT_FINITE: "the run met a NaN or an infinity",
    Fault.OVERFLOW: "a sum over the rounds overflowed; use weights that grow more slowly, or rescale the loss",
    Fault.NOT_CONVEX: (
        "the loss lies below one of its own tangents, so it is not convex (or not as strongly convex as stated), or "
        "its gradient is wrong, as automatic differentiation can be where two kinks meet"
    ),
    Fault.BOUND_EXCEEDED: "the run met a gradient above gradient_bound, or a weight above those up to the horizon",
    Fault.OBJECTIVE_CHANGED: "the run was resumed with another loss or other data",
    Fault.ROWS_REUSED: "the run has gone past its first pass, so its rows were no longer fresh",
    Fault.NOT_CONVEX_CONCAVE: "the loss is not convex in x and concave in y, or its gradient is wrong",
    Fault.UNBOUNDED: "a duality gap needs a bounded domain for each learner",
}


class Certificate(Settings):
    """A statement `F(result.x) − min F ≤ gap`, and the sense in which it is true.

    The built-in ones test convexity only at the start, the query point and the answer, on a sample of the rows. They
    can miss a gradient that was wrong only in mid-run or on other rows. Their allowance for rounding does not measure
    sums inside a loop, a branch or a custom derivative of the loss, nor any on sharded rows.

    Attributes:
        gap: The right-hand side. It is infinite if the run proves nothing, and `reason` then says why.
        holds: `"always"`, `"with probability"` (at least `confidence`, for all steps at once), or
            `"in expectation"`, in which case a single run's `gap` is an estimate and not a bound.
        confidence: 1 − δ if it holds with probability, and None otherwise.
        fault: The number of a `Fault` beside each gap, which is 0 where there is none.
    """

    gap: Array
    holds: Holds = static()
    confidence: Scalar | None = None
    fault: Array | None = None

    @property
    def reason(self) -> str | None:
        """Why the gap is infinite, or None if it is not. For many gaps, it lists every reason that occurs."""
        faults = () if self.fault is None else np.unique(self.fault)
        return "; and ".join(_REASONS[fault] for fault in faults if fault) or None

    def unless(self, condition: ArrayLike, fault: Fault) -> Self:
        """This certificate, but with an infinite gap and the given fault wherever `condition` is true."""
        earlier = jnp.zeros((), jnp.int32) if self.fault is None else self.fault
        return self.replace(
            gap=jnp.where(condition, jnp.inf, self.gap), fault=jnp.where(condition, int(fault), earlier)
        )

    def __repr__(self) -> str:
        shown: dict[str, object] = {"gap": self.gap, "holds": self.holds, "confidence": self.confidence}
        if isinstance(self.fault, Array | np.ndarray) and not is_traced(self.fault):
            shown["reason"] = self.reason
        return f"Certificate({', '.join(f'{name}={value!r}' for name, value in shown.items() if value is not None)})"
