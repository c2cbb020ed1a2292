"""`o2bjax fit` on large synthetic files: an ordinary fit's memory, and `--stream` beside Vowpal Wabbit.

Pass a number of megabytes to stream smaller files than the default, which needs 16 GB of free disk.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import publish

STREAM_MEGABYTES = int(sys.argv[1]) if sys.argv[1:] else 7500
FIT_MEGABYTES = 65
ROWS_AT_ONCE, LEVELS = 100_000, 4000
OURS = sys.executable, "-m", "o2bjax", "fit"
IMPORTS = sys.executable, "-c", "import o2bjax.cli, o2bjax.models"
WABBIT = """import sys, vowpalwabbit
run = vowpalwabbit.Workspace(arg_list=["--quiet", "--loss_function", "logistic", *sys.argv[1:]])
print("Progressive loss", run.get_sum_loss() / run.get_weighted_examples())"""


def digits(numbers, count):
    return (numbers[:, None] // 10 ** np.arange(count, dtype=np.int32)[::-1] % 10 + ord("0")).astype(np.uint8)


def lines(pieces):
    """Joins constant bytes and arrays of characters into rows."""
    arrays = [np.frombuffer(each, np.uint8) if isinstance(each, bytes) else each for each in [*pieces, b"\n"]]
    return np.hstack([np.broadcast_to(each, (ROWS_AT_ONCE, each.shape[-1])) for each in arrays]).tobytes()


def clicks(fields, numbers, levels=LEVELS):
    """Batches of a logistic model's rows: categories of which a few are common, numbers in thousandths, and signs."""
    rng = np.random.default_rng(0)
    effects, slopes = rng.normal(size=(fields, levels)) * 2 / fields**0.5, rng.normal(size=(numbers, 1))
    while True:
        codes = ((levels + 1) ** rng.random((fields, ROWS_AT_ONCE)) - 1).astype(np.int32)
        amounts = rng.integers(0, 1000, (numbers, ROWS_AT_ONCE), np.int32)
        scores = np.take_along_axis(effects, codes, 1).sum(axis=0) + (slopes * (amounts / 1000 - 0.5)).sum(axis=0)
        is_positive = scores - np.median(scores) > rng.logistic(size=ROWS_AT_ONCE) + 1
        yield codes, amounts, np.where(is_positive[:, None], list(b"+1"), list(b"-1")).astype(np.uint8)


def libsvm(fields=30, levels=LEVELS, first=100_000, has_values=False):
    """The same rows in LIBSVM's format and in Vowpal Wabbit's."""
    for codes, _, labels in clicks(fields, 0, levels):
        pairs = []
        for field, row in enumerate(codes):
            value = [b":0.", digits(row * 7919 % 999_983, 6)] if has_values else [b":1"]
            pairs += [b" ", digits(first + field * levels + row, len(str(first))), *value]
        yield lines([labels, *pairs]), lambda labels=labels, pairs=pairs: lines([labels, b" |", *pairs])


def table():
    """Ten numbers and twenty categories, as a CSV file and in Vowpal Wabbit's format."""
    for codes, amounts, labels in clicks(20, 10):
        cells = [[b"0.", digits(row, 3)] for row in amounts] + [[b"v", digits(row * 2477, 7)] for row in codes]
        names = [b" %c:" % (97 + at) if at < len(amounts) else b" %c" % (55 + at) for at in range(len(cells))]
        theirs = [labels, b" |", *(piece for name, cell in zip(names, cells, strict=True) for piece in (name, *cell))]
        yield (
            lines([*(piece for cell in cells for piece in (*cell, b",")), labels]),
            lambda theirs=theirs: lines(theirs),
        )


def write(batches, megabytes, ours, theirs=None):
    with ours.open("wb") as own, open(theirs or os.devnull, "wb") as other:
        while own.tell() < megabytes * 1e6:
            text, wabbits = next(batches)
            own.write(text[: text.find(b"\n", int(megabytes * 1e6) - own.tell()) + 1 or None])
            other.write(wabbits() if theirs else b"")
    return ours.stat().st_size / 1e6


def run(*command):
    """The output, the seconds, the processor's seconds and the peak in megabytes."""
    # A child inherits its parent's peak, so a small process stands between.
    meter = "import os, sys; _, status, use = os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0); "
    meter += "print(use.ru_utime + use.ru_stime, use.ru_maxrss * 1024 / 1e6); sys.exit(bool(status))"
    start = time.perf_counter()
    output = subprocess.run(
        [sys.executable, "-c", meter, *map(str, command)], check=True, stdout=subprocess.PIPE, text=True
    )
    return output.stdout, time.perf_counter() - start, *map(float, output.stdout.split()[-2:])


def whole_fits(folder):
    shapes = {
        "14 of 126 columns, all 1": libsvm(14, 9, 100),
        "30 of 120,000 columns, all 1": libsvm(),
        "100 of 400,000 columns, six digits each": libsvm(100, has_values=True),
    }
    rows, imports = [], run(*IMPORTS)[3]
    for name, batches in shapes.items():
        size = write(batches, FIT_MEGABYTES, folder / "rows")
        _, _, seconds, peak = run(*OURS, folder / "rows", "--out", folder / "model")
        rows.append([name, f"{seconds:.1f}", f"{peak:.0f}", f"{(peak - imports) / size:.1f}"])
    publish("files-whole", ["a row has", "processor seconds", "peak MB", "peak beyond the imports ÷ file size"], rows)


def streams(folder):
    rows = []
    for name, batches in {"LIBSVM, 30 entries": libsvm(), "CSV, 10 numbers and 20 categories": table()}.items():
        size = write(batches, STREAM_MEGABYTES, folder / "rows", folder / "wabbit")
        commands = {
            "o2bjax": (*OURS, folder / "rows", "--stream", "--out", folder / "model"),
            "Vowpal Wabbit": (sys.executable, "-c", WABBIT, "-d", folder / "wabbit"),
        }
        results = {program: run(*command) for program, command in commands.items()}
        for program, (output, seconds, _, peak) in results.items():
            loss = float(re.search(r"Progressive loss (\S+)", output)[1])
            ratio = seconds / results["Vowpal Wabbit"][1]
            rows.append(
                [
                    f"{name}, {size / 1000:.1f} GB",
                    program,
                    f"{loss:.4f}",
                    f"{seconds:.0f}",
                    f"{ratio:.1f}",
                    f"{peak:.0f}",
                ]
            )
    publish(
        "files-stream", ["file", "program", "progressive loss", "seconds", "time ÷ Vowpal Wabbit's", "peak MB"], rows
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        whole_fits(Path(scratch))
        streams(Path(scratch))
