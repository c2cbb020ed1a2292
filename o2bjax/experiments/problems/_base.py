"""What an experiment minimises: as a float32 loss for the loop, and in float64 for measuring gaps."""

import abc
import warnings
from typing import Any, NamedTuple

import numpy as np

from o2bjax._settings import PyTree
from o2bjax.domains import Domain
from o2bjax.experiments.config import Variables
from o2bjax.experiments.problems._data import ProblemData
from o2bjax.penalties import Penalty
from o2bjax.solver import Solution, solve

_TOLERANCE = 1e-8  # A float32 run cannot resolve a smaller relative gap, so the optimum needs no more accuracy.


class Reference(NamedTuple):
    """What gaps and regrets are measured against, in a form that JSON holds exactly.

    Attributes:
        domain: The name of the set over which F was minimised.
        optimum: The least value of F, or its infimum if that is not `attained`.
        norm: |x*|.
        accuracy: A bound on how far F(x*) is above the least value, if the solver gives one.
    """

    domain: str
    optimum: float
    norm: float
    solver: str
    accuracy: float | None
    attained: bool
    x: list[Any]


class ExperimentProblem(abc.ABC):
    """An objective F, whose mean over the rows the loop minimises.

    Attributes:
        scale: The ratio of F to that mean, which converts the loop's regrets and certificates to those shown.
        gradient_bound: A bound on the norm of every row's gradient, which may be infinite.
        references: The solutions so far, by the name of their domain and the values of any `varied` names.
        varied: The varied names that the penalty mentions.
    """

    loss: Any
    x0: np.ndarray
    data: PyTree
    description: str
    test_data: PyTree = None
    penalty: Penalty | None = None
    gap_label = "F(x̄) − F(x*)"
    scale = 1.0
    strong_convexity = 0.0
    gradient_bound = np.inf
    varied: tuple[str, ...] = ()
    _setting = ""

    def __init__(self, table: ProblemData) -> None:
        self.table = table
        self.rows, self.width = table.features.shape
        self.notes = list(table.notes)
        self.references: dict[str, Reference] = {}

    @abc.abstractmethod
    def objective(self, x: np.ndarray) -> float:
        """F in float64."""

    def scores(self, x: np.ndarray) -> dict[str, float]:
        """Further metrics of an answer, such as its accuracy, by name."""
        return {}

    @abc.abstractmethod
    def _solve(self, domain: Domain) -> Reference: ...

    @abc.abstractmethod
    def variables(self) -> Variables:
        """The variables that a config's formulas may use, such as `D`."""

    @abc.abstractmethod
    def check_domain(self, domain: Domain) -> None:
        """Refuses a domain on which the objective makes no sense."""

    def at(self, setting: dict[str, float]) -> "ExperimentProblem":
        """The problem at these values of the varied names. It shares the `references`."""
        return self

    def _key(self, domain: Domain) -> str:
        return name_of(domain) + self._setting

    def is_solved(self, domain: Domain) -> bool:
        return self._key(domain) in self.references

    def reference(self, domain: Domain) -> Reference:
        if not self.is_solved(domain):
            self.references[self._key(domain)] = self._solve(domain)
        return self.references[self._key(domain)]

    def _reference(self, domain: Domain, x: np.ndarray, lower_bound: float) -> Reference:
        """The reference at the minimiser `x`. `lower_bound` bounds the penalised mean loss, before `scale`."""
        norm, is_proved = float(np.linalg.norm(x)), np.isfinite(lower_bound)
        accuracy = max(self.objective(x) - self.scale * lower_bound, 0.0) if is_proved else None
        solver = "solve" if is_proved else "solve, with no proof"
        return Reference(self._key(domain), self.objective(x), norm, solver, accuracy, True, x.tolist())


def solve_closely(loss: Any, x0: np.ndarray, data: PyTree, domain: Domain, penalty: Penalty | None = None) -> Solution:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # The report shows the gap that was reached.
        return solve(loss, x0.astype(float), data, domain, penalty, rtol=_TOLERANCE, atol=_TOLERANCE**1.5)


def name_of(domain: Domain) -> str:
    shown = {key: value for key, value in vars(domain).items() if value is not None and not key.startswith("_")}
    settings = ", ".join(f"{key}={np.asarray(value).tolist()}" for key, value in shown.items())
    return f"{type(domain).__name__}({settings})" if settings else type(domain).__name__
