"""What is to be minimised, and how well."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from o2bjax._settings import PyTree, Scalar, Settings, static
from o2bjax.constraints import Constraint
from o2bjax.domains import Domain
from o2bjax.engine import LossFunction, example_loss
from o2bjax.penalties import Penalty
from o2bjax.solver.problem._space import Shapes, Space
from o2bjax.tracing import Code, equations, resolution

UNRESOLVED = 1e-11
"""Along a direction in which gradients spread by less than this share, they may hold only rounding."""
_NUMBERS_AT_ONCE = 1 << 22  # Points are evaluated together until an array holds this many numbers.


class FlatLoss(Settings):
    """The user's loss as a function of a flat point, with the example's floats widened like the point's."""

    loss: LossFunction
    shapes: Shapes

    def __call__(self, flat: Array, example: PyTree) -> Array:
        def widened(leaf: Array) -> Array:
            return leaf.astype(flat.dtype) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf

        try:
            value = example_loss(self.loss, self.shapes.unflatten(flat), jax.tree.map(widened, example))
        except TypeError as error:
            error.add_note("solve and certify give the loss its point and the floats of its example in float64.")
            raise
        return value.astype(flat.dtype)

    def each(self, flat: Array, rows: PyTree, count: int) -> Array:
        """The loss of each of `count` rows. The count is explicit because a deterministic objective has no arrays."""
        return jax.vmap(self, (None, 0), axis_size=count)(flat, rows)

    def epsilon(self, row: PyTree) -> float:
        """The machine epsilon of its coarsest arithmetic."""
        return epsilon_of(lambda x: self(x, row), jax.ShapeDtypeStruct((self.shapes.size,), float))


def epsilon_of(function: Callable[[Array], Array], like: Any) -> float:
    epsilon = resolution(function, like)
    if epsilon > np.finfo(np.float32).eps:
        raise ValueError(
            "a proof needs float32 arithmetic or better, but the loss or a constraint rounds its point to a narrower "
            "type or asks for products of less than the highest precision"
        )
    return epsilon


class Problem(Settings):
    """`F(x) = mean loss + penalty` over a domain and under constraints, without the loss's rows.

    Attributes:
        penalty: The part of the penalty that has a proximal map.
        convex: The rest of it.
        tables: For each constraint, its own rows if it has any.
        code: The traced form of the user's functions, which is the key of the compiled programs.
    """

    loss: FlatLoss
    domain: Domain
    penalty: Penalty | None
    convex: Penalty | None
    constraints: tuple[Constraint, ...]
    tables: tuple[Any, ...]
    code: Code

    def space(self) -> Space:
        return Space(self.loss.shapes, self.domain, self.penalty)


class Goal(Settings):
    """A search may stop once its gap is at most `atol + rtol × |value| + of_fall × |first value − value|`.

    Attributes:
        standard_errors: On a smooth loss it goes on while a step would move the answer by more than this many.
        judges_start: Whether the start is the point to be judged, and so is evaluated exactly as it is.
    """

    rtol: Scalar
    atol: Scalar
    max_epochs: Scalar
    of_fall: Scalar = 0.0
    standard_errors: Scalar = math.inf
    judges_start: bool = static(default=False)

    def tolerance(self, value: Any, first_value: Any) -> Any:
        return self.atol + self.rtol * abs(value) + self.of_fall * abs(first_value - value)


def rounding_share(epsilon: float) -> float:
    """The share of a term's size by which it may be wrong. Long sums in float64 add errors of their own."""
    return 8 * epsilon + 512 * float(np.finfo(float).eps)


def in_batches(function: Callable[[Array], PyTree], points: Array) -> PyTree:
    """`vmap(function)(points)`, a few points at a time if all of them would take too much memory."""
    function = jax.jit(function)  # The trace that is measured here is then the one that is mapped.
    traced = jax.make_jaxpr(function)(jax.ShapeDtypeStruct(points.shape[1:], points.dtype))
    largest = max(math.prod(each.aval.shape) for equation in equations(traced) for each in equation.outvars)
    batches = -(-len(points) // max(_NUMBERS_AT_ONCE // largest, 1))
    if batches == 1:
        return jax.vmap(function)(points)
    size = -(-len(points) // batches)
    padded = points[np.minimum(np.arange(batches * size), len(points) - 1)]
    return jax.tree.map(lambda leaf: leaf[: len(points)], jax.lax.map(function, padded, batch_size=size))
