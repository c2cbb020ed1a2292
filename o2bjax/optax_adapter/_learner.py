"""An Optax optimiser as a learner."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree, Scalar, static
from o2bjax.domains import Domain
from o2bjax.learners import Learner


class OptaxLearnerState(NamedTuple):
    step: Array
    x: PyTree
    opt_state: optax.OptState


class OptaxLearner(Learner):
    """Plays the parameters of an Optax optimiser. See `from_optax`."""

    tx: optax.GradientTransformation = static()
    domain: Domain | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.tx, Learner) or not (hasattr(self.tx, "init") and hasattr(self.tx, "update")):
            raise TypeError(f"from_optax needs an Optax optimiser, such as optax.adam(1e-3); got {self.tx!r}")

    def init(self, x0: PyTree) -> OptaxLearnerState:
        x = self.feasible_set.project(nx.widen(x0))
        # Some optimisers keep the very arrays that they were given, which could then not be donated.
        return OptaxLearnerState(nx.zero_count(), x, jax.tree.map(jnp.copy, self.tx.init(x)))

    def iterate(self, state: OptaxLearnerState) -> PyTree:
        return state.x

    def update(self, state: OptaxLearnerState, grad: PyTree, weight: Scalar = 1.0) -> OptaxLearnerState:
        with nx.promoting():
            move, opt_state = self.tx.update(nx.cast_like(nx.scale(weight, grad), state.x), state.opt_state, state.x)
        return OptaxLearnerState(state.step + 1, self.feasible_set.project(nx.add_scaled(state.x, 1, move)), opt_state)


def from_optax(tx: optax.GradientTransformation, domain: Domain | None = None) -> Learner:
    """Makes an Optax optimiser a learner, which any conversion can then average. It has no regret bound.

    The optimiser runs in float32 or wider. Its `params` are the learner's iterate, so weight decay acts there
    and not at the query point. A conversion's weights multiply its gradients, unless `average_only=True`.

    The optimiser is a pair of closures: the learner does not pickle, and each new `tx` compiles anew.

    Args:
        tx: Any optimiser that needs only gradients and parameters; one that needs loss values will not do.
        domain: A set to project on after each step; all of space by default.

    Examples:
        >>> import optax, o2bjax as o2b
        >>> method = o2b.classic(o2b.from_optax(optax.adam(0.1)))
        >>> round(float(o2b.minimize(lambda x, _: (x - 2) ** 2, 0.0, None, method, steps=1000).x), 1)
        2.0
    """
    return OptaxLearner(tx, domain)
