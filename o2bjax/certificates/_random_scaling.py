"""A confidence interval for the minimiser from one run, by random scaling (Lee, Liao, Seo and Shin 2022).

The average's error is divided by the spread of the earlier averages. That ratio's limit does not depend on the Hessian.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree, Scalar, is_traced
from o2bjax.conversions import Interpolated, Method
from o2bjax.learners import OGD, step_size_at
from o2bjax.weights import Suffix, Uniform

_LATE_STEPS = 1 << 24, 1 << 30  # A schedule's rate of decay is read between these steps, where any warm-up is over.
_DECAYS = 0.5005, 0.9995  # The theorem needs a power strictly between ½ and 1, and the margin allows for rounding.
_ANGLES = (np.arange(64) + 0.5) * np.pi / 128  # The midpoint rule on these gives the critical value to six digits.
_HALVINGS, _LARGEST_CRITICAL_VALUE = 24, 64.0  # Bisection finds that value for any level that float32 can tell from 1.


class PathSums(NamedTuple):
    """Sums over the earlier averages x̄_s, taken about the latest, x̄_t. Checkpoints hold these names.

    Attributes:
        first: `Σ s² (x̄_s − x̄_t)`.
        second: `Σ s² (x̄_s − x̄_t)²`.
    """

    first: PyTree
    second: PyTree

    @classmethod
    def empty(cls, like: PyTree) -> "PathSums":
        return cls(nx.zeros_like(like), nx.zeros_like(like))

    def add(self, method: Any, state: Any) -> "PathSums":
        """The sums once the iterate of `state` has joined the average. Subtracting two averages would lose the move."""
        x, count = nx.widen(method.learner.iterate(state.learner)), state.average.total.value
        move = nx.scale(1 / (count + 1), nx.subtract(x, state.average.mean(x)))
        first = nx.add_scaled(self.first, -count * (count + 1) * (2 * count + 1) / 6, move)
        with nx.promoting():
            second = jax.tree.map(lambda total, d, a, b: total - d * (a + b), self.second, move, self.first, first)
        return PathSums(first, nx.cast_like(second, self.second))

    def interval(self, answer: PyTree, state: Any, level: Scalar, holds: Array) -> tuple[PyTree, PyTree]:
        count = state.average.total.value

        def half_width(second: Array) -> Array:
            width = _critical_value(level) * jnp.sqrt(jnp.maximum(second, 0)) / count**1.5
            # A coordinate that has never moved has met no row that depends on it.
            return jnp.where(holds & (second > 0), width, jnp.inf)

        with nx.promoting():
            widths = jax.tree.map(half_width, self.second)
        return nx.add_scaled(nx.widen(answer), -1, widths), nx.add_scaled(nx.widen(answer), 1, widths)


def _critical_value(level: Scalar) -> Array:
    """The c that `|W(1)|/√∫(W(r) − r W(1))² dr` stays below with probability `level`, for a Brownian motion W.

    By Craig's (1991) formula, the chance of exceeding c is the mean of `√(s/sinh s)` at `s = c/sin θ`.
    """

    def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        s = (middle := (ends[0] + ends[1]) / 2) / np.sin(_ANGLES).astype(np.float32)
        is_low = jnp.sqrt(s / jnp.sinh(s)).mean() > 1 - level
        return jnp.where(is_low, middle, ends[0]), jnp.where(is_low, ends[1], middle)

    return jax.lax.fori_loop(0, _HALVINGS, halve, (jnp.float32(0), jnp.float32(_LARGEST_CRITICAL_VALUE)))[1]  # type: ignore[no-any-return]


def require_averaged_sgd(method: Method) -> None:
    """Refuses a method whose average is not known to obey Polyak and Juditsky's (1992) central limit theorem."""
    wanted = "interval= is valid only for averaged SGD, such as classic(OGD(lambda t: 0.5 / (1 + t) ** 0.6))"
    learner = method.learner
    if type(method) is not Interpolated or method.interpolation is not None or type(learner) is not OGD:
        raise ValueError(f"{wanted}; got {method!r}")
    if learner.domain is not None:
        raise ValueError(f"{wanted}, with no domain: at its edge the answer is not normally distributed")
    if type(method.weights) is not Uniform and not (type(method.weights) is Suffix and method.average_only):
        raise ValueError(f"{wanted}, with equal weights, or Suffix and average_only=True; got {method.weights!r}")
    if is_traced(learner) and callable(learner.step_size):
        return
    with jax.ensure_compile_time_eval():
        early, late = (step_size_at(learner.step_size, jnp.asarray(step)) for step in _LATE_STEPS)
    if callable(learner.step_size) and is_traced(early):
        return
    with np.errstate(all="ignore"):
        ratio = np.float64(early) / np.float64(late) if callable(learner.step_size) else 1
        power = np.log(ratio) / np.log(_LATE_STEPS[1] / _LATE_STEPS[0])
    if not _DECAYS[0] < power < _DECAYS[1]:
        raise ValueError(
            f"{wanted}, whose step size falls as a power of t between 0.5 and 1, both excluded. This one has the "
            f"power {power:.3g}, which leaves a bias that the interval would miss."
        )
