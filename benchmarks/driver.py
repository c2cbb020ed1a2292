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
SHORT, LONG = 10_000, 25_000_000

rng = np.random.default_rng(0)
X = jnp.asarray(rng.normal(size=(ROWS, FEATURES)) / np.sqrt(FEATURES), jnp.float32)
y = jnp.sign(X @ rng.normal(size=FEATURES) + rng.normal(size=ROWS))


def loss(w, example):
    features, label = example
    return jnp.maximum(0, 1 - label * (features @ w))


def objective(w):
    return jnp.maximum(0, 1 - y * (X @ w)).mean()


def compare(name, bare, options, steps, repeats):
    problem = loss, jnp.zeros(FEATURES), (X, y), o2b.classic(o2b.learners.OGD(0.01, o2b.domains.Ball(10.0)))

    def driven():
        with tempfile.TemporaryDirectory() as folder, tqdm(total=steps, file=io.StringIO()) as bar:
            return o2b.drive(*problem, steps=steps, progress=bar, checkpoint=Path(folder, "run"), **options)

    seconds = race({"bare": lambda: bare(*problem, steps=steps, **options), "driven": driven}, repeats)
    added = seconds["driven"] - seconds["bare"]
    times = [f"{value * 1e3:,.0f}" for value in (seconds["bare"], seconds["driven"], added)]
    return [name, f"{steps:,}", *times, f"{added / seconds['bare']:+.1%}" if steps == LONG else "–"]


if __name__ == "__main__":
    one = {"key": jax.random.key(0)}
    watched = one | {"sampling": "shuffle", "record": objective, "certificate": o2b.certificates.LowerModel()}
    # Short runs show the cost of starting and ending, which a long run's own variation would hide.
    rows = [
        compare("one run", o2b.minimize, one, LONG, 21),
        compare("one run", o2b.minimize, one, SHORT, 15),
        compare("16 records and a certificate", o2b.minimize, watched, SHORT, 15),
        compare("a sweep of 8 seeds", o2b.sweep, {"seeds": 8}, SHORT, 15),
    ]
    header = ["with a bar and a checkpoint", "steps", "bare (ms)", "`drive` (ms)", "added (ms)", "overhead"]
    publish("driver", header, rows)
