"""The duality gap of a game's two averages. The point is the pair (x, y), and gradients are of the loss itself."""

from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree, Settings, static
from o2bjax.certificates._certificate import Certificate, Fault
from o2bjax.certificates._monitor import Monitor, Round, Snapshot
from o2bjax.certificates._probes import CLEAR_MARGIN, LOSSES_PER_GAP, Findings, probe_points
from o2bjax.certificates._regret import LinearLosses
from o2bjax.certificates._rounding import ROUNDINGS, Sizes
from o2bjax.domains import Product


def descending(grad: PyTree) -> PyTree:
    """The gradients that the two learners get. Both minimise, so the second has its sign changed."""
    return grad[0], jax.tree.map(jnp.negative, grad[1])


class _Side(Settings):
    """One player's losses, which must be convex, while the other's point is held."""

    game: Any
    player: int = static()

    def _pair(self, own: PyTree, other: PyTree) -> PyTree:
        return (other, own) if self.player else (own, other)

    def probe_losses(self, own: PyTree, other: PyTree) -> Array:
        return (1 - 2 * self.player) * self.game.probe_losses(self._pair(own, other))

    def resolution(self, own: PyTree, other: PyTree) -> float:
        return self.game.resolution(self._pair(own, other))


class _GameSums(NamedTuple):
    losses: LinearLosses
    squared_weights: Array
    squared_gradients: Array


class DualityGap(Monitor):
    """A bound on `max_y f(x̄, y) − min_x f(x, ȳ)`, for a loss that is convex in x and concave in y.

    With exact gradients, the sum of the two regrets over `Σα` is such a bound (Freund and Schapire 1999). If f can be
    evaluated, another is the most that its tangent at the averages can gain on the two domains. Under a sampler only
    the regrets are at hand, and with a term for the noise they bound the gap in expectation.
    """

    def terms(self, run: Snapshot, round_: Round) -> _GameSums:
        weight = run.method.theorem_weight(run.state)
        assert weight is not None
        losses = LinearLosses.of_round(run.origin, round_.query, descending(round_.grad), weight)
        return _GameSums(losses, losses.weight**2, nx.norm(losses.grad) ** 2)

    def report(self, run: Snapshot, totals: _GameSums) -> Certificate:
        objective, findings = run.objective, _probe_both_sides(run)
        excess, allowance = _best_response_gain(run, totals.losses)
        if not objective.finite:
            certificate = Certificate(excess + allowance + _noise(run, totals), "in expectation")
            return certificate.unless(findings.refuted, Fault.NOT_CONVEX_CONCAVE)
        tangent, size = objective.tangent(answer := nx.widen(run.answer))
        at_answer = LinearLosses.of_round(run.origin, answer, descending(tangent.grad), 1.0)
        gap = sum(_best_response_gain(run, at_answer._replace(sizes=Sizes.of_round(size, answer, run.origin))))
        gap, refuted = jnp.maximum(gap, 0) + LOSSES_PER_GAP * findings.loss_error[-1], findings.refuted
        if objective.regime == "exact":
            allowance += LOSSES_PER_GAP * findings.loss_error.max()  # The regrets use gradients from the whole run.
            refuted |= excess < -CLEAR_MARGIN * allowance
            gap = jnp.fmin(gap, jnp.maximum(excess, 0) + allowance + _drift(run, totals.losses, size))
        return Certificate(gap, "always").unless(refuted, Fault.NOT_CONVEX_CONCAVE)


def _best_response_gain(run: Snapshot, losses: LinearLosses) -> tuple[Array, Array]:
    """The mean regret against the best pair of points, and what rounding may have hidden in it."""
    best, unit = losses.best_point(run.method.feasible_set), ROUNDINGS * run.objective.resolution(run.origin)
    return losses.regret(run.origin, best) / losses.weight, unit * losses.size(run.origin, best) / losses.weight


def _drift(run: Snapshot, losses: LinearLosses, size_at_answer: PyTree) -> Array:
    """A bound on how much larger the gap is at the rounded average than at the exact one, which the theorem covers.

    The gap changes with one player's point as the loss does against the other's best response.
    """
    answer, domain = nx.cast_like(run.answer, run.origin), run.method.feasible_set
    best = nx.cast_like(losses.best_point(domain), answer)
    slope_at = jax.grad(lambda pair: run.objective.probe_losses(pair).mean())
    slope = nx.norm((slope_at((answer[0], best[1]))[0], slope_at((best[0], answer[1]))[1], size_at_answer))
    # Within a period the average adds without compensation, and each addition may lose half a rounding.
    additions = jnp.minimum(run.step, nx.PERIOD).astype(slope.dtype)
    distance = ROUNDINGS * nx.norm(answer) + (ROUNDINGS + additions / 2) * domain.diameter(answer)
    return run.objective.resolution(answer) * distance * slope


def _noise(run: Snapshot, totals: _GameSums) -> Array:
    """In expectation, a bound on what the best responses gain by depending on the samples.

    That is at most `D E|Σα(g − Eg)| ≤ D √(E S)` for `S = Σα²|g|²`, and `√(E S) ≤ (E S/c + c)/2` for any c that is fixed
    beforehand. Here c is what √S would be with the gradients at the start or at two corners, whichever are largest.
    """

    def typical_at(point: PyTree) -> Array:
        gradients = jax.jacrev(run.objective.probe_losses)(nx.cast_like(point, run.origin))
        return nx.norm(gradients) / len(jax.tree.leaves(gradients)[0]) ** 0.5

    ones = jax.tree.map(jnp.ones_like, run.origin)
    corners = (run.method.feasible_set.extreme_point(nx.scale(sign, ones)) for sign in (-1.0, 1.0))
    sizes = jnp.stack([typical_at(point) for point in (run.origin, *corners)])
    typical = jnp.where(jnp.isfinite(sizes), sizes, 0).max()
    guess = jnp.where(typical > 0, typical, 1) * jnp.sqrt(totals.squared_weights)
    root = (totals.squared_gradients / guess + guess) / 2
    return run.method.feasible_set.diameter(run.origin) * root / totals.losses.weight


def _probe_both_sides(run: Snapshot) -> Findings:
    """Tests each player's tangents against the other's start, query and answer. Each gives its own `loss_error`."""
    points = nx.cast_like((run.origin, run.method.query(run.state), run.answer), (run.origin,) * 3)
    stacked = jax.tree.map(lambda *each: jnp.stack(each), *points)
    domains = cast(Product, run.method.feasible_set).domains

    def of_player(player: int) -> Findings:
        def against(other: PyTree) -> Findings:
            own = tuple(point[player] for point in points)
            return probe_points(_Side(run.objective, player), own, domains[player], 0.0, other)

        return jax.lax.map(against, stacked[1 - player])

    first, second = of_player(0), of_player(1)
    return Findings(first.refuted.any() | second.refuted.any(), first.loss_error + second.loss_error)
