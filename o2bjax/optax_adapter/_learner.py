"""An Optax optimiser as a learner."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from o2bjax import _numerics as nx
from o2bjax._inputs import require_shaped_like
from o2bjax._settings import PyTree, Scalar, Settings, is_traced, static
from o2bjax.conversions import as_keyword
from o2bjax.domains import Domain
from o2bjax.learners import Learner
from o2bjax.optax_adapter._roots import with_finite_roots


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

    @property
    def _title(self) -> str:
        return "from_optax"

    @property
    def optimiser(self) -> optax.GradientTransformation:
        return self.tx

    def init(self, x0: PyTree) -> OptaxLearnerState:
        x = self.feasible_set.project(nx.widen(x0))
        # Some optimisers keep the very arrays that they were given, which could then not be donated.
        return OptaxLearnerState(nx.zero_count(), x, jax.tree.map(jnp.copy, self.optimiser.init(x)))

    def iterate(self, state: OptaxLearnerState) -> PyTree:
        return state.x

    def optax_update(self, grad: PyTree, opt_state: optax.OptState, x: PyTree, value: Scalar | None) -> Any:
        """Passes the value only where it is wanted. A wrapper takes any keyword, but what it wraps may not."""
        update = functools.partial(self.optimiser.update, grad, opt_state, x)
        if value is None or "value" in inspect.signature(update).parameters:
            return update(**as_keyword(value))
        try:
            return update()
        except (TypeError, ValueError) as error:
            if "value" not in str(error):
                raise
        return update(value=value)

    def update(
        self, state: OptaxLearnerState, grad: PyTree, weight: Scalar = 1.0, value: Scalar | None = None
    ) -> OptaxLearnerState:
        weighted = nx.cast_like(nx.scale(weight, grad), state.x)
        try:
            with nx.promoting():
                update = functools.partial(self.optax_update, value=None if value is None else weight * value)
                move, opt_state = with_finite_roots(update, weighted, state.opt_state, state.x)
        except TypeError as error:
            if "required keyword-only" not in str(error):
                raise
            raise TypeError(
                f"a learner gets only the gradient and, where it is passed, the loss's value. But {error}"
            ) from None
        # An optimiser that wants one gradient for each example would take the point's first axis for the examples.
        require_shaped_like("the update that this Optax optimiser makes of the mean gradient", move, state.x)
        return OptaxLearnerState(state.step + 1, self.feasible_set.project(nx.add_scaled(state.x, 1, move)), opt_state)


class OptaxFactoryLearner(OptaxLearner):
    """Builds its optimiser as it is traced, so that the optimiser's numbers are leaves.

    Attributes:
        tx: The function that makes the optimiser.
        numbers: The arguments that may be traced.
        fixed: The other arguments.
    """

    tx: Any = static()
    numbers: dict[str, Any] = dataclasses.field(kw_only=True)
    fixed: dict[str, Any] = dataclasses.field(kw_only=True, metadata={"static": True})

    def __post_init__(self) -> None:
        OptaxLearner(self.optimiser, self.domain)  # This checks the arguments, and what the factory makes of them.

    def __repr__(self) -> str:
        given = self.numbers | self.fixed | ({} if self.domain is None else {"domain": self.domain})
        arguments = "".join(f", {name}={value!r}" for name, value in given.items())
        return f"from_optax({getattr(self.tx, '__name__', self.tx)}{arguments})"

    @property
    def optimiser(self) -> optax.GradientTransformation:
        return self.tx(**self.numbers, **self.fixed)


def _from_factory(factory: Callable[..., Any], domain: Domain | None, arguments: dict[str, Any]) -> Learner:
    """Checks the arguments of `factory`, and sorts them into numbers to trace and settings to hold fixed."""
    signature, title = inspect.signature(factory), getattr(factory, "__name__", "the optimiser")
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise TypeError(
            f"from_optax needs an Optax optimiser, or its function and arguments. For {title}: {error}. "
            f"It takes {', '.join(signature.parameters)}."
        ) from None
    numbers, fixed = {}, {}
    for name, value in arguments.items():
        declared = signature.parameters.get(name)
        # Counts and seeds may shape a loop or make a key, so they stay integers.
        is_count = declared is not None and (type(declared.default) is int or name.endswith(("steps", "key", "seed")))
        if isinstance(value, np.integer):
            value = int(value)
        if name == "learning_rate" and isinstance(value, str | list | tuple):
            raise TypeError(f"from_optax: learning_rate must be one number or a schedule, got {value!r}")
        if is_count and name.endswith("steps") and isinstance(value, float) and value.is_integer():
            fixed[name] = int(value)
        elif isinstance(value, float | np.floating) or (type(value) is int and not is_count):
            if not np.isfinite(value):
                raise ValueError(f"from_optax: {name} must be finite, got {value!r}")
            if name == "learning_rate" and value < 0:
                raise ValueError(f"from_optax: learning_rate cannot be negative, got {value!r}")
            numbers[name] = float(value)
        elif isinstance(value, jax.Array | np.ndarray | Settings | jax.tree_util.Partial) or is_traced(value):
            numbers[name] = value
        else:
            fixed[name] = value
    return OptaxFactoryLearner(factory, domain, numbers=numbers, fixed=fixed)


def from_optax(
    tx: optax.GradientTransformation | Callable[..., optax.GradientTransformation],
    domain: Domain | None = None,
    **arguments: Any,
) -> Learner:
    """Makes an Optax optimiser a learner, which any conversion can then average. It has no regret bound.

    The optimiser runs in float32 or wider. Its `params` are the learner's iterate, so weight decay acts there
    and not at the query point. A conversion's weights multiply its gradients, unless `average_only=True`.

    Args:
        tx: A function that makes an optimiser, such as `optax.adam`. Learners that differ in its numbers then sweep
            in one compilation, and they pickle. A finished optimiser, such as `optax.adam(0.1)`, does neither. It
            gets the loss's `value`. One that needs the loss as a function, or a gradient for each example, is refused.
        domain: A set to project on after each step; all of space by default.
        **arguments: For that function. Its numbers are traced, except flags and counts. Bind any that it cannot
            take traced with `functools.partial`.

    Examples:
        >>> import optax, o2bjax as o2b
        >>> method = o2b.classic(o2b.from_optax(optax.adam, learning_rate=0.1))
        >>> round(float(o2b.minimize(lambda x, _: (x - 2) ** 2, 0.0, None, method, steps=1000).x), 1)
        2.0
    """
    if callable(tx) and not hasattr(tx, "init"):
        return _from_factory(tx, domain, arguments)
    if arguments:
        raise TypeError(
            f"from_optax got {', '.join(arguments)} for an optimiser that is already built. "
            "Pass the function that builds it, as in from_optax(optax.adam, learning_rate=0.1)."
        )
    return OptaxLearner(tx, domain)  # type: ignore[arg-type]
