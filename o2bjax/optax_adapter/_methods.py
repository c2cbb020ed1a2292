"""From an Optax optimiser of o2bjax's back to a method, so that `minimize` takes either."""

from typing import Any, NamedTuple, TypeAlias

import optax

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree, Scalar
from o2bjax.conversions import Method
from o2bjax.learners import checked_update
from o2bjax.optax_adapter._learner import OptaxLearnerState, from_optax
from o2bjax.optax_adapter._transformation import Optimiser, averaged_params, holds_average

MethodLike: TypeAlias = Method | optax.GradientTransformation


class WrappedState(NamedTuple):
    learner: OptaxLearnerState
    dtypes: PyTree


class Wrapped(Method):
    """Runs an Optax optimiser that has one of o2bjax's somewhere inside, and answers with that one's average."""

    def __repr__(self) -> str:
        return "an Optax chain"

    def init(self, x0: PyTree) -> WrappedState:
        state = self.learner.init(x0)
        if not holds_average(state.opt_state):
            raise TypeError(
                "method must be a learner inside a conversion, and this Optax optimiser keeps no average. "
                "Make it a learner and convert that, as in classic(from_optax(tx))."
            )
        return WrappedState(state, nx.float_dtypes(x0))

    def query(self, state: WrappedState) -> PyTree:
        return nx.cast_like(state.learner.x, state.dtypes)

    def update(self, state: WrappedState, grad: PyTree, value: Scalar | None = None) -> WrappedState:
        return state._replace(learner=checked_update(self.learner, state.learner, grad, value=value))

    def average(self, state: WrappedState) -> PyTree:
        return nx.cast_like(averaged_params(state.learner.opt_state, state.learner.x), state.dtypes)


def as_method(given: Any) -> Any:
    """`given`, or a grid of them, with each Optax optimiser replaced by its method."""
    if isinstance(given, Optimiser) and hasattr(given, "method"):  # A copy made by `_replace` has no method.
        return given.method
    if isinstance(given, optax.GradientTransformation | optax.MultiSteps):
        return Wrapped(from_optax(given))
    return [as_method(each) for each in given] if isinstance(given, list | tuple) else given
