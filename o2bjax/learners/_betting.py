"""Coin betting: learners with no step size, which stake a fraction of what they have won so far."""

import abc
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import xlogy

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree, Scalar, static
from o2bjax.domains import Domain
from o2bjax.learners._base import Learner
from o2bjax.learners._blocks import Blocks, divided


class Purse(NamedTuple):
    """One bettor. A coin is minus the gradient in units of the gradient bound, and wealth is a distance."""

    unit: Array
    coin_sum: PyTree
    log_wealth: Array
    memory: Any
    """What else the betting fraction depends on."""


class BettingState(NamedTuple):
    step: Array
    start: PyTree
    purses: PyTree
    """One `Purse` for each block."""


class _Bettor(Learner):
    """Bets `fraction × min(wealth, max_wealth)`, while the wealth goes on as if there were no cap.

    By concavity, the money really held is then at least `min(wealth, max_wealth)`. So a bound that follows from
    the final wealth can fail only for a comparator that wins more than the cap, and then only by the difference.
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

    @property
    def _blocks(self) -> Blocks:
        return Blocks(per_coordinate=True)

    @property
    def coordinatewise(self) -> bool:
        return self._blocks.per_coordinate

    @property
    def _accepts_growing_bound(self) -> bool:
        return False

    def _first_memory(self, block: PyTree) -> Any:
        return self._blocks.running_sum(block, 1.0)

    @abc.abstractmethod
    def _fraction(self, purse: Purse) -> PyTree:
        """The signed share of the wealth to bet, of norm below 1."""

    @abc.abstractmethod
    def _remember(self, purse: Purse, coin: PyTree, size: Array) -> Any:
        """The memory after a coin of norm `size`."""

    @abc.abstractmethod
    def _price(self, purse: Purse, totals: PyTree, distance: Array) -> Array:
        """The regret bound less the initial wealth, in units of the gradient bound."""

    def _open_purse(self, block: PyTree, unit: Array) -> Purse:
        log_wealth = self._blocks.full(block, jnp.log(self.initial_wealth))
        return Purse(self._blocks.full(block, unit), nx.zeros_like(block), log_wealth, self._first_memory(block))

    def _log_wealth(self, purse: Purse) -> Array:
        return purse.log_wealth

    def _log_return(self, purse: Purse, coin: PyTree) -> Array:
        gain = self._blocks.dot(self._fraction(purse), coin)
        return jnp.log1p(jnp.maximum(gain, jnp.finfo(gain.dtype).eps - 1))  # rounding must not ruin the bettor

    def _bet(self, purse: Purse) -> PyTree:
        return nx.scale(jnp.exp(jnp.minimum(self._log_wealth(purse), jnp.log(self.max_wealth))), self._fraction(purse))

    def init(self, x0: PyTree) -> BettingState:
        start, bound = nx.widen(x0), self.gradient_bound
        if not self._blocks.per_coordinate and (isinstance(bound, dict | list | tuple) or jnp.ndim(bound)):
            raise ValueError(f"{type(self).__name__}: gradient_bound must be one number unless per_coordinate=True")
        purses = self._blocks.map(self._open_purse, start, self._blocks.spread(bound, start))
        return BettingState(nx.zero_count(), start, purses)

    def iterate(self, state: BettingState) -> PyTree:
        return self._blocks.map(lambda x, purse: nx.add_scaled(x, 1, self._bet(purse)), state.start, state.purses)

    def update(self, state: BettingState, grad: PyTree, weight: Scalar = 1.0) -> BettingState:
        def settle(g: PyTree, purse: Purse) -> Purse:
            length = self._blocks.norm(g)
            divisor = jnp.maximum(length, purse.unit)
            coin = divided(g, -divisor)
            coin_sum = nx.add_scaled(purse.coin_sum, 1, coin)
            log_wealth = purse.log_wealth + self._log_return(purse, coin)
            memory = self._remember(purse, coin, length / divisor)
            return nx.cast_like(Purse(purse.unit, coin_sum, log_wealth, memory), purse)

        return BettingState(state.step + 1, state.start, self._blocks.map(settle, nx.scale(weight, grad), state.purses))

    def bound_terms(self, state: BettingState, grad: PyTree, weight: Scalar, x0: PyTree) -> PyTree:
        def terms(g: PyTree, purse: Purse) -> dict[str, Array]:
            length = self._blocks.norm(g)
            size, clipped = jnp.minimum(length / purse.unit, 1), jnp.maximum(length - purse.unit, 0)
            stake = purse.unit * jnp.exp(jnp.where(state.step == 0, purse.log_wealth, -jnp.inf))
            return {
                "stake": stake,
                "sizes": size,
                "squares": size * size,
                "clipped": clipped,
                "clipped_bets": clipped * self._blocks.norm(self._bet(purse)),
            }

        return self._blocks.map(terms, nx.scale(weight, grad), state.purses)

    def regret_bound(self, state: BettingState, totals: PyTree, x0: PyTree, comparator: PyTree) -> Array:
        def bound(u: PyTree, purse: Purse, total: dict[str, Array]) -> Array:
            distance = self._blocks.norm(u)
            price = self._price(purse, total, distance)
            beyond_cap = distance * self._blocks.norm(purse.coin_sum) - self.max_wealth
            price = jnp.where(self._log_wealth(purse) > jnp.log(self.max_wealth), jnp.maximum(price, beyond_cap), price)
            return total["stake"] + purse.unit * price + total["clipped_bets"] + total["clipped"] * distance

        return nx.sum_all(self._blocks.map(bound, nx.subtract(comparator, x0), state.purses, totals))


class _VectorBettor(_Bettor):
    per_coordinate: bool = static(default=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_type("per_coordinate", bool, "True or False")

    @property
    def _blocks(self) -> Blocks:
        return Blocks(self.per_coordinate)


class KT(_VectorBettor):
    """Krichevsky–Trofimov coin betting (Orabona and Pál 2016): bet the mean of the coins `−g/G` so far.

    With `r = |u − x0|`, the regret is at most `G (ε + r √(2T ln(1 + e r T/ε)))`.

    Attributes:
        gradient_bound: G, which bounds the weighted gradients. A larger one is clipped to G, and the bound then
            grows by the excess times `|x_t − x0| + r`. Per coordinate, G may be shaped like the point.
        initial_wealth: ε. The bound depends on it only weakly.
        max_wealth: No bet stakes more, which keeps the iterate finite. The formula above holds while `r T` is
            below it; past that, the bound adds what the cap has cost.
        domain: Must be left out; see `Constrained`.
        per_coordinate: Run one bettor on each coordinate, which counts only its non-zero gradients in T.
    """

    def _first_memory(self, block: PyTree) -> Array:
        return self._blocks.full(block, 0).astype(int)

    def _fraction(self, purse: Purse) -> PyTree:
        return nx.scale(1 / (purse.memory + 1).astype(purse.unit.dtype), purse.coin_sum)

    def _remember(self, purse: Purse, coin: PyTree, size: Array) -> Array:
        return purse.memory + (size > 0 if self.per_coordinate else 1)

    def _price(self, purse: Purse, totals: PyTree, distance: Array) -> Array:
        rounds = purse.memory.astype(distance.dtype)
        return distance * nx.sqrt(2 * rounds * jnp.log1p(math.e * distance * rounds / self.initial_wealth))


class COCOB(_Bettor):
    """Continuous coin betting (Orabona and Tommasi 2017), with one bettor on each coordinate.

    It adapts to small gradients. With `r = |u − x0|` and `B = 2 + Σ|g|/G`, each coordinate adds
    `G (ε + r √(B ln(1 + B²r²/ε²)))` to the bound.

    Attributes:
        gradient_bound: G, a number or shaped like the point. Larger weighted gradients are clipped, as in `KT`.
        initial_wealth: ε, for each coordinate.
        max_wealth: The cap on a bet, as in `KT`.
        domain: Must be left out; see `Constrained`.
    """

    def _fraction(self, purse: Purse) -> Array:
        return jnp.tanh(purse.coin_sum / (purse.memory.value + 1))

    def _remember(self, purse: Purse, coin: Array, size: Array) -> nx.Sum:
        return purse.memory.add(size)

    def _price(self, purse: Purse, totals: PyTree, distance: Array) -> Array:
        total = purse.memory.value + 1
        return distance * nx.sqrt(2 * total * jnp.log(nx.hypot(1.0, total * distance / self.initial_wealth)))


class ONSBetting(_Bettor):
    """Betting whose fraction is learnt by online Newton steps (Cutkosky and Orabona 2018), on each coordinate.

    With `r = |u − x0|` and `V = Σg²/G²`, each coordinate adds `G (ε + r (2√(VΛ) + 4Λ))` to the bound, where Λ is
    logarithmic in r, V and 1/ε. Its form for whole vectors is `MagnitudeDirection()`.

    Attributes:
        gradient_bound: G, a number or shaped like the point. Larger weighted gradients are clipped, as in `KT`.
        initial_wealth: ε, for each coordinate.
        max_wealth: The cap on a bet, as in `KT`.
        domain: Must be left out; see `Constrained`.
    """

    def _first_memory(self, block: Array) -> tuple[Array, nx.Sum]:
        return nx.zeros_like(block), super()._first_memory(block)

    def _fraction(self, purse: Purse) -> Array:
        return purse.memory[0]

    def _remember(self, purse: Purse, coin: Array, size: Array) -> tuple[Array, nx.Sum]:
        fraction, curvature = purse.memory
        slope = coin / (1 + coin * fraction)
        curvature = curvature.add(slope * slope)
        return jnp.clip(fraction + 2 / (2 - math.log(3)) * slope / curvature.value, -0.5, 0.5), curvature

    def _price(self, purse: Purse, totals: PyTree, distance: Array) -> Array:
        ratio = 1.06 * distance * (1 + 4 * totals["squares"]) ** 1.11 * totals["sizes"] / self.initial_wealth
        logarithm = jnp.log(jnp.maximum(ratio, 1))
        return distance * (2 * nx.sqrt(totals["squares"] * logarithm) + 4 * logarithm)


class ScInOL2(_Bettor):
    """Scale-invariant learning for linear models (Kempka, Kotłowski and Warmuth 2019), on each coordinate.

    Rescaling a feature together with its entry of `gradient_bound` leaves the predictions unchanged. The paper
    takes these maxima from the samples, the current one included, which the conversion theorem forbids. Here
    they are set beforehand. With `r = M |u − x0|` and `s² = 1 + Σg²/M²`, each coordinate adds
    `ε + 2rs (ln(3rs³/ε) − 1)` to the bound.

    Attributes:
        gradient_bound: M, the largest absolute value in each column times the largest slope of the loss: a number,
            or shaped like the point. The 0 of an empty column counts as 1. Larger weighted gradients are clipped,
            as in `KT`.
        initial_wealth: ε, for each coordinate, in the units of the loss.
        max_wealth: The cap on a bet, as in `KT`.
        domain: Must be left out; see `Constrained`.
    """

    def _check_gradient_bound(self) -> None:
        self._require_non_negative("gradient_bound")

    def _open_purse(self, block: Array, unit: Array) -> Purse:
        purse = super()._open_purse(block, jnp.where(unit == 0, 1, unit))
        return purse._replace(log_wealth=purse.log_wealth - jnp.log(purse.unit))

    def _fraction(self, purse: Purse) -> Array:
        inverse_root = jax.lax.rsqrt(purse.memory.value)
        return jnp.clip(purse.coin_sum * inverse_root, -1, 1) * inverse_root / 2

    def _remember(self, purse: Purse, coin: Array, size: Array) -> nx.Sum:
        return purse.memory.add(size * size)

    def _price(self, purse: Purse, totals: PyTree, distance: Array) -> Array:
        reach = distance * jnp.sqrt(purse.memory.value)
        return 2 * (xlogy(reach, 3 * reach * purse.unit * purse.memory.value / self.initial_wealth) - reach)


class FreeGrad(_VectorBettor):
    """FreeGrad (Mhammedi and Koolen 2020), which adapts to small gradients and accepts a growing bound on them.

    With `r = |u − x0|` and `Q = 1 + Σ|g|²/G²`, the regret is at most
    `G (ε + max(2r √(Q ln₊(2rQ/ε)), 4r ln₊(4r √Q/ε)))`. When G is unknown, use `Clipped(FreeGrad())`.

    Attributes:
        gradient_bound: G. Larger weighted gradients are clipped, as in `KT`. Inside `Clipped` it is ignored.
        initial_wealth: ε.
        max_wealth: The cap on a bet, as in `KT`.
        domain: Must be left out; see `Constrained`.
        per_coordinate: Run one bettor on each coordinate. G may then be shaped like the point.
    """

    # The wealth is a closed-form potential, so `Purse.log_wealth` holds only its constant factor.

    def _coin_length(self, purse: Purse) -> Array:
        return jnp.abs(purse.coin_sum) if self.per_coordinate else nx.sqrt(nx.dot(purse.coin_sum, purse.coin_sum))

    def _log_wealth(self, purse: Purse) -> Array:
        s, q = self._coin_length(purse), purse.memory.value
        return purse.log_wealth + (s * s / (q + s) - jnp.log(q)) / 2

    def _log_return(self, purse: Purse, coin: PyTree) -> Array:
        return jnp.zeros(())

    def _fraction(self, purse: Purse) -> PyTree:
        s, q = self._coin_length(purse), purse.memory.value
        return nx.scale((2 * q + s) / (2 * (q + s) ** 2), purse.coin_sum)

    def _remember(self, purse: Purse, coin: PyTree, size: Array) -> nx.Sum:
        return purse.memory.add(size * size)

    def _price(self, purse: Purse, totals: PyTree, distance: Array) -> Array:
        def logarithm(value: Array) -> Array:
            return jnp.maximum(jnp.log(value) - purse.log_wealth, 0)

        q = purse.memory.value
        gaussian, exponential = nx.sqrt(q * logarithm(2 * distance * q)), 2 * logarithm(4 * distance * jnp.sqrt(q))
        return 2 * distance * jnp.maximum(gaussian, exponential)

    @property
    def _accepts_growing_bound(self) -> bool:
        return True

    def _expect(self, state: BettingState, bound: Array) -> BettingState:
        def rescale(block: PyTree, purse: Purse) -> Purse:
            ratio = jnp.where(state.step == 0, 1, purse.unit / bound)
            log_ratio = jnp.log(jnp.maximum(ratio, jnp.finfo(ratio.dtype).tiny))
            # The cap grows with the unit. Wealth above the old cap was never really won, so it is given up.
            unearned = jnp.where(ratio < 1, jnp.maximum(self._log_wealth(purse) - jnp.log(self.max_wealth), 0), 0)
            q, excess = nx.scale(ratio * ratio, purse.memory)
            rescaled = Purse(
                self._blocks.full(block, bound),
                nx.scale(ratio, purse.coin_sum),
                purse.log_wealth + 2 * log_ratio - unearned,
                nx.Sum(jnp.maximum(q, 1e-18), excess),  # so that its square cannot underflow
            )
            return nx.cast_like(rescaled, purse)

        return state._replace(purses=self._blocks.map(rescale, state.start, state.purses))
