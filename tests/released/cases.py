"""The calls of all the releases, and what is read from their results. A release stores all that exist by then."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from released import cases_0_1, cases_0_2, cases_0_3
from released.cases_0_1 import LAST_STEP, SAVED_STEP, X0, X, Y

import o2bjax as o2b

RUNS = cases_0_1.RUNS | cases_0_2.RUNS | cases_0_3.RUNS
LAYER_OPTIMISERS = cases_0_2.LAYER_OPTIMISERS | cases_0_3.LAYER_OPTIMISERS
OPTIMISERS = cases_0_1.OPTIMISERS | cases_0_2.OPTIMISERS | LAYER_OPTIMISERS
CONFIGS = {"small": cases_0_1.CONFIG} | cases_0_2.CONFIGS | cases_0_3.CONFIGS
FILES, MODELS = cases_0_2.FILES | cases_0_3.FILES, cases_0_2.MODELS | cases_0_3.MODELS


def drive(name, first=0, last=LAST_STEP, **options):
    """Makes the steps of a run from `first` to `last`. A memory-mapped file goes into the working folder."""
    run = dict(RUNS[name])
    if run["data"] == "memmap":
        if not Path("rows.npy").exists():
            np.save("rows.npy", X)
        run["data"] = np.load("rows.npy", mmap_mode="r"), Y
    elif run["data"] == "iterator":
        run["data"] = ((X[[step % len(Y)]], Y[[step % len(Y)]]) for step in range(first, last))
    return o2b.drive(**run, steps=last - first, **options)


def start_of(name):
    return jax.tree.map(jnp.asarray, cases_0_2.LAYER if name in LAYER_OPTIMISERS else X0)


def train(name, params, state, first=SAVED_STEP, last=LAST_STEP):
    """The parameters and the state after an optimiser's updates from `first` to `last`."""
    loss = cases_0_2.layer_loss if name in LAYER_OPTIMISERS else cases_0_1.loss

    def step(t, carry):
        params, state = carry
        example = jnp.asarray(X)[t % len(Y)], jnp.asarray(Y)[t % len(Y)]
        updates, state = OPTIMISERS[name].update(jax.grad(loss)(params, example), state, params)
        return optax.apply_updates(params, updates), state

    return jax.lax.fori_loop(first, last, step, (params, state))


def numbers(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)]).tolist()


def readings(result):
    """The numbers that a run must still reach after an upgrade."""
    certificates = jax.tree.leaves(result.certificate, lambda node: isinstance(node, o2b.certificates.Certificate))
    regret = result.regret and (result.regret.linearised, result.regret.bound)
    return numbers([result.x, regret, [each.gap for each in certificates], result.loss_state, result.interval])


def scores(estimator, rows):
    return getattr(estimator, "decision_function", estimator.predict)(rows)


def layout(tree):
    """Each leaf's name, dtype and shape, by which Orbax and Flax restore an Optax state."""
    leaves = jax.tree.leaves_with_path(tree)
    return [f"{jax.tree_util.keystr(path)} {leaf.dtype}{list(leaf.shape)}" for path, leaf in leaves]
