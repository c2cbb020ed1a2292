"""What every online learner offers."""

import abc
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from o2bjax import _numerics as nx
from o2bjax._inputs import require_shaped_like, shapes
from o2bjax._settings import PyTree, Scalar, Settings
from o2bjax._tally import Largest
from o2bjax.domains import Domain, Unconstrained

StepSize: TypeAlias = Scalar | Callable[[Array], ArrayLike]
"""A number, or an Optax-style schedule: a function of the number of updates made so far."""

_SCHEDULE_ROUNDING = 1e-6  # A relative change this small in a schedule may be rounding alone.


class Learner(Settings, abc.ABC):
    """An online learner: immutable settings and three pure methods.

    Subclass it, declare the settings as annotated fields, and write `init`, `iterate` and `update`. To state
    a regret bound, write `regret_bound` too. A learner with a field named `domain` stays in that set.
    The built-in learners keep their state and their iterate in float32 or wider, whatever `x0` is.
    `o2bjax.testing.check_learner` tests a new one.

    In the learners' formulas, x is the iterate, x0 the first one and u the comparator. The gradient g includes its
    weight, unless a weight α is shown. Π projects on the domain, and T counts the rounds.
    """

    def __post_init__(self) -> None:
        if getattr(self, "domain", None) is not None:
            self._require_domain()

    @abc.abstractmethod
    def init(self, x0: PyTree) -> Any:
        """The state whose iterate is `x0`, or the nearest point of the domain. It holds a copy, not `x0` itself."""

    @abc.abstractmethod
    def iterate(self, state: Any) -> PyTree:
        """The point that the learner plays in this round."""

    @abc.abstractmethod
    def update(self, state: Any, grad: PyTree, weight: Scalar = 1.0) -> Any:
        """The state after suffering the loss `weight × ⟨grad, ·⟩`. `grad` comes unweighted.

        To get the loss's value too, add a parameter named `value`. It is the unweighted height at the iterate of the
        tangent whose slope is `grad`, which under `classic` is the batch's loss, with any penalty.
        """

    def hint(self, state: Any, guess: PyTree) -> Any:
        """The state after a guess of the next weighted gradient. Only optimistic learners use it."""
        return state

    @property
    def feasible_set(self) -> Domain:
        """The set that holds every iterate."""
        return getattr(self, "domain", None) or Unconstrained()

    @property
    def coordinatewise(self) -> bool:
        """Whether each coordinate learns alone and stands still on a zero gradient, as sparse updates need."""
        return False

    @property
    def has_regret_bound(self) -> bool:
        """Whether `regret_bound` holds for these settings."""
        return type(self).regret_bound is not Learner.regret_bound

    @property
    def has_penalty(self) -> bool:
        """Whether the learner adds a lasting penalty of its own to the losses, which a certificate cannot see."""
        return False

    @property
    def takes_value(self) -> bool:
        """Whether `update` is given the loss's value. By default it is if it has a parameter of that name."""
        return has_value_parameter(type(self).update)

    @property
    def takes_hints(self) -> bool:
        """Whether `hint` has any effect."""
        parts = [node for node in jax.tree.leaves(list(vars(self).values()), _is_learner) if _is_learner(node)]
        return type(self).hint is not Learner.hint and (not parts or any(part.takes_hints for part in parts))

    def check_start(self, x0: PyTree) -> None:
        """Raises `ValueError` if the settings make no sense for points shaped like `x0`, whose values may be traced."""
        self.feasible_set.check_start(x0)

    def bound_terms(self, state: Any, grad: PyTree, weight: Scalar, x0: PyTree) -> PyTree:
        """This round's contribution to the sums that the bound needs and the state does not keep.

        It runs only when regret is asked for. Terms are added up over the rounds, except those wrapped
        in `Largest`.

        Args:
            state: The state before the update.
            grad: As in `update`.
            weight: As in `update`.
            x0: The first iterate.
        """
        return None

    def regret_bound(self, state: Any, totals: PyTree, x0: PyTree, comparator: PyTree) -> Array:
        """The proved bound on `bounded_regret`, evaluated on the gradients seen so far.

        Args:
            state: The state after the last update.
            totals: The totals of `bound_terms`.
            x0: The first iterate.
            comparator: The point of the domain that the learner is compared with.
        """
        raise NotImplementedError(f"{self!r} has no known regret bound")

    def dynamic_regret_bound(
        self, state: Any, totals: PyTree, x0: PyTree, first: PyTree, path_length: Array
    ) -> Array | None:
        """A bound on the linearised regret against moving points of the domain, or None if none is known.

        Args:
            state: The state after the last update.
            totals: The totals of `bound_terms`.
            x0: The first iterate.
            first: The comparator of the first round.
            path_length: The sum of the distances from each comparator to the next.
        """
        return None

    def bounded_regret(self, regret: Array, state: Any, totals: PyTree, x0: PyTree, comparator: PyTree) -> Array:
        """What the bound controls: by default `regret` itself, `Σ weight × ⟨grad, iterate − comparator⟩`."""
        return regret

    def step_length(self, state: Any, grad: PyTree, weight: Scalar) -> PyTree:
        """The η for which `update` moves the iterate by about `−η × grad`, or None if it takes no such step.

        It is a number, or a pytree like the iterate. A learner that gives one takes proximal steps on a penalty, and
        any other gets the penalty's subgradients.
        """
        return None

    def moved_gradient(self, grad: PyTree, iterate: PyTree, query: PyTree) -> PyTree:
        """The gradient to learn from when a conversion took `grad` at `query` and not at `iterate`."""
        return grad

    @property
    def hides_non_finite(self) -> bool:
        """Whether the state might stay finite after a NaN or infinite gradient."""
        return True

    @property
    def _accepts_growing_bound(self) -> bool:
        """False for a learner that is built around one fixed bound on its gradients."""
        return True

    def _with_bound(self, state: Any, bound: Array) -> Any:
        """The state after being told that the next weighted gradient's norm is at most `bound`."""
        return state

    @property
    def _bounds_linearised_regret(self) -> bool:
        """Whether the bound controls the linearised regret itself, which is what a combinator builds on."""
        return self.has_regret_bound and type(self).bounded_regret is Learner.bounded_regret

    def _require_domain(self) -> None:
        self._require_type("domain", Domain, "a set from o2bjax.domains, such as Ball(radius=1.0)")

    def _require_no_domain(self) -> None:
        if not isinstance(self.feasible_set, Unconstrained):
            name = type(self).__name__
            raise ValueError(
                f"{name} learns on all of space, and projecting it on the domain {self.feasible_set} would void "
                f"its guarantee. Use Constrained({name}(...), domain)."
            )

    def _require_step_size(self) -> None:
        if not callable(vars(self)["step_size"]):
            self._require_positive("step_size")


def _is_learner(node: Any) -> bool:
    return isinstance(node, Learner)


def checked_init(learner: Learner, x0: PyTree) -> Any:
    """`learner.init(x0)`, unless its iterate has another shape than `x0`, which arithmetic would broadcast."""
    state = learner.init(x0)
    require_shaped_like(f"the iterate of {learner._title}", jax.eval_shape(lambda: learner.iterate(state)), x0)
    return state


def has_value_parameter(function: Callable[..., Any]) -> bool:
    return "value" in inspect.signature(function).parameters


def checked_update(
    learner: Learner, state: Any, grad: PyTree, weight: Scalar = 1.0, value: Scalar | None = None
) -> Any:
    """`learner.update`, with `value` if it takes that, unless it changes the shape of the iterate."""
    updated = learner.update(
        state, grad, weight, **({"value": value} if value is not None and learner.takes_value else {})
    )
    if shapes(updated) != shapes(state):
        require_shaped_like(f"the iterate of {learner._title} after an update", learner.iterate(updated), grad)
    return updated


def step_size_at(step_size: StepSize, count: Array) -> Array:
    """The step size after `count` updates. A schedule that has turned negative gives NaN, which fails the run."""
    if not callable(step_size):
        return jnp.asarray(step_size)
    # A schedule that decays to 0 may be rounded to just below 0. An earlier value sets the scale of the tolerance.
    size, earlier = (jnp.asarray(_scheduled(step_size, each)) for each in (count, count // 2))
    return jnp.where(size < -_SCHEDULE_ROUNDING * jnp.abs(earlier), jnp.nan, jnp.maximum(size, 0))


def _scheduled(schedule: StepSize, count: Array) -> ArrayLike:
    # Optax gives a schedule an integer count, which most schedules mix with floats.
    with nx.promoting():
        return schedule(count) * 1.0 if callable(schedule) else schedule


def schedule_rises(step_size: StepSize, count: Array) -> Largest:
    """A term for `bound_terms` that totals 1 if the step size ever rose by more than rounding, and else 0."""
    # A slow rise is lost in the rounding of a single step, so two longer spans are compared as well.
    earlier = jnp.maximum(count - 1, 0), count - count // 8, jnp.zeros_like(count)
    lowest = functools.reduce(jnp.minimum, (_scheduled(step_size, each) for each in earlier))
    return Largest(jnp.asarray(step_size_at(step_size, count) > lowest * (1 + _SCHEDULE_ROUNDING), float))


def regularisation_cost(divergence: Array, step_size: Array, rose: Array) -> Array:
    """`divergence / step_size` in a follow-the-leader bound, which is void once the step size has risen."""
    return jnp.where(rose > 0, jnp.inf, jnp.where(divergence == 0, 0, divergence / step_size))
