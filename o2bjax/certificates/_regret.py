"""The linearised regret of a run, beside the learner's bound on it."""

from typing import Any, NamedTuple

from jax import Array

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree, Scalar
from o2bjax.certificates._monitor import Monitor, Objective, Round
from o2bjax.conversions import Method
from o2bjax.domains import Domain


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


def theorem_terms(method: Method, x0: PyTree, round_: Round) -> LinearLosses:
    """The round's terms in the regret that the conversion theorem speaks of."""
    weight = method._theorem_weight(round_.state)
    if weight is None:
        raise ValueError(f"the conversion theorem does not cover {type(method).__name__}, so it has no certificate")
    return LinearLosses.of_round(x0, method.learner.iterate(round_.state.learner), round_.grad, weight)


class RegretMonitor(Monitor):
    """Measures regret against `comparator`, or against the best point of the domain if that is None."""

    comparator: PyTree = None

    def _check(self, method: Method, objective: Objective) -> None:
        if self.comparator is None and not method.learner.feasible_set.bounded:
            raise ValueError(
                "regret=True compares with the best point of the domain, and this learner's is unbounded. "
                "Give the learner a domain, or pass a point as regret=."
            )

    def _terms(self, method: Method, x0: PyTree, round_: Round) -> PyTree:
        learner, fed = method.learner, method._feedback(round_.state, round_.grad)
        learned = LinearLosses.of_round(x0, learner.iterate(fed.state), fed.grad, fed.weight)
        covered = method._theorem_weight(round_.state) is not None
        terms = {"regret": theorem_terms(method, x0, round_) if covered else learned}
        if learner.has_regret_bound and method._weights_reach_learner:
            terms |= {"learned": learned, "bound": learner.bound_terms(*fed, x0)}
        return terms

    def _report(self, method: Method, x0: PyTree, state: Any, totals: PyTree, objective: Objective) -> Regret:
        learner, losses = method.learner, totals["regret"]
        u = losses.best_point(learner.feasible_set) if self.comparator is None else nx.widen(self.comparator)
        bound = bounded = None
        if "learned" in totals:
            bound = learner.regret_bound(state.learner, totals["bound"], x0, u)
            bounded = learner.bounded_regret(totals["learned"].regret(x0, u), state.learner, totals["bound"], x0, u)
        return Regret(losses.regret(x0, u), losses.weight, u, bound, bounded)
