"""The calls that every release has stored since 0.1.0. They must never change."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import o2bjax as o2b
from o2bjax import certificates as C
from o2bjax import learners as L
from o2bjax import weights as W
from o2bjax.domains import Ball, Box, L1Ball, Product, Simplex

SAVED_STEP, LAST_STEP = 9, 20
X = (((np.arange(7)[:, None] * [3, 5, 7] + [1, 2, 3]) % 11 - 5) / 8).astype(np.float32)
Y = np.float32([1, -1, 1, 1, -1, 1, -1])
X0, COMPARATOR = np.float32([0.5, 0.25, 0.25]), np.float32([0.25, 0.25, 0.5])
BALL, BOX = Ball(2.0), Box(-1.0, 2.0)
DESCENT = L.OGD(0.1, BALL)
SCHEDULE = optax.linear_schedule(0.3, 0.1, 20)

LEARNERS = {
    "AdaGrad": L.AdaGrad(domain=BOX),
    "AdaGradNorm": L.AdaGradNorm(domain=Ball(2.0, center=0.5)),
    "AdaHedge": L.AdaHedge(),
    "COCOB": L.COCOB(),
    "COCOBBackprop": L.COCOBBackprop(),
    "Clipped": L.Clipped(L.FreeGrad(), 0.1),
    "Clipped growing_ball": L.Clipped(L.FreeGrad(), 0.1, growing_ball=True),
    "Constrained": L.Constrained(L.KT(), L1Ball(2.0)),
    "DiscountedFTRL": L.DiscountedFTRL(domain=BOX, per_coordinate=True),
    "DoG": L.DoG(initial_distance=0.01),
    "DoWG": L.DoWG(BOX, 0.01),
    "ExponentiatedGradient": L.ExponentiatedGradient(0.3),
    "FTRL": L.FTRL(),
    "FTRL schedule": L.FTRL(SCHEDULE, Simplex()),
    "FTRLProximal": L.FTRLProximal(0.7, l1=0.1, l2=0.2),
    "FreeGrad": L.FreeGrad(per_coordinate=True),
    "KT": L.KT(),
    "KT per_coordinate": L.KT(per_coordinate=True),
    "MagnitudeDirection": L.MagnitudeDirection(),
    "OGD": L.OGD(0.1, Product(Box(0.0, np.inf))),
    "OGD schedule": L.OGD(SCHEDULE, BALL),
    "ONSBetting": L.ONSBetting(),
    "OnlineNewtonStep": L.OnlineNewtonStep(1.0),
    "OptimisticFTRL": L.OptimisticFTRL(0.3),
    "OptimisticOGD": L.OptimisticOGD(domain=BALL),
    "ScInOL2": L.ScInOL2(),
    "ScaleFreeFTRL": L.ScaleFreeFTRL(),
    "StronglyConvexOGD": L.StronglyConvexOGD(0.7),
    "Sum": L.Sum(L.KT(), L.FTRL(0.1)),
    "from_optax": o2b.from_optax(optax.adam(0.1)),
}
CONVERSIONS = {
    "anytime": o2b.anytime(DESCENT, W.Polynomial(1)),
    "schedule_free": o2b.schedule_free(DESCENT, W.PolynomialDecay(2), average_only=True),
    "classic Suffix": o2b.classic(DESCENT, W.Suffix(LAST_STEP, 0.75), average_only=True),
    "classic FromFunction": o2b.classic(DESCENT, jnp.sqrt),
    "linear_decay": o2b.linear_decay(DESCENT, LAST_STEP),
    "accelerated": o2b.accelerated(L.OptimisticOGD(0.05)),
    "non_convex block": o2b.non_convex(L.OGD(0.1, Ball(0.1)), block=4, output="random"),
    "non_convex discount": o2b.non_convex(L.OGD(0.1), discount=0.9, penalty=0.1),
}
CERTIFICATES = {
    "FromRegret": {"certificate": C.FromRegret(), "sampling": "iid"},
    "HighProbability": {"certificate": C.HighProbability(2.0, 0.1), "sampling": "iid"},
    "LowerModel": {"certificate": {"model": C.LowerModel(domain=BALL)}, "sampling": "shuffle"},
}


def loss(w, example):
    features, label = example
    return jnp.logaddexp(0, -label * jnp.sum(features * w))


def first_entry(w):
    return w[0]


def arguments(method, **options):
    common = {"loss": loss, "x0": X0, "data": (X, Y), "key": jax.random.key(3), "regret": COMPARATOR}
    return common | {"method": method} | options


RECORDED = {"record": first_entry, "record_at": [4, SAVED_STEP]}
RUNS = {name: arguments(o2b.classic(learner)) for name, learner in LEARNERS.items()}
RUNS |= {name: arguments(method) for name, method in CONVERSIONS.items()}
RUNS |= {name: arguments(o2b.classic(DESCENT), **RECORDED, **options) for name, options in CERTIFICATES.items()}

# These settings take the steps of 0.1.0, which had neither.
PRODIGY_AS_RELEASED = {} if o2b.__version__ == "0.1.0" else {"scale": 1.0, "growth": np.inf}
OPTIMISERS = {
    "schedule_free_adamw": o2b.schedule_free_adamw(0.1, warmup_steps=3, weight_decay=0.1),
    "schedule_free_prodigy": o2b.schedule_free_prodigy(**PRODIGY_AS_RELEASED),
    **{name: o2b.as_optax(run["method"]) for name, run in RUNS.items() if name not in CERTIFICATES},
}
RUNS["sweep"] = RUNS["FromRegret"] | {"key": None, "seeds": 2}

CONFIG = 'steps = 40\nseeds = 2\nhorizons = 2\nfirst_horizon = 10\n[[methods]]\ncertificate = "FromRegret"\n'
CONFIG += 'learner = { name = "AdaGradNorm", domain = { name = "Ball", radius = 3 } }\n'
