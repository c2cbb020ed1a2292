"""Measured guarantees: pass one of these to `minimize` as `certificate=`."""

from o2bjax.certificates._gap import Certificate, FromRegret, HighProbability, LowerModel
from o2bjax.certificates._regret import Regret

__all__ = ["Certificate", "FromRegret", "HighProbability", "LowerModel", "Regret"]
