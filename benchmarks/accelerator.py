"""Checks the default device's results against the CPU's, and times the loop, a sweep, `solve` and a training step.

It needs only JAX, Optax, NumPy and SciPy. Each timing is sized by a trial run, so it takes a few minutes on any device.
Without an accelerator it runs an accelerator's loop on the CPU, which tests that loop but says nothing of its speed.
"""

import functools
import sys
import time

import jax
import jax.numpy as jnp
import networks_layers as layers
import numpy as np
import optax
from common import hardware, race

import o2bjax as o2b

FEATURES, ROWS, SEEDS, STEP_SIZE = 32, 100_000, 4096, 0.01
SECONDS_A_RUN = 2.0
AGREEMENT = 1e-3  # Devices add in different orders, so their answers may differ by this share.
CPU = jax.devices("cpu")[0]
HAS_ACCELERATOR = jax.default_backend() != "cpu"
METHOD = o2b.classic(o2b.learners.OGD(STEP_SIZE))


def logistic(w, example):
    return jnp.logaddexp(0, -example[1] * (example[0] @ w))


def table(rows):
    random = np.random.default_rng(0)
    X = random.standard_normal((rows, FEATURES), np.float32)
    return X, np.sign(X[:, 0] + random.standard_normal(rows, np.float32))


def transformer(width, depth):
    random = np.random.default_rng(0)
    params = {"embedding": layers.normal(random, (128, width), 1), **layers.dense_layers(random, head=(width, 128))}
    text = (np.arange(65) * random.integers(1, 9, (4096, 1)) % 128).astype(np.int32)
    return params | {"blocks": [layers.init_block(random, width) for _ in range(depth)]}, text


def next_symbol(params, text, key=None, state=None):
    x = params["embedding"][text[:, :-1]]
    for block in params["blocks"]:
        x = layers.block(block, x, heads=2, visible=jnp.tri(x.shape[1], dtype=bool))
    return optax.softmax_cross_entropy_with_integer_labels(layers.dense(params["head"], x), text[:, 1:]).mean()


def answers(loop):
    """A few results on the default device, as flat arrays by name."""
    data, x0, key = table(2000), np.zeros(FEATURES, np.float32), jax.random.key(0)
    run = functools.partial(o2b.minimize, logistic, x0, data, METHOD, key=key, sampling="shuffle", loop=loop)
    whole, resumed = run(steps=3000).x, run(steps=2223, resume=run(steps=777)).x
    if not np.array_equal(whole, resumed):
        sys.exit(f"A resumed run differs from an unbroken one in the loop for the {loop}.")
    params, text = transformer(32, 1)
    options = {"steps": 20, "batch_size": 4, "key": key, "loop": loop}
    trained = o2b.minimize(o2b.BatchLoss(next_symbol), params, text, o2b.schedule_free_muon(), **options).x
    return {
        "minimize": whole,
        "sweep": o2b.sweep(logistic, x0, data, METHOD, steps=500, seeds=64, loop=loop).x,
        "solve": o2b.solve(logistic, x0, data, rtol=1e-5).value,
        "training": next_symbol(trained, text[:64]),
    }


def check():
    with jax.default_matmul_precision("highest"):
        found = answers("accelerator")
        with jax.default_device(CPU):
            expected = answers("cpu")
    errors = {
        name: np.abs(np.asarray(found[name]) - np.asarray(x)).max() / np.abs(x).max() for name, x in expected.items()
    }
    print("Relative differences from the CPU:", ", ".join(f"{name} {error:.0e}" for name, error in errors.items()))
    if not all(error <= AGREEMENT for error in errors.values()):
        sys.exit("The results disagree.")


@functools.partial(jax.jit, static_argnums=(0, 1, 4, 5))
def optax_scan(loss, tx, x0, data, steps, batch_shape, key):
    """What a user would write: a scan of Optax updates that keeps the running mean."""
    count = len(jax.tree.leaves(data)[0])

    def step(carry, t):
        x, state, mean = carry
        rows = jax.random.randint(jax.random.fold_in(key, t), batch_shape, 0, count)
        updates, state = tx.update(jax.grad(loss)(x, jax.tree.map(lambda column: column[rows], data)), state, x)
        return (optax.apply_updates(x, updates), state, optax.incremental_update(x, mean, 1 / (t + 1))), None

    return jax.lax.scan(step, (x0, tx.init(x0), x0), jnp.arange(steps))[0][2]


def compared(name, ours, theirs, trial_steps):
    """Times two functions of the number of steps, at a length that suits the slower."""
    trial = race({"ours": lambda: ours(trial_steps), "theirs": lambda: theirs(trial_steps)}, 1)
    steps = trial_steps * max(int(SECONDS_A_RUN / max(trial.values())), 1)
    seconds = race({"ours": lambda: ours(steps), "theirs": lambda: theirs(steps)}, 3)
    speed = seconds["theirs"] / seconds["ours"]
    print(f"{name}: {1e6 * seconds['ours'] / steps:,.1f} µs a step, {speed:.2f} times as fast as an Optax scan")


def time_loops():
    data, x0, key, sgd = jax.device_put(table(ROWS)), jnp.zeros(FEATURES), jax.random.key(0), optax.sgd(STEP_SIZE)
    compared(
        "One run",
        lambda steps: o2b.minimize(logistic, x0, data, METHOD, steps=steps, key=key, loop="accelerator").x,
        lambda steps: optax_scan(logistic, sgd, x0, data, steps, (), key),
        1024,
    )
    keys = jax.random.split(key, SEEDS)
    compared(
        f"{SEEDS:,} seeds",
        lambda steps: o2b.sweep(logistic, x0, data, METHOD, steps=steps, seeds=SEEDS, loop="accelerator").x,
        lambda steps: jax.vmap(functools.partial(optax_scan, logistic, sgd, x0, data, steps, ()))(keys),
        1024,
    )
    params, text = jax.device_put(transformer(512, 4) if HAS_ACCELERATOR else transformer(64, 2))
    loss, ours, theirs = o2b.BatchLoss(next_symbol), o2b.schedule_free_adamw(), optax.contrib.schedule_free_adamw()
    compared(
        f"Training {optax.tree.size(params):,} parameters",
        lambda steps: o2b.minimize(loss, params, text, ours, steps=steps, batch_size=32, key=key, loop="accelerator").x,
        lambda steps: optax_scan(next_symbol, theirs, params, text, steps, (32,), key),
        16,
    )


def time_solve():
    data = table(10 * ROWS)

    def seconds(device):
        with jax.default_device(device):
            placed = jax.device_put(data)
            return race({"solve": lambda: o2b.solve(logistic, np.zeros(FEATURES), placed).x}, 2)["solve"]

    here = seconds(jax.devices()[0])
    beside = f", {seconds(CPU) / here:.2f} times as fast as on the CPU" if HAS_ACCELERATOR else ""
    print(f"solve on {10 * ROWS:,} rows: {here:.2f} s{beside}")


if __name__ == "__main__":
    began = time.perf_counter()
    print(hardware() + ("" if HAS_ACCELERATOR else ". There is no accelerator, so its loop runs on the CPU."))
    check()
    time_loops()
    time_solve()
    print(f"Finished in {time.perf_counter() - began:.0f} s.")
