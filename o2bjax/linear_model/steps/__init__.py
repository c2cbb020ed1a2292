"""Moves the model by stochastic steps, in the stages of a fit and along a stream. The full passes are in `passes`."""

from o2bjax.linear_model.steps._code import steps_code
from o2bjax.linear_model.steps._dual_ascent import DualAscent
from o2bjax.linear_model.steps._sparse_updates import Table, require_sparse_updates
from o2bjax.linear_model.steps._stages import BY_STEP, MOST_EPOCHS, EpochRunner
from o2bjax.linear_model.steps._streaming import Chunk, Row, StreamColumns, learn_rows, read_out

__all__ = [
    "BY_STEP",
    "MOST_EPOCHS",
    "Chunk",
    "DualAscent",
    "EpochRunner",
    "Row",
    "StreamColumns",
    "Table",
    "learn_rows",
    "read_out",
    "require_sparse_updates",
    "steps_code",
]
