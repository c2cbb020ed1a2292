"""The linear models beside the fastest solver for each task, with their memory, their scaling, paths and streams."""

import functools
import io
import logging
import multiprocessing
import tempfile
import time
import tracemalloc
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, Literal, NamedTuple

import linear_data as data
import numpy as np
import scipy.sparse
import scipy.special
import tyro
from common import publish, race
from linear_rivals import RIVALS
from sklearn.datasets import dump_svmlight_file
from sklearn.linear_model import SGDClassifier

from o2bjax.linear_model import O2BClassifier, O2BRegressor, O2BRegressorCV

CLOSE = 1e-3


class Task(NamedTuple):
    X: Any
    y: np.ndarray
    loss: str
    alpha: float
    penalty: str = "l2"

    def fit(self, **options):
        kind = O2BClassifier if self.y.dtype.kind == "i" else O2BRegressor
        settings = {"penalty": self.penalty, "alpha": self.alpha, "fit_intercept": False, "random_state": 0}
        return kind(self.loss, **settings, **options).fit(self.X, self.y)

    def objective(self, coef):
        coef = np.atleast_2d(coef).astype(float)
        scores, y = self.X @ coef.T, self.y
        if len(coef) > 1:
            losses = -scipy.special.log_softmax(scores, axis=1)[np.arange(len(y)), y]
        elif y.dtype.kind == "i":
            margins = (2 * y - 1) * scores[:, 0]
            losses = np.maximum(1 - margins, 0) if self.loss == "hinge" else np.logaddexp(0, -margins)
        else:
            losses = np.abs(scores[:, 0] - y) ** (1 if self.loss == "quantile" else 2) / 2
        return losses.mean() + self.alpha * (np.abs(coef).sum() if self.penalty == "l1" else np.vdot(coef, coef) / 2)


def parity(folder):
    X, y = data.fashion(folder)
    return X, y % 2


def tasks(folder):
    """For each title, what builds the task, and the rivals that come near on its kind of data."""
    dense, sparse = ["Cyanure", "Snap ML", "Newton-CG"], ["Cyanure", "Snap ML", "LIBLINEAR"]
    return {
        "images, logistic": (lambda: Task(*parity(folder), "log_loss", 1e-4), dense),
        "images, hinge": (lambda: Task(*parity(folder), "hinge", 1e-4), ["Snap ML"]),
        "images, 10 classes": (lambda: Task(*data.fashion(folder), "log_loss", 1e-4), ["Newton-CG"]),
        "text-like, logistic": (lambda: Task(*data.text_like(), "log_loss", 1e-5), sparse),
        "text-like, hinge": (lambda: Task(*data.text_like(), "hinge", 1e-4), sparse[1:]),
        "text-like, L1 logistic": (lambda: Task(*data.text_like(), "log_loss", 2e-5, "l1"), ["LIBLINEAR"]),
        "text-like, 20 classes": (
            lambda: Task(*data.text_like(20_000, 20_000, 20), "log_loss", 1e-4),
            ["Cyanure", "Newton-CG", "L-BFGS"],
        ),
        "categories, median": (lambda: Task(*data.categories(), "quantile", 1e-5), ["LIBLINEAR"]),
        "wide, Lasso": (
            lambda: Task(*data.correlated(64, 6829), "squared_error", 0.01, "l1"),
            ["celer", "scikit-learn's Lasso"],
        ),
        "breast cancer, raw": (lambda: Task(*data.raw_table(), "log_loss", 1e-4), ["Newton-Cholesky", "LIBLINEAR"]),
    }


def one_task(title, folder):
    """A row of the table. It runs in a new process, so that the first call and the memory are a user's."""
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    build, rivals = tasks(folder)[title]
    task, start = build(), time.perf_counter()
    task.fit()
    first = time.perf_counter() - start
    tracemalloc.start()
    model = task.fit()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert model.gap_ <= CLOSE * model.objective_
    size = task.X.data.nbytes + task.X.indices.nbytes if scipy.sparse.issparse(task.X) else task.X.nbytes
    goal, runs = (1 + CLOSE) * task.fit(tol=1e-5).objective_, {"o2bjax": lambda: task.fit().coef_}
    for name in filter(RIVALS.get, rivals):
        tolerances = (tol for tol in 0.3 ** np.arange(1, 18) if task.objective(RIVALS[name](task, tol)) <= goal)
        if tol := next(tolerances, None):
            runs[name] = functools.partial(RIVALS[name], task, tol)
    seconds = race(runs, 3)
    ours, best = seconds.pop("o2bjax"), min(seconds, key=seconds.get, default=None)
    against = [f"{seconds[best]:.2g}, {best}", f"{seconds[best] / ours:.1f}"] if best else ["–", "–"]
    return [title, f"{ours:.2g}", *against, f"{first:.2g}", f"{peak / size:.1f} × {size / 1e6:.3g} MB"]


def against_solvers(folder):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        rows = list(pool.map(functools.partial(one_task, folder=folder), tasks(folder)))
    header = ["seconds to 0.1%", "o2bjax, proved", "fastest peer", "speed-up", "first call", "peak memory"]
    publish("linear", header, rows)


def scaling():
    def dense(rows, columns, loss="log_loss"):
        X, y = data.correlated(rows, columns)
        return Task(X, (y > 0).astype(int), loss, 1e-4)

    grown = {
        "dense logistic: 50,000 rows of 100": lambda k: dense(50_000 * k, 100),
        "dense hinge: 50,000 rows of 100": lambda k: dense(50_000 * k, 100, "hinge"),
        "dense logistic: 100 columns of 50,000": lambda k: dense(50_000, 100 * k),
        "sparse logistic: 50,000 rows": lambda k: Task(*data.text_like(50_000 * k), "log_loss", 1e-5),
        "sparse logistic: 10 classes": lambda k: Task(*data.text_like(20_000, 20_000, 10 * k), "log_loss", 1e-4),
    }
    rows = []
    for title, build in grown.items():
        small, large = race({k: lambda task=build(k): task.fit().coef_ for k in (1, 10)}, 3).values()  # noqa: B008
        rows.append([title, f"{small:.2g}", f"{large:.2g}", f"{large / small:.1f}"])
    publish("linear-scaling", ["seconds", "as named", "ten times as many", "ratio"], rows)


def path():
    from celer import celer_path
    from sklearn.model_selection import KFold

    X, y = data.correlated(64, 6829)
    model = O2BRegressorCV(penalty="l1", fit_intercept=False).fit(X, y)
    parts = [train for train, _ in KFold().split(X)] + [np.arange(len(y))]
    runs = {
        "o2bjax": lambda: model.fit(X, y).coef_,
        "celer": lambda: [celer_path(X[rows], y[rows], "lasso", alphas=model.alphas_, tol=1e-4) for rows in parts],
    }
    ours, theirs = race(runs).values()
    row = [
        "20 penalties on 64 × 6,829",
        f"{ours / len(parts):.2g}",
        f"{theirs / len(parts):.2g}",
        f"{theirs / ours:.1f}",
    ]
    publish("linear-path", ["seconds a path", "o2bjax", "celer", "speed-up"], [row])


def vowpal_wabbit(train, test, folder):
    """The test scores after one pass of `--coin`."""
    from vowpalwabbit import Workspace

    def run(*arguments):
        Workspace(arg_list=["--quiet", "--loss_function", "logistic", *map(str, arguments)]).finish()

    for name, rows in {"train": train, "test": test}.items():
        dump_svmlight_file(*rows, text := io.BytesIO())
        (folder / name).write_bytes(b"\n".join(line.replace(b" ", b" | ", 1) for line in text.getvalue().split(b"\n")))
    run("--coin", "-b", 20, "-d", folder / "train", "-f", folder / "model")
    run("-t", "-i", folder / "model", "-d", folder / "test", "-r", folder / "scores")
    return np.loadtxt(folder / "scores")


def streamed(model, chunks):
    for X, y in chunks:
        model.partial_fit(X, y, classes=[-1, 1])


def streams(folder):
    accuracy, speed = [], []
    problems = {
        "clicks": data.clicks(),
        "text-like": data.text_like(),
        "images": parity(folder),
        "breast cancer, raw": data.raw_table(),
    }
    for title, (X, y) in problems.items():
        order = np.random.default_rng(0).permutation(len(y))[: None if scipy.sparse.issparse(X) else 25_000]
        train, test = ((X[part], 2 * y[part] - 1) for part in np.split(order, [len(order) * 4 // 5]))
        models = O2BClassifier("log_loss", penalty=None), SGDClassifier("log_loss")
        scores = [model.partial_fit(*train, classes=[-1, 1]).decision_function(test[0]) for model in models]
        with tempfile.TemporaryDirectory() as scratch:
            scores.append(vowpal_wabbit(train, test, Path(scratch)))
        accuracy.append([title, *(f"{np.logaddexp(0, -test[1] * each).mean():.4g}" for each in scores)])
        if len(order) < 10_000:
            continue
        speed.append([title])
        for size in 100, 1000, 10_000:
            chunks = [
                [each[first : first + size] for each in train]
                for first in range(0, min(20 * size, len(train[1])), size)
            ]
            ours, theirs = race({model: functools.partial(streamed, model, chunks) for model in models}).values()
            speed[-1].append(f"{1e3 * ours / len(chunks):.2g} ms, {theirs / ours:.1f}")
    publish("linear-stream", ["test log loss after one pass", "o2bjax", "`SGDClassifier`", "VW `--coin`"], accuracy)
    publish("linear-chunks", ["a call, and its speed-up over `SGDClassifier`", "100 rows", "1,000", "10,000"], speed)


def main(
    folder: Path = Path("/usr/share/datasets/fashion-mnist"),
    only: Literal["solvers", "scaling", "path", "streams", "all"] = "all",
):
    """`folder` holds Fashion-MNIST's idx files."""
    warnings.simplefilter("ignore")
    parts = {
        "solvers": lambda: against_solvers(folder),
        "scaling": scaling,
        "path": path,
        "streams": lambda: streams(folder),
    }
    for name, run in parts.items():
        if only in (name, "all"):
            run()


if __name__ == "__main__":
    tyro.cli(main)
