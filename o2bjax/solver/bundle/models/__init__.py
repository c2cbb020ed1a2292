"""The models of the objective from which the bundle method takes its steps and its proofs."""

from o2bjax.solver.bundle.models._base import LEAST_DAMPING, BundleModel
from o2bjax.solver.bundle.models._dense import DenseModel
from o2bjax.solver.bundle.models._limited_memory import LimitedMemoryModel
from o2bjax.solver.bundle.models._scales import singular_directions
from o2bjax.solver.bundle.models._wide import WideModel

__all__ = ["LEAST_DAMPING", "BundleModel", "DenseModel", "LimitedMemoryModel", "WideModel", "singular_directions"]
