"""Runs, speeds up and spreads loops. Nothing here knows of learners."""

from o2bjax.engine.loop._across_runs import gains_from_lanes
from o2bjax.engine.loop._groups import MEMORY_BUDGET
from o2bjax.engine.loop._host import gather, spans_processes, unwrap_keys, usable_devices, wrap_keys
from o2bjax.engine.loop._scan import Loop, checked_loop, scan, under_transformation
from o2bjax.engine.loop._spread import cpu_workers, runs_side_by_side, spread
from o2bjax.engine.loop._strides import kept_if
from o2bjax.engine.loop._teams import Teams, form_teams

__all__ = [
    "MEMORY_BUDGET",
    "Loop",
    "Teams",
    "checked_loop",
    "cpu_workers",
    "form_teams",
    "gains_from_lanes",
    "gather",
    "kept_if",
    "runs_side_by_side",
    "scan",
    "spans_processes",
    "spread",
    "under_transformation",
    "unwrap_keys",
    "usable_devices",
    "wrap_keys",
]
