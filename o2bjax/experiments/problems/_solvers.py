"""Reference minimisers in float64, from SciPy and from no online learner."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import optimize, sparse
from threadpoolctl import threadpool_limits

from o2bjax import losses
from o2bjax.domains import Domain, Unconstrained
from o2bjax.penalties import Penalty

_PIECEWISE_LINEAR = (losses.Hinge, losses.EpsilonInsensitive, losses.Quantile)
_WIDEST_WHITENED = 2000  # For more features, the eigenvectors would cost more than they save.
_FAR = 1e4  # A minimiser whose scores are this many times the labels would make every bound useless.
_FAINT = 1e-6  # An L2 penalty this faint brings such a minimiser in, and may raise F by no more than this.
_UNSEEN = 1e-13  # An eigenvalue below this share of the trace is rounding, so no row sees its direction.
_MOST_ROUNDS = 40  # The multipliers get this many updates, after which the report shows the gap that was reached.
_LEAST_DAMPING = 1e-3  # With less, a smoothed kink is too sharp for L-BFGS.
_LEAST_GROWTH = 1e-12  # A line search may step outside the simplex, where the growth would have no logarithm.
_STALL = 0.01  # With no duality gap to go by, a round must change F by less than this share of the tolerance.


class Minimiser(NamedTuple):
    """A minimiser x*.

    Attributes:
        accuracy: A duality gap, which bounds how far F(x*) is above the minimum, if the problem has one.
    """

    x: np.ndarray
    solver: str
    accuracy: float | None


class Risk(NamedTuple):
    """`F(x) = mean loss(⟨row, x⟩, label) + Σ l2 x²/2 + penalty(x)` in float64.

    Attributes:
        labels: One for each row, or a row of them for a point that has as many columns.
        l2: A number, or an array shaped like the point.
    """

    features: Any
    labels: np.ndarray
    loss: losses.Loss
    l2: Any
    penalty: Penalty | None = None

    def __call__(self, x: np.ndarray) -> float:
        return float(self.loss.value(self.features @ x, self.labels).mean()) + self.penalties(x)

    def penalties(self, x: np.ndarray) -> float:
        with jax.enable_x64(True):
            return float(np.vdot(self.l2 * x, x)) / 2 + (0.0 if self.penalty is None else float(self.penalty.value(x)))


def minimise_risk(risk: Risk, domain: Domain) -> Minimiser:
    """A minimiser over the domain. Without a domain or a penalty, it has no part in a direction that no row sees."""
    is_free = isinstance(domain, Unconstrained) and not np.any(risk.l2) and risk.penalty is None
    basis, unseen = _whitening(risk, is_free)
    # Thousands of small products run many times slower on threads that share their cores with anything else.
    with jax.enable_x64(True), threadpool_limits(1, "blas"):
        if is_free and type(risk.loss) in _PIECEWISE_LINEAR:
            solution = _shortened(_linear_programme(risk), risk)
        else:
            solution = _method_of_multipliers(risk, domain, basis)
    return solution._replace(x=solution.x - unseen @ (unseen.T @ solution.x))


def _whitening(risk: Risk, is_free: bool) -> tuple[Any, np.ndarray]:
    """A basis in which the risk is well conditioned, and an orthonormal one of the directions that it ignores."""
    features, (count, width) = risk.features, risk.features.shape
    squares = features.multiply(features) if sparse.issparse(features) else features**2
    l2 = np.reshape(risk.l2, (width, -1))[:, 0] if np.ndim(risk.l2) else np.full(width, risk.l2)
    scales = np.sqrt(np.asarray(squares.mean(axis=0)).ravel() + l2)
    scales[scales == 0] = 1
    if width > _WIDEST_WHITENED:
        return sparse.diags(1 / scales), np.zeros((width, 0))
    gram = sparse.csr_matrix(features.T @ features).toarray() / count + np.diag(l2)
    values, vectors = np.linalg.eigh(gram / np.outer(scales, scales))
    seen, vectors = values > _UNSEEN * width, vectors / scales[:, None]
    if is_free:
        return vectors[:, seen] / np.sqrt(values[seen]), np.linalg.qr(vectors[:, ~seen])[0]
    return vectors / np.sqrt(np.where(seen, values, 1)), np.zeros((width, 0))


def _linear_programme(risk: Risk) -> Minimiser:
    """The dual, whose unknowns are how far each row's slope goes toward either end of its range."""
    count, width = risk.features.shape
    slopes = np.concatenate([np.broadcast_to(end, count) for end in risk.loss.slope_range(risk.labels)])
    slopes, rows = slopes[slopes != 0], np.flatnonzero(slopes) % count
    balance = (sparse.diags(slopes) @ sparse.csr_matrix(risk.features)[rows]).T
    costs = risk.loss.conjugate(slopes, risk.labels[rows])
    result = optimize.linprog(costs, A_eq=balance, b_eq=np.zeros(width), bounds=(0, 1), method="highs-ipm")
    if not result.success:
        raise ValueError(f"SciPy found no minimiser to measure gaps against: {result.message} Try standardize = true.")
    x = result.eqlin.marginals
    return Minimiser(x, "HiGHS", abs(risk(x) + result.fun / count))


def _shortened(solution: Minimiser, risk: Risk) -> Minimiser:
    """On nearly separable rows a vertex can lie so far out that its bound says nothing. A faint penalty mends it."""
    if np.abs(risk.features @ solution.x).max() < _FAR * np.abs(risk.labels).max():
        return solution
    faint = risk._replace(l2=_FAINT)
    x = _method_of_multipliers(faint, Unconstrained(), _whitening(faint, is_free=False)[0], tolerance=_FAINT).x
    excess = max(risk(x) - risk(solution.x), 0.0)
    return Minimiser(x, "HiGHS and L-BFGS-B", (solution.accuracy or 0) + excess) if excess < _FAINT else solution


def _method_of_multipliers(risk: Risk, domain: Domain, basis: Any, tolerance: float = 1e-9) -> Minimiser:
    """Rockafellar (1976): L-BFGS on a smooth problem, in which multipliers stand for kinks, penalty and domain."""
    features, labels, loss, l2, penalty = risk
    is_kinked, maps = type(loss) in _PIECEWISE_LINEAR, _proximal_maps(penalty, domain)
    shape = basis.shape[1], *labels.shape[1:]
    w, slopes, damping, stiffness = np.zeros(shape).ravel(), np.zeros(labels.shape), 1.0, 0.1
    pushes, reached = [0.0] * len(maps), np.inf

    def smoothed(w: np.ndarray) -> tuple[float, np.ndarray, np.ndarray, list[Any]]:
        """The value and the gradient, and the next multipliers."""
        x = basis @ w.reshape(shape)
        scores = features @ x
        if is_kinked:
            q = loss.damped_derivative(scores, labels, slopes, damping)
            values = q * scores - loss.conjugate(q, labels) - damping * (q - slopes) ** 2 / 2
        else:
            q, values = loss.derivative(scores, labels), loss.value(scores, labels)
        value, outward = values.mean() + np.vdot(l2 * x, x) / 2, []
        for proximal, push in zip(maps, pushes, strict=True):
            nearest, cost = proximal(shifted := x + push / stiffness, stiffness)
            outward.append(stiffness * (shifted - nearest))
            value += cost + np.vdot(outward[-1], outward[-1]) / (2 * stiffness)
        return value, (basis.T @ (features.T @ q / len(q) + l2 * x + sum(outward))).ravel(), q, outward

    options = {"maxiter": 2000, "maxcor": 20, "ftol": 0, "gtol": tolerance / 10}
    for _ in range(_MOST_ROUNDS if is_kinked or maps else 1):
        if w.size:
            w = optimize.minimize(lambda w: smoothed(w)[:2], w, jac=True, method="L-BFGS-B", options=options).x
        _, _, slopes, pushes = smoothed(w)
        x = basis @ w.reshape(shape)
        x = x if isinstance(domain, Unconstrained) else maps[-1](x, stiffness)[0]
        accuracy, before, reached = _duality_gap(risk, domain, x, slopes), reached, risk(x)
        if (abs(before - reached) / _STALL if accuracy is None else accuracy) < tolerance * max(reached, 1):
            break
        damping, stiffness = max(damping / 2, _LEAST_DAMPING), stiffness * 1.5
    return Minimiser(x, "L-BFGS-B", accuracy)


def _proximal_maps(penalty: Penalty | None, domain: Domain) -> list[Callable[[np.ndarray, float], Any]]:
    """For the penalty and then the domain: from a point and a stiffness to the nearest point and its cost."""
    maps: list[Callable[..., Any]] = []
    if penalty is not None:
        maps.append(lambda x, stiffness: (nearest := penalty.prox(x, 1 / stiffness), penalty.value(nearest)))
    if not isinstance(domain, Unconstrained):
        maps.append(lambda x, _: (domain.project(x), 0.0))
    return [_on_host(function) for function in maps]


def _on_host(function: Callable[..., Any]) -> Callable[..., Any]:
    compiled = jax.jit(function)
    return lambda *arguments: [np.asarray(part) for part in compiled(*arguments)]


def _duality_gap(risk: Risk, domain: Domain, x: np.ndarray, slopes: np.ndarray) -> float | None:
    """F(x) less the lower bound that the slopes give, or None where that bound is infinite or has no closed form."""
    if risk.penalty is not None or np.ndim(risk.l2) or (risk.l2 == 0 and not domain.bounded):
        return None
    pull = -risk.features.T @ slopes / len(slopes)
    u = np.asarray(domain.project(pull / risk.l2) if risk.l2 else domain.extreme_point(pull))
    lower_bound = risk.l2 * np.vdot(u, u) / 2 - np.vdot(pull, u) - risk.loss.conjugate(slopes, risk.labels).mean()
    return max(risk(x) - float(lower_bound), 0.0)


def best_constant_portfolio(relatives: np.ndarray) -> Minimiser:
    """The weights with the largest log-wealth. The accuracy is in log-wealth too."""
    assets = relatives.shape[1]

    def negated(b: np.ndarray) -> tuple[float, np.ndarray]:
        growth = np.maximum((relatives - 1) @ b + 1, _LEAST_GROWTH)
        return -np.log(growth).sum(), -(relatives - 1).T @ (1 / growth)

    result = optimize.minimize(
        negated,
        np.full(assets, 1 / assets),
        jac=True,
        method="SLSQP",
        bounds=optimize.Bounds(0, 1),
        constraints=optimize.LinearConstraint(np.ones(assets), 1, 1),
        options={"ftol": 1e-15, "maxiter": 1000},
    )
    b = result.x.clip(0) / result.x.clip(0).sum()
    grad = negated(b)[1]
    return Minimiser(b, "SLSQP", max(float(grad @ b - grad.min()), 0.0))
