"""Alternates stages and proofs for any convex loss."""

from o2bjax.solver._results import Proof, Solution
from o2bjax.solver._solve import certify, solve

__all__ = ["Proof", "Solution", "certify", "solve"]
