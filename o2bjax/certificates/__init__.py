"""Measured guarantees, which `minimize` takes as `certificate=`, and what is needed to write another."""

from o2bjax._tally import Largest
from o2bjax.certificates._certificate import Certificate, Fault
from o2bjax.certificates._duality_gap import DualityGap as DualityGap
from o2bjax.certificates._duality_gap import descending as descending
from o2bjax.certificates._gap import FromRegret, HighProbability, LowerModel
from o2bjax.certificates._monitor import Monitor, Objective, Round, Snapshot, Tangent
from o2bjax.certificates._monitor import is_monitor as is_monitor
from o2bjax.certificates._random_scaling import PathSums as PathSums
from o2bjax.certificates._random_scaling import require_averaged_sgd as require_averaged_sgd
from o2bjax.certificates._regret import DynamicRegretTerms as DynamicRegretTerms
from o2bjax.certificates._regret import Regret
from o2bjax.certificates._regret import RegretMonitor as RegretMonitor
from o2bjax.certificates._regret import RegretTerms as RegretTerms
from o2bjax.certificates._vetting import certificates_in as certificates_in
from o2bjax.certificates._vetting import first_landmark as first_landmark
from o2bjax.certificates._vetting import is_certificate as is_certificate
from o2bjax.certificates._vetting import is_refuted as is_refuted
from o2bjax.certificates._vetting import refuse_hidden_penalty as refuse_hidden_penalty
from o2bjax.certificates._vetting import vetted as vetted
from o2bjax.certificates._vetting import void_if_refuted as void_if_refuted

__all__ = [
    "Certificate",
    "Fault",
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
