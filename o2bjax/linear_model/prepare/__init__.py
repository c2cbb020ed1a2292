"""States a linear model's objective, and puts its rows and columns into a form that suits the fit."""

from o2bjax.linear_model.prepare._arrange import as_csr, dense_if_cheap, renumbered
from o2bjax.linear_model.prepare._arrays import cpu, on_cpu, padded, put_row, round_up
from o2bjax.linear_model.prepare._own_loss import OwnLoss
from o2bjax.linear_model.prepare._preconditioning import MAX_WHITENED_COLUMNS, Preconditioner
from o2bjax.linear_model.prepare._problem import Problem
from o2bjax.linear_model.prepare._rows import Matrix, Products, by_chunks, gram_cost, gram_matrix, row_chunks
from o2bjax.linear_model.prepare._training_set import TrainingSet

__all__ = [
    "MAX_WHITENED_COLUMNS",
    "Matrix",
    "OwnLoss",
    "Preconditioner",
    "Problem",
    "Products",
    "TrainingSet",
    "as_csr",
    "by_chunks",
    "cpu",
    "dense_if_cheap",
    "gram_cost",
    "gram_matrix",
    "on_cpu",
    "padded",
    "put_row",
    "renumbered",
    "round_up",
    "row_chunks",
]
