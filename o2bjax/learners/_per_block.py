"""A learner of its own for each part of a point."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree, Scalar
from o2bjax.domains import Domain, Product, Unconstrained
from o2bjax.learners._base import Learner, _is_learner


class PerBlockState(NamedTuple):
    step: Array
    blocks: PyTree
    """Each learner's state, in that learner's place."""


class PerBlock(Learner):
    """One learner for each block of a pytree, as in `PerBlock({"weights": AdaGrad(), "mixture": AdaHedge()})`.

    Its domain is the product of theirs, and its bound the sum of theirs.

    Attributes:
        learners: A pytree of learners, each standing for a leaf or a subtree of the point.
    """

    learners: PyTree

    def __post_init__(self) -> None:
        parts = jax.tree.leaves(self.learners, lambda node: node is None or _is_learner(node))
        if not parts or not all(map(_is_learner, parts)):
            raise TypeError(f"PerBlock: learners must hold a learner for each block, got {self.learners!r}")

    @property
    def _parts(self) -> list[Learner]:
        return jax.tree.leaves(self.learners, _is_learner)

    def _each(self, function: Callable[..., Any], *trees: PyTree) -> PyTree:
        """`function(learner, *its blocks of trees)` in each learner's place."""
        return jax.tree.map(function, self.learners, *trees, is_leaf=_is_learner)

    @property
    def feasible_set(self) -> Domain:
        if all(isinstance(part.feasible_set, Unconstrained) for part in self._parts):
            return Unconstrained()
        return Product(self._each(lambda part: part.feasible_set))

    def check_start(self, x0: PyTree) -> None:
        try:
            pairs = nx.paired(self.learners, x0, _is_learner)
        except ValueError:
            ours, theirs = self._each(lambda part: type(part).__name__), jax.tree.map(jnp.shape, x0)
            raise ValueError(f"PerBlock: the learners {ours} are not laid out like the point, {theirs}") from None
        for part, block in pairs:
            part.check_start(block)

    def init(self, x0: PyTree) -> PerBlockState:
        return PerBlockState(nx.zero_count(), self._each(lambda part, block: part.init(block), x0))

    def iterate(self, state: PerBlockState) -> PyTree:
        return self._each(lambda part, own: part.iterate(own), state.blocks)

    def update(self, state: PerBlockState, grad: PyTree, weight: Scalar = 1.0) -> PerBlockState:
        blocks = self._each(lambda part, own, g: part.update(own, g, weight), state.blocks, grad)
        return PerBlockState(state.step + 1, blocks)

    def hint(self, state: PerBlockState, guess: PyTree) -> PerBlockState:
        return state._replace(blocks=self._each(lambda part, own, g: part.hint(own, g), state.blocks, guess))

    def _with_bound(self, state: PerBlockState, bound: Array) -> PerBlockState:
        return state._replace(blocks=self._each(lambda part, own: part._with_bound(own, bound), state.blocks))

    def step_length(self, state: PerBlockState, grad: PyTree, weight: Scalar) -> PyTree:
        lengths = self._each(lambda part, own, g: part.step_length(own, g, weight), state.blocks, grad)
        return None if any(each is None for _, each in nx.paired(self.learners, lengths, _is_learner)) else lengths

    def moved_gradient(self, grad: PyTree, iterate: PyTree, query: PyTree) -> PyTree:
        return self._each(lambda part, *blocks: part.moved_gradient(*blocks), grad, iterate, query)

    @property
    def _accepts_growing_bound(self) -> bool:
        return all(part._accepts_growing_bound for part in self._parts)

    @property
    def has_penalty(self) -> bool:
        return any(part.has_penalty for part in self._parts)

    @property
    def has_regret_bound(self) -> bool:
        return all(part._bounds_linearised_regret for part in self._parts)

    def bound_terms(self, state: PerBlockState, grad: PyTree, weight: Scalar, x0: PyTree) -> PyTree:
        return self._each(lambda part, own, g, start: part.bound_terms(own, g, weight, start), state.blocks, grad, x0)

    def regret_bound(self, state: PerBlockState, totals: PyTree, x0: PyTree, comparator: PyTree) -> Array:
        if not self.has_regret_bound:
            return super().regret_bound(state, totals, x0, comparator)
        return nx.sum_all(self._each(lambda part, *own: part.regret_bound(*own), state.blocks, totals, x0, comparator))
