"""Sums of maxima of planes in an interior-point method."""

import numpy as np

from o2bjax.solver.problem import Vector


class Maxima:
    """The term `Σ_b max_k (heights[b, k] + slopes[b, k] @ z)`, with the planes' slacks and multipliers.

    Each block's maximum is a variable, and is eliminated from the Newton system. The multipliers, `dual`, add up to 1
    in each block. Apart from `value`, the methods mean what they do in `Cones`.
    """

    _slack_step: np.ndarray
    _dual_step: np.ndarray

    def __init__(self, heights: np.ndarray, slopes: np.ndarray) -> None:
        self.heights, self.slopes, self.count = heights, slopes, heights.size
        self._rows = slopes.reshape(self.count, -1)

    def start(self, barrier: float) -> None:
        self.slack = self.heights.max(axis=1, keepdims=True) - self.heights + barrier * self.heights.shape[1] / 2
        self.dual = 1 / self.slack / (1 / self.slack).sum(axis=1, keepdims=True)

    def value(self, z: Vector) -> float:
        return float((self.heights + (self._rows @ z).reshape(self.heights.shape)).max(axis=1).sum())

    def pull(self) -> Vector:
        return self.dual.ravel() @ self._rows

    def complementarity(self, length: float = 0.0) -> float:
        if not length:
            return float(np.vdot(self.slack, self.dual))
        return float(np.vdot(self.slack + length * self._slack_step, self.dual + length * self._dual_step))

    def curvature(self, z: Vector) -> np.ndarray:
        self._stiffness = self.dual / self.slack
        self._shares = self._stiffness / self._stiffness.sum(axis=1, keepdims=True)
        spread = self.slopes - self._shares[:, None] @ self.slopes
        spread *= np.sqrt(self._stiffness)[..., None]
        rows = spread.reshape(self.count, -1)
        return rows.T @ rows

    def aim(self, barrier: float | None, is_corrector: bool = False) -> Vector:
        change = np.zeros_like(self.slack) if barrier is None else barrier - self.slack * self.dual
        if is_corrector:
            change -= self._slack_step * self._dual_step
        push = change / self.slack
        self._lift = push.sum(axis=1, keepdims=True) / self._stiffness.sum(axis=1, keepdims=True)
        self._aim = push - self._stiffness * self._lift
        return self._aim.ravel() @ self._rows

    def follow(self, step: Vector) -> float:
        rises = (self._rows @ step).reshape(self.heights.shape)
        rises -= (self._shares * rises).sum(axis=1, keepdims=True)
        self._slack_step, self._dual_step = self._lift - rises, self._aim + self._stiffness * rises
        outward = -min((self._slack_step / self.slack).min(), (self._dual_step / self.dual).min())
        return 1 / outward if outward > 0 else np.inf

    def move(self, length: float) -> None:
        self.slack, self.dual = self.slack + length * self._slack_step, self.dual + length * self._dual_step
        self.dual /= self.dual.sum(axis=1, keepdims=True)
