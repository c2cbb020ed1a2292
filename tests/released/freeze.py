"""Stores what the installed release makes of `cases.py`, in a zip file that is named after the release.

Run it once, from the release's own commit and on the oldest Python, as `python -m released.freeze` in `tests/`.
"""

import contextlib
import json
import pickle
import tempfile
import zipfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import tqdm
from released import cases, cases_0_2, cases_0_3, interface
from released.cases_0_1 import DESCENT, LAST_STEP, SAVED_STEP, X0, X, Y, loss
from sklearn.base import clone, is_classifier

import o2bjax as o2b
from o2bjax import models
from o2bjax.cli import main
from o2bjax.linear_model import O2BClassifier, O2BRegressor


def pickled(tree):
    """With NumPy arrays, so that the sample does not depend on how JAX pickles its own."""
    return pickle.dumps(jax.device_get(tree))


def names():
    yield "signatures.json", json.dumps(interface.signatures())
    yield "flags.json", json.dumps(interface.flags())
    yield "names.json", json.dumps(interface.names_in_the_manual())


def runs():
    expected = {}
    for name, arguments in cases.RUNS.items():
        result = cases.drive(name, last=SAVED_STEP, checkpoint=name)
        yield f"checkpoints/{name}", Path(name).read_bytes()
        yield f"results/{name}", pickled(result)
        expected[name] = cases.readings(cases.drive(name))
        with contextlib.suppress(AttributeError, pickle.PicklingError):  # A method that holds a closure has no pickle.
            yield f"settings/{name}", pickled((arguments["method"], arguments.get("certificate")))
        if arguments.get("penalty") is not None:
            yield f"penalties/{name}", pickled(arguments["penalty"])
    yield "readings.json", json.dumps(expected)
    yield "band", pickle.dumps(cases.drive("sweep", last=SAVED_STEP).band())
    yield "play", pickled(o2b.play(loss, X0, (X, Y), DESCENT))


def other_results():
    games = (o2b.minimax(*cases_0_2.GAME, steps=steps) for steps in (SAVED_STEP, LAST_STEP))
    yield "minimax", pickled(tuple(games))
    penalty = o2b.penalties.L2(0.1)
    yield "solution", pickle.dumps(o2b.solve(loss, X0, (X, Y), penalty=penalty))
    yield "proof", pickle.dumps(o2b.certify(loss, X0, (X, Y), penalty=penalty))
    yield "constrained", pickle.dumps(o2b.solve(loss, X0, (X, Y), penalty=penalty, constraints=cases_0_3.CONSTRAINTS))
    rows = cases_0_2.DENSE, cases_0_2.SCORES + cases_0_2.ROWS % 2
    yield "uncertainty", pickle.dumps(o2b.uncertainty(o2b.losses.Squared(), np.linalg.lstsq(*rows)[0], rows))
    table = o2b.compare(loss, X0, (X, Y), {"OGD": cases_0_2.GRID}, steps=SAVED_STEP, seeds=2)
    table.results = jax.device_get(table.results)
    yield "comparison", pickle.dumps((table, table.best().to_dict()))


def optax_states():
    expected = {}
    for name, tx in cases.OPTIMISERS.items():
        params, state = cases.train(name, cases.start_of(name), tx.init(cases.start_of(name)), 0, SAVED_STEP)
        yield f"optax/{name}", pickled((params, state))
        params, last = cases.train(name, params, state)
        expected[name] = {"layout": cases.layout(state), "average": cases.numbers(o2b.averaged_params(last, params))}
    yield "optax.json", json.dumps(expected)


def estimators():
    fitted = O2BClassifier(random_state=0).fit(X, Y), O2BRegressor().partial_fit(X, Y)
    yield "estimators", pickle.dumps([(each, each.predict(X)) for each in fitted])
    for name, (estimator, rows, targets) in cases_0_2.FITS.items():
        estimator = clone(estimator).fit(rows, targets)
        attributes = [each for each in vars(estimator) if each.endswith("_")]
        yield f"fits/{name}", pickle.dumps((estimator, attributes, cases.scores(estimator, rows)))
    for name, (estimator, rows, targets) in cases_0_2.STREAMS.items():
        classes, half = {"classes": np.unique(targets)} if is_classifier(estimator) else {}, len(targets) // 2
        estimator = clone(estimator).partial_fit(rows[:half], targets[:half], **classes)
        stored, before = pickle.dumps(estimator), cases.scores(estimator, rows)
        after = cases.scores(estimator.partial_fit(rows[half:], targets[half:]), rows)
        yield f"streams/{name}", pickle.dumps((pickle.loads(stored), before, after))


def model_files():
    for name, content in cases.FILES.items():
        Path(name).write_text(content)
    for name, arguments in cases.MODELS.items():
        assert main(["fit", *arguments.split(), "--out", "model"]) == 0
        assert main(["predict", "model", arguments.split()[0], "--out", "answers.csv"]) == 0
        yield f"models/{name}/file", Path("model").read_bytes()
        yield f"models/{name}/pickle", pickle.dumps(models.load("model"))
        yield f"models/{name}/answers.csv", Path("answers.csv").read_bytes()


def folders():
    """Each config's folder in its default place, interrupted in a second trial, and the folder that it would become."""

    def interrupt(bar, steps):
        if steps and any(Path("results").glob(f"{name}-*/**/checkpoint-2.*")):
            raise KeyboardInterrupt

    for name, config in cases.CONFIGS.items():
        Path(f"{name}.toml").write_text(config)
        with mock.patch.object(tqdm.tqdm, "update", interrupt):
            assert main(["run", f"{name}.toml"]) == 130
        assert main(["run", f"{name}.toml", "--out", f"finished/{name}"]) == 0
    for place, folder in ("folder/", "results"), ("", "finished"):
        for path in sorted(Path(folder).rglob("*.*")):
            if path.suffix != ".png" and path.name != "wealth.csv":  # These are large, and nothing reads them back.
                yield place + path.as_posix(), path.read_bytes()


if __name__ == "__main__":
    target = Path(__file__).resolve().with_name(f"{o2b.__version__}.zip")
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.chdir(scratch),
        zipfile.ZipFile(target, "x", zipfile.ZIP_DEFLATED) as archive,
    ):
        for part in names, model_files, folders, estimators, other_results, optax_states, runs:
            for name, content in part():
                archive.writestr(name, content)
