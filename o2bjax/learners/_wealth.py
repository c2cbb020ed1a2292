"""The reduction from online learning to coin betting, which every bettor shares (Orabona and Pál 2016).

In each round the bettor stakes a signed fraction β of its wealth W, and the learner plays `x0 + β W`. The coin is
`c = −g/G`, for the gradient g and its bound G, and the wealth becomes `W (1 + ⟨β, c⟩)`. A bettor that is sure to
grow rich has low regret.
"""

import abc
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree, Scalar, static
from o2bjax.domains import Domain
from o2bjax.learners._base import Learner
from o2bjax.learners._blocks import Blocks, divided

# From this round on, G is tested only about every 10√t rounds, so that large early gradients seldom raise it.
_FIRST_TEST = 64
_LEAST_RISE, _MOST_RISE = 2, 8  # The upper limit keeps one wild gradient from raising G so far that the bettor stalls.
_BOUND_ROUNDING = 1e-5  # A gradient that was scaled to G may exceed it by this share without a restart.


class Purse(NamedTuple):
    """The state of one bettor.

    Attributes:
        unit: G, the gradient bound.
        coin_sum: Σc, the sum of the coins so far.
        log_wealth: ln W. The wealth has the units of a distance, and would overflow if it were stored directly.
        memory: Whatever else the bettor's fraction depends on.
    """

    unit: Array
    coin_sum: PyTree
    log_wealth: Array
    memory: Any


class Bet(NamedTuple):
    """The fraction β, whose norm is below 1, and the logarithm of the wealth that it is a fraction of."""

    fraction: PyTree
    log_wealth: Array


class BettingState(NamedTuple):
    step: Array
    start: PyTree
    purses: PyTree
    """One `Purse` for each block."""


class Bettor(Learner):
    """A learner that is written as a bettor: its abstract methods see only a `Purse` and coins.

    No bet stakes more than `max_wealth`, but the purse goes on as if there were no cap. By concavity, the money
    really held is then at least `min(wealth, max_wealth)`. So a bound that follows from the final wealth can fail
    only for a comparator that wins more than the cap, and then only by the difference.

    Clipping to too small a G would bias the answer, so G grows by the doubling trick. Of T rounds, about √T/5 test it.
    If the gradient exceeds G in such a round, it is dropped and the bettor restarts with a larger G. Wealth is never
    negative, so the rounds before a restart cost at most `G (ε + r |Σc|)`.
    """

    gradient_bound: PyTree = 1.0
    initial_wealth: Scalar = 1.0
    max_wealth: Scalar = 1e12
    domain: Domain | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_no_domain()
        self._require_positive("initial_wealth", "max_wealth")
        self._check_gradient_bound()

    def _check_gradient_bound(self) -> None:
        self._require_positive("gradient_bound")

    @abc.abstractmethod
    def _init_purse(self, purse: Purse) -> Purse:
        """Completes a new purse, which holds the initial wealth and no memory."""

    @abc.abstractmethod
    def _bet(self, purse: Purse) -> Bet:
        """This round's bet."""

    @abc.abstractmethod
    def _after_coin(self, purse: Purse, coin: PyTree, size: Array) -> Purse:
        """The purse after `coin`, whose norm is `size`."""

    @abc.abstractmethod
    def _regret(self, purse: Purse, totals: PyTree, r: Array) -> Array:
        """The bound against a point at distance r from the start, in units of G and less the initial wealth."""

    def _with_winnings(self, purse: Purse, coin: PyTree, memory: Any) -> Purse:
        """The purse with `Σc + c`, the wealth `W (1 + ⟨β, c⟩)`, and the given memory."""
        gain = self._blocks.dot(self._bet(purse).fraction, coin)
        growth = jnp.log1p(jnp.maximum(gain, jnp.finfo(gain.dtype).eps - 1))  # Rounding must not take W to 0.
        return Purse(purse.unit, nx.add_scaled(purse.coin_sum, 1, coin), purse.log_wealth + growth, memory)

    def _offset(self, purse: Purse) -> PyTree:
        """`β min(W, max_wealth)`, which is the iterate less the start."""
        fraction, log_wealth = self._bet(purse)
        return nx.scale(jnp.exp(jnp.minimum(log_wealth, jnp.log(self.max_wealth))), fraction)

    @property
    def _blocks(self) -> Blocks:
        return Blocks(per_coordinate=True)

    @property
    def coordinatewise(self) -> bool:
        return self._blocks.per_coordinate

    @property
    def _accepts_growing_bound(self) -> bool:
        return False

    def init(self, x0: PyTree) -> BettingState:
        start, bound, blocks = nx.widen(x0), self.gradient_bound, self._blocks
        if not blocks.per_coordinate and (isinstance(bound, dict | list | tuple) or jnp.ndim(bound)):
            raise ValueError(f"{type(self).__name__}: gradient_bound must be one number unless per_coordinate=True")
        return BettingState(nx.zero_count(), start, blocks.map(self._new_purse, start, blocks.spread(bound, start)))

    def _new_purse(self, block: PyTree, unit: Array) -> Purse:
        log_wealth = self._blocks.full(block, jnp.log(self.initial_wealth))
        return self._init_purse(Purse(self._blocks.full(block, unit), nx.zeros_like(block), log_wealth, None))

    def _restart(self, step: Array, purse: Purse, length: Array) -> tuple[Array, Purse]:
        """Whether this round tests G and the gradient's norm exceeds it, and the purse to restart with if so."""
        spacing = step & -step  # This is the largest power of two that divides the step.
        is_tested = (spacing.astype(jnp.float32) ** 2 >= _FIRST_TEST * step.astype(jnp.float32)) & (step > 0)
        is_exceeded = is_tested & (length > (1 + _BOUND_ROUNDING) * purse.unit)
        raised = jnp.clip(length, _LEAST_RISE * purse.unit, _MOST_RISE * purse.unit)
        return is_exceeded, self._new_purse(purse.coin_sum, raised)

    def iterate(self, state: BettingState) -> PyTree:
        return self._blocks.map(lambda x, purse: nx.add_scaled(x, 1, self._offset(purse)), state.start, state.purses)

    def update(self, state: BettingState, grad: PyTree, weight: Scalar = 1.0) -> BettingState:
        def played(g: PyTree, purse: Purse) -> Purse:
            length = self._blocks.norm(g)
            divisor = jnp.maximum(length, purse.unit)  # A gradient beyond G is clipped to it.
            after = nx.cast_like(self._after_coin(purse, divided(g, -divisor), length / divisor), purse)
            return nx.select(*self._restart(state.step, purse, length), after)

        return BettingState(state.step + 1, state.start, self._blocks.map(played, nx.scale(weight, grad), state.purses))

    def bound_terms(self, state: BettingState, grad: PyTree, weight: Scalar, x0: PyTree) -> PyTree:
        def terms(g: PyTree, purse: Purse) -> dict[str, Array]:
            length = self._blocks.norm(g)
            size, clipped = jnp.minimum(length / purse.unit, 1), jnp.maximum(length - purse.unit, 0)
            # The initial wealth, as a loss, is charged when a purse is opened. Checkpoints hold these keys.
            stake = purse.unit * jnp.exp(jnp.where(state.step == 0, purse.log_wealth, -jnp.inf))
            restarts, fresh = self._restart(state.step, purse, length)
            unseen = jnp.where(restarts, length, clipped)
            return {
                "stake": stake + jnp.where(restarts, fresh.unit * jnp.exp(fresh.log_wealth), 0),
                "sizes": size,
                "squares": size * size,
                "clipped": unseen + jnp.where(restarts, purse.unit * self._blocks.norm(purse.coin_sum), 0),
                "clipped_bets": unseen * self._blocks.norm(self._offset(purse)),
            }

        return self._blocks.map(terms, nx.scale(weight, grad), state.purses)

    def regret_bound(self, state: BettingState, totals: PyTree, x0: PyTree, comparator: PyTree) -> Array:
        def bound(u: PyTree, purse: Purse, total: dict[str, Array]) -> Array:
            distance = self._blocks.norm(u)
            price = self._regret(purse, total, distance)
            beyond_cap = distance * self._blocks.norm(purse.coin_sum) - self.max_wealth
            is_capped = self._bet(purse).log_wealth > jnp.log(self.max_wealth)
            price = jnp.where(is_capped, jnp.maximum(price, beyond_cap), price)
            return total["stake"] + purse.unit * price + total["clipped_bets"] + total["clipped"] * distance

        return nx.sum_all(self._blocks.map(bound, nx.subtract(comparator, x0), state.purses, totals))


class VectorBettor(Bettor):
    """A bettor on the whole point, unless `per_coordinate` is set."""

    per_coordinate: bool = static(default=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_type("per_coordinate", bool, "True or False")

    @property
    def _blocks(self) -> Blocks:
        return Blocks(self.per_coordinate)
