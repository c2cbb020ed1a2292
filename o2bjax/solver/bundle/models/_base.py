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
    """Its state is a *metric*: a named tuple with at least `scale`, `units`, `measured_at`, `damping` and `is_smooth`.

    `DenseMetric` explains those.

    Attributes:
        patience: The search gives up after this many idle passes.
    """

    patience: int

    def __init__(self, space: Space, lagrangian: Lagrangian) -> None:
        self.space, self.lagrangian, self.sizes = space, lagrangian, lagrangian.sizes[0]

    @abc.abstractmethod
    def init(self) -> Any: ...

    @abc.abstractmethod
    def measured(self, metric: Any, best: Probe) -> Any:
        """With the scales at the best point."""

    @abc.abstractmethod
    def minimise(
        self, metric: Any, planes: CuttingPlanes, unit: Array, wanted: Array, target: Target
    ) -> tuple[Mixture, Any, Array]:
        """Solves a subproblem, and says whether it must be solved again because its point is outside the domain.

        `unit` is the fall that is expected of it, and `wanted` is the gap that the search is after.
        """

    def is_stale(self, metric: Any, best: Probe) -> Array:
        return jnp.abs(metric.measured_at - best.value) > _REMEASURE_AFTER * metric.scale  # type: ignore[no-any-return]

    def learned(self, metric: Any, trial: TrialStep, before: Probe, found: Probe, fall: Array) -> Any:
        """With what the last step showed."""
        return metric

    def refreshed(self, metric: Any, best: Probe, multipliers: Array) -> Any:
        """With whatever is measured anew after every pass."""
        return metric

    def discount(self, metric: Any, x: Array) -> Any:
        """What the steps take off the objective."""
        return 0.0

    def curvature_along(self, metric: Any, step: Array) -> Array:
        """The model's own curvature, in units of the damping."""
        return jnp.zeros(())

    def is_settled(self, metric: Any, mixture: Mixture, best: Probe, fall_so_far: Array, standard_errors: Any) -> Array:
        """Whether the step moves the answer by less than so many standard errors, as far as the model can tell."""
        return jnp.array(True)

    def verdict(self, state: BundleState, wanted: Array) -> Array:
        """The status of a search that has no proof yet, and has epochs left."""
        return jnp.where(state.watch.idle >= self.patience, Status.STALLED, Status.RUNNING)

    def surrounding_slopes(self, state: BundleState) -> tuple[Array, Any] | None:
        """Slopes from all around the minimum, shaped like those of cuts, and the coordinates that they are along."""
        return None
