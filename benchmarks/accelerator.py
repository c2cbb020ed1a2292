"""Checks the default device's results against the CPU's, and times sweeps, `solve` and a training step there.

It needs only JAX, Optax, NumPy and SciPy, and NVRTC on an NVIDIA GPU. Each timing is sized by a trial run, so it takes
under five minutes. On a CPU it runs an accelerator's strides, which tests them but says nothing of their speed.
"""

import functools
import sys
import time

import jax
import jax.numpy as jnp
import networks_layers as layers
import numpy as np
import optax
from common import hardware, publish, race

import o2bjax as o2b

FEATURES, ROWS, STEP_SIZE = 32, 100_000, 0.01
WINDOWS = 1000
SHAPES = [(32, 1), (13, 16_384), (32, 4096), (123, 4096), (784, 1024)]  # Features and seeds.
SECONDS_A_RUN, MOST_STEPS = 0.5, 8192
AGREEMENT = 1e-3  # Devices add in different orders, so their answers may differ by this share.
CPU = jax.devices("cpu")[0]
HAS_ACCELERATOR = jax.default_backend() != "cpu"
HAS_CUDA = "cuda" in jax.devices()[0].client.platform_version
METHOD = o2b.classic(o2b.learners.OGD(STEP_SIZE))
OTHER_METHODS = {
    "AdaGrad-norm on a ball": o2b.schedule_free(o2b.learners.AdaGradNorm(domain=o2b.domains.Ball(3.0))),
    "Adam": o2b.schedule_free(o2b.from_optax(optax.adam, learning_rate=0.01)),
}
# XLA's default command buffers leave loops out, so the host launches each turn.
WHOLE_LOOP_IN_A_GRAPH = {"xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUSTOM_CALL,CONDITIONAL,WHILE"}


def logistic(w, example):
    return jnp.logaddexp(0, -example[1] * (example[0] @ w))


def table(rows, features=FEATURES):
    random = np.random.default_rng(0)
    X = random.standard_normal((rows, features), np.float32)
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


def runs(loop):
    """A few runs by name. Their widths give a run part of a warp, one, and several."""
    data, x0, key = table(2000), np.zeros(FEATURES, np.float32), jax.random.key(0)
    run = functools.partial(o2b.minimize, logistic, x0, data, METHOD, key=key, sampling="shuffle", loop=loop)
    found = {"minimize": run(steps=3000).x, "resumed": run(steps=2223, resume=run(steps=777)).x}
    for (name, method), features in zip(OTHER_METHODS.items(), (123, 1000), strict=True):
        arguments = logistic, np.zeros(features, np.float32), table(2000, features), method
        found[name] = o2b.sweep(*arguments, steps=100, seeds=67, batch_size=8, loop=loop).x
    return found


def other_answers(loop):
    (params, text), key = transformer(32, 1), jax.random.key(0)
    options = {"steps": 20, "batch_size": 4, "key": key, "loop": loop}
    trained = o2b.minimize(o2b.BatchLoss(next_symbol), params, text, o2b.schedule_free_muon(), **options).x
    solved = o2b.solve(logistic, np.zeros(FEATURES), table(2000), rtol=1e-5)
    return {"solve": solved.value, "training": next_symbol(trained, text[:64])}


def check(answers, loops):
    with jax.default_matmul_precision("highest"):
        with jax.default_device(CPU):
            expected = jax.device_get(answers("cpu"))
        for loop in loops:
            found = jax.device_get(answers(loop))
            errors = {name: np.abs(found[name] - x).max() / np.abs(x).max() for name, x in expected.items()}
            print(f"{loop} differs from the CPU by:", ", ".join(f"{name} {size:.0e}" for name, size in errors.items()))
            if not all(error <= AGREEMENT for error in errors.values()):
                sys.exit("The results disagree.")


def optax_scan(loss, tx, x0, data, rows, unroll=1):
    """What a practised user would write: a scan of Optax updates over rows that were drawn first, with their sum."""

    def step(carry, rows):
        x, state, total = carry
        updates, state = tx.update(jax.grad(loss)(x, jax.tree.map(lambda column: column[rows], data)), state, x)
        return (optax.apply_updates(x, updates), state, optax.tree.add(total, x)), None

    return jax.lax.scan(step, (x0, tx.init(x0), x0), rows, unroll=unroll)[0][2]


def microseconds_a_step(rivals, trial_steps):
    """Times functions of the number of steps, at a length that suits the first."""
    (trial,) = race({"trial": functools.partial(next(iter(rivals.values())), trial_steps)}, 1).values()
    steps = min(trial_steps * max(int(SECONDS_A_RUN / trial), 1), MOST_STEPS)
    seconds = race({name: functools.partial(rival, steps) for name, rival in rivals.items()}, 3)
    return {name: 1e6 * each / steps for name, each in seconds.items()}


def time_sweep(features, seeds):
    data, x0 = jax.device_put(table(ROWS, features)), jnp.zeros(features)

    def ours(loop, data, steps):
        return o2b.sweep(logistic, x0, data, METHOD, steps=steps, seeds=seeds, loop=loop).x

    def theirs(unroll, data, steps):
        rows = jax.random.randint(jax.random.key(0), (steps, seeds), 0, ROWS)
        return jax.vmap(lambda rows: optax_scan(logistic, optax.sgd(STEP_SIZE), x0, data, rows, unroll), 1)(rows)

    def jitted(function, option, compiler_options=None):
        return jax.jit(functools.partial(function, option), static_argnums=1, compiler_options=compiler_options)

    rivals = {f"Optax {unroll}": jitted(theirs, unroll) for unroll in (1, 16)}
    rivals["strides"] = functools.partial(ours, "accelerator")
    if HAS_CUDA:
        rivals["strides in a CUDA graph"] = jitted(ours, "accelerator", WHOLE_LOOP_IN_A_GRAPH)
        rivals["kernel"] = functools.partial(ours, "kernel")
    times = microseconds_a_step({name: functools.partial(run, data) for name, run in rivals.items()}, 128)
    best = min(times.pop("Optax 1"), times.pop("Optax 16"))
    return best, {name: best / each for name, each in times.items()}


def time_sweeps():
    shapes = [(features, seeds if HAS_ACCELERATOR else min(seeds, 256)) for features, seeds in SHAPES]
    times, speeds = zip(*(time_sweep(*shape) for shape in shapes), strict=True)
    ratios = np.array([list(each.values()) for each in speeds])
    rows = [[*shape, f"{best:.2f}", *row.round(1)] for shape, best, row in zip(shapes, times, ratios, strict=True)]
    rows.append(["geometric mean", "", "", *np.exp(np.log(ratios).mean(axis=0)).round(1)])
    publish(
        "accelerator", ["features", "seeds", "Optax (µs a step)", *(f"speed-up, {name}" for name in speeds[0])], rows
    )


def time_training():
    params, text = jax.device_put(transformer(512, 4) if HAS_ACCELERATOR else transformer(64, 2))
    loss, method, key = o2b.BatchLoss(next_symbol), o2b.schedule_free_adamw(), jax.random.key(0)
    scanned = jax.jit(functools.partial(optax_scan, next_symbol, optax.contrib.schedule_free_adamw()))

    def ours(steps):
        return o2b.minimize(loss, params, text, method, steps=steps, batch_size=32, key=key, loop="accelerator").x

    def theirs(steps):
        return scanned(params, text, jax.random.randint(key, (steps, 32), 0, len(text)))

    times = microseconds_a_step({"ours": ours, "theirs": theirs}, 16)
    speed = f"{times['theirs'] / times['ours']:.2f} times as fast as an Optax scan"
    print(f"Training {optax.tree.size(params):,} parameters: {times['ours']:,.0f} µs a step, {speed}")


def time_solve():
    data = table(10 * ROWS)

    def seconds(device):
        with jax.default_device(device):
            placed = jax.device_put(data)
            return race({"solve": lambda: o2b.solve(logistic, np.zeros(FEATURES), placed).x}, 2)["solve"]

    here = seconds(jax.devices()[0])
    beside = f", {seconds(CPU) / here:.2f} times as fast as on the CPU" if HAS_ACCELERATOR else ""
    print(f"solve on {10 * ROWS:,} rows: {here:.2f} s{beside}")
    count = WINDOWS if HAS_ACCELERATOR else WINDOWS // 50
    with jax.enable_x64():
        windows = jax.tree.map(lambda leaf: leaf[np.arange(count)[:, None] + np.arange(1000)], data)
        solves = jax.jit(jax.vmap(lambda rows: o2b.solve(logistic, np.zeros(FEATURES), rows).converged))
        assert solves(windows).all()
        mapped = race({"solves": lambda: solves(windows).block_until_ready()}, 2)["solves"]
    print(f"solve under vmap on {count:,} windows of 1,000 rows: {1e3 * mapped / count:.1f} ms a window")


if __name__ == "__main__":
    began = time.perf_counter()
    print(hardware() + ("" if HAS_ACCELERATOR else ". There is no accelerator, so its loop runs on the CPU."))
    check(runs, ["kernel"] * HAS_CUDA + ["accelerator"])
    check(other_answers, ["accelerator"])
    time_sweeps()
    time_training()
    time_solve()
    print(f"Finished in {time.perf_counter() - began:.0f} s.")
