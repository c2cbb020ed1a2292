"""Online learners: immutable settings with pure `init`, `iterate` and `update` methods."""

from o2bjax._tally import Largest
from o2bjax.learners._adagrad import AdaGrad, AdaGradNorm
from o2bjax.learners._backprop import COCOBBackprop
from o2bjax.learners._base import Learner
from o2bjax.learners._base import StepSize as StepSize
from o2bjax.learners._base import checked_init as checked_init
from o2bjax.learners._base import checked_update as checked_update
from o2bjax.learners._base import has_value_parameter as has_value_parameter
from o2bjax.learners._base import step_size_at as step_size_at
from o2bjax.learners._betting import COCOB, KT, FreeGrad, ONSBetting, ScInOL2
from o2bjax.learners._combinators import Clipped, Constrained, MagnitudeDirection, Sum
from o2bjax.learners._dog import DoG, DoWG
from o2bjax.learners._ensembles import Ader, MetaGrad
from o2bjax.learners._ftrl import FTRL, DiscountedFTRL, ScaleFreeFTRL
from o2bjax.learners._full_matrix import FullMatrixAdaGrad
from o2bjax.learners._mirror import MirrorDescent, MirrorMap, PNorm
from o2bjax.learners._newton import OnlineNewtonStep, PortfolioNewtonStep
from o2bjax.learners._ogd import OGD, StronglyConvexOGD
from o2bjax.learners._optimistic import OptimisticFTRL, OptimisticOGD
from o2bjax.learners._per_block import PerBlock
from o2bjax.learners._polyak import Polyak
from o2bjax.learners._prodigy import Prodigy
from o2bjax.learners._prodigy import ProdigyState as ProdigyState
from o2bjax.learners._proximal import FTRLProximal
from o2bjax.learners._simplex import AdaHedge, ExponentiatedGradient

__all__ = [
    "COCOB",
    "FTRL",
    "KT",
    "OGD",
    "AdaGrad",
    "AdaGradNorm",
    "AdaHedge",
    "Ader",
    "COCOBBackprop",
    "Clipped",
    "Constrained",
    "DiscountedFTRL",
    "DoG",
    "DoWG",
    "ExponentiatedGradient",
    "FTRLProximal",
    "FreeGrad",
    "FullMatrixAdaGrad",
    "Largest",
    "Learner",
    "MagnitudeDirection",
    "MetaGrad",
    "MirrorDescent",
    "MirrorMap",
    "ONSBetting",
    "OnlineNewtonStep",
    "OptimisticFTRL",
    "OptimisticOGD",
    "PNorm",
    "PerBlock",
    "Polyak",
    "PortfolioNewtonStep",
    "Prodigy",
    "ScInOL2",
    "ScaleFreeFTRL",
    "StronglyConvexOGD",
    "Sum",
]
