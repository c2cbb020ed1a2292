"""The wait before a first result, in a new process each time."""

import functools
import subprocess
import sys
import tempfile

from common import publish, race

FIRST_FIT = (
    "from sklearn.datasets import load_breast_cancer as load; from {} as Model; Model().fit(*load(return_X_y=True))"
)
COMMANDS = {
    "`import jax, optax`": ["-c", "import jax, optax"],
    "`import o2bjax`": ["-c", "import o2bjax"],
    "`o2bjax run`": ["-m", "o2bjax", "run"],
    "a first `O2BClassifier().fit`, 569 × 30": ["-c", FIRST_FIT.format("o2bjax.linear_model import O2BClassifier")],
    "a first `SGDClassifier().fit`": ["-c", FIRST_FIT.format("sklearn.linear_model import SGDClassifier")],
}


def launch(arguments):
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, *arguments], cwd=folder, check=True, capture_output=True)


if __name__ == "__main__":
    seconds = race({name: functools.partial(launch, arguments) for name, arguments in COMMANDS.items()}, repeats=3)
    publish("startup", ["from a cold start", "seconds"], [[name, f"{s:.1f}"] for name, s in seconds.items()])
