"""Makes runs side by side, in groups that fit a budget of memory."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from o2bjax._settings import PyTree
from o2bjax.tracing import inner_jaxprs

MEMORY_BUDGET = 1 << 29
"""The bytes that the temporaries of a sweep may take on each device, unless the user says otherwise."""
_COPIES = 2  # XLA may copy a value to change its layout or to carry it around a loop, which the estimate cannot see.


def in_groups(task: Callable[[PyTree, PyTree], PyTree], shared: PyTree, each: PyTree, budget: int) -> PyTree:
    """`vmap` of `task` over `each`, for as many inputs at a time as fit in `budget` bytes."""
    count, together = len(jax.tree.leaves(each)[0]), functools.partial(jax.vmap(task, (None, 0)), shared)
    one_run = jax.make_jaxpr(task)(shared, jax.tree.map(lambda leaf: leaf[0], each))
    groups = math.ceil(count / max(budget // max(_COPIES * _peak_bytes(one_run), 1), 1))
    if groups == 1:
        return together(each)
    # Repeating the last input fills the last group, which then needs no program of its own.
    places = jnp.minimum(jnp.arange(count + -count % groups), count - 1).reshape(groups, -1)
    results = jax.lax.map(lambda group: together(jax.tree.map(lambda leaf: leaf[group], each)), places)
    return jax.tree.map(lambda leaf: leaf.reshape(places.size, *leaf.shape[2:])[:count], results)


def _peak_bytes(jaxpr: Any) -> int:
    """The most memory that the values of `jaxpr` take at once, its inputs aside, if the compiler fuses nothing."""
    readers = [*(equation.invars for equation in jaxpr.eqns), jaxpr.outvars]
    last_read = {id(variable): place for place, variables in enumerate(readers) for variable in variables}
    freed_after, alive, peak = [0] * len(readers), 0, 0
    for place, equation in enumerate(jaxpr.eqns):
        inner = max(map(_peak_bytes, inner_jaxprs(equation)), default=0)
        made = 0
        for variable in equation.outvars:
            size = variable.aval.size * variable.aval.dtype.itemsize if hasattr(variable.aval, "dtype") else 0
            made += size
            freed_after[last_read.get(id(variable), place)] += size
        peak = max(peak, alive + max(made, inner))
        alive += made - freed_after[place]
    return peak
