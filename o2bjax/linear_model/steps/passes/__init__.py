"""Finishes a fit by passes over all the rows. Each improves the model and the slopes that prove it."""

from o2bjax.linear_model.steps.passes._cancelling import cancelling
from o2bjax.linear_model.steps.passes._factors import factoring_cost
from o2bjax.linear_model.steps.passes._smooth import is_smooth
from o2bjax.linear_model.steps.passes._working_set import Finisher

__all__ = ["Finisher", "cancelling", "factoring_cost", "is_smooth"]
