"""What an experiment minimises: as a float32 loss for the loop, and in float64 for measuring gaps."""

import abc
from typing import Any, NamedTuple

import numpy as np

from o2bjax._settings import PyTree
from o2bjax.domains import Domain
from o2bjax.experiments.config import Variables
from o2bjax.experiments.problems._data import ProblemData
from o2bjax.penalties import Penalty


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
        scale: F over that mean, and so the factor from the loop's regrets and certificates to those shown.
        gradient_bound: A bound on the norm of every row's gradient, which may be infinite.
        references: The solutions so far, by the name of their domain.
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

    def __init__(self, table: ProblemData) -> None:
        self.table = table
        self.rows, self.width = table.features.shape
        self.notes = list(table.notes)
        self.references: dict[str, Reference] = {}

    @abc.abstractmethod
    def objective(self, x: np.ndarray) -> float:
        """F in float64."""

    def scores(self, x: np.ndarray) -> dict[str, float]:
        """Whatever else there is to say of an answer, by name."""
        return {}

    @abc.abstractmethod
    def _solve(self, domain: Domain) -> Reference: ...

    @abc.abstractmethod
    def variables(self) -> Variables:
        """What a formula may ask about the problem."""

    @abc.abstractmethod
    def check_domain(self, domain: Domain) -> None:
        """Refuses a domain on which the objective makes no sense."""

    def is_solved(self, domain: Domain) -> bool:
        return _name_of(domain) in self.references

    def reference(self, domain: Domain) -> Reference:
        if not self.is_solved(domain):
            self.references[_name_of(domain)] = self._solve(domain)
        return self.references[_name_of(domain)]

    def _reference(self, domain: Domain, x: np.ndarray, solver: str, accuracy: float | None) -> Reference:
        norm = float(np.linalg.norm(x))
        return Reference(_name_of(domain), self.objective(x), norm, solver, accuracy, True, x.tolist())


def _name_of(domain: Domain) -> str:
    shown = {key: value for key, value in vars(domain).items() if value is not None and not key.startswith("_")}
    settings = ", ".join(f"{key}={np.asarray(value).tolist()}" for key, value in shown.items())
    return f"{type(domain).__name__}({settings})" if settings else type(domain).__name__
