"""What an experiment minimises: as a float32 loss for the loop, and in float64 for measuring gaps."""

import abc
import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from o2bjax import _numerics as nx
from o2bjax import losses
from o2bjax._settings import PyTree, Scalar, Settings
from o2bjax.domains import Domain, Simplex, Unconstrained
from o2bjax.experiments.config import ProblemConfig, Variables, build
from o2bjax.experiments.problems._data import ProblemData, dense, labelled_rows, price_relatives
from o2bjax.experiments.problems._solvers import Risk, best_constant_portfolio, minimise_risk


class Reference(NamedTuple):
    """What gaps and regrets are measured against, in a form that JSON holds exactly."""

    domain: str
    optimum: float
    norm: float
    solver: str
    accuracy: float | None
    attained: bool
    x: list[float]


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
    gap_label = "F(x̄) − F(x*)"
    scale = 1.0
    strong_convexity = 0.0
    gradient_bound = np.inf

    def __init__(self, table: ProblemData) -> None:
        self.table = table
        self.rows, self.width = table.features.shape
        self.references: dict[str, Reference] = {}

    @abc.abstractmethod
    def objective(self, x: np.ndarray) -> float:
        """F in float64."""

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
    settings = ", ".join(
        f"{key}={np.asarray(value).tolist()}" for key, value in vars(domain).items() if value is not None
    )
    return f"{type(domain).__name__}({settings})" if settings else type(domain).__name__


class _Penalised(Settings):
    loss: losses.Loss
    l2: Scalar

    def __call__(self, x: Array, example: PyTree) -> Array:
        return self.loss(x, example) + self.l2 * nx.dot(x, x) / 2


class LinearProblem(ExperimentProblem):
    """The mean loss of a linear model without an intercept, plus an L2 penalty."""

    def __init__(self, config: ProblemConfig) -> None:
        loss = build(losses.Loss, config.loss, {}, "problem.loss")
        super().__init__(labelled_rows(config, classify=isinstance(loss, losses.Hinge | losses.Logistic)))
        features, labels = self.table[:2]
        self.risk = Risk(features, labels, loss, config.l2)
        self.loss, self.strong_convexity = _Penalised(loss, config.l2) if config.l2 else loss, config.l2
        self.x0 = np.zeros(self.width, np.float32)
        self.data = jnp.asarray(dense(features, np.float32)), jnp.asarray(labels.astype(np.float32))
        self.description = f"{type(loss).__name__} loss{f', L2 {config.l2:g},' * bool(config.l2)} on {self.table.name}"
        squares = features.multiply(features) if sparse.issparse(features) else features**2
        self.row_norm = float(np.sqrt(squares.sum(axis=1).max()))
        if not config.l2:
            self.gradient_bound = self.row_norm * float(max(np.max(np.abs(end)) for end in loss.slope_range(labels)))

    def objective(self, x: np.ndarray) -> float:
        return self.risk(x)

    def _solve(self, domain: Domain) -> Reference:
        reference = self._reference(domain, *minimise_risk(self.risk, domain))
        features, labels, loss, l2 = self.risk
        is_free = isinstance(domain, Unconstrained) and not l2
        if is_free and isinstance(loss, losses.Logistic) and np.all(labels * (features @ np.array(reference.x)) > 0):
            return reference._replace(optimum=0.0, accuracy=reference.optimum, attained=False)
        return reference

    def check_domain(self, domain: Domain) -> None:
        """Any domain will do."""

    @functools.cached_property
    def _curvature(self) -> float:
        """The largest eigenvalue of the rows' second moment."""
        features = self.table.features
        if min(features.shape) < 3:
            return np.linalg.norm(dense(features), 2) ** 2 / self.rows
        return sparse.linalg.svds(features, k=1, return_singular_vectors=False, rng=0)[0] ** 2 / self.rows

    def variables(self) -> Variables:
        return {
            "D": lambda: self.row_norm,
            "L": lambda: self._curvature,
            "R": lambda: self.reference(Unconstrained()).norm,
            "l2": lambda: self.risk.l2,
        }


def _log_loss(portfolio: Array, returns: Array) -> Array:
    # Returns keep the digits that relatives near 1 would lose in float32. On the simplex the loss is the same.
    return -jnp.log1p(nx.dot(portfolio, returns))


class PortfolioProblem(ExperimentProblem):
    """Minus the log-wealth of a portfolio that is rebalanced to the same weights in every period (Cover 1991)."""

    gap_label = "gap in log-wealth"

    def __init__(self, config: ProblemConfig) -> None:
        super().__init__(price_relatives(config))
        self.loss, self.scale = _log_loss, float(self.rows)
        self.x0 = np.full(self.width, 1 / self.width, np.float32)
        self.data = jnp.asarray((self.table.features - 1).astype(np.float32))
        self.description = f"Portfolio selection on {self.table.name}"

    def log_growth(self, portfolios: np.ndarray) -> np.ndarray:
        """Each period's, for one portfolio or one a period. Weights that add up to 1 + 1e-7 must not mint money."""
        return np.log(np.sum(self.table.features * portfolios, axis=-1) / portfolios.sum(axis=-1))

    def objective(self, x: np.ndarray) -> float:
        return -float(self.log_growth(x).sum())

    def _solve(self, domain: Domain) -> Reference:
        return self._reference(domain, *best_constant_portfolio(self.table.features))

    def check_domain(self, domain: Domain) -> None:
        if not isinstance(domain, Simplex):
            raise ValueError('a portfolio needs a learner on the simplex: domain = "Simplex", or Constrained around it')

    def variables(self) -> Variables:
        relatives = self.table.features
        return {"D": lambda: np.max(np.linalg.norm(relatives - 1, axis=1) / relatives.min(axis=1))}


def load_problem(config: ProblemConfig) -> ExperimentProblem:
    return PortfolioProblem(config) if config.kind == "portfolio" else LinearProblem(config)
