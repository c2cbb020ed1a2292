"""Minimises any convex loss, and proves how far a point is above its minimum."""

from o2bjax.solver._results import Proof, Solution
from o2bjax.solver._solve import certify, solve
from o2bjax.solver._uncertainty import Uncertainty, uncertainty

__all__ = ["Proof", "Solution", "Uncertainty", "certify", "solve", "uncertainty"]
