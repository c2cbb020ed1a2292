"""Whatever an earlier release stored still opens and carries on, and whatever it offered is still there."""

import json
import pickle
import zipfile
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from released import cases, freeze
from safetensors.numpy import load

import o2bjax as o2b
from o2bjax.cli import main
from o2bjax.driver._position import Position

RELEASES = sorted(Path(__file__).parent.glob("*.zip"))
RUNS = cases.RUNS | {"sweep": cases.SWEEP}


@pytest.fixture(params=RELEASES, ids=lambda path: path.stem)
def frozen(request):
    return zipfile.Path(request.param)


def assert_same_readings(result, frozen, name):
    expected = json.loads((frozen / "readings.json").read_text())[name]
    np.testing.assert_allclose(cases.readings(result), expected, rtol=1e-3, atol=1e-4)


def test_every_public_name_takes_the_arguments_that_it_took(frozen):
    # A default that is a domain prints its new setting too.
    now = {name: [each.replace(", axis=None)", ")") for each in given] for name, given in cases.signatures().items()}
    for name, earlier in json.loads((frozen / "signatures.json").read_text()).items():
        positional = [parameter for parameter in earlier if not parameter.endswith("*")]
        assert now[name][: len(positional)] == positional, name
        assert set(earlier) <= set(now[name]), name
        assert all("=" in added or added.startswith("**") for added in set(now[name]) - set(earlier)), name


def test_every_flag_is_still_there(frozen):
    now = freeze.flags()
    for command, flags in json.loads((frozen / "flags.json").read_text()).items():
        assert set(flags) <= set(now[command])


def test_the_engine_still_offers_the_driver():
    from o2bjax.engine import CheckpointError, drive

    assert (CheckpointError, drive) == (o2b.CheckpointError, o2b.drive)


@pytest.mark.parametrize("name", RUNS)
def test_a_checkpoint_is_recognised_and_its_tensors_keep_their_names(frozen, name, tmp_path, monkeypatch):
    """The run is cut short once the checkpoint has been accepted, and without jit the cases share their compiling."""

    def cut_short(plan):
        raise InterruptedError(plan.progress)

    monkeypatch.setattr(Position, "first", cut_short)
    (tmp_path / "run").write_bytes(content := (frozen / "checkpoints" / name).read_bytes())
    with (
        pytest.warns(UserWarning, match="bits may differ"),
        pytest.raises(InterruptedError) as caught,
        jax.disable_jit(),
    ):
        o2b.drive(**RUNS[name], steps=cases.LAST_STEP, checkpoint=tmp_path / "run")
    stored = {key: tensor for key, tensor in load(content).items() if key.startswith("progress")}
    now = {
        f"progress{jax.tree_util.keystr(path)}": leaf for path, leaf in jax.tree.leaves_with_path(caught.value.args[0])
    }
    assert {key: (now[key].dtype, now[key].shape) for key in stored} == {
        k: (v.dtype, v.shape) for k, v in stored.items()
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_a_checkpoint_and_a_pickled_result_carry_on(frozen, name, tmp_path):
    (tmp_path / "run").write_bytes((frozen / "checkpoints" / name).read_bytes())
    with pytest.warns(UserWarning, match="bits may differ"):
        assert_same_readings(o2b.drive(**RUNS[name], steps=cases.LAST_STEP, checkpoint=tmp_path / "run"), frozen, name)
    earlier = pickle.loads((frozen / "results" / name).read_bytes())
    assert_same_readings(
        o2b.drive(**RUNS[name], steps=cases.LAST_STEP - cases.SAVED_STEP, resume=earlier), frozen, name
    )


def test_pickled_results_and_settings_open(frozen):
    for file in (frozen / "results").iterdir():
        result = pickle.loads(file.read_bytes())
        assert np.all(result.step == cases.SAVED_STEP) and np.all(np.isfinite(cases.readings(result)))
        assert repr(jax.tree.map(np.asarray, result)).startswith(("Result(x=", "SweepResult(x="))
    for file in (frozen / "settings").iterdir():
        run = RUNS[file.name]
        leaves, structure = jax.tree.flatten(pickle.loads(file.read_bytes()))
        wanted, wanted_structure = jax.tree.flatten((run["method"], run.get("certificate")))
        assert structure == wanted_structure and all(map(np.array_equal, leaves, wanted))
    assert pickle.loads((frozen / "band").read_bytes()).mean.shape == (2,)
    assert pickle.loads((frozen / "play").read_bytes()).losses.shape == cases.Y.shape


def test_pickled_estimators_predict_as_they_did(frozen):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("warnings.warn", lambda *_, **__: None)  # scikit-learn warns of its own version.
        estimators = pickle.loads((frozen / "estimators").read_bytes())
    for estimator, predictions in estimators:
        np.testing.assert_allclose(estimator.predict(cases.X), predictions, rtol=1e-6)
        carried_on = estimator.partial_fit(cases.X[:2], cases.Y[:2]).predict(cases.X)
        assert np.corrcoef(carried_on, predictions)[0, 1] > 0.9


def test_optax_states_keep_their_layout(frozen):
    for name, expected in json.loads((frozen / "optax.json").read_text()).items():
        state = jax.eval_shape(cases.OPTIMISERS[name].init, cases.X0)
        assert cases.layout(state) == expected["layout"], name
        stored = pickle.loads((frozen / "optax" / name).read_bytes())[1]
        assert jax.tree.structure(stored) == jax.tree.structure(state), name


@pytest.mark.slow
@pytest.mark.parametrize("name", cases.OPTIMISERS)
def test_an_optax_state_carries_on(frozen, name):
    params, state = pickle.loads((frozen / "optax" / name).read_bytes())
    params, state = cases.train(cases.OPTIMISERS[name], params, state, cases.SAVED_STEP, cases.LAST_STEP)
    expected = json.loads((frozen / "optax.json").read_text())[name]["average"]
    np.testing.assert_allclose(o2b.averaged_params(state, params), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_an_unfinished_results_folder_is_found_and_carries_on(frozen, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (stored,) = (frozen / "folder" / "results").iterdir()
    (folder := Path("results", stored.name)).mkdir(parents=True)
    for file in stored.iterdir():
        (folder / file.name).write_bytes(file.read_bytes())
    Path("small.toml").write_text(cases.CONFIG)
    assert main(["run", "small.toml"]) == 0
    errors = capsys.readouterr().err
    assert "other library versions" in errors and f"Carrying on from {folder}" in errors
    with (frozen / "curve.csv").open() as expected:
        earlier = pd.read_csv(expected)
    pd.testing.assert_frame_equal(pd.read_csv(folder / "curve.csv").iloc[:, : earlier.shape[1]], earlier, rtol=1e-3)
