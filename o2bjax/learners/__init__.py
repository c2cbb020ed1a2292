"""Online learners: immutable settings with pure `init`, `iterate` and `update` methods."""

from o2bjax._tally import Largest
from o2bjax.learners._adagrad import AdaGrad, AdaGradNorm
from o2bjax.learners._base import Learner
from o2bjax.learners._ogd import OGD, StronglyConvexOGD
from o2bjax.learners._optimistic import OptimisticFTRL, OptimisticOGD

__all__ = ["OGD", "AdaGrad", "AdaGradNorm", "Largest", "Learner", "OptimisticFTRL", "OptimisticOGD", "StronglyConvexOGD"]
