"""Proves how far a linear model is above the optimum."""

from o2bjax.linear_model.certificate._duality import dual_value, least_value
from o2bjax.linear_model.certificate._standing import Standing

__all__ = ["Standing", "dual_value", "least_value"]
