"""Stochastic optimisation by online-to-batch conversion."""

from o2bjax import certificates, constraints, domains, learners, losses, oracles, penalties, weights
from o2bjax._settings import static
from o2bjax.comparison import Comparison, compare
from o2bjax.conversions import (
    Method,
    accelerated,
    anytime,
    classic,
    last_iterate,
    linear_decay,
    non_convex,
    schedule_free,
)
from o2bjax.driver import CheckpointError, drive
from o2bjax.engine import (
    BatchLoss,
    MinimaxResult,
    PlayResult,
    Result,
    SweepResult,
    minimax,
    minimize,
    play,
    refresh_statistics,
    shard_rows,
    sweep,
)
from o2bjax.optax_adapter import (
    as_optax,
    averaged_params,
    from_optax,
    schedule_free_adamw,
    schedule_free_muon,
    schedule_free_prodigy,
)
from o2bjax.solver import Proof, Solution, Uncertainty, certify, solve, uncertainty

__version__ = "0.4.0.dev0"

__all__ = [
    "BatchLoss",
    "CheckpointError",
    "Comparison",
    "Method",
    "MinimaxResult",
    "PlayResult",
    "Proof",
    "Result",
    "Solution",
    "SweepResult",
    "Uncertainty",
    "accelerated",
    "anytime",
    "as_optax",
    "averaged_params",
    "certificates",
    "certify",
    "classic",
    "compare",
    "constraints",
    "domains",
    "drive",
    "from_optax",
    "last_iterate",
    "learners",
    "linear_decay",
    "losses",
    "minimax",
    "minimize",
    "non_convex",
    "oracles",
    "penalties",
    "play",
    "refresh_statistics",
    "schedule_free",
    "schedule_free_adamw",
    "schedule_free_muon",
    "schedule_free_prodigy",
    "shard_rows",
    "solve",
    "static",
    "sweep",
    "uncertainty",
    "weights",
]
