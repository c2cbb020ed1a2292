"""Points as flat float64 vectors, with the domain and the penalty as functions of them."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree, Settings, static
from o2bjax.domains import Ball, CappedSimplex, Domain, L1Ball, Product, Simplex, Unconstrained
from o2bjax.engine import LossFunction, example_loss, like_point, use_domain, use_penalty
from o2bjax.penalties import Penalty
from o2bjax.tracing import Code, code_of, jit_by_code, traced

Vector: TypeAlias = np.ndarray

_INWARD = 1e-13  # Moving by this share toward the middle of a simplex keeps the gradient of an entropy finite.


class Shapes(Settings):
    """How a flat vector is cut into the leaves of a point."""

    structure: Any = static()
    shapes: tuple[tuple[int, ...], ...] = static()

    def unflatten(self, flat: Any) -> PyTree:
        ends = np.cumsum([math.prod(shape) for shape in self.shapes]).tolist()
        leaves = (
            flat[end - math.prod(shape) : end].reshape(shape) for shape, end in zip(self.shapes, ends, strict=True)
        )
        return self.structure.unflatten(leaves)


class FlatLoss(Settings):
    """The user's loss as a function of a flat point, with the example's floats widened like the point's.

    Attributes:
        code: What the loss computes, by which the programs that hold it are known.
    """

    loss: LossFunction
    shapes: Shapes
    code: Code | None = None

    def as_it_is_now(self, flat: Vector, example: PyTree) -> "FlatLoss":
        call = FlatLoss.__call__, self, flat, example
        try:
            traced(*call)
        except TypeError as error:
            error.add_note("solve and certify give the loss its point and the floats of its example in float64.")
            raise
        return self.replace(code=code_of([call]))

    def __call__(self, flat: Array, example: PyTree) -> Array:
        def widened(leaf: Array) -> Array:
            return leaf.astype(flat.dtype) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf

        with nx.promoting():
            value = example_loss(self.loss, self.shapes.unflatten(flat), jax.tree.map(widened, example))
        return value.astype(flat.dtype)


class CoupledPart(NamedTuple):
    """A factor of the domain that is not a product of intervals.

    Attributes:
        places: Where its coordinates are in the flat vector.
        like: A point of zeros, in the shape that `domain` takes.
    """

    domain: Domain
    places: np.ndarray
    like: PyTree


class Space:
    """The set that a point lives in, and the penalty on it.

    Attributes:
        size: The dimension d.
        lower: Each coordinate's least value, where the domain is a product of intervals, and otherwise −∞.
        upper: Each coordinate's greatest value there, and otherwise ∞.
        coupled: Every other part of the domain.
        is_coupled: The coordinates of those parts.
        is_narrow: The coordinates that are returned in float32.
        widths: How far each coordinate can move, or infinity if that is no guide to its scale.
        l1: The strength of the penalty on the norm of each coordinate's group.
        l2: The strength of the penalty on its square.
        groups: For each leaf that has a penalty on norms, the places in each group as rows, and the strengths.
    """

    def __init__(self, x0: PyTree, domain: Domain, penalty: Penalty | None) -> None:
        leaves, structure = jax.tree.flatten(x0)
        self._given = leaves
        self.shapes = Shapes(structure, tuple(np.shape(leaf) for leaf in leaves))
        self.size = sum(np.size(leaf) for leaf in leaves)
        if not self.size:
            raise ValueError("x0 has no entries")
        domain.check_start(x0)
        self.domain, self.penalty = domain, penalty
        x = like_point(self.shapes.unflatten(np.zeros(self.size)))
        self._code = code_of([(use_domain, domain, x), (use_penalty, penalty, x)])
        self.is_narrow = self.flatten([np.full(np.shape(leaf), _is_narrow(leaf)) for leaf in leaves]) > 0
        places = self.shapes.unflatten(np.arange(self.size))
        self.coupled = [
            CoupledPart(part, self.flatten(where).astype(int), _zeros(where))
            for part, where in _parts(domain, places)
            if not part.separable
        ]
        self.is_coupled = np.zeros(self.size, bool)
        for part in self.coupled:
            self.is_coupled[part.places] = True
        self.lower, self.upper = (
            np.where(self.is_coupled, sign * np.inf, self.extreme_point(np.full(self.size, sign)))
            for sign in (-1.0, 1.0)
        )
        self.widths = np.where(self.upper > self.lower, self.upper - self.lower, np.inf)
        for part in self.coupled:
            self.widths[part.places] = float(part.domain.diameter(part.like)) or np.inf
        self.l1, self.l2, self.groups = np.zeros(self.size), np.zeros(self.size), []
        if penalty is not None:
            for leaf, where in zip(penalty.on_leaves(_zeros(places)), jax.tree.leaves(places), strict=True):
                self.l1[where], self.l2[where] = leaf.l1, leaf.l2
                strengths = np.ravel(leaf.l1)
                if strengths.any():
                    members = np.moveaxis(where, leaf.axes, range(-len(leaf.axes), 0)).reshape(len(strengths), -1)
                    self.groups.append((members[strengths > 0], strengths[strengths > 0]))

    @staticmethod
    def flatten(x: PyTree) -> Vector:
        return np.concatenate([np.empty(0), *(np.asarray(leaf, np.float64).ravel() for leaf in jax.tree.leaves(x))])

    def representable(self, x: Vector) -> Vector:
        """`x` rounded to the dtypes in which it would be returned."""
        return np.where(self.is_narrow, x.astype(np.float32), x) if self.is_narrow.any() else x

    def as_given(self, x: Vector) -> PyTree:
        """`x` in the structure of the start: JAX arrays where that had them, and NumPy arrays elsewhere.

        Call it while float64 is enabled, or JAX would round the point away from the one that was proved.
        """

        def like(leaf: np.ndarray, given: Any) -> Any:
            leaf = leaf.astype(np.float32 if _is_narrow(given) else np.float64)
            return jnp.asarray(leaf) if isinstance(given, Array) else leaf

        return jax.tree.map(like, self.shapes.unflatten(x), self.shapes.structure.unflatten(self._given))

    @property
    def is_free(self) -> bool:
        """Whether the domain is all of space."""
        return not self.coupled and bool(np.isinf(self.lower).all() and np.isinf(self.upper).all())

    @property
    def is_penalised(self) -> np.ndarray:
        return self.l1 + self.l2 > 0

    @property
    def is_unrestricted(self) -> np.ndarray:
        """The coordinates on which neither the domain nor the penalty has any effect."""
        return np.isinf(self.lower) & np.isinf(self.upper) & ~self.is_coupled & ~self.is_penalised

    def _call(self, function: Callable[..., PyTree], settings: Settings | None, *vectors: Vector) -> Vector:
        return np.asarray(_on_vectors(function, self._code, self.shapes, settings, *vectors))

    def project(self, x: Vector) -> Vector:
        """The nearest point of the domain, to one vector or to each row of a matrix."""
        if not self.coupled:
            return np.clip(x, self.lower, self.upper)
        return self._call(_project, self.domain, x)

    def around(self, x: Vector, moves: np.ndarray) -> np.ndarray:
        """`x` plus each row of `moves` where there is room, and otherwise inside the domain and off its faces."""
        if self.is_free:
            return x + moves
        # With room on both sides this is `x + moves`. At a face, one of the two points still leads inward.
        points = (3 * self.project(x + 2 * moves) + self.project(x - 2 * moves)) / 4
        return points + _INWARD * self.is_coupled * (self.project(np.zeros_like(x)) - points)

    def extreme_point(self, direction: Vector) -> Vector:
        if isinstance(self.domain, Unconstrained):
            return np.where(direction == 0, 0, np.copysign(np.inf, direction))
        return self._call(_extreme_point, self.domain, direction)

    def penalty_at(self, x: Vector) -> float:
        norms = (strengths @ np.linalg.norm(x[members], axis=1) for members, strengths in self.groups)
        return float(sum(norms) + self.l2 @ (x * x) / 2)

    def clipped(self, slope: Vector) -> Vector:
        """The nearest slope that the penalty's norms can have."""
        return self._call(_clipped, self.penalty, slope) if self.groups else np.zeros(self.size)

    def prox(self, x: Vector, steps: Vector) -> Vector:
        """The penalty's proximal map, with a step for each coordinate."""
        return x if self.penalty is None else self._call(_prox, self.penalty, x, steps)

    def uniform_where_coupled(self, steps: Vector) -> Vector:
        """`steps`, but the least of them throughout each group and each part of the domain that projects as a whole."""
        steps = steps.copy()
        for members, _ in self.groups:
            steps[members] = steps[members].min(axis=1, keepdims=True)
        for part in self.coupled:
            steps[part.places] = steps[part.places].min()
        return steps


def _is_narrow(leaf: Any) -> bool:
    """Whether a leaf of the start is returned in float32, and not in float64."""
    return np.asarray(leaf).dtype.itemsize < 8


def _zeros(places: PyTree) -> PyTree:
    """A point of zeros. Its leaves are JAX arrays, since only against those does a list count as one setting."""
    return jax.tree.map(lambda leaf: jax.device_put(np.zeros(leaf.shape)), places)


def _parts(domain: Domain, places: PyTree) -> Iterator[tuple[Domain, PyTree]]:
    """The factors of a product of domains, each with its part of `places`."""
    if isinstance(domain, Product):
        for factor, subtree in nx.paired(domain.domains, places, lambda node: isinstance(node, Domain)):
            yield from _parts(factor, subtree)
    elif isinstance(domain, Ball | CappedSimplex | L1Ball | Simplex) and domain.axis is not None:
        yield from _slices(domain, domain.axis, places)
    else:
        yield domain, places


def _slices(domain: Domain, axis: int | tuple[int, ...], places: PyTree) -> Iterator[tuple[Domain, PyTree]]:
    """A domain with an `axis`, as one domain without it for each slice."""
    axes = np.atleast_1d(axis).tolist()

    def rows(leaf: Any) -> np.ndarray:
        return np.moveaxis(leaf, axes, range(-len(axes), 0)).reshape(-1, np.take(leaf.shape, axes).prod())

    whole, center = domain.replace(axis=None), getattr(domain, "center", None)
    centers = nx.broadcast_like(0.0 if center is None else center, _zeros(places))
    for leaf, middles in zip(jax.tree.leaves(places), jax.tree.leaves(centers), strict=True):
        for row, middle in zip(rows(leaf), rows(np.asarray(middles)), strict=True):
            yield whole if center is None else whole.replace(center=middle), row


@functools.partial(jit_by_code, static_argnums=(0,))
def _on_vectors(
    function: Callable[..., PyTree], code: Code, shapes: Shapes, settings: Settings, *vectors: Array
) -> Array:
    """`function(settings, *points)` on flat vectors, or on each row of matrices."""

    def on_one(*vectors: Array) -> Array:
        with nx.promoting():
            return nx.flat(function(settings, *map(shapes.unflatten, vectors)))

    return (on_one if vectors[0].ndim == 1 else jax.vmap(on_one))(*vectors)


def _project(domain: Domain, x: PyTree) -> PyTree:
    return domain.project(x)


def _extreme_point(domain: Domain, direction: PyTree) -> PyTree:
    return domain.extreme_point(direction)


def _clipped(penalty: Penalty, slope: PyTree) -> PyTree:
    return penalty.map(lambda leaf, slope: leaf.clipped(slope), slope)


def _prox(penalty: Penalty, x: PyTree, steps: PyTree) -> PyTree:
    return penalty.prox(x, steps)
