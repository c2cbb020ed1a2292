"""Mehrotra's (1992) predictor-corrector method, for a quadratic plus sums of maxima under cone constraints."""

from collections.abc import Iterator, Sequence

import numpy as np

from o2bjax.solver.inner._cones import Cones
from o2bjax.solver.inner._maxima import Maxima
from o2bjax.solver.problem import Vector

_TO_THE_BOUNDARY = 0.99  # A step goes this share of the way, so that slacks and multipliers stay positive.
_MOST_STEPS = 50  # A method that has not converged by now has met its rounding.
_BALANCING_STEPS = 4  # Each gains many digits, so more would only stir rounding.
_FEASIBLE = 1e-4  # The share of its first infeasibility that a solution may keep.
_RIDGE = 1e-14  # This share of the Newton matrix's diagonal is added, since collinear columns make it singular.
_RIDGES = _RIDGE * 1e3 ** np.arange(3)  # If the factorisation still fails, it is tried with these larger ones in turn.
_LEAST_PREDICTOR = 0.1  # The second-order term of a predictor that is blocked before this length does harm.


class InteriorPoint:
    """Minimises `zᵀ (hessian + diag(stiffness)) z/2 + linear @ z` plus some `Maxima`, within some `Cones`.

    The caller decides when to stop. The problem should be scaled so that z and the fall of the objective are near 1.

    Attributes:
        stiffness: A proximal term, which the caller may take away before it calls `balance`.
        z: The present point, which need not meet the constraints yet.
        unmet: The share that is left of the first errors in the constraints and in the gradient of the Lagrangian.
    """

    def __init__(self, hessian: np.ndarray, linear: Vector, terms: Sequence[Maxima | Cones], stiffness: Vector) -> None:
        self.stiffness: Vector | float = stiffness
        self._hessian, self._linear, self._terms = hessian, linear, terms
        self._count = sum(term.count for term in terms)
        self.z, self.unmet = np.zeros(len(linear)), 1.0
        for term in terms:
            term.start(1 / self._count)
        # A cone's multiplier may have to grow as large as the gradient, and growing is far slower than shrinking.
        barrier = max(1.0, float(np.linalg.norm(self._gradient())))
        for term in terms:
            term.start(barrier if any(isinstance(term, Cones) for term in terms) else barrier / self._count)

    def _gradient(self) -> Vector:
        return (
            self._hessian @ self.z + self.stiffness * self.z + self._linear + sum(term.pull() for term in self._terms)
        )

    def complementarity(self, length: float = 0.0) -> float:
        """Once `unmet` is 0, this is how far the objective can be above its minimum."""
        return sum(term.complementarity(length) for term in self._terms)

    def is_within(self, accuracy: float) -> bool:
        return self.unmet < _FEASIBLE and self.complementarity() < accuracy

    def steps(self) -> Iterator[None]:
        """Makes one step after another, for as long as rounding allows and the caller goes on asking."""
        for _ in range(_MOST_STEPS):
            if not self._step():
                return
            yield

    def _step(self) -> bool:
        if not self._factorise():
            return False
        gradient, now = self._gradient(), self.complementarity()
        _, room = self._direction(gradient, 0.0)
        barrier = min(self.complementarity(min(room, 1)) / now, 1) ** 3 * now / self._count
        return self._move(*self._direction(gradient, barrier, is_corrector=room > _LEAST_PREDICTOR))

    def balance(self) -> None:
        """Moves the multipliers as little as it takes to cancel the gradient of the Lagrangian down to its rounding."""
        for _ in range(_BALANCING_STEPS):
            if not (self._factorise() and self._move(*self._direction(self._gradient(), None))):
                return

    def spread(self) -> np.ndarray:
        """A root of the inverse of the Newton matrix, whose ellipsoid is thin across each active constraint."""
        from scipy.linalg import lapack

        return lapack.dtrtri(self._factor, lower=True)[0].T

    def _factorise(self) -> bool:
        from scipy.linalg import lapack

        matrix = self._hessian + sum(term.curvature(self.z) for term in self._terms)
        diagonal = matrix.diagonal() + self.stiffness
        for ridge in _RIDGES:
            np.fill_diagonal(matrix, diagonal * (1 + ridge) + ridge * (np.median(diagonal) or 1))
            self._factor, failed = lapack.dpotrf(matrix, lower=True)
            if not failed:
                return True
        return False

    def _direction(self, gradient: Vector, barrier: float | None, is_corrector: bool = False) -> tuple[Vector, float]:
        from scipy.linalg import lapack

        wanted = gradient + sum(term.aim(barrier, is_corrector) for term in self._terms)
        direction, _ = lapack.dpotrs(self._factor, -wanted, lower=True)
        return direction, min(term.follow(direction) for term in self._terms)

    def _move(self, direction: Vector, room: float) -> bool:
        length = min(_TO_THE_BOUNDARY * room, 1.0)
        if not (length > 0 and np.isfinite(direction).all() and np.isfinite(self.complementarity(length))):
            return False
        self.z, self.unmet = self.z + length * direction, self.unmet * (1 - length)
        for term in self._terms:
            term.move(length)
        return True
