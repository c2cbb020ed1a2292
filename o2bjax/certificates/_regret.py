"""The linearised regret of a run, beside the learner's bound on it."""

from typing import Any, NamedTuple

from jax import Array

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree, Scalar
from o2bjax.certificates._monitor import Monitor, Objective, Round, Snapshot
from o2bjax.conversions import Method
from o2bjax.domains import Domain
from o2bjax.learners import Learner


class Regret(NamedTuple):
    """The regret of a run against one comparator u.

    Attributes:
        linearised: The linearised regret `Σ α_t ⟨g_t, x_t − u⟩` at the learner's iterates x_t.
        total_weight: `Σ α_t`. In expectation, `linearised / total_weight` bounds `F(average) − F(u)`.
        comparator: u.
        bound: The learner's bound on `bounded`, or None if it has none for this run.
        bounded: What that bound controls. It is `linearised` unless the learner's documentation says otherwise.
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

    @classmethod
    def of_round(cls, x0: PyTree, iterate: PyTree, grad: PyTree, weight: Scalar) -> "LinearLosses":
        return cls(nx.widen(weight), weight * nx.dot(grad, nx.subtract(iterate, x0)), nx.scale(weight, grad))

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
        bound = learner.bound_terms(state, grad, weight, x0) if learner.has_regret_bound else None
        return cls(LinearLosses.of_round(x0, learner.iterate(state), grad, weight), bound)

    def read(self, learner: Learner, x0: PyTree, state: Any, comparator: PyTree) -> Regret:
        """The regret against `comparator`, given the totals and the learner's last state."""
        regret = Regret(self.losses.regret(x0, comparator), self.losses.weight, comparator, None, None)
        if not learner.has_regret_bound:
            return regret
        bounded = learner.bounded_regret(regret.linearised, state, self.bound, x0, comparator)
        return regret._replace(bound=learner.regret_bound(state, self.bound, x0, comparator), bounded=bounded)


def theorem_terms(run: Snapshot, round_: Round) -> LinearLosses:
    """The round's terms in the regret that the conversion theorem speaks of."""
    weight = run.method.theorem_weight(run.state)
    if weight is None:
        raise ValueError(
            f"the conversion theorem does not cover {type(run.method).__name__}, so its regret gives no certificate. "
            "A method of your own that it does cover says so by writing theorem_weight."
        )
    return LinearLosses.of_round(run.origin, run.method.learner.iterate(run.state.learner), round_.grad, weight)


class RegretMonitor(Monitor):
    """Measures regret against `comparator`, or against the best point of the domain if that is None."""

    comparator: PyTree = None

    def check(self, method: Method, objective: Objective) -> None:
        if self.comparator is None and not method.learner.feasible_set.bounded:
            raise ValueError(
                "regret=True compares with the best point of the domain, and this learner's is unbounded. "
                "Give the learner a domain, or pass a point as regret=."
            )

    def terms(self, run: Snapshot, round_: Round) -> PyTree:
        method, fed = run.method, run.method.feedback(run.state, round_.grad)
        if fed is None:
            raise ValueError(f"regret= needs the weight of each round: write {type(method).__name__}.theorem_weight")
        learned = RegretTerms.of_round(method.learner, run.origin, *fed)
        is_covered = method.theorem_weight(run.state) is not None
        # The keys are part of the checkpoint format.
        terms = {"regret": theorem_terms(run, round_) if is_covered else learned.losses}
        if method.learner.has_regret_bound and method.weights_reach_learner:
            terms |= {"learned": learned.losses, "bound": learned.bound}
        return terms

    def report(self, run: Snapshot, totals: PyTree) -> Regret:
        learner, losses = run.method.learner, totals["regret"]
        u = losses.best_point(learner.feasible_set) if self.comparator is None else nx.widen(self.comparator)
        regret = Regret(losses.regret(run.origin, u), losses.weight, u, None, None)
        if "learned" not in totals:
            return regret
        learned = RegretTerms(totals["learned"], totals["bound"]).read(learner, run.origin, run.state.learner, u)
        return regret._replace(bound=learned.bound, bounded=learned.bounded)
