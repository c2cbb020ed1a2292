"""Linear decay: the query point moves from the iterate to the average, and meets it at the horizon."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from o2bjax import _numerics as nx
from o2bjax._numerics import PERIOD
from o2bjax._settings import PyTree, is_traced, require_count
from o2bjax.conversions._average import Average
from o2bjax.conversions._base import Method
from o2bjax.conversions._interpolated import Interpolated, WeightsLike, _pivot, as_weights
from o2bjax.learners import Learner
from o2bjax.tracing import with_derivative


class LinearDecayState(NamedTuple):
    step: Array
    learner: Any
    average: Average
    dtypes: PyTree
    final_weight: Array
    """A_T, the total of all the weights, in the unit that `Weights.in_units` has with the horizon as its pivot."""


class LinearDecay(Interpolated):
    """`Interpolated` with `β_t = A_t/A_T`, where A_t is the total of the first t weights.

    Attributes:
        steps: The horizon T.
    """

    steps: int | Array = dataclasses.field(kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not is_traced(self.steps):
            self._set("steps", require_count("linear_decay: steps", self.steps))

    @property
    def _title(self) -> str:
        return "linear_decay"

    def init(self, x0: PyTree) -> Any:
        final_weight = with_derivative(lambda: self._final_weight(nx.wide_dtype(x0)), _jvp_by_jacobian)
        return LinearDecayState(*super().init(x0), final_weight)

    def restarted(self, state: Any, x0: PyTree) -> Any:
        return LinearDecayState(*super().init(x0), state.final_weight)

    def _final_weight(self, dtype: Any) -> Array:
        steps = jnp.asarray(self.steps).astype(int)

        def add_block(block: Array, total: nx.CompensatedSum) -> nx.CompensatedSum:
            rounds = block * PERIOD + jnp.arange(1, PERIOD + 1)
            return total.add(jnp.sum(self.weights.in_units(rounds, steps), where=rounds <= steps))

        return jax.lax.fori_loop(0, (steps - 1) // PERIOD + 1, add_block, nx.CompensatedSum.zero(dtype=dtype)).value

    def _interpolation(self, state: Any) -> Array:
        """β_t. A_t is in the average's unit, and is brought to that of A_T before the division."""
        so_far = state.average.total.add(self._average_weight(state)).value
        share = nx.divide(so_far * self.weights.unit_ratio(_pivot(state.step), self.steps), state.final_weight)
        return jnp.where(state.step + 1 >= self.steps, 1, share)


def _jvp_by_jacobian(function: Callable[..., Any], primals: Any, tangents: Any) -> Any:
    """A JVP built from the forward-mode Jacobian, since reverse mode cannot transpose a loop of traced length."""
    (total,), (slopes,) = function(*primals), jax.jacfwd(function)(*primals)
    return [total], [nx.dot(slopes, *tangents).astype(total.dtype)]


def linear_decay(learner: Learner, steps: int | Array, weights: WeightsLike = None) -> Method:
    """Linear decay (Defazio, Cutkosky, Mehta and Mishchenko 2023): the last query point is the answer.

    Each move of the learner is passed on to the query point, shrunk by the share of the total weight that is
    still to come. With `OGD(η)` and equal weights that is SGD with the step size `η (1 − t/steps)`. Query
    number `steps` is the average, so it has the guarantee of `classic`.

    Past `steps` the method goes on as `anytime`, and `average` keeps its guarantee at every step.

    Args:
        learner: Any online learner.
        steps: The length of the run. Another value compiles nothing new.
        weights: The α_t, all 1 by default.

    Examples:
        >>> import o2bjax as o2b
        >>> method = o2b.linear_decay(o2b.learners.OGD(0.1), steps=1000)
        >>> round(float(o2b.minimize(lambda x, _: (x - 2) ** 2, 0.0, None, method, steps=1000).x), 1)
        2.0
    """
    return LinearDecay(learner, as_weights(weights), steps=steps)
