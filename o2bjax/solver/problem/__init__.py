"""A user's problem as the methods see it: flat float64 vectors, and sums over blocks of rows."""

from o2bjax.solver.problem._functions import (
    ConvexFunction,
    MeanFunction,
    PointFunction,
    excess,
    functions_of,
    table_tangents,
)
from o2bjax.solver.problem._host_rows import HostRows
from o2bjax.solver.problem._noise import noise
from o2bjax.solver.problem._problem import UNRESOLVED, FlatLoss, Goal, Problem, in_batches, rounding_share
from o2bjax.solver.problem._space import Shapes, Space
from o2bjax.solver.problem._table import (
    Table,
    Tangents,
    block_tangents,
    is_on_cpu,
    is_streamed,
    row_bytes,
    where_not_finite,
)

__all__ = [
    "UNRESOLVED",
    "ConvexFunction",
    "FlatLoss",
    "Goal",
    "HostRows",
    "MeanFunction",
    "PointFunction",
    "Problem",
    "Shapes",
    "Space",
    "Table",
    "Tangents",
    "block_tangents",
    "excess",
    "functions_of",
    "in_batches",
    "is_on_cpu",
    "is_streamed",
    "noise",
    "rounding_share",
    "row_bytes",
    "table_tangents",
    "where_not_finite",
]
