import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import dump_svmlight_file

from o2bjax import models
from o2bjax.cli import main
from o2bjax.datasets import _read

rng = np.random.default_rng(0)
ROWS = 12_000
TOWNS, YEARS = rng.integers(0, 20, ROWS), rng.integers(1990, 2020, ROWS)
FRAME = pd.DataFrame({"town": [f"t{town}" for town in TOWNS], "year": YEARS})
SCORES = TOWNS % 3 - 1 + (YEARS - 2005) / 5
FRAME["y"] = np.where(rng.logistic(size=ROWS) < SCORES, "yes", "no")


@pytest.fixture(autouse=True)
def small_chunks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_read, "_CHUNK", 8000)
    monkeypatch.setattr(_read, "_CHUNK_CELLS", 1500)


def stream(*flags, file="rows.csv"):
    return main(["fit", file, "--stream", "--hash-bits", "10", "--out", "m", *flags])


def assert_near_the_best_rule(model):
    """The rule that drew the labels can be beaten only by chance. Two points of accuracy are five standard errors."""
    best = np.mean((SCORES > 0) == (FRAME["y"] == "yes"))
    assert np.mean(model.predict(FRAME) == FRAME["y"]) == pytest.approx(best, abs=0.02)


def test_it_comes_close_to_the_certified_fit(capsys):
    Path("rows.csv").write_text(FRAME.to_csv(index=False) + f"Total,{YEARS.sum()},\n")
    assert stream("--test", "rows.csv") == 0
    assert "progressive loss" in (printed := capsys.readouterr().out) and "line 12002, a totals row" in printed
    model, best = models.load("m"), models.fit(FRAME).scores[1]
    (progressive, _, loss, _), names = model.scores, model.coefficients().index
    assert best.value - 0.002 < loss.value < progressive.value < best.value + 0.02
    assert model.estimator.intercept_ / model.estimator.coef_[0, 0] == pytest.approx(-2005, abs=2)
    assert progressive.constant == pytest.approx(best.constant) and {"year", "town=t7"} < set(names)


@pytest.mark.slow
def test_a_class_that_comes_late_gets_its_place(capsys):
    FRAME.assign(y=[*FRAME["y"][:-1], "maybe"]).to_csv("rows.csv", index=False)
    assert stream() == 0 and "goes on to 'maybe'" in capsys.readouterr().out
    assert models.load("m").estimator.classes_.tolist() == ["maybe", "no", "yes"]


def test_a_fault_leaves_every_earlier_file_and_the_model_of_the_rows_before_it(capsys):
    Path("rows.csv").write_text(FRAME.to_csv(index=False) + "t1,soon,no\n")
    for name in "m", "m.partial":
        Path(name).write_text("earlier")
    assert stream() == 1
    printed = capsys.readouterr()
    assert "line 12002" in printed.err and "so far is in m.partial-2" in printed.out
    assert Path("m").read_text() == Path("m.partial").read_text() == "earlier"
    assert_near_the_best_rule(models.load("m.partial-2"))


def test_a_finished_stream_leaves_only_its_model():
    FRAME[:100].to_csv("rows.csv", index=False)
    assert stream() == 0 and sorted(path.name for path in Path().iterdir()) == ["m", "rows.csv"]


@pytest.mark.slow
@pytest.mark.parametrize("order", [np.asarray, np.sort])
@pytest.mark.parametrize("line", ["{y} 1:{t}", "{t},{y}"])
def test_unix_seconds_are_learnt(line, order):
    days = order(np.random.default_rng(1).uniform(0, 100, ROWS))
    Path("rows").write_text("\n".join(line.format(t=1.7e9 + 86400 * day, y=day) for day in days))
    assert stream(file="rows") == 0
    np.testing.assert_allclose(models.load("m").predict("rows"), days, atol=0.5)


@pytest.mark.slow
def test_a_file_in_order_of_date_gives_its_trend():
    days = np.arange(ROWS) // 40
    frame = pd.DataFrame({"day": pd.Timestamp("2025-01-01") + pd.to_timedelta(days, "D"), "y": days / 2})
    frame.to_csv("rows.csv", index=False)
    assert stream("--task", "regression", "--test", "rows.csv") == 0
    assert models.load("m").coefficients().loc["day", "coefficient"] == pytest.approx(0.5, rel=0.02)


@pytest.mark.slow
def test_libsvm_indices_wrap_around_and_numbers_are_learnt():
    X = np.zeros((ROWS, 2000))
    X[:, 5], X[np.arange(ROWS), 1500 + TOWNS] = YEARS / 10 - 200, 1
    dump_svmlight_file(X, 3 * X[:, 5] + TOWNS + 0.5, "rows.svm")
    assert stream("--test", "rows.svm", file="rows.svm") == 0
    assert models.load("m").scores[1].value > 0.99


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -9)])
def test_a_signal_leaves_a_usable_model_even_while_a_pipe_waits(ending, status):
    command = [sys.executable, "-m", "o2bjax", "fit", "/dev/stdin", "--stream", "--out", "m"]
    # A background job of a shell ignores Ctrl-C, and its children inherit that unless it has a handler.
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    job = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    signal.signal(signal.SIGINT, earlier)
    with job:
        job.stdin.write(pd.concat([FRAME] * 16).to_csv(index=False))
        job.stdin.flush()
        next(line for line in job.stdout if "progressive loss" in line)
        job.send_signal(ending)
        assert job.wait(60) == status
    assert not Path("m").exists()
    assert_near_the_best_rule(models.load("m.partial"))


@pytest.mark.parametrize("name", ["rows.csv", "rows.parquet", "rows.svm"])
def test_streamed_predictions_are_those_of_the_whole_file(name, capsys):
    new = FRAME.assign(code=[f"{row:07}" for row in range(ROWS)], town=FRAME["town"].replace("t3", "new"))
    FRAME[:200].to_csv("train", index=False), new.to_csv("rows.csv", index=False), new.to_parquet("rows.parquet")
    flags = ["--keep", "code"]
    if name == "rows.svm":
        dump_svmlight_file(np.column_stack([TOWNS, YEARS - 2005]), FRAME["y"] == "yes", name)
        Path("train").write_text("".join(Path(name).read_text().splitlines(True)[:200]))
        flags = []
    models.fit("train", drop=()).save("m")
    assert main(["predict", "m", name, "--out", "whole", *flags]) == 0
    capsys.readouterr()
    assert main(["predict", "m", name, "--out", "streamed", "--stream", *flags]) == 0
    pd.testing.assert_frame_equal(*(pd.read_csv(each, dtype={"code": str}) for each in ("whole", "streamed")))
    assert capsys.readouterr().out.count("unseen in training") == (name != "rows.svm")


def test_a_late_fault_leaves_earlier_predictions(capsys):
    models.fit(FRAME[:200]).save("m")
    Path("rows.csv").write_text(FRAME.to_csv(index=False) + "t1,soon,no\n"), Path("p").write_text("earlier")
    assert main(["predict", "m", "rows.csv", "--out", "p", "--stream"]) != 0
    assert "line 12002" in capsys.readouterr().err and Path("p").read_text() == "earlier"


@pytest.mark.parametrize("flags", [["--alpha", "0"], ["--stream"]])
def test_show_ranks_by_effect(flags, capsys):
    tiny, large = 1e-4 * np.random.default_rng(1).normal(size=ROWS), 900 + 10.0 * (YEARS - 2005)
    pd.DataFrame({"tiny": tiny, "large": large, "y": large / 100 + 100 * tiny}).to_csv("rows.csv", index=False)
    assert main(["fit", "rows.csv", "--out", "m", *flags]) == 0 and main(["show", "m", "--top", "1"]) == 0
    assert capsys.readouterr().out.split("Largest coefficients")[1].splitlines()[1].split()[0] == "large"
    np.testing.assert_allclose(models.load("m").spreads, [tiny.std(), large.std()], rtol=0.1)
