"""Methods for a loss of a linear score, whose conjugate gives a duality gap. They take dense or sparse rows.

They run on the host, so that a small fit compiles nothing, and a sparse one can choose its columns as it goes.
They choose by a loss's traits, such as `is_smooth`, and never by its type.
"""

from o2bjax.solver.linear._evidence import is_separated
from o2bjax.solver.linear._fit import Check, Fit, fit
from o2bjax.solver.linear._search import search

__all__ = ["Check", "Fit", "fit", "is_separated", "search"]
