"""What every method offers, and what the loop needs from it."""

import abc
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from o2bjax._inputs import require_shaped_like
from o2bjax._numerics import PERIOD
from o2bjax._settings import PyTree, Scalar, Settings
from o2bjax.conversions._average import is_cheap_to_copy
from o2bjax.domains import Domain
from o2bjax.learners import Learner, has_value_parameter


class Feedback(NamedTuple):
    """The arguments of one `Learner.update`."""

    state: Any
    grad: PyTree
    weight: Scalar


class Method(Settings, abc.ABC):
    """A learner inside a conversion: a stochastic optimiser.

    Build one with `classic`, `anytime`, `schedule_free` or another conversion. To write your own, subclass it,
    declare any further settings as annotated fields, and write `init`, `query`, `update` and `average`. The state
    may be any pytree of arrays. To have regret and the certificates that rest on it, write `theorem_weight` too.

    Attributes:
        learner: The online learner that the method converts.

    Examples:
        >>> import jax.numpy as jnp, o2bjax as o2b
        >>> method = o2b.classic(o2b.learners.OGD(0.5))
        >>> state = method.init(jnp.zeros(()))
        >>> for _ in range(2):
        ...     state = method.update(state, method.query(state) - 1)
        >>> float(method.average(state))
        0.25
    """

    learner: Learner

    def __post_init__(self) -> None:
        self._require_type("learner", Learner, "an o2bjax.learners.Learner (see from_optax for an optimiser)")

    @abc.abstractmethod
    def init(self, x0: PyTree) -> Any:
        """The state before the first gradient."""

    @abc.abstractmethod
    def query(self, state: Any) -> PyTree:
        """Where to take the next gradient, in the dtypes of `x0`."""

    @abc.abstractmethod
    def update(self, state: Any, grad: PyTree) -> Any:
        """The state after a gradient taken at `query(state)`.

        To serve a learner that takes the loss's value, add a parameter named `value`, and pass it on.
        """

    @abc.abstractmethod
    def average(self, state: Any) -> PyTree:
        """The method's answer so far, in the dtypes of `x0`."""

    @property
    def feasible_set(self) -> Domain:
        """The set over which the method minimises."""
        return self.learner.feasible_set

    def theorem_weight(self, state: Any) -> Scalar | None:
        """The coming round's α_t in the conversion theorem, or None if that theorem does not cover the method.

        A method that returns a weight keeps the learner's state in `state.learner`, and promises that
        `Σα_t (F(average) − F(u)) ≤ Σα_t ⟨∇F(query_t), iterate_t − u⟩` for every convex F.
        """
        return None

    def feedback(self, state: Any, grad: PyTree) -> Feedback | None:
        """What `update` passes to the learner, or None if that is unknown. By default, `grad` with its α_t."""
        weight = self.theorem_weight(state)
        return None if weight is None else Feedback(state.learner, grad, weight)

    def charges_penalty_at_iterate(self, state: Any) -> bool:
        """Whether the learner plays points of the problem, so that it can take proximal steps on a penalty."""
        return self.theorem_weight(state) is not None

    @property
    def weights_reach_learner(self) -> bool:
        """Whether the learner gets the theorem's weights, so that its bound speaks of the theorem's regret."""
        return True

    @property
    def takes_value(self) -> bool:
        """Whether `update` and `advance` are given the loss at the query point, as `value=`."""
        return self.learner.takes_value and all(map(has_value_parameter, (self.update, self.advance)))

    def advance(self, state: Any, grad: PyTree, value: Scalar | None = None) -> Any:
        """The part of `update` that the loop runs at every step: by default, all of it."""
        state = self.update(state, grad, **as_keyword(value))
        require_points_like(self, state, grad)
        return state

    def settle(self, state: Any) -> Any:
        """The rest of `update`, which the loop runs only between its blocks of steps."""
        return state


def as_keyword(value: Scalar | None) -> dict[str, Any]:
    """The loss's value as an argument that is left out if it is None, since not every method has the parameter."""
    return {} if value is None else {"value": value}


def require_points_like(method: Method, state: Any, point: PyTree) -> None:
    """Refuses a state whose query or average has another shape than `point`, which arithmetic would broadcast."""
    query, average = jax.eval_shape(lambda: (method.query(state), method.average(state)))
    require_shaped_like(f"the query of {method._title}", query, point)
    require_shaped_like(f"the average of {method._title}", average, point)


class Conversion(Method):
    """The base of the built-in methods, which recentre an `Average` every `PERIOD` steps.

    Their states are NamedTuples with the fields `step`, `learner`, `average` and `dtypes`.
    """

    def update(self, state: Any, grad: PyTree, value: Scalar | None = None) -> Any:
        require_shaped_like("grad", grad, state.average.anchor)
        return self.settle(self.advance(state, grad, **as_keyword(value)))

    @abc.abstractmethod
    def advance(self, state: Any, grad: PyTree, value: Scalar | None = None) -> Any:
        """The part of `update` that every step needs."""

    def restarted(self, state: Any, x0: PyTree) -> Any:
        """`init(x0)`, given the first state for another start, from which it takes whatever is slow to compute."""
        return self.init(x0)

    @abc.abstractmethod
    def recentring(self, state: Any) -> Partial:
        """The part of `update` that only every `PERIOD`-th step needs, as a function of the state.

        It must hold only arrays and no user code, because JAX caches the trace of a branch and could reuse a stale one.
        """

    def settle(self, state: Any) -> Any:
        """Recentres at multiples of `PERIOD`, in the way that is cheapest on the platform."""
        copies_at_a_branch = jax.__version_info__ < (0, 12) and not is_cheap_to_copy(state.average)
        on_cpu = _settled_by_looping if copies_at_a_branch else _settled_by_branching
        return jax.lax.platform_dependent(self.recentring(state), state, cpu=on_cpu, default=_settled_by_selecting)


def _settled_by_branching(recentre: Partial, state: Any) -> Any:
    return jax.lax.cond(state.step % PERIOD == 0, *_settling_branches, recentre, state)


@jax.custom_jvp
@jax.jit
def _settled_by_looping(recentre: Partial, state: Any) -> Any:
    """A loop of at most one iteration. Before jax 0.12, a `cond` would copy the average even when it does nothing."""
    start = state.step % PERIOD == 0, state
    return jax.lax.while_loop(lambda carry: carry[0], lambda carry: (~carry[0], recentre(carry[1])), start)[1]


_settled_by_looping.defjvp(lambda primals, tangents: jax.jvp(_settled_by_branching, primals, tangents))


def _settled_by_selecting(recentre: Partial, state: Any) -> Any:
    """Computes both outcomes, because an accelerator would wait for the host at a branch in every Optax update."""
    is_due = state.step % PERIOD == 0
    return jax.tree.map(lambda new, old: old if new is old else jnp.where(is_due, new, old), recentre(state), state)


# The branches are defined once, so that an update outside `jit` does not compile them anew on every call.
_settling_branches = (lambda recentre, state: recentre(state), lambda recentre, state: state)
