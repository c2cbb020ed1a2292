"""Sampling, the one scan, and the functions that run it."""

from o2bjax.engine._checkpoint import CheckpointError
from o2bjax.engine._drive import drive
from o2bjax.engine._minimize import minimize
from o2bjax.engine._play import PlayResult, play
from o2bjax.engine._result import Result
from o2bjax.engine._sources import shard_rows
from o2bjax.engine._sweep import SweepResult, sweep

__all__ = ["CheckpointError", "PlayResult", "Result", "SweepResult", "drive", "minimize", "play", "shard_rows", "sweep"]
