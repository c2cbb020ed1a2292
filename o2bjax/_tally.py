"""Running totals over a pytree of per-round terms, from which regrets, bounds and certificates are read."""

import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from o2bjax._numerics import CompensatedSum, wide_dtype
from o2bjax._settings import PyTree

_HEADROOM = 16  # A total within this factor of overflow is rejected, since its reciprocal may be flushed to zero.


class Largest(NamedTuple):
    """Marks a non-negative term whose maximum over the rounds is wanted, and not its sum."""

    value: Array


class Smallest(NamedTuple):
    """Marks a term whose minimum over the rounds is wanted. Before the first round it is infinite."""

    value: Array


def _is_total(node: Any) -> bool:
    return isinstance(node, CompensatedSum | Largest | Smallest)


def empty(terms: PyTree) -> PyTree:
    """The tally of no rounds. Only the shapes and dtypes of `terms` are read."""

    def start(term: Any) -> Any:
        if isinstance(term, Largest | Smallest):
            return type(term)(start(term.value).value + (jnp.inf if isinstance(term, Smallest) else 0))
        return CompensatedSum.zero(term.shape, wide_dtype(jnp.zeros((), term.dtype)))

    return jax.tree.map(start, terms, is_leaf=_is_total)


def add(tally: PyTree, terms: PyTree) -> PyTree:
    def grown(total: Any, term: Any) -> Any:
        if isinstance(total, CompensatedSum):
            return total.add(term)
        extreme = jnp.maximum if isinstance(total, Largest) else jnp.minimum
        return type(total)(extreme(total.value, jnp.asarray(term.value, total.value.dtype)))

    return jax.tree.map(grown, tally, terms, is_leaf=_is_total)


def totals(tally: PyTree) -> PyTree:
    """The terms' pytree with each term replaced by its sum, its maximum or its minimum."""
    return jax.tree.map(lambda total: total.value, tally, is_leaf=_is_total)


def is_in_range(tally: PyTree) -> Array:
    """Whether every sum is finite and safely below overflow."""
    sums = [total.value for total in jax.tree.leaves(tally, _is_total) if isinstance(total, CompensatedSum)]
    fits = (jnp.all(jnp.abs(value) < jnp.finfo(value.dtype).max / _HEADROOM) for value in sums)
    return functools.reduce(operator.and_, fits, jnp.array(True))


def extended(tally: PyTree, blank: PyTree) -> PyTree:
    """Copies the totals of `tally` into the empty tally `blank`. One stored by an earlier release may lack some."""
    kept = {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tally)}
    merged = jax.tree.map_with_path(
        lambda path, leaf: jnp.asarray(kept.pop(jax.tree_util.keystr(path), leaf), leaf.dtype), blank
    )
    if kept:
        raise ValueError("regret= and certificate= need every step, so they must be the same as in the resumed run")
    return merged
