"""Methods that make passes over all the rows. Each improves the model and the dual variables that bound it."""

from o2bjax.solver.linear.passes._factors import factoring_cost
from o2bjax.solver.linear.passes._feasibility import dual_feasible
from o2bjax.solver.linear.passes._newton import suits_newton
from o2bjax.solver.linear.passes._working_set import WorkingSet, is_small, suits_smoothing

__all__ = ["WorkingSet", "dual_feasible", "factoring_cost", "is_small", "suits_newton", "suits_smoothing"]
