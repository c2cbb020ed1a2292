"""Arithmetic on pytrees that survives float32: safe norms, guarded division and compensated sums."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from o2bjax._settings import PyTree

PERIOD = 1024
"""The number of steps after which an average is recentred. The scan's blocks of steps divide it."""

_SAFE_GROWTH = 64  # An increment of at least this many units in the last place is added to within one percent.
_ALIGNMENT = 64  # The CPU back end uses a host array without copying it if its address is a multiple of this.


def wide_dtype(tree: PyTree) -> Any:
    """The dtype for bookkeeping about `tree`: float32, or float64 if a leaf has it."""
    dtypes = [jnp.result_type(leaf) for leaf in jax.tree.leaves(tree)]
    if any(jnp.issubdtype(dtype, jnp.complexfloating) for dtype in dtypes):
        raise TypeError("o2bjax optimises real numbers. Keep complex parameters as their real and imaginary parts.")
    return jnp.dtype(jnp.float64 if jnp.float64 in dtypes else jnp.float32)


def is_key(leaf: Any) -> bool:
    return isinstance(leaf, Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def promoting() -> contextlib.AbstractContextManager[None]:
    """Allows dtype promotion under JAX's strict mode, for code that mixes dtypes on purpose or calls Optax."""
    return jax.numpy_dtype_promotion("standard")


def widen(tree: PyTree) -> PyTree:
    """Copies every leaf into float32 or wider."""
    return jax.tree.map(lambda leaf: jnp.array(leaf, wide_dtype(leaf)), tree)


def zeros_like(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.zeros_like(leaf, wide_dtype(leaf)), tree)


def cast_like(tree: PyTree, template: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf, like: jnp.asarray(leaf, like.dtype), tree, template)


def float_dtypes(tree: PyTree) -> PyTree:
    """One zero for each leaf, in the leaf's dtype, or in the default float if the leaf holds integers."""
    with promoting():
        return jax.tree.map(lambda leaf: jnp.zeros((), jnp.result_type(jnp.asarray(leaf).dtype, 1.0)), tree)


def namespace(*values: Any) -> Any:
    """`jax.numpy` if any of the values is a JAX array, or else NumPy, which keeps float64 and compiles nothing."""
    return jnp if any(isinstance(value, Array) for value in values) else np


def round_up(count: int, digits: int = 4) -> int:
    """Rounds up to `digits` significant bits, so that data sets of nearly the same size share a compiled program."""
    unit = 1 << max(int(count).bit_length() - digits, 0)
    return -(-int(count) // unit) * unit


def aligned_zeros(shape: tuple[int, ...], dtype: Any = np.float32) -> np.ndarray:
    """A host array that `jax.device_put` can hand to the CPU back end without a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    space = np.zeros(size + _ALIGNMENT, np.uint8)
    return space[-space.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def row_of(arrays: PyTree, index: Array) -> PyTree:
    """Row `index` of every leaf, without the cost of handling negative indices."""
    return jax.tree.map(
        lambda leaf: jax.lax.dynamic_index_in_dim(leaf, index, keepdims=False, allow_negative_indices=False),
        arrays,
    )


def put_row(array: Array, value: Array, index: Array) -> Array:
    return jax.lax.dynamic_update_index_in_dim(array, value, index, 0, allow_negative_indices=False)


def match_prefix(prefix: PyTree, tree: PyTree) -> PyTree:
    """Repeats each leaf of `prefix` over the subtree of `tree` that it stands for."""
    return jax.tree.map(lambda value, subtree: jax.tree.map(lambda _: value, subtree), prefix, tree)


def paired(prefix: PyTree, tree: PyTree, is_leaf: Callable[[Any], bool]) -> list[tuple[Any, PyTree]]:
    """Each leaf of `prefix`, with the subtree of `tree` that it stands for."""
    structure: Any = jax.tree.structure(prefix, is_leaf)
    return list(zip(jax.tree.leaves(prefix, is_leaf), structure.flatten_up_to(tree), strict=True))


def broadcast_like(setting: PyTree, x: PyTree) -> PyTree:
    """Broadcasts a number, or a pytree of numbers and arrays, to the shapes and dtypes of `x`."""
    if isinstance(setting, list | tuple) and isinstance(x, jax.Array):
        setting = jnp.asarray(setting)
    return jax.tree.map(lambda v, leaf: jnp.broadcast_to(v, leaf.shape).astype(leaf.dtype), match_prefix(setting, x), x)


def zero_count() -> Array:
    return jnp.zeros((), int)


def scale(factor: ArrayLike, tree: PyTree) -> PyTree:
    with promoting():
        return jax.tree.map(lambda leaf: factor * jnp.asarray(leaf, wide_dtype(leaf)), tree)


def add_scaled(tree: PyTree, factor: ArrayLike, other: PyTree) -> PyTree:
    """`tree + factor * other`, in the dtypes of `tree`."""
    with promoting():
        return jax.tree.map(lambda a, b: (a + factor * jnp.asarray(b, a.dtype)).astype(a.dtype), tree, other)


def subtract(tree: PyTree, other: PyTree) -> PyTree:
    with promoting():
        return jax.tree.map(jnp.subtract, tree, other)


def select(condition: ArrayLike, chosen: PyTree, otherwise: PyTree) -> PyTree:
    """`chosen` if `condition` holds, in the dtypes of `otherwise`."""
    return jax.tree.map(lambda a, b: jnp.where(condition, jnp.asarray(a, b.dtype), b), chosen, otherwise)


def absolute(tree: PyTree) -> PyTree:
    return jax.tree.map(jnp.abs, widen(tree))


def sum_all(tree: PyTree) -> Array:
    sums = [jnp.sum(leaf, dtype=wide_dtype(leaf)) for leaf in jax.tree.leaves(tree)]
    with promoting():
        return functools.reduce(operator.add, sums) if sums else jnp.zeros(())


def max_all(tree: PyTree) -> Array:
    largest = [jnp.max(leaf, initial=-jnp.inf) for leaf in jax.tree.leaves(widen(tree))]
    with promoting():
        return functools.reduce(jnp.maximum, largest) if largest else jnp.asarray(-jnp.inf)


def dot(tree: PyTree, other: PyTree) -> Array:
    # Not a matrix product, which accelerators would run in reduced precision.
    with promoting():
        return sum_all(jax.tree.map(jnp.multiply, widen(tree), widen(other)))


def matmul(a: Array, b: Array) -> Array:
    """A matrix product that accelerators do not run in reduced precision."""
    return jnp.matmul(a, b, precision="highest")


@jax.custom_jvp
def svd(matrix: Array) -> tuple[Array, Array, Array]:
    """The thin singular value decomposition, for use in a custom derivative. It refuses to be differentiated."""
    left, values, right = jnp.linalg.svd(matrix, full_matrices=False)
    return left, values, right


@svd.defjvp
def _refuse_derivative(primals: Any, tangents: Any) -> Any:
    raise NotImplementedError(
        "FullMatrixAdaGrad and NuclearBall have first derivatives only, because a singular value decomposition has no "
        "derivative where its values repeat. Take differences of the first derivative."
    )


def flat(tree: PyTree) -> Array:
    """All the entries of `tree` in one vector."""
    with promoting():
        return ravel_pytree(widen(tree))[0]


def divide(numerator: ArrayLike, denominator: ArrayLike) -> Array:
    """Division in which x/0 = 0, with finite derivatives there."""
    is_zero = denominator == 0
    with promoting():
        return jnp.where(is_zero, 0, numerator / jnp.where(is_zero, 1, denominator))


def sqrt(value: ArrayLike) -> Array:
    """A square root with a finite derivative at 0."""
    is_zero = value == 0
    return jnp.where(is_zero, 0, jnp.sqrt(jnp.where(is_zero, 1, value)))


def norm(tree: PyTree) -> Array:
    """The Euclidean norm, without overflow or underflow in the squares."""
    tree = widen(tree)
    largest = jax.lax.stop_gradient(max_all(jax.tree.map(jnp.abs, tree)))
    tiny = jnp.finfo(largest.dtype).tiny
    unit = jnp.clip(largest, tiny, 1 / tiny)
    # The clip changes nothing, but stops XLA from squaring 1/unit on its own when the input is a constant.
    scaled = jax.tree.map(lambda leaf: jnp.clip(leaf, -4, 4), scale(1 / unit, tree))
    return unit * sqrt(dot(scaled, scaled))


def hypot(a: ArrayLike, b: ArrayLike) -> Array:
    """`√(a² + b²)` elementwise, without overflow or underflow in the squares."""
    unit = jax.lax.stop_gradient(jnp.maximum(jnp.abs(a), jnp.abs(b)))
    return unit * sqrt(divide(a, unit) ** 2 + divide(b, unit) ** 2)


def grow_root(root: Array, term: Array, step: Array) -> Array:
    """`√(root² + term²)` elementwise, for a running root that has no compensation term.

    An increment that is too small to add accurately is rounded stochastically, so the root is right on average.
    """
    growth = term * divide(term, hypot(root, term) + root)
    least = _SAFE_GROWTH * jnp.finfo(root.dtype).eps * root
    # Multiples of the golden ratio spread evenly over the unit interval, also along any arithmetic progression.
    uniform = (step.astype(jnp.uint32) * jnp.uint32(0x9E3779B9) >> 8).astype(root.dtype) / 2**24
    return root + jnp.where(growth > uniform * least, jnp.maximum(growth, least), 0 * growth)


def all_finite(tree: PyTree) -> Array:
    leaves = [leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.inexact)]
    return functools.reduce(operator.and_, (jnp.isfinite(leaf).all() for leaf in leaves), jnp.array(True))


def mean_and_interval(sample: Any, confidence: float, axis: int = 0, where: Any = True) -> tuple[Any, Any, Any]:
    """The mean along `axis` of the entries that `where` selects, and the ends of its t-interval, in float64."""
    from scipy.special import stdtrit

    if not 0 < confidence < 1:
        raise ValueError(f"confidence must be between 0 and 1, got {confidence!r}")
    sample = np.asarray(sample, np.float64)
    count = np.broadcast_to(where, sample.shape).sum(axis)
    with np.errstate(invalid="ignore", divide="ignore"):
        mean = sample.sum(axis, where=where) / count
        variance = ((sample - np.expand_dims(mean, axis)) ** 2).sum(axis, where=where) / (count - 1)
        half_width = stdtrit(count - 1, (1 + confidence) / 2) * np.sqrt(variance / count)
        return mean, mean - half_width, mean + half_width


class CompensatedSum(NamedTuple):
    """A compensated running sum (Kahan 1965), whose error does not grow with the number of terms."""

    value: Array
    excess: Array
    """What rounding has added to `value`."""

    @classmethod
    def zero(cls, shape: tuple[int, ...] = (), dtype: Any = float) -> "CompensatedSum":
        return cls(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))

    def add(self, term: ArrayLike) -> "CompensatedSum":
        corrected = jnp.asarray(term, self.value.dtype) - self.excess
        value = self.value + corrected
        return CompensatedSum(value, (value - self.value) - corrected)

    def add_in_quadrature(self, term: ArrayLike) -> "CompensatedSum":
        """Grows the value to `√(value² + term²)`, which keeps a root of a sum of squares in range."""
        return self.add(term * divide(term, hypot(self.value, term) + self.value))


Sum = CompensatedSum  # Pickles made by 0.1.0 look the class up under this name.
