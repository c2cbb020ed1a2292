"""Checks what `solve` and `certify` are given, and states it as a problem."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from o2bjax._inputs import checked_arrays, require_start
from o2bjax._settings import PyTree, Settings, is_traced
from o2bjax.constraints import Constraint, MeanAtMost
from o2bjax.domains import Domain, Unconstrained
from o2bjax.driver.readers import has_memmap, is_iterator
from o2bjax.engine import LossFunction, Result, like_point, require_loss, use_domain, use_penalty
from o2bjax.engine.data import ShardedData, count_rows
from o2bjax.engine.loop import under_transformation
from o2bjax.losses import Loss, require_labels
from o2bjax.penalties import LeafPenalty, Penalty, as_penalty, split_convex
from o2bjax.solver._results import Solution
from o2bjax.solver.problem import FlatLoss, Problem, Shapes, Table, excess, is_on_cpu
from o2bjax.tracing import code_of, traced


class Arguments(NamedTuple):
    """The arguments that `solve` and `certify` share.

    Attributes:
        start: `x0` as a flat vector.
        rows: The number of rows. A deterministic objective counts as one.
        convex: The `Convex` parts of the penalty, which `penalty` leaves out.
        has_frame: Whether a part of the data was a DataFrame.
    """

    loss: FlatLoss
    x0: PyTree
    start: Any
    data: PyTree
    rows: int
    weights: Any
    domain: Domain
    penalty: Penalty | None
    convex: Penalty | None
    constraints: tuple[Constraint, ...]
    has_frame: bool

    @classmethod
    def checked(
        cls,
        loss: LossFunction,
        x0: PyTree,
        data: PyTree,
        domain: Any,
        penalty: PyTree,
        constraints: Any,
        weights: Any,
        is_judged: bool,
    ) -> "Arguments":
        """Validates the arguments. With `is_judged`, `x0` is the point to certify, so it must lie in the domain."""
        require_loss(loss)
        _require_rows(data)
        if not isinstance(domain, Domain | None):
            is_array = hasattr(domain, "shape")
            remedy = (
                "Pass several arrays as one data=(X, y)" if is_array else "For a set on each leaf, use Product({...})"
            )
            raise TypeError(
                f"domain must be a set from o2bjax.domains, such as Box(0.0, inf); "
                f"got a {type(domain).__name__}. {remedy}."
            )
        domain, start = domain or Unconstrained(), _checked_start(x0)
        domain.check_start(x0)
        shapes = Shapes.of(x0)
        if is_judged and not isinstance(domain, Unconstrained):
            is_inside = domain.contains(shapes.unflatten(start))
            if not is_traced(is_inside) and not is_inside:
                raise ValueError(f"x lies outside {domain}, so its gap means nothing. Pass domain.project(x).")
            start = start * jnp.where(is_inside, 1, np.nan) if is_traced(is_inside) else start
        require_labels(loss, data)
        has_frame = any(hasattr(leaf, "columns") for leaf in jax.tree.leaves(data))
        if _has_sparse_rows(loss, data):
            count, data = data[0].shape[0], (data[0], np.asarray(checked_arrays("data", (None, data[1]))[1]))
            if data[0].shape != (len(data[1]), *shapes.shapes[0][:1]) or len(shapes.shapes) > 1 or not count:
                raise ValueError(
                    "a sparse X needs a row for each label and a column for each entry of x0, which must be one array; "
                    f"got the shapes {data[0].shape}, {data[1].shape} and {jax.tree.map(np.shape, x0)}"
                )
        else:
            count, data = _count(data), _checked_rows(data)
        weights = None if weights is None else _checked_weights(weights, data, count)
        penalties, constraints = split_convex(as_penalty(penalty)), _checked_constraints(constraints, loss, data)
        return cls(FlatLoss(loss, shapes), x0, start, data, count, weights, domain, *penalties, constraints, has_frame)

    def linear_penalty(self) -> LeafPenalty | None:
        """The L1 and L2 strengths, a row for each column of X, or None if the linear methods do not apply."""
        loss, shapes = self.loss.loss, self.loss.shapes
        is_free = type(self.domain) is Unconstrained and not self.constraints and self.convex is None
        if not (isinstance(loss, Loss) and loss.is_built_in and is_free and _is_pair(self.data)):
            return None
        (X, y), shape = self.data, shapes.shapes[0]
        is_in_memory = _has_sparse_rows(loss, self.data) or all(
            is_on_cpu(each) and not has_memmap(each) for each in (X, y)
        )
        is_matrix = (
            is_in_memory and len(shape) == 1 + loss.is_coupled and (X.shape[1:], y.shape[1:]) == (shape[:1], shape[1:])
        )
        if not (is_matrix and jax.tree_util.treedef_is_leaf(shapes.structure)):
            return None
        leaf = LeafPenalty(0.0, 0.0) if self.penalty is None else self.penalty.on_leaves(np.zeros(shape))[0]
        l1, l2 = (np.broadcast_to(np.asarray(each), shape).reshape(shape[0], -1) for each in leaf[:2])
        return None if leaf.axes else LeafPenalty(l1, l2)

    def with_dense_rows(self) -> "Arguments":
        """A sparse X becomes each row's column numbers and values, padded to the longest row."""
        if not _has_sparse_rows(self.loss.loss, self.data):
            return self
        X = self.data[0].tocsr()
        lengths = np.diff(X.indptr)
        is_entry = np.arange(max(lengths.max(), 1)) < lengths[:, None]
        columns, values = np.zeros(is_entry.shape, X.indices.dtype), np.zeros(is_entry.shape)
        columns[is_entry], values[is_entry] = X.indices, X.data
        loss = self.loss.replace(loss=_OnSparseRow(self.loss.loss))
        return self._replace(loss=loss, data=((columns, values), self.data[1]))

    def problem(self) -> Problem:
        row, flat = _row_like(self.data), jax.ShapeDtypeStruct(self.start.shape, float)
        call, x = (
            (FlatLoss.__call__, self.loss, flat, row),
            like_point(self.loss.shapes.unflatten(np.zeros(flat.shape))),
        )
        calls = [call, (use_domain, self.domain, x), (use_penalty, self.penalty, x), (_value, self.convex, x)]
        constraints, tables = [], []
        for each in self.constraints:
            rows = getattr(each, "data", None)
            constraints.append(each if rows is None else each.replace(data=None))
            tables.append(None if rows is None else Table.of(rows, _count(rows), None))
            example = [row if rows is None else _row_like(rows)] if isinstance(each, MeanAtMost) else []
            calls.append((excess, constraints[-1], x, *example))
        code = code_of(calls)
        if self.has_frame:
            try:
                traced(*call)
            except Exception as error:
                raise TypeError(
                    "the loss failed on a row of a DataFrame, which it gets as a plain array. To read columns by name, "
                    "pass data={name: frame[name].to_numpy() for name in frame}."
                ) from error
        return Problem(self.loss, self.domain, self.penalty, self.convex, tuple(constraints), tuple(tables), code)

    def as_given(self, x: Any) -> PyTree:
        """A flat point in the structure of the start: JAX arrays where that had them, and NumPy arrays elsewhere.

        Call it while float64 is enabled, or JAX would round the point away from the one that was proved.
        """
        shapes = self.loss.shapes

        def like(leaf: Any, given: Any, is_narrow: bool) -> Any:
            leaf = leaf.astype(np.float32 if is_narrow else np.float64)
            return jax.device_put(leaf) if isinstance(given, jax.Array) and isinstance(leaf, np.ndarray) else leaf

        return jax.tree.map(like, shapes.unflatten(x), self.x0, shapes.structure.unflatten(shapes.is_narrow))


class _OnSparseRow(Settings):
    loss: LossFunction

    def __call__(self, x: Any, example: PyTree) -> Any:
        (columns, values), label = example
        return self.loss(x[columns], (values, label))


def is_transformed(name: str) -> bool:
    """Whether the call is under `jit`, `vmap` or `grad`, where float64 can no longer be switched on for it."""
    if under_transformation() and not jax.config.jax_enable_x64:  # type: ignore[attr-defined]
        raise TypeError(
            f"{name} needs float64, so under jit, vmap or grad that must be on. "
            'Call jax.config.update("jax_enable_x64", True), or make the outer call inside `with jax.enable_x64():`.'
        )
    return under_transformation()


def _require_rows(data: PyTree) -> None:
    if callable(data) or is_iterator(data):
        raise TypeError(
            "a proof needs every row, so data must be arrays with one row an example, or None. "
            "Draw the examples first, or use minimize or drive, which take samplers and iterators."
        )


def _count(data: PyTree) -> int:
    return sum(data.layout.counts) if isinstance(data, ShardedData) else 1 if data is None else count_rows(data)


def _checked_rows(data: PyTree) -> PyTree:
    if isinstance(data, ShardedData):
        return data
    return jax.tree.map(lambda leaf, array: leaf if has_memmap(leaf) else array, data, checked_arrays("data", data))


def _row_like(data: PyTree) -> PyTree:
    arrays = data.arrays if isinstance(data, ShardedData) else data
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), arrays)


def _value(penalty: Penalty, x: PyTree) -> Any:
    return penalty.value(x)


def _checked_constraints(constraints: Any, loss: LossFunction, data: PyTree) -> tuple[Constraint, ...]:
    listed = [constraints] if isinstance(constraints, Constraint) else [] if constraints is None else constraints
    if not isinstance(listed, list | tuple) or not all(isinstance(each, Constraint) for each in listed):
        raise TypeError(
            "constraints must be a list of AtMost, Equal and MeanAtMost from o2bjax.constraints, such as "
            f"[Equal(jnp.sum, 1.0)]; got {constraints!r}. A set from o2bjax.domains goes in domain=."
        )

    def checked(constraint: Constraint) -> Constraint:
        if not isinstance(constraint, MeanAtMost):
            return constraint
        if constraint.data is None and _has_sparse_rows(loss, data):
            raise TypeError("the loss's X is sparse, so MeanAtMost needs dense rows of its own as data=")
        _require_rows(constraint.data)
        return constraint.replace(data=_checked_rows(constraint.data))

    return tuple(map(checked, listed))


def _is_pair(data: PyTree) -> bool:
    return isinstance(data, tuple | list) and len(data) == 2


def _has_sparse_rows(loss: LossFunction, data: PyTree) -> bool:
    return isinstance(loss, Loss) and _is_pair(data) and hasattr(data[0], "tocsr")


def _checked_start(x0: PyTree) -> Any:
    if isinstance(x0, Solution | Result):
        raise TypeError(f"the point must be arrays, and not a {type(x0).__name__}; pass its .x")
    require_start(x0)
    if not sum(map(np.size, jax.tree.leaves(x0))):
        raise ValueError("x0 has no entries")
    if is_traced(x0):
        return Shapes.flatten(x0)
    start = Shapes.flatten(jax.tree.map(np.asarray, x0))
    if not np.isfinite(start).all():
        raise FloatingPointError("the start holds NaN or infinite values")
    return start


def _checked_weights(weights: Any, data: PyTree, count: int) -> Any:
    """Traced weights, and those on other hosts, are left for the compiled program to check."""
    if data is None:
        raise ValueError("sample_weight needs rows, but data is None")
    if isinstance(data, ShardedData) or isinstance(weights, ShardedData):
        if getattr(weights, "layout", None) != getattr(data, "layout", None) or jnp.ndim(weights.arrays) != 1:
            raise ValueError("with shard_rows, pass data=shard_rows(rows) and sample_weight=shard_rows(weights) alike")
        return weights.arrays
    if np.shape(weights) != (count,):
        raise ValueError(
            f"sample_weight must have one number for each of the {count} rows, not shape {np.shape(weights)}"
        )
    if is_traced(weights) or not getattr(weights, "is_fully_addressable", True):
        return weights
    weights = np.asarray(weights, float)
    if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.max() > 0):
        raise ValueError("sample_weight must be finite and at least 0, with some weight above 0")
    return weights / weights.max()
