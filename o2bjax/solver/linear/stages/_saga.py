"""SAGA in stages of whole epochs, each an online-to-batch conversion, with a step size that sets itself."""

import operator
from typing import Any

import jax
import numpy as np
from jax import Array

from o2bjax.conversions import Method, classic
from o2bjax.learners import OGD
from o2bjax.solver.linear.problem import LinearProblem, on_cpu
from o2bjax.solver.linear.stages._batches import make_batches
from o2bjax.solver.linear.stages._code import steps_code
from o2bjax.solver.linear.stages._preconditioning import Preconditioner
from o2bjax.solver.linear.stages._sparse_updates import require_sparse_updates
from o2bjax.solver.linear.stages._variance_reduction import Batch, Columns, Memory, VarianceReduction
from o2bjax.tracing import Code
from o2bjax.weights import FromFunction

MOST_EPOCHS = 16
"""The most epochs in a stage."""
_FIRST_STEP = 8.0  # A first step that is too long does less harm than one too short, since the slopes are damped.
_MOST_CHANGE = 4.0  # The step size changes by at most this factor, so that one odd stage cannot derail it.
BY_STEP = FromFunction(operator.pos)
"""The weights t, like `Polynomial(1)` but without its rescaling, which touches every coordinate."""


@jax.jit(static_argnames="restart")
def _stage(
    code: Code,
    reduction: VarianceReduction,
    method: Method,
    start: Any,
    memory: Memory,
    order: Array,
    epochs: Array,
    restart: bool,
) -> tuple[Any, Memory, Array]:
    """With `restart`, `start` is a point and the last iterate is returned in its place. Otherwise both are states."""
    state, memory = reduction.run(method, method.init(start) if restart else start, memory, order, epochs)
    return method.learner.iterate(state.learner) if restart else state, memory, method.average(state)


class SAGA:
    """Advances a fit a few epochs at a time.

    By default each stage is `classic(OGD)` from the last iterate, with a new average weighted by t. A method of the
    user's own is never restarted, and gets the same variables, gradients and sparse updates.
    """

    least_epochs = 1

    def __init__(self, problem: LinearProblem, start: np.ndarray, method: Method | None, seed: int) -> None:
        if method is not None and problem.is_sparse:
            require_sparse_updates(method)
        preconditioner = Preconditioner.for_problem(problem)
        self._problem, self._preconditioner, self._method = problem, preconditioner, method
        self._random = np.random.default_rng(seed)
        self._batches = batches = make_batches(problem, preconditioner, self._random.permutation(len(problem.targets)))
        self._offset = np.zeros_like(start)
        self._offset[-1] = problem.target_center
        targets, weights = batches.lay_out(problem.targets - self._offset[-1]), batches.lay_out(problem.weights)
        self._data = Batch(batches.rows, *on_cpu((targets, weights, batches.reach)))
        self._slope_metric = len(weights) ** 2 * weights.astype(np.float64) ** 2 * batches.reach
        self._step_size = (
            _FIRST_STEP / problem.curvature_scale / (np.sqrt(self._slope_metric.sum(axis=(0, 1)).mean()) or 1)
        )

        slopes, mean_gradient = np.zeros_like(problem.targets), np.zeros_like(start)
        if start[:-1].any():
            slopes = problem.slopes(problem.scores(start))
            mean_gradient = preconditioner.pull_back(problem.gradient(slopes))
        columns = mean_gradient, batches.rarity, *preconditioner.penalties(problem)
        self._memory = on_cpu(
            Memory._make((batches.lay_out(slopes), Columns._make(c.astype(np.float32) for c in columns)))
        )
        self._average = preconditioner.from_model(start - self._offset)
        x0 = on_cpu(self._average.astype(np.float32))
        self._code = steps_code(problem.loss, method, start.shape[1])
        self._state = x0 if method is None else method.init(x0)

    @property
    def slopes(self) -> np.ndarray:
        """The stored derivative of each row's loss, which tends to the solution of the dual problem."""
        return self._batches.collect(self._memory.slopes)

    def advance(self, epochs: int) -> np.ndarray:
        """Runs one stage, and returns its average as a model."""
        step_size = float(self._step_size)
        method = self._method or classic(OGD(step_size), BY_STEP, average_only=True)
        reduction = VarianceReduction(self._problem.loss, self._data, step_size)
        old_slopes = np.asarray(self._memory.slopes)
        order = np.zeros(MOST_EPOCHS * len(old_slopes), np.int32)  # one length, so that it compiles once
        order[: epochs * len(old_slopes)] = np.ravel([self._random.permutation(len(old_slopes)) for _ in range(epochs)])
        self._state, self._memory, average = _stage(
            self._code, reduction, method, self._state, self._memory, order, epochs, self._method is None
        )
        old_average, self._average = self._average, np.asarray(average, np.float64)
        sparsified = self._with_exact_zeros(self._average)
        if self._method is None:
            self._rebalance(self._average - old_average, np.asarray(self._memory.slopes) - old_slopes)
        return self._preconditioner.to_model(sparsified) + self._offset

    def _rebalance(self, model_change: np.ndarray, slope_change: np.ndarray) -> None:
        """Moves the step size toward the one at which the model and the slopes have equally far to go.

        The last stage's changes stand in for those distances, as in PDLP (Applegate et al. 2021).
        """
        moved, turned = np.sqrt(np.square(model_change).sum()), np.sqrt((self._slope_metric * slope_change**2).sum())
        if moved > 0:
            ratio = moved / (turned * self._step_size) if turned > 0 else np.inf
            self._step_size *= np.clip(np.sqrt(ratio), 1 / _MOST_CHANGE, _MOST_CHANGE)

    def _with_exact_zeros(self, x: np.ndarray) -> np.ndarray:
        """Averaging blurs the zeros of an L1 penalty. This restores those that a proximal step would make."""
        if not self._problem.l1:
            return x
        columns = jax.device_get(self._memory.columns)
        step = self._step_size * np.sqrt(len(self._slope_metric) * columns.rarity)
        return np.where(np.abs(x / step - columns.mean_gradient) < columns.l1, 0.0, x)
