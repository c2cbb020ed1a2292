"""Coin betting: learners with no step size, which stake a fraction of what they have won so far."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import xlogy

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree
from o2bjax.learners._wealth import Bet, BettingState, Bettor, Purse, VectorBettor

_SMALLEST_VARIANCE = 1e-18  # FreeGrad squares its Q, which must not underflow when a growing bound shrinks it.


class KT(VectorBettor):
    """Krichevsky–Trofimov coin betting (Orabona and Pál 2016): bet the mean of the coins `−g/G` so far.

    In round t, with the coin `c = −g/G` and a wealth W that starts at ε:

        β = Σc/t,   x = x0 + β W,   W ← W (1 + ⟨β, c⟩)

    With `r = |u − x0|`, the regret is at most `G (ε + r √(2T ln(1 + e r T/ε)))`.

    Attributes:
        gradient_bound: G, which bounds the weighted gradients. A larger one is clipped to G, and the bound then
            grows by the excess times `|x_t − x0| + r`. While that is common, the bettor starts again with a larger G.
            Per coordinate, G may be shaped like the point.
        initial_wealth: ε. The bound depends on it only weakly.
        max_wealth: No bet stakes more, which keeps the iterate finite. The formula above holds while `r T` is
            below it; past that, the bound adds what the cap has cost.
        domain: Must be left out; see `Constrained`.
        per_coordinate: Run one bettor on each coordinate, which counts only its non-zero gradients in T.
    """

    def _init_purse(self, purse: Purse) -> Purse:
        """The memory counts the coins so far, t − 1."""
        return purse._replace(memory=jnp.zeros_like(purse.unit, int))

    def _bet(self, purse: Purse) -> Bet:
        t = (purse.memory + 1).astype(purse.unit.dtype)
        return Bet(nx.scale(1 / t, purse.coin_sum), purse.log_wealth)

    def _after_coin(self, purse: Purse, coin: PyTree, size: Array) -> Purse:
        return self._with_winnings(purse, coin, purse.memory + ((size > 0).astype(int) if self.per_coordinate else 1))

    def _regret(self, purse: Purse, totals: PyTree, r: Array) -> Array:
        rounds = purse.memory.astype(r.dtype)
        return r * nx.sqrt(2 * rounds * jnp.log1p(math.e * r * rounds / self.initial_wealth))


class COCOB(Bettor):
    """Continuous coin betting (Orabona and Tommasi 2017), with one bettor on each coordinate.

    With the coin `c = −g/G`, `B = 2 + Σ|c|` and a wealth W that starts at ε:

        β = tanh(Σc/B),   x = x0 + β W,   W ← W (1 + β c)

    It adapts to small gradients. With `r = |u − x0|`, each coordinate adds `G (ε + r √(B ln(1 + B²r²/ε²)))` to
    the bound.

    Attributes:
        gradient_bound: G, a number or shaped like the point. Larger weighted gradients are clipped, as in `KT`.
        initial_wealth: ε, for each coordinate.
        max_wealth: The cap on a bet, as in `KT`.
        domain: Must be left out; see `Constrained`.
    """

    def _init_purse(self, purse: Purse) -> Purse:
        """The memory is B − 1."""
        return purse._replace(memory=self._blocks.running_sum(purse.coin_sum, 1.0))

    def _bet(self, purse: Purse) -> Bet:
        return Bet(jnp.tanh(purse.coin_sum / (purse.memory.value + 1)), purse.log_wealth)

    def _after_coin(self, purse: Purse, coin: Array, size: Array) -> Purse:
        return self._with_winnings(purse, coin, purse.memory.add(size))

    def _regret(self, purse: Purse, totals: PyTree, r: Array) -> Array:
        b = purse.memory.value + 1
        return r * nx.sqrt(2 * b * jnp.log(nx.hypot(1.0, b * r / self.initial_wealth)))


class ONSBetting(Bettor):
    """Betting whose fraction is learnt by online Newton steps (Cutkosky and Orabona 2018), on each coordinate.

    With the coin `c = −g/G`, a fraction β that starts at 0 and a wealth W that starts at ε:

        x = x0 + β W,   W ← W (1 + β c)
        z = c/(1 + β c),   β ← clip(β + 2z/((2 − ln 3)(1 + Σz²)), −½, ½)

    With `r = |u − x0|` and `V = Σc²`, each coordinate adds `G (ε + r (2√(VΛ) + 4Λ))` to the bound, where
    `Λ = ln₊(1.06 r (1 + 4V)^1.11 Σ|c|/ε)`. Its form for whole vectors is `MagnitudeDirection()`.

    Attributes:
        gradient_bound: G, a number or shaped like the point. Larger weighted gradients are clipped, as in `KT`.
        initial_wealth: ε, for each coordinate.
        max_wealth: The cap on a bet, as in `KT`.
        domain: Must be left out; see `Constrained`.
    """

    def _init_purse(self, purse: Purse) -> Purse:
        """The memory is the fraction β and the curvature 1 + Σz²."""
        return purse._replace(memory=(nx.zeros_like(purse.coin_sum), self._blocks.running_sum(purse.coin_sum, 1.0)))

    def _bet(self, purse: Purse) -> Bet:
        return Bet(purse.memory[0], purse.log_wealth)

    def _after_coin(self, purse: Purse, coin: Array, size: Array) -> Purse:
        """z is the slope of ln W in β, so this is a Newton step that raises ln W."""
        beta, curvature = purse.memory
        z = coin / (1 + coin * beta)
        curvature = curvature.add(z * z)
        beta = jnp.clip(beta + 2 / (2 - math.log(3)) * z / curvature.value, -0.5, 0.5)
        return self._with_winnings(purse, coin, (beta, curvature))

    def _regret(self, purse: Purse, totals: PyTree, r: Array) -> Array:
        ratio = 1.06 * r * (1 + 4 * totals["squares"]) ** 1.11 * totals["sizes"] / self.initial_wealth
        logarithm = jnp.log(jnp.maximum(ratio, 1))
        return r * (2 * nx.sqrt(totals["squares"] * logarithm) + 4 * logarithm)


class ScInOL2(Bettor):
    """Scale-invariant learning for linear models (Kempka, Kotłowski and Warmuth 2019), on each coordinate.

    With the coin `c = −g/M`, `s² = 1 + Σc²` and a wealth W that starts at ε/M:

        β = clip(Σc/s, −1, 1)/(2s),   x = x0 + β W,   W ← W (1 + β c)

    Rescaling a feature together with its entry of `gradient_bound` leaves the predictions unchanged. The paper
    takes these maxima from the samples, the current one included, which the conversion theorem forbids. Here
    they are set beforehand. With `r = M |u − x0|`, each coordinate adds `ε + 2rs (ln(3rs³/ε) − 1)` to the bound.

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

    def _init_purse(self, purse: Purse) -> Purse:
        """The memory is s². The wealth ε, which is a loss, becomes the distance ε/M."""
        unit = jnp.where(purse.unit == 0, 1, purse.unit)
        memory = self._blocks.running_sum(purse.coin_sum, 1.0)
        return Purse(unit, purse.coin_sum, purse.log_wealth - jnp.log(unit), memory)

    def _bet(self, purse: Purse) -> Bet:
        inverse_s = jax.lax.rsqrt(purse.memory.value)
        return Bet(jnp.clip(purse.coin_sum * inverse_s, -1, 1) * inverse_s / 2, purse.log_wealth)

    def _after_coin(self, purse: Purse, coin: Array, size: Array) -> Purse:
        return self._with_winnings(purse, coin, purse.memory.add(size * size))

    def _regret(self, purse: Purse, totals: PyTree, r: Array) -> Array:
        rs = r * jnp.sqrt(purse.memory.value)
        return 2 * (xlogy(rs, 3 * rs * purse.unit * purse.memory.value / self.initial_wealth) - rs)


class FreeGrad(VectorBettor):
    """FreeGrad (Mhammedi and Koolen 2020), which adapts to small gradients and accepts a growing bound on them.

    With the coin `c = −g/G`, `s = |Σc|` and `Q = 1 + Σ|c|²`:

        β = Σc (2Q + s)/(2 (Q + s)²),   W = ε exp(s²/(2 (Q + s)))/√Q,   x = x0 + β W

    With `r = |u − x0|`, the regret is at most `G (ε + max(2r √(Q ln₊(2rQ/ε)), 4r ln₊(4r √Q/ε)))`.
    When G is unknown, use `Clipped(FreeGrad())`.

    Attributes:
        gradient_bound: G. Larger weighted gradients are clipped, as in `KT`. `Clipped` puts its own in its place.
        initial_wealth: ε.
        max_wealth: The cap on a bet, as in `KT`.
        domain: Must be left out; see `Constrained`.
        per_coordinate: Run one bettor on each coordinate. G may then be shaped like the point.
    """

    def _init_purse(self, purse: Purse) -> Purse:
        """The memory is Q. The wealth has a closed form, so the purse keeps only its factor ε."""
        return purse._replace(memory=self._blocks.running_sum(purse.coin_sum, 1.0))

    def _bet(self, purse: Purse) -> Bet:
        coin_sum, q = purse.coin_sum, purse.memory.value
        s = jnp.abs(coin_sum) if self.per_coordinate else nx.sqrt(nx.dot(coin_sum, coin_sum))
        log_wealth = purse.log_wealth + (s * s / (q + s) - jnp.log(q)) / 2
        return Bet(nx.scale((2 * q + s) / (2 * (q + s) ** 2), coin_sum), log_wealth)

    def _after_coin(self, purse: Purse, coin: PyTree, size: Array) -> Purse:
        return purse._replace(coin_sum=nx.add_scaled(purse.coin_sum, 1, coin), memory=purse.memory.add(size * size))

    def _regret(self, purse: Purse, totals: PyTree, r: Array) -> Array:
        def logarithm(value: Array) -> Array:
            return jnp.maximum(jnp.log(value) - purse.log_wealth, 0)

        q = purse.memory.value
        return 2 * r * jnp.maximum(nx.sqrt(q * logarithm(2 * r * q)), 2 * logarithm(4 * r * jnp.sqrt(q)))

    @property
    def _accepts_growing_bound(self) -> bool:
        return True

    def _with_bound(self, state: BettingState, bound: Array) -> BettingState:
        """Restates each purse with `bound` as its G, so that the coins so far count in the new unit."""

        def rescale(block: PyTree, purse: Purse) -> Purse:
            ratio = jnp.where(state.step == 0, 1, purse.unit / bound)
            log_ratio = jnp.log(jnp.maximum(ratio, jnp.finfo(ratio.dtype).tiny))
            # Wealth above `max_wealth` was never staked, so it is dropped before rescaling can bring it under the cap.
            unearned = jnp.where(ratio < 1, jnp.maximum(self._bet(purse).log_wealth - jnp.log(self.max_wealth), 0), 0)
            q, excess = nx.scale(ratio * ratio, purse.memory)
            rescaled = Purse(
                self._blocks.full(block, bound),
                nx.scale(ratio, purse.coin_sum),
                purse.log_wealth + 2 * log_ratio - unearned,
                nx.CompensatedSum(jnp.maximum(q, _SMALLEST_VARIANCE), excess),
            )
            return nx.cast_like(rescaled, purse)

        return state._replace(purses=self._blocks.map(rescale, state.start, state.purses))
