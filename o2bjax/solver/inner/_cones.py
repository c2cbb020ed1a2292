"""Second-order cone constraints in an interior-point method, with the scaling of Nesterov and Todd (1997).

A vector (head, tail) is in the cone if `head ≥ |tail|`. With no tail that is a plain inequality.
"""

import numpy as np

from o2bjax.solver.problem import Vector

_INSIDE = 1e-6  # A first slack is inside its cone by this share, so that a long tail cannot round it on to the surface.


class Cones:
    """The constraints that each row of `offsets − matrix @ z` is in the cone, with their slacks and multipliers."""

    def __init__(self, matrix: np.ndarray, offsets: np.ndarray) -> None:
        lengths = np.linalg.norm(matrix, axis=2).max(axis=1)
        self.lengths = np.where(lengths > 0, lengths, 1)
        self.matrix, self.offsets = matrix / self.lengths[:, None, None], offsets / self.lengths[:, None]
        self.count = len(offsets)

    def start(self, barrier: float) -> None:
        """Sets slacks inside the cones, and multipliers whose products with them are all `barrier`."""
        self.slack = self.offsets.copy()
        self.slack[:, 0] = np.maximum(self.slack[:, 0], np.linalg.norm(self.slack[:, 1:], axis=1) * (1 + _INSIDE) + 1)
        self.dual = barrier * _reflected(self.slack) / _determinant(self.slack)

    def pull(self) -> Vector:
        """The constraints' part of the gradient of the Lagrangian."""
        return np.tensordot(self.dual, self.matrix, 2)

    def complementarity(self, length: float = 0.0) -> float:
        """The sum of the slacks times the multipliers, after `length` times the step that `follow` worked out."""
        if not length:
            return float(np.vdot(self.slack, self.dual))
        return float(np.vdot(self.slack + length * self._slack_step, self.dual + length * self._dual_step))

    def curvature(self, z: Vector) -> np.ndarray:
        """Linearises at `z`, and returns the constraints' part of the Newton system's matrix."""
        self.violation = self.matrix @ z + self.slack - self.offsets
        slack_size, dual_size = np.sqrt(_determinant(self.slack)), np.sqrt(_determinant(self.dual))
        slack, dual = self.slack / slack_size, self.dual / dual_size
        self._axis = (slack + _reflected(dual)) / np.sqrt(2 + 2 * _dots(slack, dual))
        self._stretch = np.sqrt(slack_size / dual_size)
        self._scaled_point = self._unscaled(self.slack)
        self._scaled_matrix = _boosted(_reflected(self._axis)[..., None], self.matrix) / self._stretch[..., None]
        rows = self._scaled_matrix.reshape(-1, len(z))
        return rows.T @ rows

    def _unscaled(self, vectors: np.ndarray) -> np.ndarray:
        return _boosted(_reflected(self._axis), vectors) / self._stretch

    def aim(self, barrier: float | None, is_corrector: bool = False) -> Vector:
        """Sets the complementarity to aim for, or None to keep it, and returns the change in `pull` that this asks."""
        self._aim = self._unscaled(self.violation)
        if barrier is not None:
            change = -_product(self._scaled_point, self._scaled_point)
            change[:, 0] += barrier
            if is_corrector:
                change -= _product(
                    self._unscaled(self._slack_step), _boosted(self._axis, self._dual_step) * self._stretch
                )
            self._aim += _quotient(change, self._scaled_point)
        return np.tensordot(self._aim, self._scaled_matrix, 2)

    def follow(self, step: Vector) -> float:
        """Works out the steps that go with a step of z, and returns how many of them would reach the boundary."""
        self._slack_step = -self.violation - self.matrix @ step
        self._dual_step = self._unscaled(self._aim + self._scaled_matrix @ step)
        return min(_room(self.slack, self._slack_step), _room(self.dual, self._dual_step))

    def move(self, length: float) -> None:
        self.slack, self.dual = self.slack + length * self._slack_step, self.dual + length * self._dual_step


def _dots(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a * b).sum(axis=1, keepdims=True)


def _reflected(a: np.ndarray) -> np.ndarray:
    return np.concatenate([a[:, :1], -a[:, 1:]], axis=1)


def _determinant(a: np.ndarray) -> np.ndarray:
    tail = np.linalg.norm(a[:, 1:], axis=1, keepdims=True)
    return (a[:, :1] - tail) * (a[:, :1] + tail)


def _boosted(axis: np.ndarray, a: np.ndarray) -> np.ndarray:
    """`a` under the hyperbolic rotation that takes (1, 0) to `axis`."""
    along = _dots(axis[:, 1:], a[:, 1:])
    tail = a[:, 1:] + (a[:, :1] + along / (1 + axis[:, :1])) * axis[:, 1:]
    return np.concatenate([axis[:, :1] * a[:, :1] + along, tail], axis=1)


def _product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The Jordan product, which is the plain one if there is no tail."""
    return np.concatenate([_dots(a, b), a[:, :1] * b[:, 1:] + b[:, :1] * a[:, 1:]], axis=1)


def _quotient(c: np.ndarray, a: np.ndarray) -> np.ndarray:
    """The b whose `_product` with `a` is `c`."""
    head = _dots(_reflected(a), c) / _determinant(a)
    return np.concatenate([head, (c[:, 1:] - head * a[:, 1:]) / a[:, :1]], axis=1)


def _room(point: np.ndarray, step: np.ndarray) -> float:
    """The largest multiple of `step` that keeps every row of `point` in the cone."""
    size = np.sqrt(_determinant(point))
    relative = _boosted(_reflected(point) / size, step) / size
    outward = np.max(np.linalg.norm(relative[:, 1:], axis=1) - relative[:, 0])
    return 1 / outward if outward > 0 else np.inf
