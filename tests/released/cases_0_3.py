"""The calls that releases have stored since 0.3.0. They must never change."""

import jax
import numpy as np
import pandas as pd
from released.cases_0_1 import BALL, DESCENT, X0, arguments
from released.cases_0_2 import DENSE, MUON, ROWS, SCORES, as_sweep, draw_example, on_a_layer

import o2bjax as o2b
from o2bjax import learners as L
from o2bjax.constraints import AtMost, Equal


def random_start(key):
    return 0.1 * jax.random.normal(key, X0.shape)


def falling_step_size(t):
    return 0.3 * (1.0 + t) ** -0.6


AVERAGED = o2b.classic(DESCENT)
LAYER_OPTIMISERS = {"default muon": o2b.schedule_free_muon(matrices=MUON["matrices"])}
RUNS = {name: on_a_layer(optimiser) for name, optimiser in LAYER_OPTIMISERS.items()}
RUNS |= {
    "Polyak": arguments(o2b.classic(L.Polyak(0.0, domain=BALL))),
    "PortfolioNewtonStep": arguments(o2b.classic(L.PortfolioNewtonStep()), regret=None),
    "TwoPoint": arguments(AVERAGED, oracle=o2b.oracles.TwoPoint(0.1)),
    "clipping oracle": arguments(AVERAGED, oracle=o2b.oracles.Clipped(0.5, noise=0.1), batch_size=2),
    "interval": arguments(o2b.classic(L.OGD(falling_step_size)), data=draw_example, regret=None, interval=0.9),
    "sweep of starts": as_sweep(
        arguments(None, x0=random_start, record_state=AVERAGED.query, record_at=[4]), [AVERAGED, AVERAGED]
    ),
}

CONSTRAINTS = [AtMost(lambda w: w[1:], 0.1), Equal(lambda w: w.sum(), 0.25)]

FILES = {
    "accounts.csv": pd.DataFrame(
        {
            "time": pd.date_range("2025-03-01", periods=len(ROWS), freq="17h", tz="Europe/Berlin"),
            "profit": [f"({-amount:,.2f})" if amount < 0 else f"{amount:,.2f}" for amount in 1000 * DENSE[:, 0]],
            "sales": [f"{1 + row % 9}.5{'KM'[row % 2]}" for row in ROWS],
            "score": np.round(SCORES, 2),
        }
    ).to_csv(index=False)
}
MODELS = {"accounts": "accounts.csv --standardize"}

CONFIGS = {
    "hooks": """
        version = 4
        steps = 20
        seeds = 2
        horizons = 1
        metric = "objective"
        vary.size = [1, 2]
        problem = { loss = "Logistic", l2 = 0.1 }

        [[methods]]
        learner = { name = "OGD", step_size = 0.1 }
        oracle = { name = "Clipped", norm = 1 }
        batch_size = "size"
        start = 0.1
        record_state = "learner.step"
    """
}
