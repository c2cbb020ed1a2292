"""COCOB-Backprop: coin betting that estimates its own gradient bounds."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree, Scalar
from o2bjax.domains import Domain
from o2bjax.learners._base import Learner

_FIRST_UNIT = 1e-8  # L starts here, so that a coordinate with no gradient yet is not divided by 0.


class Ledger(NamedTuple):
    """The state for one leaf: the largest gradient L, and then −Σg, Σ|g| and the reward R, each divided by L."""

    unit: Array
    coin_sum: Array
    size_sum: Array
    reward: Array


class BackpropState(NamedTuple):
    step: Array
    start: PyTree
    ledgers: PyTree


class COCOBBackprop(Learner):
    """The variant of `COCOB` for neural networks (Orabona and Tommasi 2017), which Optax also offers.

    On each coordinate, with L the largest |g| so far and a reward R that starts at 0:

        R ← max(R − g (x − x0), 0),   x = x0 − Σg (L + R)/(L max(Σ|g| + L, α L))

    It needs no gradient bound, and it has no known regret bound.

    Attributes:
        caution: α. The first move of each coordinate has the length 1/α.
        max_wealth: The cap on R/L, which keeps the iterate finite.
        domain: Must be left out; see `Constrained`.
    """

    caution: Scalar = 100.0
    max_wealth: Scalar = 1e12
    domain: Domain | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_no_domain()
        self._require_positive("caution", "max_wealth")

    def init(self, x0: PyTree) -> BackpropState:
        start = nx.widen(x0)
        ledgers = jax.tree.map(lambda x: Ledger(*(jnp.full_like(x, v) for v in (_FIRST_UNIT, 0, 0, 0))), start)
        return BackpropState(nx.zero_count(), start, ledgers)

    def _bet(self, ledger: Ledger) -> Array:
        return ledger.coin_sum / jnp.maximum(ledger.size_sum + 1, self.caution) * (1 + ledger.reward)

    def iterate(self, state: BackpropState) -> PyTree:
        return jax.tree.map(lambda x, ledger: nx.add_scaled(x, 1, self._bet(ledger)), state.start, state.ledgers)

    def update(self, state: BackpropState, grad: PyTree, weight: Scalar = 1.0) -> BackpropState:
        def settle(g: Array, ledger: Ledger) -> Ledger:
            unit = jnp.maximum(ledger.unit, jnp.abs(g))
            ratio, coin = ledger.unit / unit, -g / unit
            reward = jnp.clip(ratio * ledger.reward + coin * self._bet(ledger), 0, self.max_wealth)
            settled = Ledger(unit, ratio * ledger.coin_sum + coin, ratio * ledger.size_sum + jnp.abs(coin), reward)
            return nx.cast_like(settled, ledger)

        return BackpropState(state.step + 1, state.start, jax.tree.map(settle, nx.scale(weight, grad), state.ledgers))

    @property
    def coordinatewise(self) -> bool:
        return True
