"""The linearised regret of a run, beside the learner's bound on it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from o2bjax import _numerics as nx
from o2bjax._inputs import as_point
from o2bjax._settings import PyTree, Scalar
from o2bjax.certificates._monitor import Monitor, Objective, Round, Snapshot
from o2bjax.certificates._rounding import ROUNDINGS, Sizes
from o2bjax.conversions import Method
from o2bjax.domains import Domain
from o2bjax.learners import Learner


class Regret(NamedTuple):
    """The regret of a run against one comparator u.

    Attributes:
        linearised: The linearised regret `Σ α_t ⟨g_t, x_t − u⟩` at the learner's iterates x_t. Under a penalty ψ it is
            at least that plus `Σ α_t (ψ(x_t) − ψ(u))`.
        total_weight: `Σ α_t`. In expectation, `linearised / total_weight` bounds `F(average) − F(u)`.
        comparator: u.
        bound: The learner's bound on `bounded`, with whatever rounding has cost, or None if it has none for this run.
            It is infinite if a premise fails, as it does for a comparator outside the domain.
        bounded: What that bound controls. It is `linearised` unless the learner's documentation says otherwise.
            Under an oracle it is of the oracle's gradients, while `linearised` is of the true ones.
    """

    linearised: Array
    total_weight: Array
    comparator: PyTree
    bound: Array | None
    bounded: Array | None


class LinearLosses(NamedTuple):
    """Terms or totals that give the regret against any point. They are centred on `x0`, for precision."""

    weight: Array
    suffered: Array
    grad: PyTree
    sizes: Sizes | None = None
    """It is None only in a pickle from 0.1.0."""

    @classmethod
    def of_round(cls, x0: PyTree, iterate: PyTree, grad: PyTree, weight: Scalar) -> "LinearLosses":
        weighted, suffered = nx.scale(weight, grad), weight * nx.dot(grad, nx.subtract(nx.widen(iterate), nx.widen(x0)))
        return cls(nx.widen(weight), suffered, weighted, Sizes.of_round(weighted, iterate, x0))

    def size(self, x0: PyTree, comparator: PyTree) -> Array:
        """The size of the terms in `regret`, to which its rounding error is proportional."""
        assert self.sizes is not None
        return self.sizes.against(comparator, x0, self.grad)

    def regret(self, x0: PyTree, comparator: PyTree) -> Array:
        return self.suffered - nx.dot(self.grad, nx.subtract(comparator, x0))

    def best_point(self, domain: Domain) -> PyTree:
        return domain.extreme_point(nx.scale(-1, self.grad))


class RegretTerms(NamedTuple):
    """What a learner's regret and its bound are read from: one round's terms, or their totals."""

    losses: LinearLosses
    bound: PyTree

    @classmethod
    def of_round(cls, learner: Learner, x0: PyTree, state: Any, grad: PyTree, weight: Scalar) -> "RegretTerms":
        with nx.promoting():
            bound = learner.bound_terms(state, grad, weight, x0) if learner.has_regret_bound else None
            return cls(LinearLosses.of_round(x0, learner.iterate(state), grad, weight), bound)

    def read(self, learner: Learner, x0: PyTree, state: Any, comparator: PyTree, rounds: Array) -> Regret:
        """The regret against `comparator`, with a bound that is true of the points that were really played."""
        return self.with_rounding(self.as_stated(learner, x0, state, comparator), learner, x0, rounds)

    def with_rounding(self, regret: Regret, learner: Learner, x0: PyTree, rounds: Array) -> Regret:
        """`regret` with the cost of rounding in its bound.

        The learner's bound assumes exact arithmetic. The computed iterates may drift by one rounding error a round,
        which can add `rounds` times the rounding error of the regret itself. The bound is raised by as much of that
        as is needed. A still larger regret shows that the formula is false, and the bound is then infinite.
        """
        comparator = regret.comparator
        if regret.bound is None or regret.bounded is None:
            return regret
        if jnp.ndim(regret.bound):
            raise ValueError(
                f"the bound of {learner!r} is not one number; it holds for numbers as settings, not arrays"
            )
        epsilon = max(float(jnp.finfo(x.dtype).eps) for x in jax.tree.leaves(x0))
        rounding = ROUNDINGS * epsilon * self.losses.size(x0, comparator)
        most = regret.bounded + rounding
        # The 2 covers the allowance that `most` already includes, and the rounding error of the regret itself.
        is_explained = most <= regret.bound + (2 + rounds.astype(rounding.dtype)) * rounding
        holds = is_explained & jnp.isfinite(regret.bounded) & learner.feasible_set.contains(comparator)
        return regret._replace(bound=jnp.where(holds, jnp.maximum(regret.bound, most), jnp.inf))

    def as_stated(self, learner: Learner, x0: PyTree, state: Any, comparator: PyTree) -> Regret:
        """The regret against `comparator` and the learner's formula, given the totals and the learner's last state."""
        regret = Regret(self.losses.regret(x0, comparator), self.losses.weight, comparator, None, None)
        if not learner.has_regret_bound:
            return regret
        bounded = learner.bounded_regret(regret.linearised, state, self.bound, x0, comparator)
        return regret._replace(bound=learner.regret_bound(state, self.bound, x0, comparator), bounded=bounded)


class DynamicRegretTerms(NamedTuple):
    """What the regret against a moving comparator is read from, beside the `RegretTerms` of the same rounds."""

    regret: Array
    path_length: Array
    size: Array
    rounds_outside: Array

    @classmethod
    def of_round(cls, domain: Domain, x: PyTree, grad: PyTree, u: PyTree, before: PyTree) -> "DynamicRegretTerms":
        regret = nx.dot(grad, nx.subtract(nx.widen(x), u))
        is_outside = (~domain.contains(u)).astype(regret.dtype)
        return cls(regret, nx.norm(nx.subtract(u, before)), nx.dot(nx.absolute(grad), nx.absolute(u)), is_outside)

    def read(
        self, fixed: RegretTerms, learner: Learner, x0: PyTree, state: Any, first: PyTree, rounds: Array
    ) -> Regret:
        """The regret against the path that began at `first`. Its bound is infinite if the path left the domain."""
        regret = Regret(self.regret, fixed.losses.weight, first, None, None)
        if not learner.has_regret_bound:
            return regret
        if (bound := learner.dynamic_regret_bound(state, fixed.bound, x0, first, self.path_length)) is None:
            return regret
        paid = fixed.with_rounding(regret._replace(bound=bound, bounded=self.regret), learner, x0, rounds)
        rounding = ROUNDINGS * jnp.finfo(self.size.dtype).eps * self.size
        return paid._replace(bound=jnp.where(self.rounds_outside > 0, jnp.inf, paid.bound + rounding))


def _penalty_excess(run: Snapshot, round_: Round) -> Array:
    """How far the penalty at the iterate is above the plane that stood in for it. It is 0 without proximal steps."""
    assert run.objective.penalty is not None and round_.plane is not None
    return run.objective.penalty.height_above(round_.plane, run.method.learner.iterate(run.state.learner))


def theorem_terms(run: Snapshot, round_: Round) -> LinearLosses:
    """The round's terms in the regret that the conversion theorem uses to bound the gap."""
    weight = run.method.theorem_weight(run.state)
    if weight is None:
        raise ValueError(
            f"the conversion theorem does not cover {repr(run.method).partition('(')[0]}, so its regret gives no "
            "certificate. A method of your own that it does cover says so by writing theorem_weight."
        )
    iterate = run.method.learner.iterate(run.state.learner)
    losses = LinearLosses.of_round(run.origin, iterate, round_.unbiased, weight)
    if round_.plane is None:
        return losses
    # The slopes of the loss and the penalty cancel near the optimum, but their rounding errors do not.
    size = nx.scale(weight, nx.add_scaled(nx.absolute(round_.estimate), 1, nx.absolute(round_.plane.slope)))
    suffered = losses.suffered + weight * _penalty_excess(run, round_)
    return losses._replace(suffered=suffered, sizes=Sizes.of_round(size, iterate, run.origin))


class RegretMonitor(Monitor):
    """Measures regret against `comparator`, or against the best point of the domain if that is None."""

    comparator: PyTree = None
    covers_penalty = True

    def check(self, method: Method, objective: Objective) -> None:
        if self.comparator is None and not method.learner.feasible_set.bounded:
            raise ValueError(
                "regret=True compares with the best point of the domain, and this learner's is unbounded. "
                "Give the learner a domain, or pass a point as regret=."
            )

    def terms(self, run: Snapshot, round_: Round) -> PyTree:
        method, fed = run.method, run.method.feedback(run.state, round_.fed)
        if fed is None:
            raise ValueError(
                "this method gives its rounds no weights, so it has no regret to measure. "
                "In a method of your own, write theorem_weight."
            )
        learned = RegretTerms.of_round(method.learner, run.origin, *fed)
        true = learned.losses
        if round_.from_oracle is not None:
            true = LinearLosses.of_round(run.origin, method.learner.iterate(fed.state), round_.unbiased, fed.weight)
        is_covered = method.theorem_weight(run.state) is not None
        # The keys are part of the checkpoint format.
        terms: dict[str, Any] = {"regret": theorem_terms(run, round_) if is_covered else true}
        is_penalised = round_.plane is not None and method.charges_penalty_at_iterate(run.state)
        if is_penalised and not is_covered:
            terms["regret"] = true._replace(suffered=true.suffered + fed.weight * _penalty_excess(run, round_))
        if method.learner.has_regret_bound and method.weights_reach_learner:
            terms |= {"learned": learned.losses, "bound": learned.bound}
            if is_penalised:
                terms["penalty"] = fed.weight * _penalty_excess(run, round_)
        return terms

    def report(self, run: Snapshot, totals: PyTree) -> Regret:
        learner, losses = run.method.learner, totals["regret"]
        u = (
            losses.best_point(learner.feasible_set)
            if self.comparator is None
            else nx.cast_like(as_point("regret", self.comparator, run.origin), run.origin)
        )
        # An overflowed total must not turn the mean regret into 0.
        total_weight = jnp.where(jnp.isfinite(losses.weight), losses.weight, jnp.nan)
        regret = Regret(losses.regret(run.origin, u), total_weight, u, None, None)
        if "learned" not in totals:
            return regret
        learned = RegretTerms(totals["learned"], totals["bound"]).read(
            learner, run.origin, run.state.learner, u, run.step
        )
        bound, bounded = (each + totals.get("penalty", 0) for each in (learned.bound, learned.bounded))
        return regret._replace(bound=bound, bounded=bounded)
