"""What the later versions of the config add: the parts of a published protocol."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import special
from sklearn.datasets import load_breast_cancer, load_iris
from sklearn.linear_model import Lasso, LogisticRegression
from sklearn.preprocessing import normalize, scale

CONFIGS = Path(__file__).parents[2] / "configs"
SAMPLES = Path(__file__).parent / "samples"
SHORT = "--steps", 500, "--seeds", 2, "--out", "out"


def summary():
    return json.loads(Path("out/summary.json").read_bytes())


def optimum():
    row = pd.read_csv("out/curve.csv").iloc[-1]
    return row["objective"] - row["gap"]


def write_table(path, rows=80, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, 3))
    y = 2 * X[:, 0] + 3 + 0.1 * rng.normal(size=rows)
    pd.DataFrame(X, columns=list("abc")).assign(y=y).to_csv(path, index=False)
    return X, y


def test_version_2_of_the_config_against_scikit_learn(run):
    assert run(SAMPLES / "config-2.toml", "--out", "out")[0] == 0
    X, y = load_iris(return_X_y=True)
    X = normalize(scale(X))
    peer = LogisticRegression(tol=1e-10, max_iter=1000).fit(X, y)
    losses = -special.log_softmax(peer.decision_function(X), axis=1)[np.arange(150), y]
    assert optimum() == pytest.approx(losses.mean() + np.sum(peer.coef_**2) / 300, rel=1e-6)

    seeds, best = pd.read_csv("out/seeds.csv"), pd.read_csv("out/best.csv", index_col="method")
    assert seeds.groupby("method").size().to_dict() == {"Adam": 8, "OGD": 4} and set(seeds["horizon"]) == {38}
    means = seeds.groupby(["method", "setting"])["accuracy"].mean()
    assert best["mean"].to_dict() == pytest.approx(means.groupby("method").max().to_dict())
    assert b"<svg" in Path("out/convergence.svg").read_bytes()


def test_version_2_of_a_folder_opens_with_nothing_left_to_run(run):
    Path("out").mkdir()
    shutil.copy(SAMPLES / "progress-2.json", "out/progress.json")
    assert run(SAMPLES / "config-2.toml", "--out", "out")[0] == 0
    stored = json.loads((SAMPLES / "progress-2.json").read_bytes())
    gaps = [gap for trial in stored["by_seed"] for gap in trial["gap"]]
    assert stored["version"] == 2 and pd.read_csv("out/seeds.csv")["gap"].tolist() == pytest.approx(gaps, rel=1e-12)


def test_a_penalty_spares_the_intercept_and_a_test_file_is_scored(run):
    (X, y), (test_X, test_y) = write_table("train.csv"), write_table("test.csv", 30, seed=1)
    config = """horizons = 1
        metric = "test_rmse"
        problem = { loss = "Squared", intercept = true, penalty = { name = "L1", strength = 0.2 } }
        methods = [{ learner = { name = "OGD", step_size = 0.05 } }]"""
    assert run(*SHORT, "--seeds", 1, "--data", "train.csv", "--test", "test.csv", config=config)[0] == 0
    peer = Lasso(0.2, tol=1e-12).fit(X, y)
    assert optimum() == pytest.approx(np.mean((peer.predict(X) - y) ** 2) / 2 + 0.2 * abs(peer.coef_).sum(), rel=1e-6)
    x = np.array(summary()["methods"][0]["x"])
    assert pd.read_csv("out/best.csv")["mean"][0] == pytest.approx(
        np.std(errors := test_X @ x[:3] + x[3] - test_y, mean=0)
    )
    assert x[1] == x[2] == 0 and abs(errors.mean()) < 0.2


OWN = """
import jax.numpy as jnp
import o2bjax as o2b

def quartic(x, example):
    return (example[0] @ x - example[1]) ** 4

def gentle(step_size):
    return o2b.learners.AdaGrad(step_size)

class Bare(o2b.Method):
    def init(self, x0):
        return self.learner.init(x0)

    def query(self, state):
        return self.learner.iterate(state)

    def update(self, state, grad):
        return self.learner.update(state, grad)

    average = query
"""


def test_a_conversion_that_weights_no_rounds_runs_without_regret(run, monkeypatch):
    monkeypatch.delitem(sys.modules, "own_method", raising=False)
    Path("own_method.py").write_text(OWN)
    config = """horizons = 1
        methods = [{ conversion = "own_method:Bare", learner = { name = "OGD", step_size = 0.01 } }]"""
    assert run(*SHORT, "--allow-imports", config=config)[0] == 0
    (point,) = summary()["methods"][0]["curve"]
    assert point["gap"] > 0 and point["regret"] is None and point["bound"] is None


@pytest.mark.slow
def test_a_module_is_imported_only_with_the_flag(run, monkeypatch):
    monkeypatch.delitem(sys.modules, "own_parts", raising=False)
    Path("own_parts.py").write_text(OWN)
    write_table("train.csv")
    config = """horizons = 1
        problem = { data = "train.csv", loss = "own_parts:quartic", intercept = true }
        methods = [{ learner = { name = "own_parts:gentle", step_size = "30 / T**0.25" } }]"""
    status, _, errors = run(*SHORT, config=config)
    assert status == 1 and "--allow-imports" in errors and "own_parts" not in sys.modules
    assert run("--steps", 20_000, "--seeds", 1, "--out", "out", "--allow-imports", config=config)[0] == 0
    assert 0 < optimum() < 1e-3 and summary()["methods"][0]["x"] == pytest.approx([2, 0, 0, 3], abs=0.5)


@pytest.mark.slow
def test_the_protocol_of_defazio_et_al_fits_in_forty_lines_and_runs(run):
    text = (CONFIGS / "schedule_free.toml").read_text()
    assert len(text.splitlines()) <= 40
    status, printed, _ = run(
        "--epochs", 5, "--seeds", 2, "--out", "out", config=text.replace(', "breast_cancer", "digits"', "")
    )
    best = pd.read_csv("out/best.csv")
    assert status == 0 and len(best) == 8 and "Linear decay" in printed
    assert (best["mean"] > 0).all() and (best["mean"] < 0.3).all() and Path("out/convergence.png").exists()
    assert len(pd.read_csv("out/wine/seeds.csv")) == 4 * 9 * 2


@pytest.mark.slow
def test_a_config_varies_the_penalty_and_the_batch_size_and_takes_the_hooks(run):
    assert run(SAMPLES / "config-4.toml", "--out", "out")[0] == 0
    table, (X, y) = pd.read_csv("out/seeds.csv"), load_breast_cancer(return_X_y=True)
    clipped, averaged = (table[table["method"] == name] for name in ("Clipped", "Averaged"))
    assert clipped.groupby("rows")["horizon"].max().to_dict() == {2: 569, 8: 143}
    assert clipped["state.learner.step_size"].between(0, 0.050001).all() and averaged["coverage"].between(0, 1).all()
    for strength, rows in table.groupby("strength"):
        w = LogisticRegression(C=1 / (569 * strength), fit_intercept=False, tol=1e-10).fit(scale(X), y).coef_[0]
        least = np.logaddexp(0, (1 - 2 * y) * (scale(X) @ w)).mean() + strength * w @ w / 2
        np.testing.assert_allclose(rows["objective"] - rows["gap"], least, rtol=1e-5)
    assert len(pd.read_csv("out/best.csv")) == 2 and set(pd.read_csv("out/best.csv")["setting"].str[:8]) == {"strength"}
