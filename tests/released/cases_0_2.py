"""The calls that releases have stored since 0.2.0. They must never change."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import scipy.sparse
from released.cases_0_1 import BALL, BOX, DESCENT, RECORDED, X0, arguments, loss

import o2bjax as o2b
from o2bjax import certificates as C
from o2bjax import learners as L
from o2bjax.domains import Ball, CappedSimplex, L1Ball, NuclearBall, Simplex
from o2bjax.linear_model import O2BClassifier, O2BClassifierCV, O2BRegressor, O2BRegressorCV
from o2bjax.penalties import L1, L2, ElasticNet, GroupL1

LAYER = {"w": np.float32([[0.5, -0.25], [0.25, 0.125], [-0.125, 0.25]]), "b": np.float32([0.125, -0.25])}


def layer_loss(layer, example):
    features, label = example
    return jnp.logaddexp(0, -label * (features @ layer["w"] + layer["b"]) * jnp.float32([1, -0.5])).sum()


def noisy_batch_loss(w, batch, key, seen):
    losses = jax.vmap(loss, (None, 0))(w + 0.01 * jax.random.normal(key, w.shape), batch)
    return losses.mean(), seen + len(losses), {"largest": losses.max()}


def draw_example(key):
    features = jax.random.normal(key, X0.shape)
    return features, jnp.sign(features[0])


def on_a_layer(method, **options):
    return arguments(method, loss=layer_loss, x0=LAYER, regret=None) | options


def as_sweep(run, grid):
    return run | {"method": grid, "key": None, "seeds": 2}


METHODS = {
    "Ader": o2b.classic(L.Ader(BOX, experts=3)),
    "FullMatrixAdaGrad": o2b.classic(L.FullMatrixAdaGrad(0.3)),
    "FullMatrixAdaGrad rank": o2b.classic(L.FullMatrixAdaGrad(0.3, rank=1)),
    "MetaGrad": o2b.classic(L.MetaGrad(BALL, experts=3)),
    "MirrorDescent": o2b.classic(L.MirrorDescent(0.3, L.PNorm(1.4))),
    "Prodigy": o2b.classic(L.Prodigy(initial_step_size=1e-2)),
    "CappedSimplex": o2b.classic(L.OGD(0.1, CappedSimplex(0.5))),
    "from_optax arguments": o2b.classic(o2b.from_optax(optax.adam, BALL, learning_rate=0.1)),
    "hint": o2b.classic(L.OptimisticOGD(domain=BALL), hint=True),
    "last_iterate": o2b.last_iterate(DESCENT),
}
# The first three restore the defaults of this release, as the changelog says.
MUON = {"learning_rate": 0.02, "b1": 0.7, "weight_decay": 0.02, "matrices": {"w": True, "b": False}, "warmup_steps": 3}
READY_MADE = {
    "adamw": o2b.schedule_free_adamw(0.1, warmup_steps=3, weight_decay=0.1),
    "adamw lean": o2b.schedule_free_adamw(0.1, warmup_steps=3, lean=True),
    "muon": o2b.schedule_free_muon(**MUON),
    "muon lean": o2b.schedule_free_muon(**MUON, lean=True),
    "prodigy": o2b.schedule_free_prodigy(initial_step_size=1e-2),
    "chain": optax.chain(optax.clip(0.5), o2b.schedule_free_adamw(0.1, warmup_steps=3)),
}
BLOCKS = o2b.classic(L.PerBlock({"w": L.AdaGradNorm(domain=NuclearBall(2.0)), "b": L.KT()}))
AVERAGED = o2b.classic(DESCENT)
PROVED = {"certificate": C.LowerModel(domain=BALL), "sampling": "shuffle", **RECORDED}
BATCHES = {"loss": o2b.BatchLoss(noisy_batch_loss, 0), "batch_size": 2, "regret": None, "record_at": [4]}

RUNS = {name: arguments(method) for name, method in METHODS.items()}
RUNS |= {name: on_a_layer(optimiser) for name, optimiser in READY_MADE.items()}
RUNS |= {
    "PerBlock": on_a_layer(BLOCKS),
    "penalty by part": on_a_layer(
        o2b.classic(L.OGD(0.1, Ball(2.0, axis=0))), penalty={"w": GroupL1(0.05, axis=1), "b": None}
    ),
    "L1": arguments(o2b.classic(L.OGD(0.1, L1Ball(2.0))), penalty=L1(0.05), certificate=C.FromRegret()),
    "ElasticNet": arguments(AVERAGED, penalty=ElasticNet(0.05, 0.1), **PROVED),
    "variance_reduction": arguments(AVERAGED, penalty=L2(0.1), variance_reduction=True),
    "BatchLoss": arguments(AVERAGED, **BATCHES),
    "sampler": arguments(AVERAGED, data=draw_example),
    # The tests put the rows in the place of these two names.
    "memmap": arguments(AVERAGED, data="memmap", batch_size=2, sampling="shuffle"),
    "iterator": arguments(AVERAGED, data="iterator", key=None, certificate=C.HighProbability(2.0, fresh_rows=True)),
}
GRID = [o2b.classic(L.OGD(step_size, BALL)) for step_size in (0.1, 0.3)]
RUNS["sweep of a grid"] = as_sweep(arguments(None, penalty=L1(0.05), **PROVED), GRID)
RUNS["sweep of a BatchLoss"] = as_sweep(RUNS["BatchLoss"], GRID)

OPTIMISERS = {name: o2b.as_optax(method) for name, method in METHODS.items()}
LAYER_OPTIMISERS = READY_MADE | {"PerBlock": o2b.as_optax(BLOCKS)}


def payoff(x, y, _):
    return x @ jnp.float32([[2, -1], [-1, 1]]) @ y


GAME = payoff, np.float32([0.5, 0.5]), np.float32([0.5, 0.5]), None, L.OGD(0.1, Simplex()), L.AdaHedge()

ROWS = np.arange(60)
DENSE = (ROWS[:, None] * [3, 5, 7] + [1, 2, 3]) % [11, 13, 17] / 4 - 1.5
SCORES = DENSE @ [1.0, -2.0, 0.5]
WIDE = scipy.sparse.csr_array((np.where(SCORES > 0, 1.0, -1.0), (ROWS, ROWS % 7 * 30)), (len(ROWS), 200))
CLASSES = np.array(["low", "middle", "high"])[np.digitize(SCORES, [-1, 1])]

# Each is an estimator with its rows and targets.
FITS = {
    "classifier": (O2BClassifier("log_loss", random_state=0), DENSE, CLASSES),
    "regressor": (O2BRegressor("huber", penalty="l1", random_state=0), DENSE, np.c_[SCORES, -SCORES]),
    "ClassifierCV": (O2BClassifierCV("log_loss", alphas=3, cv=2, random_state=0), DENSE, SCORES > 0),
    "RegressorCV": (O2BRegressorCV(alphas=3, cv=2, random_state=0), DENSE, SCORES),
}
STREAMS = {
    "dense": (O2BRegressor(), DENSE, SCORES),
    "classes": (O2BClassifier("log_loss", penalty="l1"), DENSE, CLASSES),
    "wide": (O2BClassifier(), WIDE, SCORES > 0),
    "counts": (O2BRegressor("poisson"), DENSE, np.round(np.exp(SCORES / 4))),
    "own method": (O2BRegressor(method=o2b.anytime(L.AdaGrad(0.5))), DENSE, SCORES),
    "far from 0": (O2BRegressor(), DENSE + 100, SCORES),
}

TABLE = pd.DataFrame(
    {
        "day": pd.date_range("2025-01-01", periods=len(ROWS)).strftime("%d/%m/%Y"),
        "shop": np.array(["Ely", "Rye", "Hay"])[ROWS % 3],
        "remark": [f"the parcel {row % 5}x came {level}" for row, level in zip(ROWS, CLASSES, strict=True)],
        "size": np.where(ROWS % 9, DENSE[:, 1], np.nan),
        "share": 1 + ROWS % 2,
        "exposure": DENSE[:, 2] / 4,
        "sold": np.round(np.exp(SCORES / 4)),
        "level": CLASSES,
    }
)
FILES = {
    "table.csv": TABLE.to_csv(index=False),
    "rows.svm": "".join(
        f"{score:+.0f} 1:{a} {2 + row % 3}:{b}\n"
        for row, (score, a, b) in enumerate(np.c_[np.sign(SCORES), DENSE[:, :2]])
    ),
}
# The arguments of `o2bjax fit`.
MODELS = {
    "classes": "table.csv --text remark --hash-bits 6 --weight share --standardize --alpha auto --holdout 0.2",
    "counts": "table.csv --label sold --loss poisson --offset exposure --drop remark level",
    "stream": "table.csv --stream --hash-bits 6",
    "libsvm": "rows.svm --loss hinge --penalty l1",
}

CONFIGS = {
    "several": """
        version = 2
        steps = 20
        seeds = 2
        horizons = 1
        metric = "accuracy"
        vary.rate = [0.1, 1]
        problem = { dataset = ["iris", "wine"], loss = "Multinomial", l2 = 0.1, standardize = true }
        methods = [{ learner = { name = "OGD", step_size = "rate" } }]
    """,
    "market": """
        steps = 20
        seeds = 2
        horizons = 2
        first_horizon = 10
        problem.kind = "portfolio"
        methods = [{ learner = "AdaHedge", certificate = "FromRegret" }]
        players = [{ learner = "AdaHedge" }]
    """,
}
