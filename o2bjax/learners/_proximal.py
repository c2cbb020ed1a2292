"""FTRL-Proximal, which handles an L1 and L2 penalty exactly and so plays sparse points."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree, Scalar, is_traced, static
from o2bjax.domains import Domain
from o2bjax.learners._base import Learner


class ProximalState(NamedTuple):
    step: Array
    start: PyTree
    pull: PyTree
    """The paper's z: the sum of the gradients and of the linear parts of the proximal terms."""
    root: PyTree
    """Each coordinate's root of the sum of squared gradients."""
    penalty_weight: nx.CompensatedSum
    """The total weight of the rounds up to the coming one, whose own weight is guessed to be `last_weight`."""
    last_weight: Array


class FTRLProximal(Learner):
    """Per-coordinate FTRL-Proximal (McMahan et al. 2013), with steps `a/(b + √Σg²)` and a built-in penalty.

    On each coordinate, with `κ = (b + √Σg²)/a` and σ the growth of κ in this round:

        z ← z + g − σ (x − x0)
        x = x0 − sign(z) max(|z| − k l1, 0)/(κ + k l2)

    k is the total of the weights α, the coming round's included, or 1 with `penalize_once`.

    The penalty is `ψ(x) = l1 |x − x0|₁ + (l2/2) |x − x0|²`; leave it out of the loss. It is centred on the start,
    so start at zero to get exact zeros. They are the iterate's: an average of iterates is not sparse.

    The bound controls the linearised regret plus `Σ α (ψ(x_t) − ψ(u))`, so `classic` minimises `F + ψ`.
    That argument needs gradients taken at the iterates: it does not survive `anytime` or `schedule_free`.
    A certificate cannot see the penalty, and so is refused.

    Attributes:
        step_size: a.
        l1: The weight of the L1 penalty.
        l2: The weight of the L2 penalty.
        smoothing: b, which shortens the first steps.
        penalize_once: Charge ψ once against the sum of all losses, as the paper does, so that it fades as 1/T.
            The bound then controls the linearised regret itself.
        domain: Must be left out; see `Constrained`.
    """

    step_size: Scalar = 1.0
    l1: Scalar = 0.0
    l2: Scalar = 0.0
    smoothing: Scalar = 1.0
    penalize_once: bool = static(default=False)
    domain: Domain | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_no_domain()
        self._require_positive("step_size")
        self._require_non_negative("l1", "l2", "smoothing")
        self._require_type("penalize_once", bool, "True or False")

    def init(self, x0: PyTree) -> ProximalState:
        dtype = nx.wide_dtype(x0)
        weights = nx.CompensatedSum.zero(dtype=dtype), jnp.zeros((), dtype)
        return ProximalState(nx.zero_count(), nx.widen(x0), nx.zeros_like(x0), nx.zeros_like(x0), *weights)

    def _offset(self, state: ProximalState) -> PyTree:
        k = 1.0 if self.penalize_once else state.penalty_weight.value

        def minimiser(pull: Array, root: Array) -> Array:
            shrunk = jnp.clip(pull, -k * self.l1, k * self.l1) - pull
            return nx.divide(shrunk, (self.smoothing + root) / self.step_size + k * self.l2)

        return jax.tree.map(minimiser, state.pull, state.root)

    def iterate(self, state: ProximalState) -> PyTree:
        return nx.add_scaled(state.start, 1, self._offset(state))

    def _grown(self, state: ProximalState, grad: PyTree) -> tuple[PyTree, PyTree]:
        """The new roots, and the weight σ of this round's proximal term, which a difference of roots would lose."""
        root = jax.tree.map(lambda r, g: nx.grow_root(r, g, state.step), state.root, grad)
        return root, jax.tree.map(lambda g, a, b: g * nx.divide(g, a + b) / self.step_size, grad, root, state.root)

    def update(self, state: ProximalState, grad: PyTree, weight: Scalar = 1.0) -> ProximalState:
        grad = nx.scale(weight, grad)
        root, sigma = self._grown(state, grad)
        pull = jax.tree.map(lambda z, g, s, x: z + (g - s * x), state.pull, grad, sigma, self._offset(state))
        # The first round adds its own weight as well as the guess of the next.
        penalty_weight = state.penalty_weight.add(jnp.where(state.step == 0, 2, 1) * weight)
        return nx.cast_like(
            ProximalState(state.step + 1, state.start, pull, root, penalty_weight, jnp.asarray(weight)), state
        )

    @property
    def coordinatewise(self) -> bool:
        penalties = self.l1, self.l2
        return self.penalize_once or not (is_traced(penalties) or any(map(np.any, penalties)))

    @property
    def has_penalty(self) -> bool:
        penalties = self.l1, self.l2
        return not self.penalize_once and not is_traced(penalties) and any(map(np.any, penalties))

    @property
    def _bounds_linearised_regret(self) -> bool:
        return self.penalize_once

    def _penalty(self, offset: PyTree) -> Array:
        return nx.sum_all(jax.tree.map(lambda x: self.l1 * jnp.abs(x) + self.l2 * x * x / 2, offset))

    def bound_terms(self, state: ProximalState, grad: PyTree, weight: Scalar, x0: PyTree) -> PyTree:
        grad, offset = nx.scale(weight, grad), self._offset(state)
        root, sigma = self._grown(state, grad)
        pulls = jax.tree.map(jnp.multiply, sigma, offset)
        steps = jax.tree.map(lambda g, r: self.step_size * nx.divide(g, self.smoothing + r), grad, root)
        # The iterate was chosen with a guess of this round's weight, and the bound pays for the difference.
        misjudged = jnp.where(state.step > 0, weight - state.last_weight, 0)
        return {
            "pulls": pulls,
            "stability": (nx.dot(pulls, offset) + nx.dot(grad, steps)) / 2,
            "weight": jnp.asarray(weight),
            "penalty": weight * self._penalty(offset),
            "misjudged_weight": misjudged,
            "misjudged_penalty": misjudged * self._penalty(offset),
        }

    def regret_bound(self, state: ProximalState, totals: PyTree, x0: PyTree, comparator: PyTree) -> Array:
        u = nx.subtract(comparator, x0)
        squares = jax.tree.map(lambda v, root: (self.smoothing + root) * v * v, u, state.root)
        bound = nx.sum_all(squares) / (2 * self.step_size) - nx.dot(totals["pulls"], u) + totals["stability"]
        if self.penalize_once:
            return bound + self._penalty(u)
        return bound + totals["misjudged_penalty"] - totals["misjudged_weight"] * self._penalty(u)

    def bounded_regret(
        self, regret: Array, state: ProximalState, totals: PyTree, x0: PyTree, comparator: PyTree
    ) -> Array:
        if self.penalize_once:
            return regret
        return regret + totals["penalty"] - totals["weight"] * self._penalty(nx.subtract(comparator, x0))
