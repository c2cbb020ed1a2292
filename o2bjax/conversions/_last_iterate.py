"""The baseline with no average."""

from typing import Any, NamedTuple

from jax import Array

from o2bjax import _numerics as nx
from o2bjax._inputs import require_shaped_like
from o2bjax._settings import PyTree, Scalar
from o2bjax.conversions._base import Feedback, Method
from o2bjax.learners import Learner, checked_init, checked_update


class LastIterateState(NamedTuple):
    learner: Any
    spoiled: Array
    """NaN once a gradient was not finite, which a projection could erase from the learner's state, and otherwise 0."""
    dtypes: PyTree


class LastIterate(Method):
    """Takes gradients at the learner's iterate, and answers with it."""

    @property
    def _title(self) -> str:
        return "last_iterate"

    def init(self, x0: PyTree) -> LastIterateState:
        x = nx.widen(x0)
        return LastIterateState(checked_init(self.learner, x), nx.sum_all(nx.zeros_like(x)), nx.float_dtypes(x0))

    def query(self, state: LastIterateState) -> PyTree:
        return nx.cast_like(self.learner.iterate(state.learner), state.dtypes)

    def average(self, state: LastIterateState) -> PyTree:
        return self.query(state)

    def feedback(self, state: LastIterateState, grad: PyTree) -> Feedback:
        return Feedback(state.learner, grad, 1.0)

    def charges_penalty_at_iterate(self, state: LastIterateState) -> bool:
        return True

    def update(self, state: LastIterateState, grad: PyTree, value: Scalar | None = None) -> LastIterateState:
        require_shaped_like("grad", grad, self.query(state))
        if self.learner.hides_non_finite:
            state = state._replace(spoiled=nx.add_scaled(state.spoiled, 1, nx.sum_all(nx.scale(0.0, grad))))
        return state._replace(learner=checked_update(self.learner, state.learner, grad, value=value))


def last_iterate(learner: Learner) -> Method:
    """No conversion at all: the answer is the learner's point after the last update, as in plain SGD or Adam.

    It takes the steps of `classic`. Regret does not bound its gap, so of the certificates only `LowerModel` applies.

    Examples:
        >>> import o2bjax as o2b
        >>> method = o2b.last_iterate(o2b.learners.OGD(0.25))
        >>> float(o2b.minimize(lambda x, _: (x - 2) ** 2, 0.0, None, method, steps=2).x)
        1.5
    """
    return LastIterate(learner)
