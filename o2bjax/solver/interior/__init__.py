"""The interior-point method, with the terms that it can minimise. It runs on NumPy arrays and on traced ones."""

from o2bjax.solver.interior._cones import Cones
from o2bjax.solver.interior._excesses import Excesses
from o2bjax.solver.interior._kinks import Kinks
from o2bjax.solver.interior._maxima import Maxima
from o2bjax.solver.interior._mehrotra import Pairs, complementarity, mehrotra_step
from o2bjax.solver.interior._semidefinite import Semidefinite

__all__ = ["Cones", "Excesses", "Kinks", "Maxima", "Pairs", "Semidefinite", "complementarity", "mehrotra_step"]
