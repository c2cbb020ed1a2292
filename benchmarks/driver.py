"""What `drive` costs over the bare loop."""

import io
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from common import publish, race
from tqdm import tqdm

import o2bjax as o2b

ROWS, FEATURES = 10_000, 54
TRIAL_STEPS, SECONDS = 200_000, 1.3

rng = np.random.default_rng(0)
X = jnp.asarray(rng.normal(size=(ROWS, FEATURES)) / np.sqrt(FEATURES), jnp.float32)
y = jnp.sign(X @ rng.normal(size=FEATURES) + rng.normal(size=ROWS))


def loss(w, example):
    features, label = example
    return jnp.maximum(0, 1 - label * (features @ w))


def objective(w):
    return jnp.maximum(0, 1 - y * (X @ w)).mean()


def compare(name, bare, options):
    problem = loss, jnp.zeros(FEATURES), (X, y), o2b.classic(o2b.learners.OGD(0.01, o2b.domains.Ball(10.0)))

    def driven(steps):
        with tempfile.TemporaryDirectory() as folder, tqdm(total=steps, file=io.StringIO()) as bar:
            return o2b.drive(*problem, steps=steps, progress=bar, checkpoint=Path(folder, "run"), **options)

    def seconds(steps, repeats):
        return race({"bare": lambda: bare(*problem, steps=steps, **options), "driven": lambda: driven(steps)}, repeats)

    short = seconds(TRIAL_STEPS, 5)
    steps = int(TRIAL_STEPS * SECONDS / short["bare"])
    long = seconds(steps, 3)
    fixed, overhead = short["driven"] - short["bare"], long["driven"] / long["bare"] - 1
    return [name, f"{fixed * 1e3:.0f}", f"{long['bare']:.2f}", f"{long['driven']:.2f}", f"{overhead:+.1%}"]


if __name__ == "__main__":
    key = jax.random.key(0)
    watched = {"key": key, "sampling": "shuffle", "record": objective, "certificate": o2b.certificates.LowerModel()}
    rows = [
        compare("one run", o2b.minimize, {"key": key}),
        compare("with 16 records and a certificate", o2b.minimize, watched),
        compare("a sweep of 8 seeds", o2b.sweep, {"seeds": 8}),
    ]
    publish(
        "driver",
        ["with a bar and a checkpoint", "added to a short run (ms)", "long run, bare (s)", "`drive` (s)", "overhead"],
        rows,
    )
