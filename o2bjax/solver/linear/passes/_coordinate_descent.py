"""Minimises a quadratic plus an L1 penalty one column at a time, where a matrix of the columns would be too large.

It is the inner solver of newGLMNET (Yuan, Ho and Lin 2012). It works out a step from the present model, and not the
model itself, so float32 does not limit how near the passes can come.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array

from o2bjax._numerics import put_row, round_up, row_of
from o2bjax.engine.loop import scan
from o2bjax.solver.linear.problem import LinearProblem, on_cpu, padded

_MOST_SWEEPS = 200  # More sweeps would gain less than a new quadratic does.
_PROGRESS = 0.1  # The sweeps stop once the largest subgradient has shrunk by this factor.
_ENOUGH = 0.3  # They also stop once it would add only this share of the wanted gap to the duality gap.
_SHRINKING = 0.05  # A column whose subgradient is below this share of the goal is skipped until the rest converge.
_FEW = 0.01  # If only this share of the columns still moves, they are likely to be nearly collinear.
_OVERRELAXATION = 1.7  # Steps on such columns are lengthened by this factor, which speeds convergence.
_LARGE = 0.98  # Columns above this quantile of the curvatures are visited last, in order of size.


class _Columns(NamedTuple):
    """A matrix in CSC form, with the intercept's column last."""

    ends: Array
    rows: Array
    values: Array


@jax.jit(donate_argnames="cells")
def _sweep(
    columns: _Columns,
    per_row: tuple[Array, Array | None],
    per_column: tuple[Array, ...],
    cells: Array,
    order: Array,
    count: Array,
    relaxation: Array,
) -> Array:
    """Visits the first `count` columns in `order`, and returns the cells.

    Args:
        columns: The matrix.
        per_row: The weighted curvatures or, for the multinomial loss, the weighted and the plain probabilities.
        per_column: The quadratic's gradient plus and minus the L1 penalty, the model, what is added to the diagonal,
            and a bound on the whole diagonal.
        cells: How far each row's scores have moved, and behind that how far each coefficient has. They share an array
            because XLA would break up a kernel that wrote to two large ones.
        order: Numbers of columns.
        count: How many to visit.
        relaxation: What each step is multiplied by. Any factor below 2 descends.
    """
    curvatures, probabilities = per_row
    before = cells[len(curvatures) :]

    def step(cells: Array, ticket: tuple[Array, ...]) -> Array:
        place, first, last, moved, upper, lower, start, ridge, diagonal = ticket

        def add_slope(entry: Array, slope: Array) -> Array:
            row = row_of(columns.rows, entry)
            movement = row_of(cells, row)
            if probabilities is not None:
                movement -= (row_of(probabilities, row) * movement).sum()
            return slope + row_of(columns.values, entry) * row_of(curvatures, row) * movement

        def update(entry: Array, cells: Array) -> Array:
            row = row_of(columns.rows, entry)
            return put_row(cells, row_of(cells, row) + row_of(columns.values, entry) * change, row)

        slope = jax.lax.fori_loop(first, last, add_slope, ridge * moved)
        # The coefficient goes to 0, unless the penalty's slope on either side is too small to take it there.
        diagonal /= relaxation
        fresh = jnp.clip(-start, moved - (upper + slope) / diagonal, moved - (lower + slope) / diagonal)
        change = fresh - moved
        return jax.lax.fori_loop(
            first, jnp.where((change != 0).any(), last, first), update, put_row(cells, fresh, place)
        )

    def draw(numbers: Array) -> tuple[Array, ...]:
        chosen = order.at[numbers].get(mode="clip")
        arrays = columns.ends[:-1], columns.ends[1:], before, *per_column
        return len(curvatures) + chosen, *(array.at[chosen].get(mode="promise_in_bounds") for array in arrays)

    return scan(step, cells, 0 * count, count, draw=draw)


class CoordinateDescent:
    """Holds the columns of a problem that has no independent parts."""

    def __init__(self, problem: LinearProblem) -> None:
        self._problem = problem
        X, (rows, columns) = scipy.sparse.csc_array(problem.X.astype(np.float32, copy=False)), problem.X.shape
        ones = rows * problem.fit_intercept
        # Working sets of many sizes share a program, because the lengths are powers of two.
        self._height = round_up(max(rows, problem.room[0]))
        self._width = round_up(columns + 1, 1)
        length = round_up(X.nnz + ones + 1, 1)
        ends = padded(np.concatenate([X.indptr, [X.nnz + ones]]), self._width + 1, np.int32)
        places, values = padded(X.indices, length, np.int32), padded(X.data, length)
        places[X.nnz : X.nnz + ones], values[X.nnz : X.nnz + ones] = np.arange(ones), 1
        self._columns = on_cpu(_Columns(ends, places, values))  # type: ignore[arg-type]

    def lasso_point(
        self,
        curvatures: np.ndarray,
        probabilities: np.ndarray | None,
        ridge: np.ndarray,
        gradient: np.ndarray,
        start: np.ndarray,
        accuracy: float,
    ) -> np.ndarray:
        """Nearly minimises a quadratic around `start` plus the L1 penalty. `Hessian` explains the first arguments."""
        problem = self._problem
        l1 = problem.per_coordinate(problem.l1)
        # All the classes of a column move at once, which is safe with twice their own curvatures.
        diagonal = problem.rows.column_squares(problem.weights * curvatures) * (1 + problem.loss.is_coupled) + ridge
        # Dividing by the penalty keeps the numbers within float32, whatever the units of the loss are.
        weights = problem.weights / problem.l1
        per_row = (weights * curvatures, None) if probabilities is None else (weights * probabilities, probabilities)
        slopes = (gradient + l1) / problem.l1, (gradient - l1) / problem.l1
        per_column = (
            *slopes,
            start,
            ridge / problem.l1,
            np.maximum(diagonal / problem.l1, np.finfo(np.float32).tiny),
        )
        arrays = on_cpu(
            (
                jax.tree.map(lambda a: padded(a, self._height), per_row),
                tuple(padded(a, self._width) for a in per_column),
            )
        )
        cells = on_cpu(np.zeros((self._height + self._width, start.shape[1]), np.float32))
        wanted = np.flatnonzero(((start != 0) | (np.abs(gradient) > l1)).any(axis=1))
        # Every move disturbs the gradients of the large columns, and the proof depends most on those.
        sizes = diagonal[wanted].max(axis=1)
        wanted = wanted[np.argsort(np.maximum(sizes, np.quantile(np.append(sizes, 0), _LARGE)), kind="stable")]
        moved, chosen, goal = np.zeros(start.shape, np.float32), wanted, 0.0
        for _ in range(_MOST_SWEEPS):
            order = padded(chosen, self._width, np.int32)
            relaxation = np.float32(_OVERRELAXATION if len(chosen) < _FEW * len(wanted) else 1)
            cells = _sweep(self._columns, *arrays, cells, order, np.int32(len(chosen)), relaxation)
            fresh = np.asarray(cells)[self._height + chosen]
            steepness = np.abs((fresh - moved[chosen]) * per_column[-1][chosen]).max(axis=1)
            moved[chosen] = fresh
            goal = goal or max(
                _PROGRESS * steepness.max(initial=0), _ENOUGH * accuracy / (problem.penalty_at(start) or np.inf)
            )
            if steepness.max(initial=0) > goal:
                # Shrinking: a few nearly collinear columns need most of the sweeps, so converged ones are skipped.
                chosen = chosen[steepness > _SHRINKING * goal]
            elif len(chosen) < len(wanted):
                chosen = wanted
            else:
                break
        return np.where(moved == -start.astype(np.float32), 0, start + moved)
