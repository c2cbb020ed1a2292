"""Certificates: computable bounds on how far a run's answer is above the optimum of a convex objective."""

from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree, Scalar, Settings, static
from o2bjax._tally import Largest
from o2bjax.certificates._monitor import Monitor, Objective, Round, Snapshot, Tangent
from o2bjax.certificates._regret import theorem_terms
from o2bjax.conversions import Method
from o2bjax.domains import Domain
from o2bjax.weights import Suffix, Uniform

Holds = Literal["always", "with probability", "in expectation"]


class Certificate(Settings):
    """A statement `F(result.x) − min F ≤ gap`, and the sense in which it is true.

    Attributes:
        gap: The right-hand side. It is infinite if the run proves nothing.
        holds: `"always"`, `"with probability"` (at least `confidence`, for all steps at once), or
            `"in expectation"`, in which case a single run's `gap` is an estimate and not a bound.
        confidence: 1 − δ if it holds with probability, and None otherwise.
    """

    gap: Array
    holds: Holds = static()
    confidence: Scalar | None = None


def _certificate(excess: Array, magnitude: Array, holds: Holds, confidence: Scalar | None = None) -> Certificate:
    """Allows for rounding in sums of size `magnitude`, and claims nothing after no steps or a failure."""
    gap = excess + 4 * jnp.finfo(excess.dtype).eps * magnitude
    return Certificate(jnp.where(jnp.isnan(gap), jnp.inf, gap), holds, confidence)


def _size(grad: PyTree, *points: PyTree) -> Array:
    """The scale of the rounding error in products of `grad` with `points`."""
    return sum(nx.dot(*jax.tree.map(jnp.abs, (grad, point))) for point in points)  # type: ignore[return-value]


def _refuse_unbounded(monitor: Monitor, domain: Domain, remedy: str) -> None:
    if not domain.bounded:
        raise ValueError(f"{type(monitor).__name__} is infinite on an unbounded domain. {remedy}")


def _refuse_epochs(monitor: Monitor, objective: Objective) -> None:
    if objective.regime == "epochs":
        raise ValueError(
            f"{type(monitor).__name__} needs independent samples: regret bounds nothing under shuffled or "
            'sequential passes. Use sampling="iid", or LowerModel, which holds always for such passes.'
        )


class FromRegret(Monitor):
    """The regret against the best point of the domain, divided by `Σα`.

    It holds always with exact gradients, and in expectation with i.i.d. samples. It needs no pass over the data.

    Attributes:
        domain: The set whose minimum the answer is compared with; by default the learner's.
    """

    domain: Domain | None = None

    def check(self, method: Method, objective: Objective) -> None:
        _refuse_epochs(self, objective)
        _refuse_unbounded(self, self.domain or method.feasible_set, "Give it or the learner a domain.")

    def terms(self, run: Snapshot, round_: Round) -> PyTree:
        return theorem_terms(run, round_)

    def report(self, run: Snapshot, totals: PyTree) -> Certificate:
        x0, best = run.origin, totals.best_point(self.domain or run.method.feasible_set)
        holds: Holds = "always" if run.objective.regime == "exact" else "in expectation"
        return _certificate(
            totals.regret(x0, best) / totals.weight, _size(totals.grad, x0, best) / totals.weight, holds
        )


class LowerModel(Monitor):
    """The objective at the answer, less the minimum of the averaged tangents (Nemirovski, Onn and Rothblum 2010).

    It holds always with exact gradients and with shuffled or sequential passes, and in expectation with i.i.d.
    samples. Reading it takes one pass over the data, which also completes an unfinished epoch.

    Attributes:
        strong_convexity: A number μ such that the loss of every example is μ-strongly convex, if there is one.
            The domain may then be unbounded.
        domain: The set whose minimum the answer is compared with; by default the learner's.
    """

    strong_convexity: Scalar | None = None
    domain: Domain | None = None
    needs_epochs = True

    def __post_init__(self) -> None:
        if self.strong_convexity is not None:
            self._require_positive("strong_convexity")

    def check(self, method: Method, objective: Objective) -> None:
        if not objective.finite:
            raise ValueError("LowerModel evaluates the objective by a full pass, so data must be arrays in memory")
        if self.strong_convexity is None:
            remedy = "Give it or the learner a domain, or state the loss's strong_convexity."
            _refuse_unbounded(self, self.domain or method.feasible_set, remedy)

    def _minorant(self, tangent: Tangent, point: PyTree, x0: PyTree) -> Tangent:
        """Moves a tangent at `point`, with its curvature, to `x0`, where tangents can be added."""
        offset = nx.subtract(nx.widen(point), x0)
        value, grad = tangent.value - nx.dot(tangent.grad, offset), nx.widen(tangent.grad)
        if self.strong_convexity is not None:
            curvature = self.strong_convexity * tangent.weight
            value, grad = (
                value + curvature * nx.dot(offset, offset) / 2,
                nx.add_scaled(grad, -curvature, offset),
            )
        return Tangent(tangent.weight, value, grad)

    def terms(self, run: Snapshot, round_: Round) -> Tangent:
        weight = run.method.theorem_weight(run.state)
        weight = nx.widen(1.0 if weight is None else weight)  # Any weights will do that the samples do not affect.
        tangent = round_.by_epoch or Tangent(weight, weight * round_.value, nx.scale(weight, round_.grad))
        return self._minorant(tangent, round_.query, run.origin)

    def report(self, run: Snapshot, totals: PyTree) -> Certificate:
        method, objective, x0, state, step = run
        answer, domain = method.average(state), self.domain or method.feasible_set
        if objective.regime == "epochs":
            # The model lies below the objective for certain once every row has had the same total weight.
            totals = nx.add_scaled(totals, 1, self._minorant(objective.rest_of_epoch(answer, step), answer, x0))
        _, height, slope = nx.scale(1 / totals.weight, totals)
        if self.strong_convexity is None:
            lowest, bend = domain.extreme_point(nx.scale(-1, slope)), jnp.zeros(())
        else:
            lowest = domain.project(nx.add_scaled(x0, -1 / self.strong_convexity, slope))
            bend = self.strong_convexity * nx.norm(nx.subtract(lowest, x0)) ** 2 / 2
        value = objective.value(answer)
        excess = value - (height + nx.dot(slope, nx.subtract(lowest, x0)) + bend)
        holds: Holds = "in expectation" if objective.regime == "iid" else "always"
        return _certificate(excess, abs(value) + abs(height) + _size(slope, x0, lowest), holds)


class HighProbability(Monitor):
    """`FromRegret` plus a time-uniform empirical Bernstein bound on the sampling noise (Howard et al. 2021).

    With i.i.d. samples it holds with probability `1 − failure_probability` at all steps at once, so a run may
    stop as soon as it is small. The learner needs a bounded domain.

    Attributes:
        gradient_bound: A bound on the norm of every possible gradient, known before the run. The largest one
            seen so far will not do. The gap is infinite if the run meets a larger one.
        failure_probability: δ.
        horizon: The last step at which it will be read. Weights other than `Uniform` and `Suffix` need it.
    """

    gradient_bound: Scalar
    failure_probability: Scalar = 0.05
    horizon: Scalar | None = None

    def __post_init__(self) -> None:
        self._require_positive("gradient_bound")
        self._require("failure_probability", lambda delta: (delta > 0) & (delta < 1), "between 0 and 1")
        if self.horizon is not None:
            self._require_positive("horizon")

    def check(self, method: Method, objective: Objective) -> None:
        _refuse_epochs(self, objective)
        _refuse_unbounded(self, method.feasible_set, "Give the learner a domain.")

    def _largest_weight(self, method: Method) -> Scalar:
        weights = getattr(method, "weights", Uniform())
        if isinstance(weights, Uniform | Suffix):
            return 1.0
        if self.horizon is None:
            raise ValueError(
                f"HighProbability must know the largest {type(weights).__name__} weight beforehand: pass horizon="
            )
        return jnp.maximum(weights(1), weights(self.horizon))

    def terms(self, run: Snapshot, round_: Round) -> PyTree:
        method, x0 = run.method, run.origin
        losses, domain = theorem_terms(run, round_), method.feasible_set
        ends = losses.best_point(domain), domain.extreme_point(losses.grad)
        swing = jnp.maximum(losses.regret(x0, ends[0]), -losses.regret(x0, ends[1]))
        largest_weight = self._largest_weight(method)
        strain = jnp.maximum(nx.norm(round_.grad) / self.gradient_bound, losses.weight / largest_weight)
        return {"losses": losses, "variation": (swing / largest_weight) ** 2, "strain": Largest(strain)}

    def report(self, run: Snapshot, totals: PyTree) -> Certificate:
        method, objective, x0, *_ = run
        from_regret = FromRegret().report(run, totals["losses"])
        if objective.regime == "exact":
            return from_regret
        span = self.gradient_bound * method.feasible_set.diameter(x0)
        bets = 0.5 ** jnp.arange(1, 17)
        price = jnp.log(bets.size / self.failure_probability) * span
        deviation = jnp.min((price + (-jnp.log1p(-bets) - bets) * nx.divide(totals["variation"], span)) / bets)
        gap = from_regret.gap + deviation * self._largest_weight(method) / totals["losses"].weight
        kept_its_word = totals["strain"] <= 1 + 1e-5
        return Certificate(jnp.where(kept_its_word, gap, jnp.inf), "with probability", 1 - self.failure_probability)
