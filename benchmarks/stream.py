"""Streams of more than ten times the process's peak memory, from a generator and from a memory-mapped file."""

import resource
import sys
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from common import publish

import o2bjax as o2b

FEATURES, BLOCK_ROWS = 255, 4096
METHOD = o2b.classic(o2b.learners.OGD(0.001))


def loss(w, row):
    return jnp.maximum(0, 1 - row[-1] * (row[:-1] @ w))


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def timed(function, data, **options):
    began = time.perf_counter()
    result = jax.block_until_ready(function(loss, jnp.zeros(FEATURES), data, METHOD, sampling="sequential", **options))
    return result, time.perf_counter() - began


def main():
    block = np.random.default_rng(0).normal(size=(BLOCK_ROWS, FEATURES + 1)).astype(np.float32)
    block[:, -1] = np.sign(block[:, :5].sum(1) + block[:, -1])
    timed(o2b.minimize, block, steps=1)
    timed(o2b.drive, (block for _ in range(32)))
    blocks = 13 * peak_bytes() // block.nbytes
    steps, size = blocks * BLOCK_ROWS, blocks * block.nbytes
    expected, bare_seconds = timed(o2b.minimize, block, steps=steps)

    def line(name, data, **options):
        result, seconds = timed(o2b.drive, data, **options)
        assert np.array_equal(result.x, expected.x)
        memory = [f"{size / 1e6:,.0f}", f"{peak_bytes() / 1e6:,.0f}", f"{size / peak_bytes():.1f}"]
        return [name, *memory, f"{size / 1e6 / seconds:,.0f}", f"{seconds / bare_seconds:.2f}"]

    lines = [line("generator", (block for _ in range(blocks)))]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows")
        with path.open("wb") as file:
            for _ in range(blocks):
                file.write(block)
        lines.append(line("`np.memmap`", np.memmap(path, np.float32, "r", shape=(steps, FEATURES + 1)), steps=steps))
    header = ["source", "data (MB)", "peak memory (MB)", "data ÷ memory", "MB a second", "time ÷ `minimize` in cache"]
    publish("stream", header, lines)


if __name__ == "__main__":
    main()
