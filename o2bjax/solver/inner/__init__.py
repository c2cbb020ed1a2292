"""The small problems that are solved between passes: where to probe next, and which mixture of cuts proves most."""

from o2bjax.solver.inner._dense import DenseModel
from o2bjax.solver.inner._model import CutModel, Mixture, Planes
from o2bjax.solver.inner._wide import WideModel, open_coordinates

__all__ = ["CutModel", "DenseModel", "Mixture", "Planes", "WideModel", "open_coordinates"]
