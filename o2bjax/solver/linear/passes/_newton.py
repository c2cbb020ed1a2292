"""Newton passes for a smooth loss. Each improves the model, and gives the slopes that prove how good it is."""

import functools

import numpy as np

from o2bjax.solver.linear.passes._coordinate_descent import CoordinateDescent
from o2bjax.solver.linear.passes._factors import factorised
from o2bjax.solver.linear.passes._hessian import NEAR, Hessian, response
from o2bjax.solver.linear.problem import LinearProblem

_LENGTHS = 0.5 ** np.arange(60)  # A step is halved until it gains, or is lost in rounding.
_LONGER = (2.0, 4.0)  # Far from the optimum the curvature falls along a step, so longer steps are tried too.
_LONGER_ABOVE = 1.15  # They are tried if the decrease was more than this many times the predicted one.
_LEAST_DAMPING = 1e-15  # Damping keeps a step short where the loss is flat. It is a share of the first curvature.
_MOST_DAMPING = 0.1
_DAMPING_FACTOR = 0.1  # The damping shrinks by this factor after a long step, and grows by it after a short one.
_LONG_STEP = 0.5
_RESET_DAMPING = 1e-3  # After a short step it is at least this, since less would have no effect.
_ROUNDS = 1000  # The active set changes at most this often in a pass, in case rounding makes it cycle.
_PROJECTIONS = 0.25 ** np.arange(4)  # These lengths are tried with every coefficient that crosses 0 stopped there.
_MANY_ENTERING = 0.5  # If the non-zero coefficients may grow by this share, ADMM beats the active-set method.
_MOST_ADMM_UNKNOWNS = 400  # With more unknowns, ADMM's matrix inverse would cost more than it saves.
_ADMM_STEPS, _ADMM_RHO, _ADMM_RELAXATION = 50, 0.05, 1.7  # Its penalty parameter ρ is a share of each curvature.
_SATISFIED = 1e-10  # A gradient that exceeds the L1 penalty by less than this share may do so only by rounding.


def suits_newton(problem: LinearProblem) -> bool:
    """Whether the loss is smooth, or is like the squared hinge and has an L1 penalty.

    In the second case an interior-point method would have to restart on every working set.
    """
    loss = problem.loss
    return loss.is_smooth or bool(problem.l1 and getattr(loss, "smoothing", 0) and not loss.is_robust)


class Newton:
    """Minimises a problem that has no independent parts, one pass at a time.

    Attributes:
        model: The present model.
        scores: Its scores.
        objective: Its objective.
        slopes: The latest guess at the derivatives of the rows' losses at the optimum.
        may_prove: Whether those are worth the pass that a proof costs.
    """

    def __init__(self, problem: LinearProblem, model: np.ndarray, scores: np.ndarray) -> None:
        self._problem, self.model, self.scores = problem, model, scores
        self.objective = problem.objective(model, scores)
        # A rare class has little curvature at first, and an L1 penalty adds none.
        self._damping = _MOST_DAMPING if problem.loss.is_coupled and problem.l1 else _LEAST_DAMPING

    @property
    def is_zero(self) -> np.ndarray:
        return self.model == 0

    @functools.cached_property
    def _descent(self) -> CoordinateDescent:
        return CoordinateDescent(self._problem)

    def step(self, accuracy: float) -> bool:
        """Makes a pass toward a gap of `accuracy`, and returns whether another could gain anything."""
        problem, model, slopes = self._problem, self.model, self._problem.slopes(self.scores)
        probabilities = slopes + problem.targets if problem.loss.is_coupled else None
        curvatures = problem.loss.curvature(self.scores, problem.targets, slopes), probabilities
        l2 = problem.per_coordinate(problem.l2)
        damping = self._damping * problem.curvature_scale * problem.column_squares[:, None]
        hessian, gradient = Hessian(problem, *curvatures, l2 + damping), problem.gradient(slopes) + l2 * model
        if problem.l1 and hessian.is_formed:
            direction = _lasso_point(problem, hessian, gradient, model) - model
        elif problem.l1:
            direction = self._descent.lasso_point(*curvatures, l2 + damping, gradient, model, accuracy) - model
        else:
            direction = hessian.solve(-gradient, accuracy)
        movement = problem.scores(direction)
        # The slopes that the step predicts cancel the gradient, which the true ones need not.
        self.slopes = slopes + response(*curvatures, movement)
        promise = -np.vdot(gradient, direction) / 2
        length, objective = self._line_search(direction, movement, promise)
        self.may_prove = self.objective - objective <= NEAR * accuracy or (
            hessian.is_formed and problem.loss.is_of_residual
        )
        self.model = model + length * direction
        self.scores = self.scores + length * movement
        self.objective = objective
        if problem.l1:
            damping_share = (
                self._damping * _DAMPING_FACTOR
                if length >= _LONG_STEP
                else max(self._damping / _DAMPING_FACTOR, _RESET_DAMPING)
            )
            self._damping = np.clip(damping_share, _LEAST_DAMPING, _MOST_DAMPING)
        return length > 0

    def _line_search(self, direction: np.ndarray, movement: np.ndarray, promise: float) -> tuple[float, float]:
        def objective(length: float) -> float:
            return self._problem.objective(self.model + length * direction, self.scores + length * movement)

        # A step whose decrease is lost in rounding is accepted, because it still improves the dual variables.
        allowed = self.objective + 4 * np.spacing(abs(self.objective))
        found = ((length, value) for length in _LENGTHS if (value := objective(length)) <= allowed)
        length, lowest = next(found, (0.0, self.objective))
        if length == 1 and not self._problem.l1 and self.objective - lowest > _LONGER_ABOVE * promise > 0:
            for longer in _LONGER:
                if not (value := objective(longer)) < lowest:
                    break
                length, lowest = longer, value
        return length, lowest


def _admm_start(
    problem: LinearProblem, hessian: Hessian, gradient: np.ndarray, start: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A point whose zeros are nearly right, and the gradient there, from cheap steps of ADMM (Boyd et al. 2011)."""
    entering = np.count_nonzero(np.abs(gradient[start == 0]) > problem.l1)
    if start.size > _MOST_ADMM_UNKNOWNS or entering <= _MANY_ENTERING * np.count_nonzero(start):
        return start, gradient
    matrix, pulls = hessian.matrix, _ADMM_RHO * np.where(hessian.diagonal > 0, hessian.diagonal, 1).ravel()
    limits = np.repeat(problem.per_coordinate(problem.l1), start.shape[1]) / pulls
    limits[-start.shape[1] :] = 0 if problem.fit_intercept else np.inf
    inverse = factorised(matrix, pulls)
    offset, pulled = inverse(matrix @ start.ravel() - gradient.ravel()), inverse(np.diag(pulls))
    state = start.ravel() - np.clip(gradient.ravel() / pulls, -limits, limits)
    for _ in range(_ADMM_STEPS):
        multipliers = np.minimum(np.maximum(state, -limits), limits)
        point = state - multipliers
        state += _ADMM_RELAXATION * (offset + pulled @ (point - multipliers) - point)
    point = point.reshape(start.shape)
    image = hessian.times(point - start)
    rise = np.vdot(point - start, gradient + image / 2) + problem.l1 * np.sum(abs(point[:-1]) - abs(start[:-1]))
    return (point, gradient + image) if rise < 0 else (start, gradient)


def _lasso_point(problem: LinearProblem, hessian: Hessian, gradient: np.ndarray, start: np.ndarray) -> np.ndarray:
    """Minimises a quadratic around `start` plus the L1 penalty, by Newton steps that each keep to one orthant.

    It is feature-sign search (Lee, Battle, Raina and Ng 2006), with many coefficients entering or leaving at once.
    """
    l1 = problem.per_coordinate(problem.l1)
    point, gradient = _admm_start(problem, hessian, gradient, start)
    is_solved = is_stalled = False
    for _ in range(_ROUNDS):
        is_free = point != 0
        is_free[-1] = problem.fit_intercept
        excess = np.abs(gradient) - (1 + _SATISFIED) * l1
        excess[-1] = 0
        enters = (excess > 0) & ~is_free
        if is_solved and not enters.any():
            break
        # More free coefficients than rows make the equations singular, so at most half of the difference may enter.
        room = 0 if not is_solved else 1 if is_stalled else max((problem.targets.size - is_free.sum()) // 2, 1)
        if np.count_nonzero(enters) > room:
            demands = np.where(enters, excess / np.sqrt(hessian.diagonal + np.finfo(float).tiny), 0)
            enters &= demands >= (np.partition(demands, -room, axis=None)[-room] if room else np.inf)
        signs = np.sign(np.where(enters, -gradient, point)) * (l1 > 0)
        direction = hessian.solve_exactly(-(gradient + l1 * signs), is_free | enters)
        while (turns_back := enters & (direction * signs < 0)).any():
            enters &= ~turns_back
            direction = hessian.solve_exactly(-(gradient + l1 * signs), is_free | enters)
        crosses = (point + direction) * signs < 0
        to_zero = -point[crosses] / direction[crosses]
        first = to_zero[to_zero > 0].min(initial=1.0)
        for length in [*_PROJECTIONS[first < _PROJECTIONS], first]:
            moved = point + length * direction
            moved[crosses] *= to_zero > length
            image = hessian.times(moved - point)
            gain = -np.vdot(moved - point, gradient + l1 * signs + image / 2)
            if gain > 0:
                point, gradient = moved, gradient + image
                break
        if not gain > 0 and is_stalled:
            break
        is_stalled, is_solved = is_solved and not gain > 0, not (crosses.any() and gain > 0)
    return point
