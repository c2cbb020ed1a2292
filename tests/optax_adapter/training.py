"""A small least-squares problem, an Optax training loop, and Schedule-Free SGD in float64."""

import jax
import numpy as np
import optax

import o2bjax as o2b

STEPS = 12
START = {"w": np.float32([3, -2]), "b": np.float32(0.5)}
ROWS = np.random.default_rng(0).normal(size=(STEPS, 3)).astype(np.float32)


def loss(params, row):
    return (row[:2] @ params["w"] + params["b"] - row[2]) ** 2 / 2


def train(tx, params=START, loss=loss, rows=ROWS, steps=None):
    """The parameters, the state and the average after going through the rows in order."""

    def step(carry, row):
        params, state = carry
        updates, state = tx.update(jax.grad(loss)(params, row), state, params)
        return (optax.apply_updates(params, updates), state), None

    def run(params, rows):
        (params, state), _ = jax.lax.scan(step, (params, tx.init(params)), rows)
        return params, state, o2b.averaged_params(state, params)

    return jax.jit(run)(params, rows[np.arange(steps or len(rows)) % len(rows)])


def gradient(point, rows):
    features = np.c_[rows[:, :2], np.ones(len(rows))]
    return features.T @ (features @ point - rows[:, 2]) / len(rows)


def as_params(point):
    return {"w": point[:2], "b": point[2]}


def reference(rate, interpolation, rows=ROWS, batch=1, direction=lambda t, grad, query: grad, weight=lambda t: 1):
    """The next query point and the average. `rate` may be a function of t = 1, 2, …"""

    def mean(iterates):
        weights = [weight(t) for t in range(1, len(iterates) + 1)]
        return np.average(iterates, axis=0, weights=weights) if any(weights) else iterates[-1]

    iterates = [np.r_[START["w"], START["b"]].astype(float)]
    query = iterates[0]
    for t, chunk in enumerate(rows.reshape(-1, batch, 3), 1):
        size = rate(t) if callable(rate) else rate
        iterates.append(iterates[-1] - size * direction(t, gradient(query, chunk), query))
        query = interpolation * mean(iterates) + (1 - interpolation) * iterates[-1]
    return as_params(query), as_params(mean(iterates[:-1]))


INPUTS, TARGETS = ROWS[:, :2], ROWS[:, :1] - 2 * ROWS[:, 1:2]


def mean_of(trees):
    return jax.tree.map(lambda *leaves: np.mean(leaves, axis=0), *trees)
