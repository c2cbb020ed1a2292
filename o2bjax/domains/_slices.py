"""One set for each slice of a point along an axis."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree

Axis: TypeAlias = int | tuple[int, ...] | None


def require_axis(owner: Any, axis: Axis) -> None:
    axes = axis if isinstance(axis, tuple) else (axis,)
    if axis is not None and not all(isinstance(each, int | np.integer) and not isinstance(each, bool) for each in axes):
        raise TypeError(f"{type(owner).__name__}: axis must be a whole number, a tuple of them or None, got {axis!r}")


def _axes(leaf: Any, axis: int | tuple[int, ...]) -> tuple[int, ...]:
    try:
        return np.lib.array_utils.normalize_axis_tuple(axis, jnp.ndim(leaf))
    except ValueError:
        raise ValueError(
            f"a domain along axis={axis} needs that axis in every leaf, but one has the shape {jnp.shape(leaf)}. "
            "Product gives each leaf a domain of its own."
        ) from None


def on_slices(function: Callable[[PyTree], PyTree], x: PyTree, axis: Axis) -> PyTree:
    """`function` of the whole of `x` or, given an axis, of each vector along it."""
    if axis is None:
        return function(nx.widen(x))

    def on_leaf(leaf: Array) -> Array:
        axes = _axes(leaf, axis)
        last = tuple(range(-len(axes), 0))
        moved = jnp.moveaxis(leaf, axes, last)
        rows = moved.reshape(-1, math.prod(leaf.shape[each] for each in axes))
        return jnp.moveaxis(jax.vmap(function)(rows).reshape(moved.shape), last, axes)

    return jax.tree.map(on_leaf, nx.widen(x))


def slice_sizes(like: PyTree, axis: Axis) -> list[tuple[int, int]]:
    """How many slices a point has of each length."""
    leaves = jax.tree.leaves(like)
    if axis is None:
        return [(1, sum(map(jnp.size, leaves)))]
    lengths = [math.prod(jnp.shape(leaf)[each] for each in _axes(leaf, axis)) for leaf in leaves]
    return [(jnp.size(leaf) // length, length) for leaf, length in zip(leaves, lengths, strict=True) if length]


def on_vector(function: Callable[[Array], Array], x: PyTree, axis: Axis) -> PyTree:
    """`on_slices` for a function of one flat vector."""

    def on_tree(tree: PyTree) -> PyTree:
        flat, unravel = ravel_pytree(tree)
        return unravel(function(flat).astype(flat.dtype))

    return on_slices(on_tree, x, axis)
