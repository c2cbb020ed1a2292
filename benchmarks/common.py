"""Timing and reporting shared by the benchmarks."""

import os
import platform
import time
from pathlib import Path

import jax
import numpy as np

DOCS = Path(__file__).resolve().parents[1] / "docs"
FIGURES = DOCS / "figures"


def race(runs, repeats=5, clock=time.perf_counter):
    """Median seconds of each callable. They take turns after a warm-up, so that drift hits all alike."""
    seconds = {name: [] for name in runs}
    for _ in range(repeats + 1):
        for name, run in runs.items():
            start = clock()
            jax.block_until_ready(run())
            seconds[name].append(clock() - start)
    return {name: float(np.median(times[1:])) for name, times in seconds.items()}


def hardware():
    device = jax.devices()[0]
    name = device.device_kind
    if device.platform == "cpu":
        info = Path("/proc/cpuinfo")
        lines = info.read_text().splitlines() if info.exists() else []
        model = next((line.split(":")[1].strip() for line in lines if "model name" in line), platform.machine())
        name = f"{model}, {os.cpu_count()} cores"
    return f"{name}; jax {jax.__version__}, Python {platform.python_version()}"


def publish(name, header, rows):
    """Prints a table, and puts it between the `<!-- name -->` marks of the benchmarks page if they are there."""
    lines = [header, ["---"] + ["--:"] * (len(header) - 1), *rows]
    table = "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines) + f"\n\n*{hardware()}.*"
    print(table)
    page, mark = DOCS / "benchmarks.md", f"<!-- {name} -->"
    parts = page.read_text().split(mark) if page.exists() else []
    if len(parts) == 3:
        page.write_text(mark.join([parts[0], f"\n\n{table}\n\n", parts[2]]))
