"""The convex functions of a problem, which are all known by their tangents: loss, `Convex` penalty and constraints."""

import abc
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from o2bjax._settings import PyTree, Settings
from o2bjax.constraints import Constraint, Equal, MeanAtMost
from o2bjax.solver.problem._problem import FlatLoss, Problem, epsilon_of, in_batches
from o2bjax.solver.problem._space import Shapes
from o2bjax.solver.problem._table import Table, Tangents
from o2bjax.tracing import as_terms, has_constant_derivative

_MOST_TERMS_A_DIMENSION = 8  # Each term of a sum has cuts of its own, so a sum of more is left whole.


def excess(constraint: Constraint, *arguments: PyTree) -> Array:
    """How far each entry of `g(*arguments)` is above the bound. An infinite bound leaves a slack of 1."""
    value, bound = jnp.asarray(constraint.g(*arguments)), constraint.right_side
    if not jnp.issubdtype(value.dtype, jnp.floating) or not value.size:
        raise TypeError(
            f"g must give real numbers, as in AtMost(lambda x: A @ x, b), and not a comparison; got {jax.typeof(value)}"
        )
    try:
        bound = jnp.broadcast_to(bound, value.shape)
    except ValueError:
        raise ValueError(f"g gives the shape {value.shape}, but is compared with the shape {np.shape(bound)}") from None
    return jnp.where(jnp.isinf(bound), -1, value.astype(float) - bound)


class ConvexFunction(abc.ABC):
    """A function of the flat point. Each of its entries is a sum over blocks, and each block has its own tangents.

    Attributes:
        shape: The shape of its value.
        constraint: The constraint whose excess it is, or None for a part of the objective.
        epsilon: The machine epsilon of its coarsest arithmetic.
        is_split: Whether it is a sum of simple non-smooth terms, such as absolute values, with a block for each.
    """

    shape: tuple[int, ...]
    constraint: Constraint | None
    epsilon: float
    is_affine = is_split = False

    @property
    def entries(self) -> int:
        return math.prod(self.shape)

    @property
    def is_equality(self) -> bool:
        return isinstance(self.constraint, Equal)

    @property
    def bound_sizes(self) -> Array:
        """The size of each entry's bound, to which its rounding is relative."""
        bound = jnp.broadcast_to(0.0 if self.constraint is None else self.constraint.right_side, self.shape)
        return jnp.where(jnp.isinf(bound), 0, jnp.abs(bound)).ravel()

    @abc.abstractmethod
    def terms(self, x: Array) -> Array:
        """Rows of convex terms that add up to the entries. A mean over a table is estimated on a sample."""

    @abc.abstractmethod
    def tangents(self, points: Array) -> Tangents:
        """As `Table.tangents`, with the entries of each block side by side."""

    @abc.abstractmethod
    def heights(self, points: Array, x: Array) -> Array:
        """The value at `x` of each block's tangents, taken at `points`, which are laid out like those of its cuts."""


class PointFunction(ConvexFunction):
    """A function of the point alone. Its blocks are the terms of a sum of kinks, and they share their points."""

    def __init__(
        self, function: Callable[[PyTree], Array], constraint: Constraint | None, shapes: Shapes, splits: bool
    ):
        def flat(x: Array) -> Array:
            return function(shapes.unflatten(x)).astype(float)

        like: Any = jax.ShapeDtypeStruct((shapes.size,), float)
        self.shape, self.constraint, self.epsilon = jax.eval_shape(flat, like).shape, constraint, epsilon_of(flat, like)
        self.is_affine = constraint is not None and (self.is_equality or has_constant_derivative(flat, like))
        self._terms: Callable[[Array], Array] = flat
        self.blocks = 1
        if splits and not self.shape and not self.is_affine:
            split = as_terms(flat, like)
            if (blocks := jax.eval_shape(split, like).size) <= _MOST_TERMS_A_DIMENSION * shapes.size:
                self._terms, self.blocks, self.is_split = split, blocks, blocks > 1

    def terms(self, x: Array) -> Array:
        return self._terms(x).reshape(self.blocks, self.entries)

    def tangents(self, points: Array) -> Tangents:
        def values(x: Array) -> Array:
            return self.terms(x).ravel()

        jacobian = jax.jacfwd if points.shape[-1] < self.blocks * self.entries else jax.jacrev
        found, slopes = in_batches(lambda x: (values(x), jacobian(values)(x)), points[:, 0])
        return Tangents(found, slopes, jnp.abs(found) + jnp.tile(self.bound_sizes, self.blocks) / self.blocks)

    def heights(self, points: Array, x: Array) -> Array:
        if self.is_affine:
            return self.terms(x)

        def height(point: Array, place: Array) -> Any:
            value, slope = jax.value_and_grad(lambda point: self.terms(point).ravel()[place])(point)
            return value + slope @ (x - point)

        places = jnp.arange(points.shape[1])
        return jax.lax.map(lambda points: jax.vmap(height)(points, places), points)  # type: ignore[no-any-return]


class _Entry(Settings):
    """One entry of a constraint on a mean, as a loss."""

    constraint: Constraint
    place: Any

    def __call__(self, x: PyTree, example: PyTree) -> Array:
        return excess(self.constraint, x, example).ravel()[self.place]


class MeanFunction(ConvexFunction):
    """A mean over a table: the loss, or a constraint. Its blocks are runs of rows.

    Attributes:
        is_on_own_rows: Whether its table is not that of the loss.
    """

    def __init__(
        self, loss: FlatLoss, constraint: Constraint | None, table: Table, sample: Table, is_on_own_rows: bool
    ):
        self.constraint, self.table, self.sample, self.is_on_own_rows = constraint, table, sample, is_on_own_rows
        self._loss, self.shape = loss, ()
        if constraint is not None:
            x = loss.shapes.unflatten(np.zeros(loss.shapes.size))
            self.shape = jax.eval_shape(lambda x, row: excess(constraint, x, row), x, sample.blank_row).shape
        self.epsilon = self._entry(0).epsilon(sample.blank_row)

    def _entry(self, place: Any) -> FlatLoss:
        return self._loss if self.constraint is None else self._loss.replace(loss=_Entry(self.constraint, place))

    def _each_entry(self, function: Callable[[FlatLoss], PyTree], axis: int) -> PyTree:
        if not self.shape:
            return jax.tree.map(lambda leaf: jnp.expand_dims(leaf, axis), function(self._entry(0)))
        return jax.vmap(lambda place: function(self._entry(place)), out_axes=axis)(jnp.arange(self.entries))

    def terms(self, x: Array) -> Array:
        return self._each_entry(lambda loss: self.sample.mean(loss, x), 0)[None]  # type: ignore[no-any-return]

    def tangents(self, points: Array) -> Tangents:
        found = self._each_entry(lambda loss: self.table.tangents(loss, points), 2)
        return Tangents(*(leaf.reshape(len(points), -1, *leaf.shape[3:]) for leaf in found))

    def heights(self, points: Array, x: Array) -> Array:
        def of_entry(place: Array, own: Array) -> Array:
            found = self.table.tangents(self._entry(place), own)
            return found.values + (found.slopes * (x - own)).sum(axis=-1)

        by_entry = points.reshape(len(points), -1, self.entries, points.shape[-1])
        return jax.vmap(of_entry, (0, 2), 2)(jnp.arange(self.entries), by_entry).reshape(points.shape[:2])


def functions_of(problem: Problem, table: Table, sample_rows: int, splits: bool) -> list[ConvexFunction]:
    """The loss, any `Convex` penalty, and then the constraints. `splits` lets a sum of kinks have a block for each."""
    loss, sample = problem.loss, table.sample(sample_rows)
    functions: list[ConvexFunction] = [MeanFunction(loss, None, table, sample, False)]
    if problem.convex is not None:
        functions.append(PointFunction(problem.convex.value, None, loss.shapes, splits))
    for constraint, own in zip(problem.constraints, problem.tables, strict=True):
        if not isinstance(constraint, MeanAtMost):
            functions.append(PointFunction(jax.tree_util.Partial(excess, constraint), constraint, loss.shapes, splits))
        elif own is None:
            functions.append(MeanFunction(loss, constraint, table, sample, False))
        else:
            own = own.normalised()
            functions.append(MeanFunction(loss, constraint, own, own.sample(sample_rows), True))
    return functions


def table_tangents(problem: Problem, table: Table, points: Array) -> list[Tangents]:
    """Makes a pass over the loss's table or a chunk of it, for the loss and for the constraints that share its rows."""
    pairs = zip(problem.constraints, problem.tables, strict=True)
    shared = [each for each, own in pairs if isinstance(each, MeanAtMost) and own is None]
    return [MeanFunction(problem.loss, each, table, table, False).tangents(points) for each in (None, *shared)]
