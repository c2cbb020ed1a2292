"""4,096 seeds of averaged SGD: `sweep` beside a plain vmapped Optax scan, on whatever device JAX has."""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from common import publish, race

import o2bjax as o2b

SEEDS, ROWS, STEP_SIZE = 4096, 10_000, 0.01
STEPS = 1024 if jax.default_backend() == "cpu" else 16_384


def loss(w, example):
    features, label = example
    return jnp.maximum(0, 1 - label * (features @ w))


@jax.jit
@functools.partial(jax.vmap, in_axes=(None, None, 0))
def with_optax(x0, data, seed):
    optimiser = optax.sgd(STEP_SIZE)

    def step(carry, row):
        w, state, total = carry
        updates, state = optimiser.update(jax.grad(loss)(w, (data[0][row], data[1][row])), state)
        return (optax.apply_updates(w, updates), state, total + w), None

    rows = jax.random.randint(jax.random.key(seed), (STEPS,), 0, ROWS)
    return jax.lax.scan(step, (x0, optimiser.init(x0), jnp.zeros_like(x0)), rows)[0][2] / STEPS


def compare(features):
    rng = np.random.default_rng(0)
    X = jnp.asarray(rng.normal(size=(ROWS, features)), jnp.float32)
    y = jnp.sign(X @ rng.normal(size=features) + rng.normal(size=ROWS))
    x0, method = jnp.zeros(features), o2b.classic(o2b.learners.OGD(STEP_SIZE))
    runs = {
        "optax": lambda: with_optax(x0, (X, y), jnp.arange(SEEDS)),
        "sweep": lambda: o2b.sweep(loss, x0, (X, y), method, steps=STEPS, seeds=SEEDS).x,
    }
    # The two draw different rows, so only their means over the seeds agree.
    np.testing.assert_allclose(runs["sweep"]().mean(0), runs["optax"]().mean(0), atol=0.01)
    seconds = race(runs, repeats=3)
    each = [f"{seconds[name] / SEEDS / STEPS * 1e9:.1f}" for name in runs]
    return [features, *each, f"{seconds['optax'] / seconds['sweep']:.1f}"]


def logistic(w, example):
    return jnp.logaddexp(0, -example[1] * (example[0] @ w))


def gain_in_a_sweep(features, build, steps=20_000):
    X = jnp.asarray(np.random.default_rng(0).normal(size=(ROWS, features)), jnp.float32)
    problem = logistic, jnp.zeros(features), (X, jnp.sign(X[:, 0]))
    grid = [o2b.classic(build(size)) for size in np.geomspace(1e-4, 0.1, 16).tolist()]
    runs = {
        "alone": lambda: o2b.minimize(*problem, grid[8], steps=16 * 8 * steps, key=jax.random.key(0)).x,
        "sweep": lambda: o2b.sweep(*problem, grid, steps=steps, seeds=8).x,
    }
    seconds = race(runs, repeats=3, clock=time.process_time)
    return f"{seconds['sweep'] / seconds['alone']:.2f}"


if __name__ == "__main__":
    header = ["features", "vmapped Optax (ns a step and seed)", "`sweep` (ns)", "speed-up"]
    publish("seeds", header, [compare(features) for features in (13, 54, 123)])
    learners = {
        "OGD": o2b.learners.OGD,
        "KT": lambda size: o2b.learners.KT(gradient_bound=20 + size),
        "AdaGradNorm": lambda size: o2b.learners.AdaGradNorm(domain=o2b.domains.Ball(1 + size)),
    }
    rows = [[features, *(gain_in_a_sweep(features, build) for build in learners.values())] for features in (13, 123)]
    publish("lanes", ["features", *(f"`{name}`: in a sweep ÷ alone" for name in learners)], rows)
