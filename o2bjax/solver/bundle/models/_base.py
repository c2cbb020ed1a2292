"""What the bundle method asks of a model."""

import abc
from typing import Any

import jax.numpy as jnp
from jax import Array

from o2bjax.solver._status import Status
from o2bjax.solver.bundle._cutting_planes import CuttingPlanes
from o2bjax.solver.bundle._lagrangian import Lagrangian
from o2bjax.solver.bundle._state import BundleState, Mixture, Probe, TrialStep
from o2bjax.solver.bundle._subproblem import Target
from o2bjax.solver.problem import Space

LEAST_DAMPING = 1e-14
"""Any less would be lost in the rounding of the Hessian."""
_REMEASURE_AFTER = 0.1  # The metric is out of date once the objective has changed by this share of its scale.


class BundleModel(abc.ABC):
    """A local model of the objective. Its state is called the metric.

    Every metric has `scale`, `units`, `measured_at`, `damping` and `is_smooth`, which `DenseMetric` explains.

    Attributes:
        patience: The search gives up after this many passes without progress.
    """

    patience: int

    def __init__(self, space: Space, lagrangian: Lagrangian) -> None:
        self.space, self.lagrangian, self.sizes = space, lagrangian, lagrangian.sizes[0]

    @abc.abstractmethod
    def init(self) -> Any: ...

    @abc.abstractmethod
    def measured(self, metric: Any, best: Probe) -> Any:
        """Measures the metric's scales again at the best point."""

    @abc.abstractmethod
    def minimise(
        self, metric: Any, planes: CuttingPlanes, unit: Array, wanted: Array, target: Target
    ) -> tuple[Mixture, Any, Array]:
        """Solves a subproblem, and says whether it must be solved again because its point is outside the domain.

        `unit` is the expected decrease, and `wanted` is the gap that the search aims for.
        """

    def is_stale(self, metric: Any, best: Probe) -> Array:
        return jnp.abs(metric.measured_at - best.value) > _REMEASURE_AFTER * metric.scale  # type: ignore[no-any-return]

    def learned(self, metric: Any, trial: TrialStep, before: Probe, found: Probe, fall: Array) -> Any:
        """Updates the metric from the outcome of the last step."""
        return metric

    def refreshed(self, metric: Any, best: Probe, multipliers: Array) -> Any:
        """Updates the parts of the metric that are measured after every pass."""
        return metric

    def discount(self, metric: Any, x: Array) -> Any:
        """A term that is subtracted from the objective when steps are computed and compared."""
        return 0.0

    def curvature_along(self, metric: Any, step: Array) -> Array:
        """The model's curvature along `step`, in the units of the damping."""
        return jnp.zeros(())

    def is_settled(self, metric: Any, mixture: Mixture, best: Probe, fall_so_far: Array, standard_errors: Any) -> Array:
        """Whether the step moves the answer by less than so many standard errors, as far as the model can tell."""
        return jnp.array(True)

    def verdict(self, state: BundleState, wanted: Array) -> Array:
        """The status of a search that has no proof yet, and has epochs left."""
        return jnp.where(state.watch.idle >= self.patience, Status.STALLED, Status.RUNNING)

    def surrounding_slopes(self, state: BundleState) -> tuple[Array, Any] | None:
        """Gradients from points around the minimum, shaped like those of cuts, and the coordinates that they cover."""
        return None
