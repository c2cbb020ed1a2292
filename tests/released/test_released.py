"""Whatever an earlier release stored still opens and carries on, and whatever it offered is still there."""

import json
import pickle
import pkgutil
import re
import zipfile
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from released import cases, cases_0_1, cases_0_2, interface
from released.cases_0_1 import LAST_STEP, SAVED_STEP
from safetensors.numpy import load

import o2bjax as o2b
from o2bjax.cli import main
from o2bjax.driver._position import Position

RELEASES = {path.stem: zipfile.Path(path) for path in sorted(Path(__file__).parent.glob("*.zip"))}
NEWEST = max(RELEASES)
# The changelog has the upgrade step for each of these.
CHANGED = {
    "o2bjax.Solution": {"reason=None": "status"},
    "o2bjax.Proof": {"reason=None": "status"},
    "o2bjax.solve": {"rtol=0.001": "rtol=None", "atol=0.0": "atol=None"},
    "o2bjax.schedule_free_muon": {
        "learning_rate=0.02": "learning_rate=None",
        "warmup_steps=50*": "warmup_steps=10*",
        "b1=0.7*": "b1=0.6*",
        "weight_decay=0.02*": "weight_decay=0.1*",
    },
}

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


def matching(release, pattern):
    """The files and folders that match, as with `glob`, which a zip file has only from Python 3.12."""
    expression = pattern.replace("*", "[^/]+")
    return [release / name for name in release.root.namelist() if re.fullmatch(expression, name)]


def each(pattern, releases=RELEASES):
    """Gives a test every stored `file` that matches, in every release that has one."""
    files = {f"{release} {file.at}": file for release in releases for file in matching(RELEASES[release], pattern)}
    assert files
    return pytest.mark.parametrize("file", files.values(), ids=files)


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def beside(file, name):
    return zipfile.Path(file.root, name)


def unpickled(file):
    return pickle.loads(file.read_bytes())


def extract(folder, target):
    for name in folder.root.namelist():
        if name.startswith(folder.at) and not name.endswith("/"):
            (path := Path(target, name.removeprefix(folder.at))).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(folder.root.read(name))


def assert_same_readings(result, file):
    expected = json.loads(beside(file, "readings.json").read_text())[file.name]
    np.testing.assert_allclose(cases.readings(result), expected, rtol=1e-3, atol=1e-4)


def assert_same_tree(stored, wanted):
    assert jax.tree.structure(stored) == jax.tree.structure(wanted)
    assert all(map(np.array_equal, jax.tree.leaves(stored), jax.tree.leaves(wanted)))


def assert_same_table(path, stored, rtol):
    with stored.open() as text:
        earlier = pd.read_csv(text)
    pd.testing.assert_frame_equal(pd.read_csv(path)[earlier.columns], earlier, rtol=rtol)


@each("signatures.json")
def test_every_public_name_takes_the_arguments_that_it_took(file):
    def plain(parameters):
        """A default that is a domain prints settings that were added later."""
        return [parameter.replace(", axis=None)", ")") for parameter in parameters]

    signatures = interface.signatures()
    for name, parameters in json.loads(file.read_text()).items():
        earlier, now = plain(parameters), plain(signatures[name])
        earlier = [CHANGED.get(name, {}).get(parameter, parameter) for parameter in earlier]
        positional = [parameter for parameter in earlier if "*" not in (parameter[0], parameter[-1])]
        assert now[: len(positional)] == positional, name
        assert set(earlier) <= set(now), name
        assert all("=" in added or added.startswith("**") for added in set(now) - set(earlier)), name


@each("names.json")
def test_every_name_in_the_manual_is_still_there(file):
    assert all(pkgutil.resolve_name(name) is not None for name in json.loads(file.read_text()))


@each("flags.json")
def test_every_flag_is_still_there(file):
    now = interface.flags()
    for command, flags in json.loads(file.read_text()).items():
        assert set(flags) <= set(now[command])


@each("checkpoints/*", [NEWEST])
def test_a_checkpoint_is_recognised_and_its_tensors_keep_their_names(file, monkeypatch):
    """The run is cut short once the checkpoint has been accepted, and without jit the cases share their compiling."""

    def cut_short(plan):
        raise InterruptedError(plan.progress)

    monkeypatch.setattr(Position, "first", cut_short)
    Path("run").write_bytes(file.read_bytes())
    with (
        pytest.warns(UserWarning, match="bits may differ"),
        pytest.raises(InterruptedError) as caught,
        jax.disable_jit(),
    ):
        cases.drive(file.name, checkpoint="run")
    stored = {key: tensor for key, tensor in load(file.read_bytes()).items() if key.startswith("progress")}
    now = {
        f"progress{jax.tree_util.keystr(path)}": leaf for path, leaf in jax.tree.leaves_with_path(caught.value.args[0])
    }
    assert {key: (now[key].dtype, now[key].shape) for key in stored} == {
        k: (v.dtype, v.shape) for k, v in stored.items()
    }


@pytest.mark.slow
@pytest.mark.exhaustive
@each("checkpoints/*")
def test_a_checkpoint_and_a_pickled_result_carry_on(file):
    Path("run").write_bytes(file.read_bytes())
    with pytest.warns(UserWarning, match="bits may differ"):
        assert_same_readings(cases.drive(file.name, checkpoint="run"), file)
    earlier = unpickled(beside(file, f"results/{file.name}"))
    assert_same_readings(cases.drive(file.name, SAVED_STEP, resume=earlier), file)


@pytest.mark.parametrize("release", RELEASES.values(), ids=RELEASES)
def test_pickled_results_and_settings_open(release):
    for file in matching(release, "results/*"):
        result = unpickled(file)
        assert np.all(result.step == SAVED_STEP) and np.all(np.isfinite(cases.numbers(result.x)))
        assert repr(jax.tree.map(np.asarray, result)).startswith(("Result(x=", "SweepResult(x="))
    for file in matching(release, "settings/*"):
        run = cases.RUNS[file.name]
        assert_same_tree(unpickled(file), (run["method"], run.get("certificate")))
    for file in matching(release, "penalties/*"):
        assert_same_tree(unpickled(file), cases.RUNS[file.name]["penalty"])
    assert unpickled(release / "band").mean.shape == (2,)
    assert unpickled(release / "play").losses.shape == cases_0_1.Y.shape


@each("solution")
def test_a_pickled_solution_proof_and_comparison_open(file):
    solution, proof, (table, best) = (unpickled(beside(file, name)) for name in ("solution", "proof", "comparison"))
    assert solution.converged and solution.history.values[-1] == solution.value and "gap" in repr(solution)
    assert proof.floor - solution.gap <= proof.value - solution.value <= proof.gap and "gap" in repr(proof)
    pd.testing.assert_frame_equal(table.best(), pd.DataFrame(best).rename_axis("method"))
    assert table.results["OGD"].x.shape == (2, 2, 3) and "objective" in repr(table)


@each("constrained")
def test_a_pickled_constrained_solution_and_standard_errors_open(file):
    solution, errors = unpickled(file), unpickled(beside(file, "uncertainty"))
    assert solution.converged and solution.violation < 1e-5 and solution.x.sum() == pytest.approx(0.25, abs=1e-5)
    assert list(map(np.shape, solution.multipliers)) == [(2,), ()]
    np.testing.assert_allclose(errors.standard_errors**2, np.diag(errors.covariance))


@pytest.mark.slow
@each("minimax")
def test_a_pickled_game_carries_on(file):
    earlier, last = unpickled(file)
    result = o2b.minimax(*cases_0_2.GAME, steps=LAST_STEP - SAVED_STEP, resume=earlier)
    reached, expected = (cases.numbers([game.x, game.y, game.certificate.gap]) for game in (result, last))
    np.testing.assert_allclose(reached, expected, rtol=1e-3)


@each("estimators")
def test_pickled_estimators_predict_as_they_did(file):
    X, Y = cases_0_1.X, cases_0_1.Y
    for estimator, predictions in unpickled(file):
        np.testing.assert_allclose(estimator.predict(X), predictions, rtol=1e-6)
        carried_on = estimator.partial_fit(X[:2], Y[:2]).predict(X)
        assert np.corrcoef(carried_on, predictions)[0, 1] > 0.9


@each("fits/*")
def test_a_pickled_fit_keeps_its_attributes_and_its_scores(file):
    estimator, attributes, scores = unpickled(file)
    assert all(hasattr(estimator, name) for name in attributes) and repr(estimator)
    np.testing.assert_allclose(cases.scores(estimator, cases_0_2.FITS[file.name][1]), scores, rtol=1e-9)


@pytest.mark.slow
@each("streams/*")
def test_an_estimator_pickled_in_the_middle_of_a_stream_trains_on_as_it_would_have(file):
    (estimator, before, after), (_, rows, targets) = unpickled(file), cases_0_2.STREAMS[file.name]
    np.testing.assert_allclose(cases.scores(estimator, rows), before, rtol=1e-9)
    estimator.partial_fit(rows[len(targets) // 2 :], targets[len(targets) // 2 :])
    np.testing.assert_allclose(cases.scores(estimator, rows), after, rtol=1e-3, atol=1e-3)


@each("models/*/file")
def test_a_model_file_and_a_pickled_model_predict_as_they_did(file):
    table = cases.MODELS[file.parent.name].split()[0]
    Path(table).write_text(cases.FILES[table])
    Path("file").write_bytes(file.read_bytes())
    unpickled(file.parent / "pickle").save("pickle")
    for model in "file", "pickle":
        assert main(["predict", model, table, "--out", "answers.csv"]) == 0 and main(["show", model]) == 0
        assert_same_table("answers.csv", file.parent / "answers.csv", rtol=1e-9)


@each("optax.json")
def test_optax_states_keep_their_layout(file):
    for name, expected in json.loads(file.read_text()).items():
        state = jax.eval_shape(cases.OPTIMISERS[name].init, cases.start_of(name))
        assert cases.layout(state) == expected["layout"], name
        assert jax.tree.structure(unpickled(beside(file, f"optax/{name}"))[1]) == jax.tree.structure(state), name


@pytest.mark.slow
@each("optax/*")
def test_an_optax_state_carries_on(file):
    params, state = cases.train(file.name, *unpickled(file))
    expected = json.loads(beside(file, "optax.json").read_text())[file.name]["average"]
    np.testing.assert_allclose(cases.numbers(o2b.averaged_params(state, params)), expected, rtol=1e-4, atol=1e-5)


@each("optax/muon*")
def test_a_state_of_muon_trains_on_under_the_new_defaults(file):
    params, state = unpickled(file)
    tx = o2b.schedule_free_muon(matrices=cases_0_2.MUON["matrices"], lean="lean" in file.name)
    before = o2b.averaged_params(state, params)
    updates, state = jax.jit(tx.update)(jax.tree.map(np.zeros_like, params), state, params)
    after = o2b.averaged_params(state, jax.tree.map(np.add, params, updates))
    np.testing.assert_allclose(cases.numbers(after), cases.numbers(before), atol=0.02)


@pytest.mark.slow
@each("folder/results/*/")
def test_an_unfinished_results_folder_is_found_and_carries_on(file, capsys):
    name, folder = file.name.rpartition("-")[0], Path("results", file.name)
    extract(file, folder)
    Path(f"{name}.toml").write_text(cases.CONFIGS[name])
    assert main(["run", f"{name}.toml"]) == 0
    errors = capsys.readouterr().err
    assert "other library versions" in errors and f"Carrying on from {folder}" in errors
    # The sample of 0.1.0 has one finished curve, at its top.
    finished = beside(file, f"finished/{name}/" if beside(file, "finished/").exists() else "")
    curves = list(folder.rglob("curve.csv"))
    for curve in curves:
        assert_same_table(curve, finished / curve.relative_to(folder).as_posix(), rtol=1e-3)
    assert curves


@pytest.mark.slow
@each("finished/*/")
def test_a_finished_results_folder_gives_the_same_tables_again(file):
    extract(file, "out")
    Path("config.toml").write_text(cases.CONFIGS[file.name])
    assert main(["run", "config.toml", "--out", "out"]) == 0
    tables = list(Path("out").rglob("[bcs]*.csv"))
    for table in tables:
        assert_same_table(table, file / table.relative_to("out").as_posix(), rtol=1e-9)
    assert tables
