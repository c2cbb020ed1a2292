"""Stochastic stages, which come near the minimum in a fraction of the time that passes would need."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree, Settings, static
from o2bjax.conversions import Method, classic
from o2bjax.domains import Domain
from o2bjax.engine import minimize
from o2bjax.engine.loop import scan
from o2bjax.learners import AdaGradNorm
from o2bjax.solver.problem import FlatLoss, Problem, Space, Table, noise
from o2bjax.weights import Polynomial

LEAST_SAMPLES = 8
"""The default stages run only on a table with more rows than this many times the sample that sets the metric."""
MOST_EPOCHS = 0.5
"""The stages end after this many epochs."""
_LEAST_STEPS = 1 << 14  # A user's method gets this many steps even on a small table, if the epochs allow.
_BATCH_SIZES = 32, 256  # A smaller batch is mostly overhead, and a larger one leaves a stage too few steps.
_FIRST_STEPS = 64  # The first stage has this length, and each of the others twice that of the one before.
_REACH = 2.0  # The step size is this multiple of the distance that the last stage moved.
_MOST_SLOWING = 4  # A stage that moves little divides the step size by at most this, or the next might not move.
_SLOWING_AFTER_A_RISE = 8  # A stage that is undone divides the step size by this.
_SIGNIFICANT = 3.0  # A stage is undone if it raised the sample's objective by this many standard errors.


class GivenMethod(Settings):
    """One run of the user's method, in the user's coordinates and on one row a step."""

    method: Method
    steps: int = static()

    @classmethod
    def within(cls, method: Method, rows: int, max_epochs: int) -> "GivenMethod":
        steps = min(max(MOST_EPOCHS * rows, _LEAST_STEPS), (max_epochs - 2) / 2 * rows)
        return cls(method, nx.round_up(max(int(steps * 7 / 8), 1)))

    def run(self, problem: Problem, window: Table, x: Array) -> tuple[Array, Array]:
        """Returns the point that it reached, which is NaN if it failed, and the rows that it read."""
        window, shapes = window.usable(), problem.loss.shapes
        call = _Weighted(problem.loss), shapes.unflatten(x), (window.arrays, window.weights * window.count), self.method
        result = minimize(*call, steps=self.steps, penalty=problem.penalty, sampling="shuffle", key=jax.random.key(0))
        return jnp.where(result.ok, shapes.flatten(result.x), np.nan), jnp.asarray(self.steps)


class _Weighted(Settings):
    loss: FlatLoss

    def __call__(self, x: PyTree, row: tuple[PyTree, Array]) -> Array:
        return row[1] * self.loss(self.loss.shapes.flatten(x), row[0])


class _InFrame(Domain):
    """The domain in the preconditioned coordinates z, where `x = origin + root × z`. Its diameter is not needed."""

    space: Space = static()
    origin: Array
    root: Array

    @property
    def bounded(self) -> bool:
        return False

    def project(self, z: Array) -> Array:
        return (self.space.project(self.origin + self.root * z) - self.origin) / self.root

    def diameter(self, like: Array) -> Array:
        return jnp.asarray(jnp.inf)

    def extreme_point(self, direction: Array) -> Array:
        return (self.space.extreme_point(direction / self.root) - self.origin) / self.root


class _Progress(NamedTuple):
    x: Array
    losses: Array
    travel: Array
    first: Array
    steps: Array


def restarted_adagrad(
    problem: Problem, window: Table, sample: Table, x: Array, metric: Any, most_rows: Array
) -> tuple[Array, Array]:
    """Runs of `classic(AdaGradNorm)`, each from the last one's answer. It returns the point and the rows that it read.

    They work in the coordinates of the metric, or of its diagonal if there is a domain to project on.
    """
    space, loss = problem.space(), problem.loss
    batch_size = int(np.clip(space.size, *_BATCH_SIZES))  # d rows cost about as much as a product with the metric.
    diagonal = space.uniform_where_coupled(jnp.where(metric.units > 0, metric.units, 1)) / jnp.sqrt(metric.scale)
    root = metric.root if space.is_free else diagonal

    def losses_at(x: Array) -> Array:
        return loss.each(x, sample.arrays, sample.count) + space.penalty_at(x)

    def stage(progress: _Progress) -> _Progress:
        def point(z: Array) -> Array:
            return progress.x + (root * z if root.ndim == 1 else root @ z)

        def objective(z: Array, batch: Table) -> Array:
            x = point(z)
            weights = batch.weights * (window.count / batch_size)
            return weights @ loss.each(x, batch.arrays, batch_size) + space.penalty_at(x)

        def step(state: Any, rows: Array) -> Any:
            return method.advance(state, jax.grad(objective)(method.query(state), window.take(rows).usable()))

        def draw(numbers: Array) -> Array:
            return (jnp.abs(noise((len(numbers), batch_size), progress.first + numbers[0])) * window.count).astype(int)

        domain = None if space.is_free else _InFrame(space, progress.x, root)
        method = classic(AdaGradNorm(_REACH * progress.travel, domain), Polynomial(1), average_only=True)
        state = method.init(jnp.zeros(space.size))
        z = method.average(
            scan(step, state, 0 * progress.steps, progress.steps, draw=draw, settle=method.settle, loop="auto")
        )
        losses = losses_at(point(z))
        rise = sample.weights @ (losses - progress.losses)
        is_kept = rise <= _SIGNIFICANT * jnp.linalg.norm(sample.weights * (losses - progress.losses - rise))
        kept = point(z), losses, jnp.maximum(jnp.linalg.norm(z), progress.travel / _MOST_SLOWING)
        undone = progress.x, progress.losses, progress.travel / _SLOWING_AFTER_A_RISE
        x, losses, travel = nx.select(is_kept, kept, undone)
        return _Progress(x, losses, travel, progress.first + progress.steps, 2 * progress.steps)

    start = _Progress(x, losses_at(x), jnp.sqrt(metric.scale) / _REACH, jnp.int32(0), jnp.int32(_FIRST_STEPS))
    end = jax.lax.while_loop(lambda each: (each.first + each.steps) <= most_rows / batch_size, stage, start)
    return end.x, end.first.astype(float) * batch_size
