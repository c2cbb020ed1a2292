"""States a linear model's objective, puts its rows and columns into a form that suits the methods, and bounds it."""

from o2bjax.solver.linear.problem._arrange import as_csr, dense_if_cheap, renumbered
from o2bjax.solver.linear.problem._arrays import cpu, on_cpu, padded
from o2bjax.solver.linear.problem._bracket import Bracket
from o2bjax.solver.linear.problem._duality import dual_value
from o2bjax.solver.linear.problem._own_loss import OwnLoss, certifiable
from o2bjax.solver.linear.problem._problem import LinearProblem
from o2bjax.solver.linear.problem._rows import (
    MOST_FACTORED_COLUMNS,
    Matrix,
    Products,
    by_chunks,
    gram_cost,
    gram_matrix,
    row_chunks,
)
from o2bjax.solver.linear.problem._training_set import TrainingSet

__all__ = [
    "MOST_FACTORED_COLUMNS",
    "Bracket",
    "LinearProblem",
    "Matrix",
    "OwnLoss",
    "Products",
    "TrainingSet",
    "as_csr",
    "by_chunks",
    "certifiable",
    "cpu",
    "dense_if_cheap",
    "dual_value",
    "gram_cost",
    "gram_matrix",
    "on_cpu",
    "padded",
    "renumbered",
    "row_chunks",
]
