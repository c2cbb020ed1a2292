"""Constraints on any JAX function of the point, which `solve` and `certify` take as `constraints=[...]`.

The function gives a number or an array, and each entry is constrained. A simple set, such as a box or a simplex, is
better passed as `domain=`: no point outside that is ever tried.

A constraint whose values are all small, such as a daily variance, must hold to six digits in its own units. In up to
1,024 unknowns, a number that is a sum of `jnp.abs`, `jnp.maximum` or `jnp.sqrt` terms is modelled term by term, here or
in a `Convex` penalty. That takes far fewer passes, but each term must be convex, or else the terms on each entry of an
array together.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from o2bjax._settings import PyTree, Settings, is_traced

__all__ = ["AtMost", "Constraint", "Equal", "MeanAtMost"]


class Constraint(Settings):
    """The base of the three kinds."""

    g: Callable[..., Any]

    @property
    def right_side(self) -> Any:
        """The bound or the value that `g` is compared with."""
        raise NotImplementedError

    def _check(self, name: str, condition: Callable[[np.ndarray], Any], wanted: str) -> None:
        if not callable(self.g):
            raise TypeError(
                f"{self._title}: g must be a function, such as lambda x: A @ x; got a {type(self.g).__name__}"
            )
        side = getattr(self, name)
        if isinstance(side, list | tuple) or hasattr(side, "to_numpy"):
            self._set(name, jnp.asarray(side) if is_traced(side) else np.asarray(side, float))
        elif isinstance(side, dict) or callable(side):
            raise TypeError(f"{self._title}: {name} must be a number or an array, got {side!r}")
        self._require(name, condition, wanted)


class AtMost(Constraint):
    """`g(x) ≤ bound`, for a convex g. For a floor under a concave function, negate both.

    Attributes:
        g: A function of the point.
        bound: A number, or an array that broadcasts to the shape of `g(x)`. An entry that is `inf` limits nothing.
    """

    bound: Any

    def __post_init__(self) -> None:
        self._check("bound", lambda bound: bound > -np.inf, "a number above minus infinity")

    @property
    def right_side(self) -> Any:
        return self.bound


class Equal(Constraint):
    """`g(x) = value`, for an affine g.

    Attributes:
        g: A function of the point.
        value: A number, or an array that broadcasts to the shape of `g(x)`.
    """

    value: Any

    def __post_init__(self) -> None:
        self._check("value", np.isfinite, "finite")

    @property
    def right_side(self) -> Any:
        return self.value


class MeanAtMost(AtMost):
    """`mean g(x, example) ≤ bound`, for a g that is convex in the point.

    Attributes:
        g: A function of the point and one example, as a loss is. It may also give an array.
        bound: As in `AtMost`.
        data: A pytree of arrays with one row an example. By default it is the loss's data, with any `sample_weight`.
            Any other is copied to the device whole.
    """

    data: PyTree = None
