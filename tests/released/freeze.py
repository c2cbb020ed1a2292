"""Stores what the installed release makes of `cases.py`, in a zip file that is named after the release.

Run it once, from the release's own commit and on the oldest Python, as `python -m released.freeze` in `tests/`.
"""

import contextlib
import io
import json
import pickle
import re
import tempfile
import zipfile
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import tqdm
from released import cases

import o2bjax as o2b
from o2bjax.cli import main
from o2bjax.linear_model import O2BClassifier, O2BRegressor


def pickled(tree):
    """With NumPy arrays, so that the sample does not depend on how JAX pickles its own."""
    return pickle.dumps(jax.device_get(tree))


def runs(scratch):
    expected = {}
    for name, arguments in (cases.RUNS | {"sweep": cases.SWEEP}).items():
        result = o2b.drive(**arguments, steps=cases.SAVED_STEP, checkpoint=scratch / name)
        yield f"checkpoints/{name}", (scratch / name).read_bytes()
        yield f"results/{name}", pickled(result)
        expected[name] = cases.readings(o2b.drive(**arguments, steps=cases.LAST_STEP))
        with contextlib.suppress(AttributeError, pickle.PicklingError):  # A method that holds a closure has no pickle.
            yield f"settings/{name}", pickled((arguments["method"], arguments.get("certificate")))
    yield "readings.json", json.dumps(expected)
    yield "band", pickle.dumps(result.band())
    yield "play", pickled(o2b.play(cases.loss, cases.X0, (cases.X, cases.Y), cases.DESCENT))


def optax_states():
    expected = {}
    for name, tx in cases.OPTIMISERS.items():
        params, state = cases.train(tx, cases.X0, tx.init(jnp.asarray(cases.X0)), 0, cases.SAVED_STEP)
        yield f"optax/{name}", pickled((params, state))
        params, last = cases.train(tx, params, state, cases.SAVED_STEP, cases.LAST_STEP)
        expected[name] = {"layout": cases.layout(state), "average": o2b.averaged_params(last, params).tolist()}
    yield "optax.json", json.dumps(expected)


def estimators():
    fitted = O2BClassifier(random_state=0).fit(cases.X, cases.Y), O2BRegressor().partial_fit(cases.X, cases.Y)
    yield "estimators", pickle.dumps([(each, each.predict(cases.X)) for each in fitted])


def folders():
    """A results folder in its default place, interrupted in its second trial, and the curve that it would reach."""

    def interrupt(bar, steps):
        if steps and any(Path().glob("results/*/checkpoint-2.*")):
            raise KeyboardInterrupt

    Path("small.toml").write_text(cases.CONFIG)
    with mock.patch.object(tqdm.tqdm, "update", interrupt):
        assert main(["run", "small.toml"]) == 130
    for path in sorted(Path().glob("results/*/*")):
        yield f"folder/{path.as_posix()}", path.read_bytes()
    assert main(["run", "small.toml", "--out", "whole"]) == 0
    yield "curve.csv", Path("whole/curve.csv").read_bytes()


def flags():
    found = {}
    for command in "run", "fit", "predict":
        with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
            main([command, "--help"])
        found[command] = sorted(set(re.findall(r"--[a-z][a-z0-9-]+", text.getvalue())))
    return found


if __name__ == "__main__":
    target = Path(__file__).resolve().with_name(f"{o2b.__version__}.zip")
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.chdir(scratch),
        zipfile.ZipFile(target, "x", zipfile.ZIP_DEFLATED) as archive,
    ):
        interface = [("signatures.json", json.dumps(cases.signatures())), ("flags.json", json.dumps(flags()))]
        for name, content in *interface, *runs(Path()), *optax_states(), *estimators(), *folders():
            archive.writestr(name, content)
