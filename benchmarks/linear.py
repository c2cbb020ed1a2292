"""The linear models beside scikit-learn's solvers and Vowpal Wabbit, on logistic regression."""

import gzip
import io
import tempfile
import time
import warnings
from pathlib import Path
from typing import Literal

import matplotlib.pyplot as plt
import numpy as np
import scipy.sparse
import tyro
from common import FIGURES, publish, race
from matplotlib.ticker import LogLocator
from sklearn.datasets import dump_svmlight_file, load_breast_cancer
from sklearn.linear_model import LogisticRegression, SGDClassifier

from o2bjax.linear_model import O2BClassifier

ALPHA = 1e-4
OPTIONS = {"loss": "log_loss", "alpha": ALPHA, "fit_intercept": False, "random_state": 0}
LONGEST_FIT = 4.0  # seconds, after which a solver's curve ends


def fashion(folder):
    """Even against odd classes, with pixels in [0, 1]."""
    images, labels = (
        gzip.decompress((folder / f"train-{name}-ubyte.gz").read_bytes()) for name in ("images-idx3", "labels-idx1")
    )
    X = np.frombuffer(images[16:], np.uint8).reshape(-1, 784) / np.float32(255)
    return X, 1.0 - 2 * (np.frombuffer(labels[8:], np.uint8) % 2)


def text_like(rows=100_000, columns=1_000_000):
    """Unit rows of log-normal length, about 40 on average, whose columns follow Zipf's law."""
    rng = np.random.default_rng(1)
    lengths = np.ceil(rng.lognormal(3.2, 1, rows)).astype(int).clip(max=2000)
    places = (
        np.repeat(np.arange(rows, dtype=np.int32), lengths),
        (columns ** rng.random(lengths.sum())).astype(np.int32),
    )
    X = scipy.sparse.csr_matrix((np.repeat(lengths**-0.5, lengths), places), (rows, columns), np.float32)
    scores = X @ rng.normal(size=columns)
    return X, np.sign(scores - np.median(scores) + 0.3 * rng.normal(size=rows))


def raw_table():
    X, y = load_breast_cancer(return_X_y=True)
    return X, 2.0 * y - 1


def log_loss(scores, y):
    return np.logaddexp(0, -y * scores).mean()


def curves(X, y):
    """For each solver, the seconds and the gaps, as shares of F(0), of separate fits of growing length."""

    def objective(model):
        w = model.coef_[0].astype(float)
        return log_loss(X @ w, y) + ALPHA / 2 * w @ w

    def batch(solver):
        options = {"C": 1 / ALPHA / len(y), "fit_intercept": False, "solver": solver, "tol": 1e-12, "random_state": 0}
        return lambda count: LogisticRegression(max_iter=count, **options)

    solvers = {
        "o2bjax": lambda count: O2BClassifier(tol=0.1 / count**3, **OPTIONS),
        "SGD": lambda count: SGDClassifier(max_iter=count, tol=None, **OPTIONS),
        "SAG": batch("sag"),
        "L-BFGS": batch("lbfgs"),
        "LIBLINEAR": batch("liblinear"),
    }
    if not scipy.sparse.issparse(X):
        solvers["Newton"] = batch("newton-cholesky")
    reference = O2BClassifier(tol=1e-7, **OPTIONS).fit(X, y)  # it also compiles the loop
    result = {}
    for name, build in solvers.items():
        points = []
        for count in 2 ** np.arange(11):
            start = time.perf_counter()
            model = build(int(count)).fit(X, y)
            seconds = time.perf_counter() - start
            points.append((seconds, (objective(model) - reference.objective_ + reference.gap_) / np.log(2)))
            if (seconds > LONGEST_FIT and count > 1) or points[-1][1] < 1e-5:
                break
        result[name] = np.transpose(points)
    return result, race({"default": lambda: O2BClassifier(**OPTIONS).fit(X, y)}, 3)["default"]


def against_solvers(problems):
    figure, axes = plt.subplots(1, len(problems), figsize=(12, 3.8), sharey=True, layout="constrained")
    rows, peers = [], ["SGD", "SAG", "L-BFGS", "LIBLINEAR", "Newton"]
    for ax, (title, data) in zip(axes, problems.items(), strict=True):
        found, certified = curves(*data)
        for name, (seconds, gaps) in found.items():
            ax.loglog(
                seconds, np.minimum(gaps, 8), "o-", markersize=3, linewidth=2.5 if name == "o2bjax" else 1.2, label=name
            )
        ax.axhline(1e-3, color="grey", linestyle=":")
        ax.set(title=title, xlabel="seconds", ylim=(1e-7, 10))
        ax.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        ax.xaxis.set_major_formatter("{x:g}")
        ax.xaxis.set_minor_formatter("")
        rows.append([title, f"{certified:.2g}", *(time_to_target(found.get(name)) for name in peers)])
    axes[0].set_ylabel("gap ÷ objective at zero")
    axes[0].legend(loc="lower left")
    figure.savefig(FIGURES / "linear.png", dpi=110)
    publish("linear", ["seconds to a gap of 0.001", "o2bjax, certified", *peers], rows)


def time_to_target(curve):
    if curve is None:
        return "–"
    seconds, gaps = curve
    if gaps.min() > 1e-3:
        return f"> {seconds[-1]:.2g}"
    around = slice(max(np.argmax(gaps <= 1e-3) - 1, 0), np.argmax(gaps <= 1e-3) + 1)
    return f"{np.exp(np.interp(-np.log(1e-3), -np.log(gaps[around]), np.log(seconds[around]))):.2g}"


def sparse_epochs(X, y):
    seconds = race(
        {
            "o2bjax": lambda: O2BClassifier(max_iter=10, tol=None, **OPTIONS).fit(X, y).n_iter_,
            "SGD": lambda: SGDClassifier(max_iter=10, tol=None, average=True, **OPTIONS).fit(X, y).n_iter_,
        }
    )
    row = ["10 epochs, text-like", *(f"{s:.2f}" for s in seconds.values()), f"{seconds['o2bjax'] / seconds['SGD']:.1f}"]
    publish("linear-sparse", ["seconds", "o2bjax", "averaged SGD", "ratio"], [row])


def vowpal_wabbit(train, test, folder):
    """Returns a function that makes one pass of `--coin` from its binary cache, and the test scores."""
    from vowpalwabbit import Workspace

    def run(*arguments):
        Workspace(arg_list=["--quiet", "--loss_function", "logistic", *map(str, arguments)]).finish()

    for name, data in {"train": train, "test": test}.items():
        dump_svmlight_file(*data, text := io.BytesIO())
        (folder / name).write_bytes(b"\n".join(line.replace(b" ", b" | ", 1) for line in text.getvalue().split(b"\n")))
    learn = "--coin", "-b", 20, "--cache_file", folder / "cache"
    run(*learn, "-d", folder / "train", "-f", folder / "model")
    run("-t", "-i", folder / "model", "-d", folder / "test", "-r", folder / "scores")
    return lambda: run(*learn, "-d", folder / "train"), np.loadtxt(folder / "scores")


def against_vowpal_wabbit(problems):
    rows = []
    for title, (X, y) in problems.items():
        order = np.random.default_rng(0).permutation(len(y))[: 100_000 if scipy.sparse.issparse(X) else 25_000]
        train, test = ((X[part], y[part]) for part in np.split(order, [len(order) * 4 // 5]))
        runs = {
            "fit": lambda train=train: O2BClassifier("log_loss", random_state=0).fit(*train),
            "partial_fit": lambda train=train: O2BClassifier("log_loss").partial_fit(*train, classes=[-1, 1]),
        }
        scores = {name: run().decision_function(test[0]) for name, run in runs.items()}
        with tempfile.TemporaryDirectory() as folder:
            runs["coin"], scores["coin"] = vowpal_wabbit(train, test, Path(folder))
            seconds = race(runs, 3)
        rows.append([title, *(f"{log_loss(scores[name], test[1]):.4f} in {seconds[name]:.2g} s" for name in runs)])
    publish("linear-vw", ["test log loss", "`fit`", "`partial_fit`, one pass", "VW `--coin`, one pass"], rows)


def main(
    folder: Path = Path("/usr/share/datasets/fashion-mnist"), only: Literal["solvers", "sparse", "vw", "all"] = "all"
):
    """`folder` holds Fashion-MNIST's idx files."""
    warnings.simplefilter("ignore")
    problems = {"Fashion-MNIST": fashion(folder), "text-like": text_like(), "breast cancer, raw": raw_table()}
    if only in ("solvers", "all"):
        against_solvers(problems)
    if only in ("sparse", "all"):
        sparse_epochs(*problems["text-like"])
    if only in ("vw", "all"):
        against_vowpal_wabbit(problems)


if __name__ == "__main__":
    tyro.cli(main)
