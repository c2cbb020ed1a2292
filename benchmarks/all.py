"""Regenerates every table of docs/benchmarks.md and every plot of docs/figures. Run it on an idle machine."""

import subprocess
import sys
from pathlib import Path

COMMANDS = [
    "solve",
    "many_solves",
    "constraints",
    "width",
    "loop",
    "learners",
    "seeds",
    "driver",
    "stream",
    "linear",
    "files",
    "networks",
    "updates",
    "startup",
    "experiments",
    "manual_figures",
]

if __name__ == "__main__":
    for command in COMMANDS:
        name, *flags = command.split()
        print(f"\n== {command}", flush=True)
        subprocess.run([sys.executable, Path(__file__).with_name(f"{name}.py"), *flags], check=True)
