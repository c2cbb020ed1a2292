"""Checks on the arrays that a user passes, so that none is narrowed, unmasked or broadcast in silence."""

import contextlib
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from o2bjax._inputs._digits import require_digits_of_point, require_digits_of_rows
from o2bjax._settings import PyTree, require_count


def host_array(name: str, value: Any) -> np.ndarray:
    """`value` in the dtype that JAX would give it. Floats may be rounded on the way, but nothing may overflow."""
    if np.ma.is_masked(value):
        raise ValueError(f"{name} has masked entries, which JAX would read as numbers. Drop them or fill them in.")
    array = np.asarray(value)
    if array.dtype.kind in "OSUMm" and array.ndim:
        raise TypeError(f"{name} must hold numbers, not {array.dtype}. Convert a table with .to_numpy(float).")
    if array.dtype.kind not in "iuf" or (dtype := jax.dtypes.canonicalize_dtype(array.dtype)) == array.dtype:
        return array
    with np.errstate(over="raise"):
        try:
            narrowed = array.astype(dtype)
        except FloatingPointError:
            narrowed = None
    if narrowed is None or (array.dtype.kind != "f" and not np.array_equal(narrowed, array)):
        raise ValueError(
            f"{name} holds {array.dtype} values that do not fit in {dtype}, to which JAX narrows them. "
            "Subtract an offset or rescale them, or enable jax_enable_x64."
        )
    return narrowed


def host_arrays(name: str, tree: PyTree, check: Callable[[str, Any], None] = lambda name, leaf: None) -> PyTree:
    """`tree` with `host_array` and `check` applied to every leaf that is not a JAX array already."""

    def checked(path: Any, leaf: Any) -> Any:
        if isinstance(leaf, jax.Array):
            return leaf
        array = host_array(leaf_name := name + jax.tree_util.keystr(path), leaf)
        check(leaf_name, np.asarray(leaf))
        return array

    return jax.tree.map_with_path(checked, tree)


def checked_arrays(name: str, tree: PyTree) -> PyTree:
    """`host_arrays` for a point or a state, whose entries float32 must be able to tell apart."""
    return host_arrays(name, tree, require_digits_of_point)


def checked_rows(name: str, tree: PyTree) -> PyTree:
    """`host_arrays` for a table, in each of whose columns float32 must be able to tell the rows apart."""
    return host_arrays(name, tree, require_digits_of_rows)


def require_start(x0: PyTree) -> None:
    """Refuses a start that is not made of real numbers which JAX can hold."""
    for path, leaf in jax.tree.leaves_with_path(checked_arrays("x0", x0)):
        if leaf.dtype.kind in "cOSUMm":
            remedy = " Optimise its real and imaginary parts as two real arrays." * (leaf.dtype.kind == "c")
            raise TypeError(f"x0{jax.tree_util.keystr(path)} must hold real numbers, not {leaf.dtype}.{remedy}")


def shapes(tree: PyTree) -> list[tuple[int, ...]]:
    return [jnp.shape(leaf) for leaf in jax.tree.leaves(tree)]


def require_shaped_like(name: str, tree: PyTree, point: PyTree) -> None:
    """Refuses a pytree whose structure or shapes are not those of `point`."""
    found, wanted = (jax.tree.map(lambda leaf: np.broadcast_to(0, jnp.shape(leaf)), each) for each in (tree, point))
    try:
        chex.assert_trees_all_equal_shapes(found, wanted)
    except AssertionError:
        found, wanted = jax.tree.map(np.shape, (found, wanted))
        raise ValueError(f"{name} must be shaped like the point, {wanted}, but has the shapes {found}") from None


def as_point(name: str, value: PyTree, like: PyTree, leading: tuple[int, ...] = ()) -> PyTree:
    """`value` as arrays shaped like the point `like`, after any `leading` axes. A plain number fills its leaf."""

    def leaf_like(leaf: Any, given: Any) -> Any:
        given = jnp.asarray(given) if isinstance(given, list | tuple) else given
        is_number = jax.tree_util.all_leaves([given]) and not jnp.ndim(given) and not leading
        return jnp.broadcast_to(given, jnp.shape(leaf)) if is_number else given

    with contextlib.suppress(ValueError):  # If the structures differ, the check below describes both.
        value = jax.tree.map(leaf_like, like, value)
    require_shaped_like(name, value, jax.tree.map(lambda leaf: np.broadcast_to(0, leading + jnp.shape(leaf)), like))
    return value


def require_seed(name: str, seed: Any) -> int:
    """Returns `seed` as an integer, unless `jax.random.key` would drop its high bits and so repeat another's run."""
    seed, bits = require_count(name, seed, 0), jnp.iinfo(jax.dtypes.canonicalize_dtype(int)).bits
    if seed >= 1 << min(bits, 63):
        raise ValueError(f"{name} must be below 2^{min(bits, 63)}, since JAX would drop its higher bits; got {seed}")
    return seed


def key_parts(key: jax.Array | None) -> tuple[jax.Array, Any]:
    """The raw data and the implementation of one random key, which is `jax.random.key(0)` if it is None."""
    if key is None:
        key = jax.random.key(0)
    if jnp.result_type(key) == jnp.uint32:
        key = jax.random.wrap_key_data(key)
    if not jnp.issubdtype(jnp.result_type(key), jax.dtypes.prng_key) or key.ndim:
        raise TypeError(f"key must be one JAX random key, such as jax.random.key(0); got {key!r}")
    return jax.random.key_data(key), jax.random.key_impl(key)
