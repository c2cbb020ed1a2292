"""Runs a plan a chunk at a time, and in between does what needs a clock, a file, an iterator or a thread."""

from o2bjax.driver._checkpoint import CheckpointError, UpgradeWarning
from o2bjax.driver._drive import drive
from o2bjax.driver._fingerprint import digest as digest

__all__ = ["CheckpointError", "UpgradeWarning", "drive"]
