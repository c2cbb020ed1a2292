"""Convex penalties, which `minimize`, `sweep`, `drive`, `solve` and `certify` take as `penalty=`.

A strength is a number, or a pytree of numbers and arrays that matches the point. To penalise only some leaves, give
the others a strength of 0, or pass a pytree of penalties with None for them, as in `{"w": L1(0.1), "bias": None}`.
"""

from o2bjax.penalties._leaf import LeafPenalty as LeafPenalty
from o2bjax.penalties._penalty import L1, L2, Convex, ElasticNet, GroupL1, Penalty
from o2bjax.penalties._penalty import Minorant as Minorant
from o2bjax.penalties._penalty import as_penalty as as_penalty
from o2bjax.penalties._penalty import split_convex as split_convex
from o2bjax.penalties._zeros import ZeroEvidence as ZeroEvidence

__all__ = ["L1", "L2", "Convex", "ElasticNet", "GroupL1", "Penalty"]
