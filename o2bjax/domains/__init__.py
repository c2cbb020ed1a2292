"""Closed convex sets of pytrees. Without an `axis`, norms and sums run over all the leaves of a point together."""

from o2bjax.domains._balls import Ball, L1Ball, NuclearBall
from o2bjax.domains._base import Domain
from o2bjax.domains._boxes import Box, Product, Unconstrained
from o2bjax.domains._cones import PositiveSemidefinite
from o2bjax.domains._simplices import CappedSimplex, Simplex
from o2bjax.domains._slices import Axis as Axis
from o2bjax.domains._slices import require_axis as require_axis

__all__ = [
    "Ball",
    "Box",
    "CappedSimplex",
    "Domain",
    "L1Ball",
    "NuclearBall",
    "PositiveSemidefinite",
    "Product",
    "Simplex",
    "Unconstrained",
]
