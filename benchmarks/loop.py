"""Averaged OGD on the hinge loss, one float32 row a step: beside scikit-learn, an Optax scan and a Numba loop."""

import json
import os
import resource
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from common import publish, race

ROWS, EPOCHS, SEEDS, STEP_SIZE = 32_000, 10, 16, 0.05
STEPS = ROWS * EPOCHS


def hinge(w, example):
    features, label = example
    return jnp.maximum(1 - label * (features @ w), 0)


def make_data(width):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((ROWS, width), np.float32) / np.float32(width**0.5)
    return X, np.sign(X @ rng.normal(size=width) + 0.5 * rng.normal(size=ROWS)).astype(np.float32)


def with_o2bjax(X, y, seeds=None):
    import o2bjax as o2b

    problem = hinge, np.zeros_like(X[0]), jax.device_put((X, y)), o2b.classic(o2b.learners.OGD(STEP_SIZE))
    if seeds:
        return lambda: o2b.sweep(*problem, steps=2 * ROWS, seeds=seeds).x
    return lambda: o2b.minimize(*problem, steps=STEPS, key=jax.random.key(0)).x


def with_scikit_learn(X, y):
    from sklearn.linear_model import SGDClassifier

    options = {"penalty": None, "learning_rate": "constant", "eta0": STEP_SIZE, "fit_intercept": False, "tol": None}
    return lambda epochs=EPOCHS: SGDClassifier(average=True, max_iter=epochs, **options).fit(X, y).coef_[0]


def with_optax(X, y):
    import optax

    optimiser, data = optax.sgd(STEP_SIZE), jax.device_put((X, y))

    @jax.jit
    def run(X, y):
        def step(carry, row):
            w, state, total = carry
            updates, state = optimiser.update(jax.grad(hinge)(w, (X[row], y[row])), state)
            return (optax.apply_updates(w, updates), state, total + w), None

        w, rows = jnp.zeros_like(X[0]), jax.random.randint(jax.random.key(0), (STEPS,), 0, ROWS)
        return jax.lax.scan(step, (w, optimiser.init(w), w), rows)[0][2] / STEPS

    return lambda: run(*data)


def with_numba(X, y):
    import numba

    @numba.njit(fastmath=True)
    def run(X, y, rows):
        w = np.zeros(X.shape[1], np.float32)
        total = w.copy()
        for row in rows:
            features, score = X[row], np.float32(0)
            for j in range(w.size):
                score += features[j] * w[j]
                total[j] += w[j]
            if score * y[row] < 1:
                push = y[row] * np.float32(STEP_SIZE)
                for j in range(w.size):
                    w[j] += push * features[j]
        return total / rows.size

    return lambda: run(X, y, np.random.default_rng(0).integers(ROWS, size=STEPS))


RIVALS = {"o2bjax": with_o2bjax, "scikit-learn": with_scikit_learn, "Optax scan": with_optax, "Numba": with_numba}


def steady(width):
    X, y = make_data(width)
    runs = {name: build(X, y) for name, build in RIVALS.items()}
    assert np.ptp([np.maximum(1 - y * (X @ np.asarray(run())), 0).mean() for run in runs.values()]) < 0.01
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        runs["sweep"] = with_o2bjax(X, y, SEEDS)
        runs["pool"] = lambda: list(pool.map(runs["scikit-learn"], [2] * SEEDS))
        seconds = race(runs)
    ratios = seconds["scikit-learn"] / seconds["o2bjax"], seconds["pool"] / seconds["sweep"]
    return [seconds[name] / STEPS * 1e9 for name in RIVALS], ratios


def first_call(name):
    """Runs in a process of its own, so that nothing is compiled or allocated beforehand."""
    run = RIVALS[name](*make_data(123))
    start = time.perf_counter()
    jax.block_until_ready(run())
    unit = 1e6 if sys.platform == "darwin" else 1e3
    print(json.dumps([time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit]))


def main():
    cold = [json.loads(subprocess.check_output([sys.executable, __file__, name])) for name in RIVALS]
    measured = {width: steady(width) for width in (13, 54, 123, 784)}
    rows = [
        [f"ns a step, {width} features", *(f"{t:,.0f}" for t in times), *(f"{r:.1f}" for r in ratios)]
        for width, (times, ratios) in measured.items()
    ]
    means = np.exp(np.log([ratios for _, ratios in measured.values()]).mean(axis=0))
    rows.append(["geometric mean", *[""] * len(RIVALS), *(f"**{mean:.1f}**" for mean in means)])
    rows.append(["first call, s", *(f"{seconds:.2f}" for seconds, _ in cold), "", ""])
    rows.append(["peak memory, MB", *(f"{peak:.0f}" for _, peak in cold), "", ""])
    header = ["", *RIVALS, "one run: speed-up over scikit-learn", f"{SEEDS} seeds: speed-up"]
    publish("loop", header, rows)


if __name__ == "__main__":
    first_call(sys.argv[1]) if sys.argv[1:] else main()
