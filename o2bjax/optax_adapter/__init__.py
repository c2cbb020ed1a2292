"""Optax, in both directions."""

from o2bjax.optax_adapter._learner import OptaxLearner as OptaxLearner
from o2bjax.optax_adapter._learner import from_optax
from o2bjax.optax_adapter._methods import MethodLike as MethodLike
from o2bjax.optax_adapter._methods import as_method as as_method
from o2bjax.optax_adapter._optimisers import schedule_free_adamw, schedule_free_muon, schedule_free_prodigy
from o2bjax.optax_adapter._transformation import as_optax, averaged_params

__all__ = [
    "as_optax",
    "averaged_params",
    "from_optax",
    "schedule_free_adamw",
    "schedule_free_muon",
    "schedule_free_prodigy",
]
