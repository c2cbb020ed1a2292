"""Runs until it is killed, and prints each step that its checkpoint is known to have reached."""

import sys

from driver.problem import WATCHED

import o2bjax as o2b
from o2bjax.driver import _chunks

STEPS = 500_000


def report(result):
    print(result.step, flush=True)
    if result.step > STEPS / 2:
        sys.stdin.read()  # never finish before the kill


if __name__ == "__main__":
    _chunks.CHUNK_SECONDS, _chunks.OVERHEAD = 0.0005, 1.0  # so that most of the time goes to saving
    o2b.drive(**WATCHED, steps=STEPS, checkpoint=sys.argv[1], checkpoint_every=0, callbacks=report)
