"""Trains two networks on Fashion-MNIST with o2bjax's optimisers and with Optax's.

python benchmarks/networks.py            # accuracy, state size and the plot
python benchmarks/networks.py --timing   # time a step, on an otherwise idle machine
"""

import dataclasses
import functools
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
import tyro
from common import FIGURES, publish, race
from networks_models import MODELS, load

import o2bjax as o2b

BATCH = 128
RECORDS = 8
GRID = (0.001, 0.002, 0.004, 0.008, 0.016, 0.032, 0.064)
WEIGHT_DECAY = 0.01
WARMUP_SHARE = 0.05


class Contender(NamedTuple):
    build: Callable  # (learning rate, steps) -> optimiser
    answer: Callable  # (state, params) -> the parameters to evaluate
    tuned: bool = True


def warmup(steps):
    return int(WARMUP_SHARE * steps)


def cosine(peak, steps):
    shape = optax.warmup_cosine_decay_schedule(0.0, 1.0, warmup(steps), steps)
    return lambda count: peak * shape(count)


CONTENDERS = {
    "AdamW, cosine": Contender(
        lambda rate, steps: optax.adamw(cosine(rate, steps), weight_decay=WEIGHT_DECAY), lambda _, params: params
    ),
    "Optax Schedule-Free AdamW": Contender(
        lambda rate, steps: optax.contrib.schedule_free_adamw(rate, warmup(steps), weight_decay=WEIGHT_DECAY),
        optax.contrib.schedule_free_eval_params,
    ),
    "o2bjax schedule_free_adamw": Contender(
        lambda rate, steps: o2b.schedule_free_adamw(rate, warmup(steps), weight_decay=WEIGHT_DECAY),
        o2b.averaged_params,
    ),
    "Optax Prodigy, cosine": Contender(
        lambda _, steps: optax.contrib.prodigy(cosine(1.0, steps), weight_decay=WEIGHT_DECAY, safeguard_warmup=True),
        lambda _, params: params,
        tuned=False,
    ),
    "o2bjax schedule_free_prodigy": Contender(
        lambda *_: o2b.schedule_free_prodigy(weight_decay=WEIGHT_DECAY), o2b.averaged_params, tuned=False
    ),
}
TIMING_BASELINE = "Optax Schedule-Free AdamW"


def train_step(model, tx, carry, batch):
    (params, state), (pixels, labels) = carry, batch

    def loss(params):
        return optax.softmax_cross_entropy_with_integer_labels(model.apply(params, pixels), labels).mean()

    updates, state = tx.update(jax.grad(loss)(params), state, params)
    return optax.apply_updates(params, updates), state


def accuracy(model, params, split):
    def correct(example):
        return model.apply(params, example[0]).argmax() == example[1]

    return 100 * jax.lax.map(correct, split, batch_size=250).mean()


@functools.partial(jax.jit, static_argnums=(0, 1))
def train(model, contender, rate, params, rows, splits):
    """The validation accuracy after each leg of `rows` (legs × steps × batch), and the final parameters."""
    tx = contender.build(rate, rows.shape[0] * rows.shape[1])

    def step(carry, rows):
        return train_step(model, tx, carry, jax.tree.map(lambda column: column[rows], splits["train"])), None

    def leg(carry, rows):
        (params, state), _ = jax.lax.scan(step, carry, rows)
        return (params, state), accuracy(model, contender.answer(state, params), splits["validation"])

    (params, state), curve = jax.lax.scan(leg, (params, tx.init(params)), rows)
    return curve, contender.answer(state, params)


def start(model, seed, splits):
    """The initial parameters and the shuffled rows, which all contenders share."""
    random, size = np.random.default_rng(seed), len(splits["train"][1])
    rows = np.concatenate([random.permutation(size) for _ in range(model.epochs)])
    return model.init(random), rows[: len(rows) - len(rows) % (RECORDS * BATCH)].reshape(RECORDS, -1, BATCH)


@dataclasses.dataclass
class Benchmark:
    """Trains two networks on Fashion-MNIST with o2bjax's optimisers and with Optax's."""

    data: Path = Path("/usr/share/datasets/fashion-mnist")
    """The folder with Fashion-MNIST's four .gz files."""
    seeds: int = 5
    """Runs of each optimiser on each model."""
    cache: Path | None = None
    """A folder that keeps finished runs. Empty it after changing the code."""
    seconds: float = float("inf")
    """Start no run after this long. With --cache, the next call goes on from there."""
    timing: bool = False
    """Time a training step instead."""

    def __post_init__(self):
        if self.seeds < 2:
            sys.exit("--seeds must be at least 2, to give a spread.")
        self.deadline = time.monotonic() + self.seconds
        self.finished = {}

    @functools.cached_property
    def splits(self):
        return load(self.data)

    def run(self, model_name, name, rate, seed):
        label = f"{model_name} {name} {rate} {seed}"
        file = self.cache and self.cache / f"{label}.json"
        if file and file.exists():
            return json.loads(file.read_text())
        if label not in self.finished:
            if time.monotonic() > self.deadline:
                sys.exit(f"Out of time before {label}.")
            model = MODELS[model_name]
            curve, params = train(model, CONTENDERS[name], rate, *start(model, seed, self.splits), self.splits)
            test = jax.jit(accuracy, static_argnums=0)(model, params, self.splits["test"])
            self.finished[label] = {"validation": curve.tolist(), "test": float(test)}
            print(f"{label}: validation {curve[-1]:.2f}", file=sys.stderr)
        if file:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(self.finished[label]))
        return self.finished[label]

    def tuned_runs(self, model_name, name):
        """The rate with the best validation accuracy on seed 0, and every seed's run with it."""
        grid = GRID if CONTENDERS[name].tuned else (None,)
        best = max(grid, key=lambda rate: self.run(model_name, name, rate, 0)["validation"][-1])
        return best, [self.run(model_name, name, best, seed) for seed in range(self.seeds)]

    def report(self):
        results = {model: {name: self.tuned_runs(model, name) for name in CONTENDERS} for model in MODELS}
        header, rows = ["Optimiser"], {name: [name] for name in CONTENDERS}
        for model, by_name in results.items():
            header += [f"{model}: learning rate", f"{model}: test accuracy, %"]
            for name, (rate, runs) in by_name.items():
                scores = [run["test"] for run in runs]
                rows[name] += [rate or "none", f"{np.mean(scores):.2f} ± {np.std(scores, ddof=1):.2f}"]
        table = [[*row, f"{state_copies(CONTENDERS[name]):.1f}"] for name, row in rows.items()]
        publish("networks", [*header, "State ÷ parameters"], table)
        plot(results)


def state_copies(contender):
    params = MODELS["MLP"].init(np.random.default_rng(0))
    return optax.tree.size(jax.eval_shape(contender.build(GRID[0], 1000).init, params)) / optax.tree.size(params)


def plot(results):
    figure, axes = plt.subplots(1, len(results), figsize=(11, 4), layout="constrained")
    for axis, (model, by_name) in zip(axes, results.items(), strict=True):
        epochs = np.arange(1, RECORDS + 1) * MODELS[model].epochs / RECORDS
        for name, (_, runs) in by_name.items():
            curves = np.array([run["validation"] for run in runs])
            (line,) = axis.plot(epochs, curves.mean(axis=0), "-" if name.startswith("o2bjax") else "--", label=name)
            axis.fill_between(epochs, curves.min(axis=0), curves.max(axis=0), color=line.get_color(), alpha=0.1, lw=0)
        axis.set(title=f"{model}: mean and range over seeds", xlabel="Epochs", ylabel="Validation accuracy, %")
        axis.grid(alpha=0.3)
    axes[0].legend(loc="lower right")
    FIGURES.mkdir(exist_ok=True)
    figure.savefig(FIGURES / "networks.png", dpi=110)


def stepper(model, contender, batches):
    """A training loop as most are written: one compiled step with donated buffers, called from Python."""
    tx, params = contender.build(GRID[0], 10_000), model.init(np.random.default_rng(0))
    step = jax.jit(functools.partial(train_step, model, tx), donate_argnums=0)
    carry = params, jax.jit(tx.init)(params)

    def run():
        nonlocal carry
        for batch in batches:
            carry = step(carry, batch)
        return carry

    return run


def report_timing(splits):
    pixels, labels = splits["train"]
    batches = [(pixels[row : row + BATCH], labels[row : row + BATCH]) for row in range(0, 10 * BATCH, BATCH)]
    header, rows = ["Optimiser"], {name: [name] for name in CONTENDERS}
    for model_name, model in MODELS.items():
        seconds = race({name: stepper(model, contender, batches) for name, contender in CONTENDERS.items()}, 31)
        header += [f"{model_name}: ms a step", f"{model_name}: ratio"]
        for name, row in rows.items():
            row += [f"{1000 * seconds[name] / len(batches):.2f}", f"{seconds[name] / seconds[TIMING_BASELINE]:.2f}"]
    publish("networks-step", header, list(rows.values()))


if __name__ == "__main__":
    benchmark = tyro.cli(Benchmark)
    if benchmark.timing:
        report_timing(benchmark.splits)
    else:
        benchmark.report()
