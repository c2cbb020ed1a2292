"""What the search asks of a model of the objective, however many dimensions it has."""

from typing import NamedTuple, Protocol

import numpy as np

from o2bjax.solver.problem import Vector

ACCURACY = 1e-2
"""An inner problem is solved to this share of the fall that it finds."""


class Planes(NamedTuple):
    """The function `Σ_b max_k (intercepts[b, k] + slopes[b, k] @ u)`, which lies below the mean loss."""

    intercepts: np.ndarray
    slopes: np.ndarray

    def heights(self, u: Vector) -> np.ndarray:
        return self.intercepts + (self.slopes.reshape(-1, len(u)) @ u).reshape(self.intercepts.shape)

    def value(self, u: Vector) -> float:
        return float(self.heights(u).max(axis=1).sum())


class Mixture(NamedTuple):
    """The solution of an inner problem. Nothing that is proved relies on its being accurate.

    Attributes:
        point: The minimiser.
        weights: A weight for each plane. They add up to 1 in each block.
        norm_slope: The slope of the penalty's norms that goes with them.
    """

    point: Vector
    weights: np.ndarray
    norm_slope: Vector


class CutModel(Protocol):
    """Minimises planes plus the penalty plus `stiffness/2` times a squared distance from `centre`, over the domain.

    Attributes:
        root: The root of the inverse of the metric in which that distance is measured, as in `Metric`.
        is_held: The coordinates that must stay as they are in `centre`.
    """

    root: np.ndarray
    is_held: np.ndarray

    def proximal(self, planes: Planes, centre: Vector, stiffness: float, unit: float) -> Mixture:
        """The minimiser, with its exact zeros. `unit` is a guess at how far the objective will fall."""

    def lowest(self, planes: Planes, centre: Vector, stiffness: float, unit: float, level: float) -> Mixture:
        """For a tiny stiffness: either a point below `level`, or weights that cancel the slope and so prove most."""

    def learn(self, step: Vector, turn: Vector) -> None:
        """Corrects the metric by how the gradient turned over a step."""

    def scattered(self, count: int, generator: np.random.Generator) -> np.ndarray | None:
        """Random moves of about unit length that respect the last minimiser's constraints, if they are of any use."""
