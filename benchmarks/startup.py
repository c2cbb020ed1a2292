"""The wait before a first result, in a new process each time."""

import functools
import subprocess
import sys
import tempfile
from pathlib import Path

import linear_data
from common import publish, race
from sklearn.datasets import dump_svmlight_file

FIRST_FIT = (
    "from sklearn.datasets import load_breast_cancer as load; from {} as Model; Model().fit(*load(return_X_y=True))"
)
PROGRAMS = {
    "`import jax, optax`": "import jax, optax",
    "`import o2bjax`": "import o2bjax",
    "a first `O2BClassifier().fit`, 569 × 30": FIRST_FIT.format("o2bjax.linear_model import O2BClassifier"),
    "a first `SGDClassifier().fit`": FIRST_FIT.format("sklearn.linear_model import SGDClassifier"),
}


def launch(arguments):
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, *arguments], cwd=folder, check=True, capture_output=True)


def row(title, arguments):
    return [title, f"{race({title: functools.partial(launch, arguments)}, repeats=3)[title]:.1f}"]


if __name__ == "__main__":
    rows = [row(title, ["-c", program]) for title, program in PROGRAMS.items()]
    with tempfile.TemporaryDirectory() as folder:
        sparse = str(Path(folder, "sparse.svm"))
        dump_svmlight_file(*linear_data.text_like(20_000, 20_000), sparse)
        commands = {"`o2bjax run`": ["run"], "`o2bjax fit`, sparse 20,000 × 20,000": ["fit", sparse, "--out", "model"]}
        rows += [row(title, ["-m", "o2bjax", *arguments]) for title, arguments in commands.items()]
    publish("startup", ["process", "seconds"], rows)
