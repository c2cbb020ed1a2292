"""Stochastic stages, which come near the minimum in a fraction of the time that passes would need."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree, Settings
from o2bjax.conversions import Method, classic
from o2bjax.domains import Domain
from o2bjax.engine import LossFunction, Result, minimize
from o2bjax.learners import AdaGradNorm
from o2bjax.penalties import Penalty
from o2bjax.solver._search import Search
from o2bjax.solver.problem import FlatLoss, Vector, each_loss
from o2bjax.weights import Polynomial

_WINDOW_BYTES = 1 << 23  # A stage draws its rows into windows of this size, so its memory does not grow with the table.
_BATCH_SIZES = 32, 256  # A smaller batch is mostly overhead, and a larger one leaves a stage too few steps.
_STALE_AFTER = 0.5  # A stage that gains this share of the metric's scale is run again with a new metric.
_MOST_SLOWING = 4  # A short stage divides the step size by at most this, or the next might not move at all.
_SLOWING_AFTER_A_RISE = 8  # A stage that is undone divides the step size by this.


@dataclasses.dataclass(frozen=True)
class Stages:
    """Runs of online-to-batch conversion, each twice as long as the last, which start from each other's answers.

    By default a stage is `AdaGradNorm` in the coordinates of the metric, with a step size that follows the distance
    that the last stage travelled.

    Attributes:
        method: The user's own method, which runs in the user's coordinates and is never restarted.
        least_samples: On a table no larger than this many of the metric's samples, the passes are as quick.
        first_steps: The length of the first stage.
        most_epochs: The stages end after this many epochs.
        least_fall: They also end once one has changed the objective by less than this share of the tolerance.
        reach: The step size, as a multiple of the last stage's travel.
        doubt: A stage is undone if it raised the sample's objective by this many standard errors.
    """

    method: Method | None = None
    least_samples: int = 8
    first_steps: int = 64
    most_epochs: float = 0.5
    least_fall: float = 0.3
    reach: float = 2.0
    doubt: float = 3.0

    def run(self, search: Search) -> None:
        """Runs the stages, and probes the last one's answer."""
        if self.method is None and search.table.count <= self.least_samples * search.sizing.sample_rows:
            return
        runner = _Preconditioned(search, self.reach) if self.method is None else _Given(search, self.method)
        # One epoch is kept back for the probe, and most of the rest for the proof.
        budget = min(max(self.most_epochs, runner.least_rows / search.table.count), (search.epochs_left - 1) / 2)
        start = x = search.centre
        steps, losses, end = self.first_steps, self._losses(search, x), search.epochs + budget
        while search.epochs + (cost := steps * runner.batch_size / search.table.count) <= end:
            reached = search.table.first_process(runner.advance(x, steps))
            search.epochs += cost
            new_losses = self._losses(search, reached)
            changes = new_losses - losses
            rise, error = search.table.first_process((changes.mean(), changes.std() / np.sqrt(len(changes))))
            if not rise <= self.doubt * error:
                runner.slow_down()
            else:
                x, losses = reached, new_losses
                tolerance = search.goal.tolerance(search.table.first_process(losses.mean()))
                if abs(rise) + error < self.least_fall * tolerance:
                    break
                if -rise > _STALE_AFTER * search.metric.scale and self.method is None:
                    search.measure(x)
                    continue
            steps *= 2
        if x is not start:
            search.probe(x)

    @staticmethod
    def _losses(search: Search, x: Vector) -> Vector:
        return np.asarray(each_loss(search.loss, x, search.sample)) + search.space.penalty_at(x)


class _Windows:
    """Runs `minimize` on rows that are drawn a window at a time. Every run starts on the same window."""

    def __init__(self, search: Search, batch_size: int) -> None:
        self._table, self.batch_size = search.table, batch_size
        self._generator, self._runs = np.random.default_rng(2), 0
        self._steps = max(_WINDOW_BYTES // (search.table.row_bytes * batch_size), 1)
        self._first = jax.device_put(self._drawn())

    def _drawn(self) -> PyTree:
        return self._table.sample(self._steps * self.batch_size, self._generator)

    def minimize(self, loss: LossFunction, x0: PyTree, method: Method, steps: int, **options: Any) -> Result:
        self._runs += 1
        if self._first is not None:  # A deterministic objective has no rows.
            options |= {"batch_size": self.batch_size, "sampling": "shuffle", "key": jax.random.key(self._runs)}
        holds_every_row = self._table.count <= self._steps * self.batch_size
        window_steps = steps if holds_every_row else self._steps
        for done in range(0, steps, window_steps):
            rows = self._drawn() if done else self._first
            options["resume"] = minimize(loss, x0, rows, method, steps=min(window_steps, steps - done), **options)
        return options["resume"]


class _Given(_Windows):
    """The user's method, on one example at a time."""

    least_rows = 1 << 14  # A method gets this many steps even on a small table, if the epochs allow.

    def __init__(self, search: Search, method: Method) -> None:
        super().__init__(search, 1)
        self._space, self._loss, self._method = search.space, search.loss, method
        self._result: Result | None = None

    def advance(self, x: Vector, steps: int) -> Vector:
        space, loss = self._space, _OnPoints(self._loss)
        start = space.shapes.unflatten(x)
        self._result = self.minimize(loss, start, self._method, steps, penalty=space.penalty, resume=self._result)
        if not self._result.ok:
            raise FloatingPointError("method met a NaN or an infinity. Lower its step size, or leave method= out.")
        return space.project(space.flatten(self._result.x))

    def slow_down(self) -> None:
        """The user's step size is left as it is."""


class _OnPoints(Settings):
    """A flat loss as a function of points that are shaped like the user's."""

    loss: FlatLoss

    def __call__(self, x: PyTree, example: PyTree) -> Array:
        return self.loss(nx.flat(x), example)


class _Preconditioned(_Windows):
    """`AdaGradNorm` in the coordinates of the metric, or of its diagonal if there is a domain to project on."""

    least_rows = 0

    def __init__(self, search: Search, reach: float) -> None:
        # A batch of d rows costs about as much as the product with the metric.
        super().__init__(search, int(np.clip(search.space.size, *_BATCH_SIZES)))
        self._search, self._reach, self._travel = search, reach, np.sqrt(search.metric.scale) / reach

    def advance(self, x: Vector, steps: int) -> Vector:
        search, space = self._search, self._search.space
        root = search.metric.root if space.is_free else search.units / np.sqrt(search.metric.scale)
        frame = _Frame(search.loss, space.penalty, x, root)
        domain = None if space.is_free else _InFrame(frame, space.domain)
        method = classic(AdaGradNorm(float(self._reach * self._travel), domain), Polynomial(1), average_only=True)
        z = np.asarray(self.minimize(frame, np.zeros(len(x)), method, steps).x)
        self._earlier_travel, self._travel = self._travel, np.fmax(np.linalg.norm(z), self._travel / _MOST_SLOWING)
        return space.project(x + (root * z if root.ndim == 1 else root @ z))

    def slow_down(self) -> None:
        self._travel = self._earlier_travel / _SLOWING_AFTER_A_RISE


class _Frame(Settings):
    """The loss plus the penalty, as a function of z for the point `origin + root z`."""

    loss: FlatLoss
    penalty: Penalty | None
    origin: Array | Vector
    root: Array | np.ndarray

    def point(self, z: Array) -> Array:
        return self.origin + (self.root * z if self.root.ndim == 1 else nx.matmul(jnp.asarray(self.root), z))

    def __call__(self, z: Array, example: PyTree) -> Array:
        x = self.point(z)
        value = self.loss(x, example)
        return value if self.penalty is None else value + self.penalty.value(self.loss.shapes.unflatten(x))


class _InFrame(Domain):
    """A domain in the coordinates of a diagonal frame. It gives no diameter, since the stages choose their steps."""

    frame: _Frame
    domain: Domain

    @property
    def bounded(self) -> bool:
        return False

    def project(self, z: Array) -> Array:
        x = self.domain.project(self.frame.loss.shapes.unflatten(self.frame.point(z)))
        return (nx.flat(x) - self.frame.origin) / self.frame.root

    def diameter(self, like: Array) -> Array:
        return jnp.asarray(jnp.inf)

    def extreme_point(self, direction: Array) -> Array:
        x = self.domain.extreme_point(self.frame.loss.shapes.unflatten(direction / self.frame.root))
        return (nx.flat(x) - self.frame.origin) / self.frame.root
