"""A user's problem as the solver sees it: flat float64 vectors on the host, and passes over a table."""

from o2bjax.solver.problem._metric import Metric, diagonal_metric, each_loss, full_metric
from o2bjax.solver.problem._passes import Cuts, Passes
from o2bjax.solver.problem._space import FlatLoss, Space, Vector
from o2bjax.solver.problem._table import RowTable

__all__ = [
    "Cuts",
    "FlatLoss",
    "Metric",
    "Passes",
    "RowTable",
    "Space",
    "Vector",
    "diagonal_metric",
    "each_loss",
    "full_metric",
]
