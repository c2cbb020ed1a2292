"""Portfolio selection as an experiment."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from o2bjax import _numerics as nx
from o2bjax.domains import Domain, Simplex
from o2bjax.experiments.config import ProblemConfig, Variables
from o2bjax.experiments.problems._base import ExperimentProblem, Reference, solve_closely
from o2bjax.experiments.problems._data import price_relatives


def _log_loss(portfolio: Array, returns: Array) -> Array:
    # Returns (relatives minus 1) are more accurate in float32 than relatives. On the simplex the loss is the same.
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
        """Each period's log growth, for one portfolio or one a period. Weights are renormalised to undo rounding."""
        return np.log(np.sum(self.table.features * portfolios, axis=-1) / portfolios.sum(axis=-1))

    def objective(self, x: np.ndarray) -> float:
        return -float(self.log_growth(x).sum())

    def _solve(self, domain: Domain) -> Reference:
        best = solve_closely(_log_loss, self.x0, self.table.features - 1, domain)
        return self._reference(domain, best.x, best.value - best.gap)

    def check_domain(self, domain: Domain) -> None:
        if not isinstance(domain, Simplex):
            raise ValueError('a portfolio needs a learner on the simplex: domain = "Simplex", or Constrained around it')

    def variables(self) -> Variables:
        relatives = self.table.features
        return {"D": lambda: np.max(np.linalg.norm(relatives - 1, axis=1) / relatives.min(axis=1))}
