"""Runs that the tests repeat on one device and on several."""

import numpy as np
from driver.problem import DATA, GRID, PLAIN, ROWS
from engine.test_batch_loss import LOSS

import o2bjax as o2b

# Neither nine runs, 101 rows nor batches of 7 divide evenly among two or four devices.
SWEEP = GRID | {"steps": 1500}
BATCHED = PLAIN | {"batch_size": 7, "steps": 50}
LONG = tuple(np.concatenate([column] * 41) for column in DATA)  # more rows than a full pass holds at once
CERTIFIED = BATCHED | {"data": LONG, "sampling": "sequential", "certificate": o2b.certificates.LowerModel()}
FULL = PLAIN | {"batch_size": ROWS, "sampling": "sequential", "steps": 50}
NETWORK = BATCHED | {"loss": LOSS}
MANY = tuple(np.concatenate([column] * 400)[1:] for column in DATA)  # These are enough rows for stochastic stages.


def solved(data):
    def loss(w, example):
        # The rows nearly separate, so each label is doubted a little in order that the minimum is attained.
        return 0.9 * PLAIN["loss"](w, example) + 0.1 * PLAIN["loss"](-w, example)

    return o2b.solve(loss, np.zeros(5), data, rtol=1e-5)
