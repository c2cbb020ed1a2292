"""One learner for each distinct piece of code."""

from o2bjax import learners as L
from o2bjax.domains import Ball, Box, Simplex


def inverse_root(count):
    return (count + 1.0) ** -0.5


BALL, BOX = Ball(2.0), Box(-1.0, 2.0)

CATALOGUE = {
    "OGD": L.OGD(inverse_root, BOX),
    "StronglyConvexOGD": L.StronglyConvexOGD(0.7),
    "AdaGradNorm": L.AdaGradNorm(domain=BALL),
    "AdaGrad": L.AdaGrad(domain=BOX),
    "FullMatrixAdaGrad": L.FullMatrixAdaGrad(),
    "FullMatrixAdaGrad sketched": L.FullMatrixAdaGrad(0.5, rank=1),
    "FTRL": L.FTRL(),
    "FTRLProximal": L.FTRLProximal(0.7, l1=0.1, l2=0.2, smoothing=0.5),
    "FTRLProximal once": L.FTRLProximal(0.7, l1=0.1, l2=0.2, smoothing=0.0, penalize_once=True),
    "ScaleFreeFTRL": L.ScaleFreeFTRL(),
    "DiscountedFTRL": L.DiscountedFTRL(domain=BOX, per_coordinate=True, discount=0.95),
    "ExponentiatedGradient": L.ExponentiatedGradient(inverse_root),
    "AdaHedge": L.AdaHedge(),
    "OnlineNewtonStep": L.OnlineNewtonStep(domain=BOX),
    "OptimisticOGD": L.OptimisticOGD(domain=BALL),
    "OptimisticFTRL": L.OptimisticFTRL(0.3),
    "KT": L.KT(),
    "COCOB": L.COCOB(),
    "COCOBBackprop": L.COCOBBackprop(),
    "ONSBetting": L.ONSBetting(),
    "FreeGrad": L.FreeGrad(),
    "ScInOL2": L.ScInOL2(),
    "DoG": L.DoG(),
    "DoWG": L.DoWG(BOX),
    "Prodigy": L.Prodigy(initial_step_size=1e-3),
    "Polyak": L.Polyak(max_step=0.5, domain=BALL),
    "PortfolioNewtonStep": L.PortfolioNewtonStep(),
    "MirrorDescent": L.MirrorDescent(0.3, L.PNorm(1.4)),
    "MetaGrad": L.MetaGrad(BALL, experts=4),
    "Ader": L.Ader(BOX, experts=6),
    "PerBlock": L.PerBlock({"bias": L.KT(), "weights": L.OptimisticOGD(domain=BALL)}),
    "Sum": L.Sum(L.KT(per_coordinate=True), L.FreeGrad(per_coordinate=True)),
    "MagnitudeDirection": L.MagnitudeDirection(),
    "Constrained": L.Constrained(L.AdaGrad(domain=Box(0.0, 1.0)), Simplex()),
    "Clipped": L.Clipped(L.Constrained(L.FreeGrad(), BOX), 0.01),
    "Clipped growing ball": L.Clipped(L.FreeGrad(), 0.01, growing_ball=True),
}

# One of each class. The projection of the Newton step is slow, and is tested on its own.
QUICK = {name: learner for name, learner in CATALOGUE.items() if " " not in name}
QUICK["OnlineNewtonStep"] = L.OnlineNewtonStep(1.0)
del QUICK["PortfolioNewtonStep"]
QUICK["PerBlock"] = L.PerBlock(L.AdaGradNorm(domain=BALL))
