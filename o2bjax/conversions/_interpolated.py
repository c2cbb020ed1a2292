"""Classic, anytime and Schedule-Free conversion: one average, queried at a point between it and the iterate."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from o2bjax import _numerics as nx
from o2bjax._inputs import require_shaped_like
from o2bjax._numerics import PERIOD
from o2bjax._settings import PyTree, Scalar, static
from o2bjax.conversions._average import Average, computed_first
from o2bjax.conversions._base import Conversion, Feedback, Method
from o2bjax.learners import Learner, checked_init, checked_update
from o2bjax.weights import FromFunction, Uniform, Weights

WeightsLike: TypeAlias = Weights | Callable[[Array], ArrayLike] | None
Hint: TypeAlias = bool | Callable[[PyTree], PyTree]

_FIRST_PIVOT = 32  # The geometric middle of the first period, so that its weights neither overflow nor underflow.


class InterpolatedState(NamedTuple):
    step: Array
    learner: Any
    average: Average
    dtypes: PyTree
    """One zero for each leaf of `x0`, in its dtype."""


class Interpolated(Conversion):
    """Takes gradients at `β x̄_t + (1 − β) x_t`, where x̄_t averages the learner's iterates x_1…x_t.

    Attributes:
        learner: Plays the x_t.
        weights: The α_t of the average.
        interpolation: β. None stands for 0 and skips the arithmetic.
        average_only: Whether the learner gets its gradients without the weights.
        hint: Makes the learner's guess of the next gradient from the last one. True passes that one as it is.
    """

    weights: Weights
    interpolation: Scalar | None = None
    average_only: bool = static(default=False)
    hint: Hint = static(default=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("weights", as_weights(self.weights))
        if not isinstance(self.hint, bool) and not callable(self.hint):
            raise TypeError(f"hint must be True, False or a function of the last gradient, got {self.hint!r}")
        if self.hint and not self.learner.takes_hints:
            raise ValueError(
                f"this conversion needs a learner that uses hints, and {type(self.learner).__name__} ignores them. "
                "Use OptimisticOGD or OptimisticFTRL, or a conversion without hints, such as anytime."
            )
        if self.interpolation is not None:
            self._require("interpolation", lambda beta: (beta >= 0) & (beta <= 1), "from 0 to 1")

    @property
    def _title(self) -> str:
        is_anytime = isinstance(self.interpolation, float) and self.interpolation == 1
        return "classic" if self.interpolation is None else "anytime" if is_anytime else "schedule_free"

    def init(self, x0: PyTree) -> InterpolatedState:
        learner_state = checked_init(self.learner, nx.widen(x0))
        average = Average.empty(self.learner.iterate(learner_state))
        return InterpolatedState(nx.zero_count(), learner_state, average, nx.float_dtypes(x0))

    def query(self, state: InterpolatedState) -> PyTree:
        return nx.cast_like(self.wide_query(state), state.dtypes)

    def average(self, state: InterpolatedState) -> PyTree:
        mean = state.average.mean(self.learner.iterate(state.learner))
        # A mean of feasible points is feasible; this only undoes rounding.
        return nx.cast_like(self.learner.feasible_set.project(mean), state.dtypes)

    def _interpolation(self, state: InterpolatedState) -> Scalar | None:
        return self.interpolation

    def _average_weight(self, state: InterpolatedState) -> Array:
        """The coming round's weight, scaled like those that the average already holds."""
        return self.weights.in_units(state.step + 1, _pivot(state.step))

    def wide_query(self, state: InterpolatedState) -> PyTree:
        """The query point in float32 or wider."""
        x, beta = self.learner.iterate(state.learner), self._interpolation(state)
        if beta is None:
            return x
        mean = state.average.add(x, self._average_weight(state)).mean(x)
        return jax.tree.map(lambda a, b: beta * a + (1 - beta) * b, mean, nx.widen(x))

    def reach(self, state: InterpolatedState) -> Array:
        """The k for which `average − iterate = k (query − iterate)`, or 0 if the query ignores the average."""
        total, beta = state.average.total, self._interpolation(state)
        with nx.promoting():
            return nx.divide(total.add(self._average_weight(state)).value, total.value * (0 if beta is None else beta))

    def theorem_weight(self, state: InterpolatedState) -> Array:
        return self.weights(state.step + 1)

    @property
    def weights_reach_learner(self) -> bool:
        return not self.average_only

    def _learner_weight(self, state: InterpolatedState) -> Scalar:
        return 1.0 if self.average_only else self.theorem_weight(state).astype(state.average.total.value.dtype)

    def feedback(self, state: InterpolatedState, grad: PyTree) -> Feedback:
        if self._interpolation(state) is not None:
            grad = self.learner.moved_gradient(grad, self.learner.iterate(state.learner), self.wide_query(state))
        return Feedback(state.learner, grad, self._learner_weight(state))

    def advance(self, state: InterpolatedState, grad: PyTree, value: Scalar | None = None) -> InterpolatedState:
        return self._advance(state, grad, value, computed_first)

    def update(self, state: InterpolatedState, grad: PyTree, value: Scalar | None = None) -> InterpolatedState:
        return self.settle(self._advance_alone(state, grad, value))

    def update_keeping_anchor(self, state: InterpolatedState, grad: PyTree) -> InterpolatedState:
        """`update` without the recentring and its branch, for a caller that rebuilds the average in every step."""
        state = self._advance_alone(state, grad)
        return state._replace(average=state.average.rescaled(self._unit_ratio(state)))

    def _advance_alone(self, state: InterpolatedState, grad: PyTree, value: Scalar | None = None) -> InterpolatedState:
        """`advance` without optimisation barriers, which outside the scan would only keep XLA from fusing."""
        require_shaped_like("grad", grad, state.average.anchor)
        return self._advance(state, grad, value, lambda tree: tree)

    def _advance(
        self, state: InterpolatedState, grad: PyTree, value: Scalar | None, first: Callable[[PyTree], PyTree]
    ) -> InterpolatedState:
        """Adds the iterate to the average and updates the learner. `first` is `computed_first` or the identity."""
        grad = first(grad)
        played = nx.widen(self.learner.iterate(state.learner))
        if value is not None and self._interpolation(state) is not None:
            with nx.promoting():
                value = value + nx.dot(grad, nx.subtract(played, self.wide_query(state)))
        if self.learner.hides_non_finite:
            # Adding 0 × grad makes the average NaN after a non-finite gradient, which a projection could hide.
            played = nx.add_scaled(played, 0.0, grad)
        average = state.average.add(played, self._average_weight(state))
        fed = self.feedback(state, grad)
        average, learner_state = first((average, fed.state))
        learner_state = checked_update(self.learner, learner_state, fed.grad, fed.weight, value)
        state = state._replace(step=state.step + 1, learner=learner_state, average=average)
        if not self.hint:
            return state
        guess = self.hint(grad) if callable(self.hint) else grad
        require_shaped_like("a hint", guess, grad)
        return state._replace(learner=self.learner.hint(state.learner, nx.scale(self._learner_weight(state), guess)))

    def recentring(self, state: InterpolatedState) -> Partial:
        return Partial(_recentred, self._unit_ratio(state))

    def _unit_ratio(self, state: InterpolatedState) -> Scalar:
        """The factor that converts the average's weights to the coming round's unit. It is 1 unless `_pivot` moved."""
        return self.weights.unit_ratio(_pivot(state.step - 1), _pivot(state.step))


def _recentred(unit_ratio: Scalar, state: InterpolatedState) -> InterpolatedState:
    return state._replace(average=state.average.recentre(unit_ratio))


def _pivot(step: Array) -> Array:
    """The step whose weight is the average's unit: a power of two that changes only at multiples of `PERIOD`."""
    rounded_down = 1 << (jnp.iinfo(step.dtype).bits - 1 - jax.lax.clz(step | 1))
    return jnp.where(step < PERIOD, _FIRST_PIVOT, rounded_down)


def as_weights(weights: WeightsLike) -> Weights:
    if weights is None:
        return Uniform()
    if isinstance(weights, type):
        raise TypeError(f"weights must be an instance, such as {weights.__name__}(), not the class")
    return weights if isinstance(weights, Weights) else FromFunction(weights)


def classic(learner: Learner, weights: WeightsLike = None, *, average_only: bool = False, hint: Hint = False) -> Method:
    """Online-to-batch conversion: take gradients at the learner's iterates and return their weighted average.

    For a convex objective F and i.i.d. samples, `E F(average) − F(u) ≤ E Regret(u)/Σα` for every u
    (Cesa-Bianchi, Conconi and Gentile 2004).

    Args:
        learner: Any online learner.
        weights: The α_t, from `o2bjax.weights` or as a function of t = 1, 2, … By default they are all 1.
        average_only: Weight the average but not the learner's losses, as suffix averaging needs. The
            learner's regret bound then no longer bounds the gap.
        hint: For an optimistic learner, which without hints is the plain one: True to guess that the last gradient
            will come again, or a function from the last gradient to a guess of the next.

    Examples:
        >>> import o2bjax as o2b
        >>> method = o2b.classic(o2b.learners.OGD(0.1), o2b.weights.Suffix(1000), average_only=True)
        >>> round(float(o2b.minimize(lambda x, _: (x - 2) ** 2, 0.0, None, method, steps=1000).x), 1)
        2.0
    """
    return Interpolated(learner, as_weights(weights), None, average_only, hint)


def anytime(learner: Learner, weights: WeightsLike = None, *, average_only: bool = False, hint: Hint = False) -> Method:
    """Anytime conversion (Cutkosky 2019): take gradients at the average itself.

    The guarantee and the arguments are those of `classic`.

    Examples:
        >>> import o2bjax as o2b
        >>> method = o2b.anytime(o2b.learners.OGD(0.1))
        >>> round(float(o2b.minimize(lambda x, _: (x - 2) ** 2, 0.0, None, method, steps=1000).x), 1)
        2.0
    """
    return Interpolated(learner, as_weights(weights), 1.0, average_only, hint)


def schedule_free(
    learner: Learner,
    weights: WeightsLike = None,
    interpolation: Scalar = 0.9,
    *,
    average_only: bool = False,
    hint: Hint = False,
) -> Method:
    """Schedule-Free conversion (Defazio et al. 2024): take gradients between the iterate and the average.

    The guarantee and the other arguments are those of `classic`.

    Args:
        learner: Any online learner.
        weights: The α_t.
        interpolation: The average's share in the query point: 0 is `classic` and 1 is `anytime`.
        average_only: Weight the average but not the learner's losses.
        hint: How an optimistic learner guesses the next gradient.

    Examples:
        >>> import o2bjax as o2b
        >>> method = o2b.schedule_free(o2b.learners.OGD(0.1), interpolation=0.5)
        >>> round(float(o2b.minimize(lambda x, _: (x - 2) ** 2, 0.0, None, method, steps=1000).x), 1)
        2.0
    """
    return Interpolated(learner, as_weights(weights), interpolation, average_only, hint)
