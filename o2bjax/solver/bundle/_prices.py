"""The weights of the constraints in an exact penalty (Han and Mangasarian 1979), here called prices.

A bound is true at any prices. They decide only how soon a search ends.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from o2bjax.solver.bundle._lagrangian import Lagrangian
from o2bjax.solver.bundle._state import BundleState, Prices, Probe

_HEADROOM = 10  # A subproblem's price is this many times the multiplier that is expected.
_SATURATED = 0.9  # A multiplier above this share of its price shows that the price may be too low.
# The merit function weights a violation by this many times its multiplier. A higher weight would reject good steps
# along a curved constraint (Maratos 1978).
_MERIT = 1.25
_MARGIN_COST = 0.2  # Curved constraints are tightened by margins that cost this share of the wanted gap.
_NEGLIGIBLE = 0.1  # An accepted point's violations may lower the objective by at most this share of the wanted gap.


def no_prices(lagrangian: Lagrangian) -> Prices:
    zeros = jnp.zeros(len(lagrangian.is_equality))
    return Prices(zeros, zeros, zeros, zeros, jnp.array(False))


def priced(lagrangian: Lagrangian, state: BundleState, gap: Array, may_rise: Array) -> Prices:
    """The prices for the next subproblem. `gap` is the wanted gap, which sets the margins."""
    old, best, scale, is_first = state.prices, state.best, state.metric.scale, state.passes == 1
    # This is how far each excess changes over a move that changes the loss by its scale.
    reach = jnp.linalg.norm(lagrangian.excesses([each.slopes for each in best.tangents]) * state.metric.units, axis=1)
    room = reach + ~lagrangian.is_affine * jnp.maximum(-best.excesses, 0)
    room = jnp.where(room > 0, room, jnp.maximum(jnp.abs(best.excesses), 1))
    restoring = scale / room * (lagrangian.violations(best.excesses) / room)
    multipliers = jnp.where(is_first, restoring, old.multipliers)
    usual = (
        _HEADROOM * scale / room * jnp.where(lagrangian.is_equality & ~is_first, 1 / _HEADROOM, len(best.point) ** 0.5)
    )
    ceiling = jnp.where((old.is_saturated & may_rise) | is_first, np.inf, old.prices)
    prices = jnp.maximum(usual, jnp.minimum(_HEADROOM * jnp.abs(multipliers), ceiling))
    reach *= ~lagrangian.is_affine
    margins = _MARGIN_COST * jnp.minimum(gap, scale) * reach / jnp.maximum(jnp.abs(multipliers) @ reach, scale)
    return Prices(prices, jnp.where(is_first, prices / _HEADROOM, old.in_merit), margins, multipliers, old.is_saturated)


def with_multipliers(prices: Prices, multipliers: Array) -> Prices:
    """The prices once a subproblem has found `multipliers`. Those in the merit follow by Powell's (1978) rule."""
    least = _MERIT * jnp.abs(multipliers)
    in_merit = jnp.minimum(jnp.maximum(least, (prices.in_merit + least) / 2), prices.prices)
    is_saturated = jnp.any(jnp.abs(multipliers) > _SATURATED * prices.prices)
    return prices._replace(in_merit=in_merit, multipliers=multipliers, is_saturated=is_saturated)


def cost(lagrangian: Lagrangian, prices: Prices, excesses: Array) -> Array:
    """The penalty term of the merit function, by which a step is accepted or rejected."""
    return prices.in_merit @ lagrangian.violations(excesses + prices.margins)


def is_acceptable(lagrangian: Lagrangian, prices: Prices, probe: Probe, gap: Array) -> Array:
    """Whether a point is feasible within tolerance, and its violations lower the objective only negligibly."""
    gain = jnp.abs(prices.multipliers) @ lagrangian.violations(probe.excesses)
    return lagrangian.is_feasible(probe) & (gain <= _NEGLIGIBLE * gap)
