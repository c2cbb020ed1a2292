"""Runs one function on many independent inputs, in the way that suits the hardware."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

from o2bjax._settings import PyTree
from o2bjax.engine._scan import under_transformation

Run = Callable[[PyTree, PyTree], PyTree]


@functools.partial(jax.jit, static_argnums=0)
def _together(run: Run, shared: PyTree, each: PyTree) -> PyTree:
    return jax.vmap(run, (None, 0))(shared, each)


@functools.partial(jax.jit, static_argnums=0)
def _in_turn(run: Run, shared: PyTree, each: PyTree) -> PyTree:
    return jax.lax.map(functools.partial(run, shared), each)


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def spread(run: Run, shared: PyTree, each: PyTree) -> PyTree:
    """Stacks `run(shared, one)` for every `one` along the leading axis of `each`, from one compilation.

    An accelerator runs them all at once. A CPU is faster taking them in turn, and one loop keeps only one
    core busy, so each core gets a thread with an equal share.
    """
    if jax.default_backend() != "cpu" or under_transformation():
        return _together(run, shared, each)
    each = jax.device_get(each)
    count = len(jax.tree.leaves(each)[0])
    size = -(-count // _usable_cores())
    # The last share repeats a run if need be, so that all have the same shape.
    places = [np.minimum(np.arange(first, first + size), count - 1) for first in range(0, count, size)]
    shares = [jax.tree.map(lambda leaf, chosen=chosen: leaf[chosen], each) for chosen in places]
    compiled = _in_turn.trace(run, shared, shares[0]).lower().compile()
    wide = jax.config.jax_enable_x64  # type: ignore[attr-defined]

    def work(share: PyTree) -> PyTree:
        with jax.enable_x64(wide):  # a caller's context does not reach other threads
            return jax.device_get(compiled(shared, share))

    with ThreadPoolExecutor(len(shares)) as pool:
        parts = list(pool.map(work, shares))
    return jax.tree.map(lambda *leaves: jnp.asarray(np.concatenate(leaves)[:count]), *parts)
