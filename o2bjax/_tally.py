"""Running totals over a pytree of per-round terms, from which regrets, bounds and certificates are read."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from o2bjax._numerics import CompensatedSum, wide_dtype
from o2bjax._settings import PyTree


class Largest(NamedTuple):
    """Marks a non-negative term whose maximum over the rounds is wanted, and not its sum."""

    value: Array


def _is_total(node: Any) -> bool:
    return isinstance(node, CompensatedSum | Largest)


def empty(terms: PyTree) -> PyTree:
    """The tally of no rounds. Only the shapes and dtypes of `terms` are read."""

    def zero(term: Any) -> CompensatedSum | Largest:
        if isinstance(term, Largest):
            return Largest(zero(term.value).value)
        return CompensatedSum.zero(term.shape, wide_dtype(jnp.zeros((), term.dtype)))

    return jax.tree.map(zero, terms, is_leaf=_is_total)


def add(tally: PyTree, terms: PyTree) -> PyTree:
    def grown(total: CompensatedSum | Largest, term: Any) -> CompensatedSum | Largest:
        if isinstance(total, Largest):
            return Largest(jnp.maximum(total.value, term.value).astype(total.value.dtype))
        return total.add(term)

    return jax.tree.map(grown, tally, terms, is_leaf=_is_total)


def totals(tally: PyTree) -> PyTree:
    """The terms' pytree with each term replaced by its sum or its maximum."""
    return jax.tree.map(lambda total: total.value, tally, is_leaf=_is_total)
