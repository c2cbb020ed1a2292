"""Runs the configs under configs/ and copies their plots to docs/figures. Name some to run only those."""

import shutil
import sys
import tempfile
from pathlib import Path

from common import DOCS, FIGURES

from o2bjax.cli import main

PLOTS = {
    "hinge": {"convergence.png": "convergence.png"},
    "untuned": {"convergence.png": "untuned.png"},
    "rates": {"convergence.png": "rates.png"},
    "weights": {"convergence.png": "weights.png"},
    "portfolio": {"convergence.png": "portfolio.png", "wealth.png": "wealth.png"},
    "schedule_free": {"convergence.png": "schedule_free.png"},
}

if __name__ == "__main__":
    for name in sys.argv[1:] or PLOTS:
        with tempfile.TemporaryDirectory() as out:
            if status := main(["run", str(DOCS.parent / "configs" / f"{name}.toml"), "--out", out]):
                sys.exit(status)
            for plot, figure in PLOTS[name].items():
                shutil.copyfile(Path(out, plot), FIGURES / figure)
