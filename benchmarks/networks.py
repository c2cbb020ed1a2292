"""Trains nine networks with o2bjax's optimisers at their defaults, and with Optax's at their best rates."""

import dataclasses
import functools
import json
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import matplotlib.pyplot as plt
import networks_images
import networks_text
import numpy as np
import optax
import tyro
from common import FIGURES, publish

import o2bjax as o2b

TASKS = {
    "MLP": networks_images.MLP,
    "Convolutional, BatchNorm": networks_images.CONVOLUTIONAL,
    "Language model, width 32": networks_text.SMALL_LANGUAGE_MODEL,
    "Language model, width 64": networks_text.LARGER_LANGUAGE_MODEL,
    "Fine-tuning MiniLM": networks_text.FINE_TUNING,
    "Vision transformer": networks_images.PATCHES,
    "Fine-tuning ResNet-18 (held out)": networks_images.RESNET,
    "Autoencoder (held out)": networks_images.AUTOENCODER,
    "Language model, long run (held out)": networks_text.LONG_RUN,
}
LARGE_TASKS = {"Transformer, 10.8 million parameters (held out)": networks_text.LARGE}
QUARTERS, HELD_OUT_ROWS = 4, 4000


def adamw(schedule):
    return optax.adamw(schedule, b2=0.99, weight_decay=0.01)


def muon(schedule):
    def axes(path, leaf):
        is_hidden = leaf.ndim > 1 and not any(word in jax.tree_util.keystr(path) for word in ("embedding", "head"))
        return optax.contrib.MuonDimensionNumbers(tuple(range(leaf.ndim - 1)), leaf.ndim - 1) if is_hidden else None

    hidden = functools.partial(jax.tree.map_with_path, axes)
    return optax.contrib.muon(
        schedule, adam_b2=0.99, weight_decay=0.01, consistent_rms=0.2, muon_weight_dimension_numbers=hidden
    )


class Contender(NamedTuple):
    build: Callable  # schedule -> optimiser
    is_ours: bool


CONTENDERS = {
    "AdamW, tuned": Contender(adamw, False),
    "Muon, tuned": Contender(muon, False),
    "`schedule_free_prodigy()`": Contender(lambda _: o2b.schedule_free_prodigy(), True),
    "`schedule_free_muon()`": Contender(lambda _: o2b.schedule_free_muon(), True),
}


@functools.partial(jax.jit, static_argnums=(0, 1))
def train(task, contender, rate, quarters, carry, rows, training, held_out):
    """The carry and the held-out loss after the batches in `rows`. The schedule ends after so many quarters."""
    shape = optax.warmup_cosine_decay_schedule(0.0, 1.0, task.steps // 20, task.steps)
    tx = contender.build(lambda count: rate * shape(count * QUARTERS / quarters))

    def step(carry, rows):
        params, state, statistics = carry
        batch, key = jax.tree.map(lambda column: column[rows], training), jax.random.key(rows[0])
        grads, statistics = jax.grad(lambda x: task.loss(x, batch, key, statistics)[:2], has_aux=True)(params)
        updates, state = tx.update(grads, state, params)
        return (optax.apply_updates(params, updates), state, statistics), None

    params, state, statistics = carry = jax.lax.scan(step, carry, rows)[0]
    answer = o2b.averaged_params(state, params) if contender.is_ours else params
    if statistics is not None:
        loss, options = o2b.BatchLoss(task.loss), {"batch_size": task.batch_size, "steps": 50}
        statistics = o2b.refresh_statistics(loss, answer, statistics, training, **options)
    return carry, task.loss(answer, held_out, None, statistics)[0]


def curve(task, contender, rate, seed, quarters):
    """The held-out loss after each quarter. All the contenders share a seed's start and batches."""
    (training, held_out), random = task.load(), np.random.default_rng(seed)
    (params, statistics), count, needed = task.init(random), len(training[1]), task.steps * task.batch_size
    rows = np.concatenate([random.permutation(count) for _ in range(math.ceil(needed / count))])[:needed]
    held_out = jax.tree.map(lambda column: column[:HELD_OUT_ROWS], held_out)
    carry, losses = (params, jax.jit(contender.build(lambda _: 0.0).init)(params), statistics), []
    for batches in rows.reshape(QUARTERS, -1, task.batch_size)[:quarters]:
        carry, loss = train(task, contender, rate, quarters, carry, batches, training, held_out)
        losses.append(float(np.nan_to_num(loss, nan=np.inf)))
    return losses


@dataclasses.dataclass
class Benchmark:
    """Trains nine networks with o2bjax's optimisers at their defaults, and with Optax's at their best rates."""

    seeds: int = 3
    """Runs of each optimiser on each model."""
    cache: Path | None = None
    """A folder that keeps finished runs. Empty it after changing the code."""
    only: tuple[str, ...] = ()
    """Fill the cache for the models whose names hold one of these words, and report nothing."""
    large: bool = False
    """Train only the transformer that needs a GPU."""

    def __post_init__(self):
        if self.seeds < 2:
            sys.exit("--seeds must be at least 2, to give a spread.")
        self.tasks = LARGE_TASKS if self.large else TASKS
        self.run = functools.cache(self.run)

    def run(self, task, name, rate, seed, quarters):
        label = f"{task} {name} {rate} {seed} {quarters}"
        file = self.cache and self.cache / f"{label}.json"
        if file and file.exists():
            return json.loads(file.read_text())
        losses = curve(self.tasks[task], CONTENDERS[name], rate, seed, quarters)
        print(f"{label}: {losses[-1]:.3f}", file=sys.stderr)
        if file:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(losses))
        return losses

    def best_rate(self, task, name, quarters):
        """The rate that beats its half and its double on seed 0."""

        def loss(rate):
            return self.run(task, name, rate, 0, quarters)[-1]

        rate = self.tasks[task].first_rate
        while (best := min(rate, rate / 2, rate * 2, key=loss)) != rate:
            rate = best
        return rate

    def curves(self, task, name, quarters):
        """The rate, and the losses by seed and quarter. A rival is tuned and run anew for a shorter horizon."""
        is_ours = CONTENDERS[name].is_ours
        rate, length = (None, QUARTERS) if is_ours else (self.best_rate(task, name, quarters), quarters)
        return rate, np.array([self.run(task, name, rate, seed, length)[:quarters] for seed in range(self.seeds)])

    def report(self):
        if self.large:
            whole = {task: {name: self.curves(task, name, QUARTERS) for name in CONTENDERS} for task in self.tasks}
            return publish("networks-large", ["Model", *CONTENDERS], table_rows(whole)[:-1])
        tasks = [task for task in TASKS if not self.only or any(word in task for word in self.only)]
        quarter, whole = (
            {task: {name: self.curves(task, name, quarters) for name in CONTENDERS} for task in tasks}
            for quarters in (1, QUARTERS)
        )
        if not self.only:
            for table, results in ("networks", whole), ("networks-quarter", quarter):
                publish(table, ["Model", *CONTENDERS], table_rows(results))
            plot(whole)


def table_rows(results):
    rows = [[task, *(cell(*each) for each in by_name.values())] for task, by_name in results.items()]
    means = np.array([[curves[:, -1].mean() for _, curves in by_name.values()] for by_name in results.values()])
    ratios = np.exp(np.log(means / means[:, 1:2]).mean(axis=0))
    return [*rows, ["Geometric mean ÷ tuned Muon's", *(f"{ratio:.3f}" for ratio in ratios)]]


def cell(rate, curves):
    return f"{curves[:, -1].mean():.3f} ± {curves[:, -1].std(ddof=1):.3f}" + (f" at {rate:g}" if rate else "")


def plot(results):
    figure, axes = plt.subplots(3, 3, figsize=(11, 8), layout="constrained")
    for axis, (task, by_name) in zip(axes.flat, results.items(), strict=True):
        steps = np.arange(1, QUARTERS + 1) * TASKS[task].steps / QUARTERS
        for name, (_, curves) in by_name.items():
            style = ".-" if CONTENDERS[name].is_ours else ".--"
            (line,) = axis.plot(steps, curves.mean(axis=0), style, label=name.strip("`"))
            axis.fill_between(steps, curves.min(axis=0), curves.max(axis=0), color=line.get_color(), alpha=0.15, lw=0)
        axis.set_title(task)
        axis.grid(alpha=0.3)
    figure.supxlabel("Steps")
    figure.supylabel("Held-out loss: mean and range over seeds")
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=len(CONTENDERS))
    figure.savefig(FIGURES / "networks.png", dpi=100)


if __name__ == "__main__":
    tyro.cli(Benchmark).report()
