"""Runs one function on many independent inputs, in the way that suits the hardware."""

import functools
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from o2bjax._settings import PyTree
from o2bjax.engine._scan import under_transformation

Task = Callable[[PyTree, PyTree], PyTree]


def spread(task: Task, shared: PyTree, each: PyTree, shape: tuple[int, ...]) -> PyTree:
    """Stacks `task(shared, one)` for every `one` along the leading axes `shape` of `each`, from one compilation.

    An accelerator runs them all at once. A CPU is faster taking them in turn, and one loop keeps only one
    core busy, so each core gets a thread with an equal share.
    """
    if jax.default_backend() != "cpu" or under_transformation():
        return _together(task, shared, each, shape)
    each = _reshape(jax.device_get(each), shape, (math.prod(shape),))
    return jax.device_put(_reshape(_over_cores(task, shared, each), (math.prod(shape),), shape))


def _reshape(tree: PyTree, old: tuple[int, ...], new: tuple[int, ...]) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.reshape(*new, *leaf.shape[len(old) :]), tree)


@functools.partial(jax.jit, static_argnums=(0, 3))
def _together(task: Task, shared: PyTree, each: PyTree, shape: tuple[int, ...]) -> PyTree:
    flat = (math.prod(shape),)
    return _reshape(jax.vmap(task, (None, 0))(shared, _reshape(each, shape, flat)), flat, shape)


@functools.partial(jax.jit, static_argnums=0)
def _in_turn(task: Task, shared: PyTree, each: PyTree) -> PyTree:
    return jax.lax.map(functools.partial(task, shared), each)


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _over_cores(task: Task, shared: PyTree, each: PyTree) -> PyTree:
    count = len(jax.tree.leaves(each)[0])
    size = -(-count // _usable_cores())
    # The last share repeats a run if need be, so that all have the same shape.
    places = [np.minimum(np.arange(first, first + size), count - 1) for first in range(0, count, size)]
    shares = [jax.tree.map(lambda leaf, chosen=chosen: leaf[chosen], each) for chosen in places]
    compiled = _in_turn.trace(task, shared, shares[0]).lower().compile()
    wide = jax.config.jax_enable_x64  # type: ignore[attr-defined]

    def work(share: PyTree) -> PyTree:
        with jax.enable_x64(wide):  # a caller's context does not reach other threads
            return jax.device_get(compiled(shared, share))

    with ThreadPoolExecutor(len(shares)) as pool:
        parts = list(pool.map(work, shares))
    return jax.tree.map(lambda *leaves: np.concatenate(leaves)[:count], *parts)
