"""Certificates: computable bounds on how far a run's answer is above the optimum of a convex objective."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree, Scalar, Settings, static
from o2bjax._tally import Largest, Smallest
from o2bjax.certificates._certificate import Certificate, Fault
from o2bjax.certificates._monitor import Monitor, Objective, Round, Snapshot, Tangent
from o2bjax.certificates._probes import CLEAR_MARGIN, LOSSES_PER_GAP, Findings, probe
from o2bjax.certificates._regret import LinearLosses, theorem_terms
from o2bjax.certificates._rounding import ROUNDINGS, Sizes
from o2bjax.certificates._tangents import TangentSum
from o2bjax.conversions import Method, NonConvex
from o2bjax.domains import Domain
from o2bjax.weights import Suffix, Uniform

_CORRECTED_SIZE = 3  # A variance-reduced gradient is a sum of three gradients, so its norm may be three times theirs.
_NORM_ROUNDING = 1e-5  # A gradient may exceed a true bound on its norm by this share, which the gap then pays for.
_GRID_SIZE = 16  # The Bernstein bound is minimised over this many values λ = ½, ¼, …, with a union bound over them.


def _allowance(run: Snapshot, size: Array, findings: Findings) -> Array:
    """What rounding may have hidden in a gap whose terms have the given size."""
    rounding = ROUNDINGS * run.objective.resolution(run.origin) * size
    return rounding if run.objective.regime == "iid" else rounding + LOSSES_PER_GAP * findings.loss_error


def _concluded(run: Snapshot, excess: Array, allowance: Array, weight: Array, refuted: Array) -> Certificate:
    """The certificate for a measured excess over the minimum."""
    if run.objective.regime == "iid":
        certificate = Certificate(excess + allowance, "in expectation")
    else:
        certificate = Certificate(jnp.maximum(excess, 0) + allowance, "always")
    return certificate.unless(weight == 0, Fault.NO_STEPS).unless(refuted, Fault.NOT_CONVEX)


def _penalty_at(run: Snapshot, x: PyTree) -> Scalar:
    return 0.0 if run.objective.penalty is None else run.objective.penalty.value(x)


def _sparsification_cost(run: Snapshot, gradient_bound: Scalar | None) -> Array:
    """A bound on how much worse the sparsified answer is than the average, which the conversion theorem covers."""
    answer, average = run.answer, run.method.average(run.state)
    after, before = _penalty_at(run, answer), _penalty_at(run, average)
    if run.objective.finite:
        after, before = after + run.objective.value(answer), before + run.objective.value(average)
    else:
        assert gradient_bound is not None
        after += (1 + _NORM_ROUNDING) * gradient_bound * nx.norm(nx.subtract(answer, average))
    return after - before + ROUNDINGS * run.objective.resolution(run.origin) * (jnp.abs(after) + jnp.abs(before))


def _require_optional_domain(monitor: "FromRegret | LowerModel") -> None:
    if monitor.domain is not None:
        monitor._require_type("domain", Domain, "a set from o2bjax.domains, such as Ball(radius=1.0)")


def _refuse_unbounded(monitor: Monitor, domain: Domain, remedy: str) -> None:
    if not domain.bounded:
        raise ValueError(f"{type(monitor).__name__} is infinite on an unbounded domain. {remedy}")


def _refuse_epochs(monitor: Monitor, objective: Objective) -> None:
    if objective.regime == "epochs":
        raise ValueError(
            f"{type(monitor).__name__} needs independent samples: regret bounds nothing under shuffled or "
            'sequential passes. Use sampling="iid", or LowerModel, which holds always for such passes. '
            "HighProbability(..., fresh_rows=True) covers a first pass over rows that are independent draws."
        )


class _RegretSums(NamedTuple):
    """The fields of `LinearLosses`, and the tangents too if the objective is exact and can be evaluated."""

    weight: Array
    suffered: Array
    grad: PyTree
    sizes: Sizes
    tangents: TangentSum | None = None

    @property
    def losses(self) -> LinearLosses:
        return LinearLosses(self.weight, self.suffered, self.grad, self.sizes)


class FromRegret(Monitor):
    """The regret against the best point of the domain, divided by `Σα`.

    It holds always with exact gradients, and in expectation with i.i.d. samples. It needs no pass over the data,
    unless every step makes one or the penalty is a sparse one.

    Attributes:
        domain: The set whose minimum the answer is compared with; by default the learner's.
    """

    domain: Domain | None = None
    covers_penalty = True

    def __post_init__(self) -> None:
        _require_optional_domain(self)

    def check(self, method: Method, objective: Objective) -> None:
        _refuse_epochs(self, objective)
        _refuse_unbounded(self, self.domain or method.feasible_set, "Give it or the learner a domain.")
        if objective.penalty is not None and objective.penalty.makes_zeros and not objective.finite:
            raise ValueError(
                "under a sparse penalty FromRegret measures the cost of the answer's zeros by a full pass, so data "
                "must be arrays in memory. HighProbability bounds that cost instead."
            )

    def terms(self, run: Snapshot, round_: Round) -> _RegretSums:
        can_evaluate = run.objective.regime == "exact" and run.objective.finite
        tangents = LowerModel(domain=self.domain).terms(run, round_) if can_evaluate else None
        return _RegretSums(*theorem_terms(run, round_), tangents)  # type: ignore[arg-type]

    def report(self, run: Snapshot, totals: _RegretSums, gradient_bound: Scalar | None = None) -> Certificate:
        """The certificate. If no full pass is possible, `gradient_bound` bounds what the answer's zeros cost."""
        x0, losses, domain = run.origin, totals.losses, self.domain or run.method.feasible_set
        best, findings = losses.best_point(domain), probe(run, domain, 0.0)
        excess, refuted = losses.regret(x0, best) / losses.weight, findings.refuted
        allowance = _allowance(run, losses.size(x0, best) / losses.weight, findings)
        if run.objective.regime == "exact":
            # No point of the domain is below the minimum, but an answer outside it may be.
            refuted |= (excess < -CLEAR_MARGIN * allowance) & domain.contains(run.method.average(run.state))
        if run.zeros is not None:
            excess += _sparsification_cost(run, gradient_bound)
        certificate = _concluded(run, excess, allowance, losses.weight, refuted)
        if totals.tangents is None:
            return certificate
        # The theorem assumes exact queries and averages, and `LowerModel` does not. In exact arithmetic its gap
        # is the smaller, so the maximum changes the result only where rounding has invalidated the theorem.
        measured = LowerModel(domain=self.domain)._conclusion(run, totals.tangents, findings)
        gap = jnp.where(totals.tangents.weight > 0, jnp.maximum(certificate.gap, measured.gap), certificate.gap)
        return certificate.replace(gap=gap).unless(measured.fault == int(Fault.NOT_CONVEX), Fault.NOT_CONVEX)


class LowerModel(Monitor):
    """The objective at the answer, less the minimum of the averaged tangents (Nemirovski, Onn and Rothblum 2010).

    It holds always with exact gradients and with shuffled or sequential passes, and in expectation with i.i.d.
    samples. Reading it takes one pass over the data, which also completes an unfinished epoch.

    Attributes:
        strong_convexity: A number μ such that the loss of every example is μ-strongly convex, if there is one.
            With that, or with an L2 penalty on every coordinate, the domain may be unbounded.
        domain: The set whose minimum the answer is compared with; by default the learner's.
    """

    strong_convexity: Scalar | None = None
    domain: Domain | None = None
    needs_epochs = True
    covers_penalty = True

    def __post_init__(self) -> None:
        if self.strong_convexity is not None:
            self._require_positive("strong_convexity")
        _require_optional_domain(self)

    def check(self, method: Method, objective: Objective) -> None:
        if isinstance(method, NonConvex):
            raise ValueError(f"{type(method).__name__} is for objectives that are not convex, so it has no certificate")
        if not objective.finite:
            raise ValueError("LowerModel evaluates the objective by a full pass, so data must be arrays in memory")
        if self.strong_convexity is None and not (objective.penalty and objective.penalty.is_strongly_convex):
            remedy = "Give it or the learner a domain, state the loss's strong_convexity, or add an L2 penalty."
            _refuse_unbounded(self, self.domain or method.feasible_set, remedy)

    def terms(self, run: Snapshot, round_: Round) -> TangentSum:
        weight = run.method.theorem_weight(run.state)
        # A method that the theorem does not cover gets equal weights. Any will do if the samples do not affect them.
        weight = jnp.asarray(1.0 if weight is None else weight, round_.value.dtype)
        tangent = round_.by_epoch or Tangent(weight, weight * round_.value, nx.scale(weight, round_.grad))
        terms = TangentSum.of_one(tangent, round_.query, run.origin, self.strong_convexity)
        if run.objective.regime != "exact":
            return terms
        is_inside = self.domain is None or self.domain.contains(round_.query)
        value = round_.value + _penalty_at(run, round_.query)
        return terms._replace(lowest_seen=Smallest(jnp.where(is_inside, value, jnp.inf)))

    def report(self, run: Snapshot, totals: TangentSum) -> Certificate:
        if run.objective.regime == "epochs":
            # The model lies below the objective for certain once every row has had the same total weight.
            answer = run.answer
            owed = run.objective.rest_of_epoch(answer, run.step)
            totals = totals.plus(TangentSum.of_one(owed, answer, run.origin, self.strong_convexity))
        mu = 0.0 if self.strong_convexity is None else self.strong_convexity
        return self._conclusion(run, totals, probe(run, self.domain or run.method.feasible_set, mu))

    def _conclusion(self, run: Snapshot, model: TangentSum, findings: Findings) -> Certificate:
        """The gap between the answer and the minimum of `model`, unless the run has refuted convexity."""
        x0, mu, answer = run.origin, self.strong_convexity, run.answer
        domain, penalty = self.domain or run.method.feasible_set, run.objective.penalty
        value, charged = run.objective.value(answer), _penalty_at(run, answer)
        floor, floor_size = (
            model.floor(x0, domain, mu) if penalty is None else model.penalised_floor(x0, domain, mu, penalty, answer)
        )
        allowance, refuted = _allowance(run, jnp.abs(value) + charged + floor_size, findings), findings.refuted
        if run.objective.regime != "iid":
            below, size = model.mean_at(answer, x0, mu)
            refuted |= below - value > CLEAR_MARGIN * _allowance(run, jnp.abs(value) + size, findings)
        if model.lowest_seen is not None:
            refuted |= floor - model.lowest_seen > CLEAR_MARGIN * allowance
        return _concluded(run, value + charged - floor, allowance, model.weight, refuted)


class _Population(Settings):
    """The objective of which the rows of a first pass are independent samples. It cannot be evaluated."""

    rows: Any
    regime, finite = "iid", False

    @property
    def penalty(self) -> Any:
        return self.rows.penalty

    def probe_losses(self, x: PyTree) -> Array:
        return self.rows.probe_losses(x)

    def resolution(self, x: PyTree) -> float:
        return self.rows.resolution(x)


class HighProbability(Monitor):
    """`FromRegret` plus a time-uniform empirical Bernstein bound on the sampling noise (Howard et al. 2021).

    With i.i.d. samples it holds with probability `1 − failure_probability` at all steps at once, so a run may
    stop as soon as it is small. The learner needs a bounded domain.

    Variance reduction triples the bound on the noise.

    Attributes:
        gradient_bound: A bound on the norm of every possible gradient of the loss, known before the run. The largest
            one seen so far will not do. The gap is infinite if the run meets a larger one.
        failure_probability: δ.
        horizon: The last step at which it will be read. Weights other than `Uniform` and `Suffix` need it.
        fresh_rows: Asserts that the rows of an array or a stream are independent draws from a population. On a first
            shuffled or sequential pass, F is then that population's risk (Cesa-Bianchi, Conconi and Gentile 2004).
            After that pass the gap is infinite.
    """

    gradient_bound: Scalar
    failure_probability: Scalar = 0.05
    horizon: Scalar | None = None
    fresh_rows: bool = static(default=False)
    covers_penalty = True

    def __post_init__(self) -> None:
        self._require_positive("gradient_bound")
        self._require("failure_probability", lambda delta: (delta > 0) & (delta < 1), "between 0 and 1")
        if self.horizon is not None:
            self._require_positive("horizon")
        self._require_type("fresh_rows", bool, "True or False")

    @property
    def speaks_of_population(self) -> bool:
        return self.fresh_rows

    def _sampled(self, run: Snapshot) -> Snapshot:
        return run._replace(objective=_Population(run.objective)) if self.fresh_rows else run  # type: ignore[arg-type]

    def check(self, method: Method, objective: Objective) -> None:
        if not self.fresh_rows:
            _refuse_epochs(self, objective)
        elif not objective.steps_in_first_pass:
            raise ValueError(
                'fresh_rows=True needs a pass that uses no row twice: sampling="shuffle" or "sequential", with at '
                "least a batch of rows. A sampling function's examples are fresh without it."
            )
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
        if self.fresh_rows and round_.corrected is not None:
            raise ValueError("variance_reduction reads every row before the first step, so none would be fresh")
        run = self._sampled(run)
        x0, domain, sums = run.origin, run.method.feasible_set, FromRegret().terms(run, round_)
        # The penalty adds no noise, so it is left out of the variation.
        noisy = round_.grad if round_.corrected is None else nx.scale(1 / _CORRECTED_SIZE, round_.corrected)
        losses = theorem_terms(run, Round(round_.query, round_.value, noisy))
        largest_weight = self._largest_weight(run.method)
        ends = losses.best_point(domain), domain.extreme_point(losses.grad)
        # This is the round's largest absolute regret against any point of the domain.
        worst_regret = jnp.maximum(losses.regret(x0, ends[0]), -losses.regret(x0, ends[1]))
        # A ratio above 1 shows that a stated bound is false. The keys below are part of the checkpoint format.
        ratio = jnp.maximum(nx.norm(round_.grad) / self.gradient_bound, losses.weight / largest_weight)
        terms = {"losses": sums, "variation": (worst_regret / largest_weight) ** 2, "strain": Largest(ratio)}
        if round_.corrected is not None:
            terms["noise_scale"] = Largest(jnp.asarray(_CORRECTED_SIZE, ratio.dtype))
        return terms

    def report(self, run: Snapshot, totals: PyTree) -> Certificate:
        certificate = self._certificate(self._sampled(run), totals)
        if not self.fresh_rows:
            return certificate
        last_fresh_step = min(run.objective.steps_in_first_pass, jnp.iinfo(run.step.dtype).max)
        return certificate.unless(run.step > last_fresh_step, Fault.ROWS_REUSED)

    def _certificate(self, run: Snapshot, totals: PyTree) -> Certificate:
        certificate = FromRegret().report(run, totals["losses"], self.gradient_bound)
        if run.objective.regime == "exact":
            return certificate
        # No round's regret exceeds `span` times the largest weight, so Fan's inequality gives a supermartingale per λ.
        span = (1 + _NORM_ROUNDING) ** 2 * self.gradient_bound * run.method.feasible_set.diameter(run.origin)
        lambdas = 0.5 ** jnp.arange(1, _GRID_SIZE + 1, dtype=certificate.gap.dtype)
        price = jnp.log(lambdas.size / self.failure_probability) * span
        deviation = jnp.min((price + (-jnp.log1p(-lambdas) - lambdas) * nx.divide(totals["variation"], span)) / lambdas)
        deviation *= totals.get("noise_scale", 1)
        gap = certificate.gap + deviation * self._largest_weight(run.method) / totals["losses"].weight
        certificate = Certificate(gap, "with probability", 1 - self.failure_probability, certificate.fault)
        return certificate.unless(totals["strain"] > 1 + _NORM_ROUNDING, Fault.BOUND_EXCEEDED)
