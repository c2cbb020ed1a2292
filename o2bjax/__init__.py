"""Stochastic optimisation by online-to-batch conversion."""

from o2bjax import certificates, domains, learners, losses, weights  # noqa: F401
from o2bjax.conversions import *  # noqa: F403
from o2bjax.engine import *  # noqa: F403
from o2bjax.optax_adapter import *  # noqa: F403

__version__ = "0.1.0"
