"""Measured guarantees, which `minimize` takes as `certificate=`, and what is needed to write another."""

from o2bjax._tally import Largest
from o2bjax.certificates._gap import Certificate, FromRegret, HighProbability, LowerModel
from o2bjax.certificates._monitor import Monitor, Objective, Round, Snapshot, Tangent
from o2bjax.certificates._monitor import is_monitor as is_monitor
from o2bjax.certificates._regret import Regret
from o2bjax.certificates._regret import RegretMonitor as RegretMonitor
from o2bjax.certificates._regret import RegretTerms as RegretTerms

__all__ = [
    "Certificate",
    "FromRegret",
    "HighProbability",
    "Largest",
    "LowerModel",
    "Monitor",
    "Objective",
    "Regret",
    "Round",
    "Snapshot",
    "Tangent",
]
