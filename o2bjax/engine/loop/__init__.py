"""Runs, speeds up and spreads loops. Nothing here knows of learners."""

from o2bjax.engine.loop._backend import equations
from o2bjax.engine.loop._host import gather, spans_processes, unwrap_keys, wrap_keys
from o2bjax.engine.loop._scan import scan, under_transformation
from o2bjax.engine.loop._spread import spread

__all__ = [
    "equations",
    "gather",
    "scan",
    "spans_processes",
    "spread",
    "under_transformation",
    "unwrap_keys",
    "wrap_keys",
]
