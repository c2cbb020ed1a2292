import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors import safe_open
from sklearn.linear_model import LogisticRegression

from o2bjax import models
from o2bjax.cli import main
from o2bjax.datasets import read
from o2bjax.linear_model import O2BRegressor, O2BRegressorCV
from o2bjax.losses import Huber
from o2bjax.models import _commands

FROZEN = Path(__file__).with_name("model-v1.safetensors")
rng = np.random.default_rng(0)
SIZES, COLOURS = rng.normal(500, 100, 60).round(1), rng.choice(["red", "blue"], 60)
SCORES = (SIZES - 500) / 50 + 2 * (COLOURS == "red") - 1 + rng.normal(size=60)


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_table(labels):
    rows = (f"{label},{size},{colour}\n" for label, size, colour in zip(labels, SIZES, COLOURS, strict=True))
    Path("train.csv").write_text("outcome,size,colour\n" + "".join(rows))


def predictions(model="m", file="train.csv"):
    assert main(["predict", str(model), file, "--out", "p.csv"]) == 0
    with open("p.csv", newline="") as table:
        return list(csv.DictReader(table))


def fit(*flags):
    return main(["fit", "train.csv", "--label", "outcome", "--out", "m", *flags])


def test_classes_and_probabilities_with_columns_matched_by_name(capsys):
    write_table(np.where(SCORES > 0, "=sold", "kept"))
    assert fit("--test", "train.csv", "--tol", "1e-7") == 0
    printed = capsys.readouterr().out
    assert all(words in printed for words in ("Task: classification", "epoch 1", "certified gap", "Test accuracy"))
    Path("new.csv").write_text("COLOUR;Size\nred;700,5\nblue;300,5\n")
    rows = predictions(file="new.csv")
    assert [row["prediction"] for row in rows] == ["'=sold", "kept"]
    data = read("train.csv", label="outcome")
    peer = LogisticRegression(C=1e4 / 60, solver="newton-cholesky", tol=1e-10).fit(data.X, data.y)
    ours = [float(row["probability_kept"]) for row in predictions()]
    np.testing.assert_allclose(ours, peer.predict_proba(data.X)[:, 1], atol=2e-3)


@pytest.mark.parametrize(
    ("labels", "flags", "task", "seen"),
    [
        (np.where(SCORES > 0, "0.5", "1.50"), [], "classification", {"0.5", "1.50"}),
        (np.digitize(SCORES, [-1, 1]), [], "classification", {"0", "1", "2"}),
        (np.digitize(SCORES, [-1, 1]), ["--task", "regression"], "regression", None),
        (SCORES, [], "regression", None),
    ],
)
def test_the_task_follows_the_labels_unless_a_flag_says_otherwise(labels, flags, task, seen, capsys):
    write_table(labels)
    assert fit(*flags) == 0
    assert f"Task: {task}" in capsys.readouterr().out
    predicted = [row["prediction"] for row in predictions()]
    if seen:
        assert set(predicted) == seen
    else:
        design = np.c_[SIZES, COLOURS == "red", np.ones(60)]
        np.testing.assert_allclose(np.array(predicted, float), design @ np.linalg.lstsq(design, labels)[0], atol=0.01)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--task", "regression"], "needs numbers"),
        (["--task", "regression", "--loss", "hinge"], "is for classification"),
        (["--out", "train.csv"], "overwrite"),
        (["--out", "nowhere/m"], "folder"),
        (["--quantile", "0.9"], "--loss quantile"),
        (["--alpha", "-1"], "alpha"),
        (["--alpha", "auto", "--penalty", "none"], "needs a penalty"),
        (["--holdout", "20"], "between 0 and 1"),
        (["--offset", "size"], "for regression"),
        (["--stream", "--holdout", "0.2"], "progressive loss"),
        (["--test", "absent.csv"], "absent.csv"),
    ],
)
def test_mistakes_are_named_and_write_nothing(flags, named, capsys):
    write_table(np.where(SCORES > 0, "yes", "no"))
    assert fit(*flags) == 1
    assert named in capsys.readouterr().err
    assert [path.name for path in Path().iterdir()] == ["train.csv"]


def test_a_loaded_model_goes_on_learning_as_the_saved_one_would():
    write_table(150 + SCORES)
    assert fit() == 0
    data, estimator = read("train.csv", label="outcome"), models.load("m").estimator
    before = estimator.score(data.X, data.y)
    assert estimator.partial_fit(data.X[:1], data.y[:1]).score(data.X, data.y) > before - 0.05


def test_the_frozen_model_opens_whole():
    model = models.load(FROZEN)
    assert model.schema.feature_names == ["size", "colour=blue", "colour=red"]
    assert (model.estimator.alpha, model.estimator.classes_.tolist()) == (0.1, ["no", "yes"])
    Path("new.csv").write_text("size,colour\n1,blue\n9,red\n")
    rows = predictions(FROZEN, "new.csv")
    assert [row["prediction"] for row in rows] == ["no", "yes"]
    assert float(rows[1]["probability_yes"]) == pytest.approx(0.9948144, abs=1e-6)
    model.save("again")
    np.testing.assert_array_equal(models.load("again").estimator.coef_, model.estimator.coef_)


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda content: content[:-9], "truncated"),
        (lambda content: b"size,colour\n", "not an o2bjax model"),
        (lambda content: content[:-1] + bytes([content[-1] ^ 1]), "checksum"),
        (lambda content: content.replace(b'"version":"1"', b'"version":"7"'), "version 7"),
    ],
)
def test_a_damaged_model_is_named(damage, named):
    Path("m").write_bytes(damage(FROZEN.read_bytes()))
    with pytest.raises(models.ModelError, match=named):
        models.load("m")


def test_version_2_opens_whole():
    """The sample was streamed, so it pins the places of hashed words and categories too."""
    model = models.load(FROZEN.with_name("model-v2.safetensors"))
    assert (model.estimator.loss, model.estimator.power, model.scores[0].rows) == ("tweedie", 1.2, "progressive")
    assert [column.kind for column in model.schema.columns] == ["date", "hashed", "words", "weight", "offset", "label"]
    Path("new.csv").write_text("day,town,note,log_years\n02/03/2024,RYE,storm,0\n02/03/2024,Ely,calm,1\n")
    np.testing.assert_allclose(model.predict("new.csv"), [6.1605866994, 3.0446395093], rtol=1e-9)


def test_a_cross_validated_estimator_is_stored_at_its_alpha():
    write_table(np.exp(SCORES / 4))
    data = read("train.csv", label="outcome")
    chosen = O2BRegressorCV("poisson", alphas=[1, 0.01]).fit(data.X, data.y)
    models.Model(chosen, data.schema).save("m")
    loaded = models.load("m").estimator
    assert loaded.alpha == chosen.alpha_
    np.testing.assert_array_equal(loaded.predict(data.X), chosen.predict(data.X))


def test_the_description_is_not_in_the_header_and_zeros_take_no_room():
    Path("train.csv").write_text("1 1:1\n0 2000000:1\n")
    assert main(["fit", "train.csv", "--out", "m"]) == 0
    with safe_open("m", "numpy") as file:
        assert set(file.metadata()) == {"format", "version", "checksum"} and Path("m").stat().st_size < 5000
    assert [row["prediction"] for row in predictions()] == ["1", "0"]


def test_predict_keeps_columns_as_text_and_show_describes(capsys):
    write_table(np.where(SCORES > 0, "yes", "no"))
    assert fit("--holdout", "0.25", "--standardize") == 0
    Path("new.csv").write_text("ref,size,colour\n007,700,red\n=A1,300,blue\n")
    assert main(["predict", "m", "new.csv", "--keep", "ref", "--keep", "colour", "--out", "p.csv"]) == 0
    lines = Path("p.csv").read_text().splitlines()
    assert [line.split(",")[:3] for line in lines] == [
        ["ref", "colour", "prediction"],
        ["007", "red", "yes"],
        ["'=A1", "blue", "no"],
    ]
    capsys.readouterr()
    assert main(["show", "m", "--top", "2"]) == main(["show", str(FROZEN)]) == 0
    printed = capsys.readouterr().out
    assert all(
        words in printed for words in ("alpha=0.0001", "certified gap", "Holdout AUC", "2 categories", "colour=red")
    )


def test_labels_that_training_never_saw_are_named(capsys):
    write_table(np.where(SCORES > 0, "yes", "no"))
    Path("test.csv").write_text("outcome,size,colour\nyes.,700,red\n")
    assert fit("--test", "test.csv") == 1 and "never saw: 'yes.'" in capsys.readouterr().err and not Path("m").exists()
    Path("test.csv").write_text("outcome,size,colour\nyes.,700,red\nYES,700,red\n,1,red\n")
    assert fit("--test", "test.csv") == 0
    assert "never saw: 'yes.'" in (printed := capsys.readouterr().out) and "Test accuracy 0.5000" in printed


def test_what_a_file_cannot_hold_is_refused():
    write_table(SCORES)
    data = read("train.csv", label="outcome")
    for estimator, y in (O2BRegressor(Huber()), data.y), (O2BRegressor(), np.c_[data.y, data.y]):
        with pytest.raises(ValueError, match="pickle the estimator"):
            models.Model(estimator.fit(data.X, y), data.schema).save("m")


def test_a_kept_cell_with_a_carriage_return_stays_one_cell():
    pd.DataFrame({"note": ["a\r=1+1"], "size": [1.0], "colour": ["red"]}).to_parquet("new.parquet")
    assert main(["predict", str(FROZEN), "new.parquet", "--keep", "note", "--out", "p.csv"]) == 0
    assert pd.read_csv("p.csv")["note"].tolist() == ["a\r=1+1"]


def test_a_failed_prediction_leaves_the_earlier_answers(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    Path("p.csv").write_text("earlier")
    Path("new.csv").write_text(f"size,colour,{models.load(FROZEN).schema.label}\n1,blue,no\n")
    monkeypatch.setattr(_commands, "scores_of", interrupt)
    assert main(["predict", str(FROZEN), "new.csv", "--out", "p.csv"]) == 130
    assert Path("p.csv").read_text() == "earlier"


def test_version_3_opens_whole_and_trains_on_about_its_centres():
    """The sample was fitted, without a penalty, to y = (t − 1.7e9) / 86400 on 100 days."""
    estimator = models.load(FROZEN.with_name("model-v3.safetensors")).estimator
    days = np.random.default_rng(0).uniform(0, 100, 1000)
    times = 1.7e9 + 86400 * days[:, None]
    np.testing.assert_allclose(estimator.predict(times), days, atol=1e-6)
    assert estimator.partial_fit(times, 1.1 * days).coef_[0] * 86400 == pytest.approx(1.1, rel=0.02)
