"""Conversions, which turn an online learner into a stochastic optimiser."""

from o2bjax.conversions._base import Method
from o2bjax.conversions._interpolated import anytime, classic, schedule_free

__all__ = ["Method", "anytime", "classic", "schedule_free"]
