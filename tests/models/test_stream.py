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
FRAME["y"] = np.where(rng.logistic(size=ROWS) < TOWNS % 3 - 1 + (YEARS - 2005) / 5, "yes", "no")


@pytest.fixture(autouse=True)
def small_chunks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_read, "_CHUNK", 8000)
    monkeypatch.setattr(_read, "_CHUNK_CELLS", 1500)


def stream(*flags, file="rows.csv"):
    return main(["fit", file, "--stream", "--hash-bits", "10", "--out", "m", *flags])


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


def test_a_fault_leaves_the_model_of_the_rows_before_it(capsys):
    Path("rows.csv").write_text(FRAME.to_csv(index=False) + "t1,soon,no\n")
    assert stream() == 1
    printed = capsys.readouterr()
    assert "line 12002" in printed.err and "Stopped early" in printed.out
    assert np.mean(models.load("m").predict(FRAME) == FRAME["y"]) > 0.7


@pytest.mark.slow
def test_libsvm_indices_wrap_around_and_numbers_are_learnt():
    X = np.zeros((ROWS, 2000))
    X[:, 5], X[np.arange(ROWS), 1500 + TOWNS] = YEARS / 10 - 200, 1
    dump_svmlight_file(X, 3 * X[:, 5] + TOWNS + 0.5, "rows.svm")
    assert stream("--test", "rows.svm", file="rows.svm") == 0
    assert models.load("m").scores[1].value > 0.99


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -9)])
def test_a_signal_leaves_a_usable_model_even_while_a_pipe_waits(ending, status, no_user_cache):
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
    assert np.mean(models.load("m").predict(FRAME) == FRAME["y"]) > 0.7
