"""x_2, x_3 and x_4 for the gradients −1, −0.5 and 1, from an independent float64 implementation."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from o2bjax import learners as L
from o2bjax.domains import Ball, Box

BALL = Ball(1.0)
PROXIMAL = L.FTRLProximal(step_size=0.7, smoothing=0.5, l1=0.1, l2=0.2)
KT_ITERATES = [0.5, 0.625, 0.078125]
CLIPPED_ITERATES = [0.0035515, 0.00010576, -2.3183e-5]

ROWS = {
    "OGD": (L.OGD(0.05), [0.05, 0.075, 0.025]),
    "OGD schedule": (L.OGD(lambda n: (2 / (n + 1)) ** 0.5, BALL), [1, 1, 0.18350]),
    "strongly convex": (L.StronglyConvexOGD(0.7, BALL), [1, 1, 0.52381]),
    "strongly convex, weighted": (L.StronglyConvexOGD(0.7, BALL), [1, 1, 0.28571]),
    "AdaGradNorm": (L.AdaGradNorm(domain=BALL), [1, 1, 0.057191]),
    "AdaGrad": (L.AdaGrad(domain=Box()), [1, 1, 0.057191]),
    "FTRL schedule": (L.FTRL(lambda n: (n + 1) ** -0.5), [0.70711, 0.86603, 0.25]),
    "FTRL": (L.FTRL(), [0.70711, 1, 0.27735]),
    "FTRLProximal once": (PROXIMAL.replace(penalize_once=True), [0.38415, 0.58323, 0.25613]),
    "FTRLProximal": (PROXIMAL, [0.31461, 0.43038, 0.10606]),
    "ScaleFreeFTRL": (L.ScaleFreeFTRL(), [1, 1.3416, 0.33333]),
    "ScaleFreeFTRL ball": (L.ScaleFreeFTRL(domain=BALL), [1, 1, 0.33333]),
    "EG, simplex": (L.ExponentiatedGradient(lambda n: (math.log(2) / (n + 1)) ** 0.5), [0.64307, 0.67283, 0.55185]),
    "AdaHedge, simplex": (L.AdaHedge(), [0.8, 0.87913, 0.63615]),
    "OnlineNewtonStep": (L.OnlineNewtonStep(domain=BALL), [0.8, 1, 0.36]),
    "OptimisticOGD": (L.OptimisticOGD(0.3, BALL), [0.6, 0.6, -0.15]),
    "OptimisticFTRL": (L.OptimisticFTRL(0.3, BALL), [0.6, 0.6, -0.15]),
    "OptimisticOGD adaptive": (L.OptimisticOGD(domain=BALL, initial_error=0.01), [1, 1, -1]),
    "OptimisticFTRL adaptive": (L.OptimisticFTRL(domain=BALL, initial_error=0.01), [1, 1, -0.53451]),
    "KT": (L.KT(), KT_ITERATES),
    "KT per coordinate": (L.KT(per_coordinate=True), KT_ITERATES),
    "COCOB": (L.COCOB(), [0.32151, 0.46909, 0.076537]),
    "ONSBetting": (L.ONSBetting(), [0.5, 0.625, -0.13774]),
    "MagnitudeDirection": (L.MagnitudeDirection(), [0, 0.5, -0.0098728]),
    "FreeGrad": (L.FreeGrad(), [0.23204, 0.28797, 0.071369]),
    "FreeGrad per coordinate": (L.FreeGrad(per_coordinate=True), [0.23204, 0.28797, 0.071369]),
    "ScInOL2": (L.ScInOL2(), [0.25, 0.375, 0.057692]),
    "DoG": (L.DoG(initial_distance=0.01), [0.01, 0.014472, 0.004824]),
    "DoWG": (L.DoWG(initial_distance=0.01), [0.01, 0.014472, 0.0030195]),
    "DiscountedFTRL": (L.DiscountedFTRL(domain=BALL, discount=0.95), [1, 1, 0.26429]),
    "Sum": (L.Sum(L.KT(), L.KT(per_coordinate=True)), [1, 1.25, 0.15625]),
    "Constrained": (L.Constrained(L.KT(), BALL), KT_ITERATES),
    "Clipped ball": (L.Clipped(L.Constrained(L.FreeGrad(), BALL), 0.01), CLIPPED_ITERATES),
    "Clipped growing ball": (L.Clipped(L.FreeGrad(), 0.01, growing_ball=True), CLIPPED_ITERATES),
}


@pytest.mark.parametrize("name", ROWS)
def test_reference_iterates(name):
    learner, expected = ROWS[name]
    axis = np.float32([1, 0] if "simplex" in name else [1])
    state, played = learner.init(0 * axis), []
    for t, g in enumerate([-1, -0.5, 1], start=1):
        grad = jnp.asarray(g * axis)
        state = learner.hint(learner.update(state, grad, float(t) if "weighted" in name else 1.0), grad)
        played.append(jax.device_get(learner.iterate(state))[0])
    np.testing.assert_allclose(played, expected, rtol=1e-4)
