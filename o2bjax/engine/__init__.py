"""The pure, traceable calls: `minimize`, `sweep` and `play`, and the plan that they share with the driver."""

from o2bjax.engine._batch_loss import BatchLoss, refresh_statistics
from o2bjax.engine._calls import learner_calls, like_point, method_calls, program_calls, use_domain, use_penalty
from o2bjax.engine._grid import flatten_grid, varied_settings
from o2bjax.engine._minimax import MinimaxResult, minimax
from o2bjax.engine._minimize import minimize, plan_run
from o2bjax.engine._objective import LossFunction, SampledObjective, example_loss, require_loss
from o2bjax.engine._options import DEFAULT_RECORDS, UNTIL_THE_DATA_ENDS, Options, RecordAt
from o2bjax.engine._plan import Plan, is_start_function, require_method
from o2bjax.engine._play import PlayResult, play
from o2bjax.engine._program import Program, Stops
from o2bjax.engine._result import History, Progress, Result
from o2bjax.engine._sweep import Band, SweepResult, plan_sweep, seed_numbers, sweep
from o2bjax.engine.data import shard_rows

__all__ = [
    "DEFAULT_RECORDS",
    "UNTIL_THE_DATA_ENDS",
    "Band",
    "BatchLoss",
    "History",
    "LossFunction",
    "MinimaxResult",
    "Options",
    "Plan",
    "PlayResult",
    "Program",
    "Progress",
    "RecordAt",
    "Result",
    "SampledObjective",
    "Stops",
    "SweepResult",
    "example_loss",
    "flatten_grid",
    "is_start_function",
    "learner_calls",
    "like_point",
    "method_calls",
    "minimax",
    "minimize",
    "plan_run",
    "plan_sweep",
    "play",
    "program_calls",
    "refresh_statistics",
    "require_loss",
    "require_method",
    "seed_numbers",
    "shard_rows",
    "sweep",
    "use_domain",
    "use_penalty",
    "varied_settings",
]
