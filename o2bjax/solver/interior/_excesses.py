"""Exact penalties on constraints that are known by their cuts."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from o2bjax.solver.interior._kinks import Kinks
from o2bjax.solver.interior._maxima import Maxima
from o2bjax.solver.interior._mehrotra import Pairs, Term


class Excesses(Term):
    """`Σ_i prices[i] × max(0, Σ_b max_k arguments[k, b, i])`: a kink of a sum of maxima, for each constraint i.

    In each block the weights add up to the constraint's multiplier. The pairs are those of the cuts, then of the kinks.
    """

    def __init__(self, prices: Array, shape: tuple[int, ...]) -> None:
        self._prices, self._shape = prices, shape
        self._maxima, self._kinks = Maxima(math.prod(shape)), Kinks(0 * prices, prices)
        self.count = self._maxima.count + 2 * len(prices)

    def _split(self, pairs: Pairs) -> tuple[Pairs, Pairs]:
        return Pairs(*(each[:-2].reshape(self._shape) for each in pairs)), Pairs(*(each[-2:] for each in pairs))

    def _joined(self, of_cuts: Pairs, of_kinks: Pairs) -> Pairs:
        both = zip(of_cuts, of_kinks, strict=True)
        return Pairs(*(jnp.concatenate([cuts.reshape(-1, len(self._prices)), kinks]) for cuts, kinks in both))

    def start(self, arguments: Array, barrier: Array, margin: Array) -> Pairs:
        """Pairs whose products are near `barrier`. `margin` is how far the arguments are likely to move."""
        room = jnp.maximum(-arguments.max(axis=0).sum(axis=0), margin.max(axis=0).sum(axis=0))
        multipliers = jnp.minimum(barrier * (1 + math.prod(self._shape[:2]) / 2) / room, self._prices / 2)
        slack, weights = self._maxima.start(arguments, barrier / multipliers)
        ends = jnp.stack([multipliers, self._prices - multipliers])
        return self._joined(Pairs(slack, weights * multipliers), Pairs(ends, barrier / ends))

    def slopes(self, pairs: Pairs) -> Array:
        return self._split(pairs)[0].dual

    def curvature(self, pairs: Pairs, rows: Array) -> Array:
        of_cuts, of_kinks = self._split(pairs)
        rates = of_cuts.dual / of_cuts.slack
        means = ((rates / rates.sum(axis=0))[..., None] * rows).sum(axis=(0, 1))
        in_series = 1 / (1 / self._kinks.curvatures(of_kinks) + (1 / rates.sum(axis=0)).sum(axis=0))
        return self._maxima.curvature(of_cuts, rows) + (means.T * in_series) @ means

    def aim(
        self, pairs: Pairs, arguments: Array, barrier: Array, predictor: Pairs
    ) -> tuple[Array, Callable[[Array], Pairs]]:
        (of_cuts, of_kinks), (cuts_ahead, kinks_ahead) = self._split(pairs), self._split(predictor)
        rates, pushes = of_cuts.dual / of_cuts.slack, (barrier - cuts_ahead.slack * cuts_ahead.dual) / of_cuts.slack
        totals, curvatures = rates.sum(axis=0), self._kinks.curvatures(of_kinks)
        # A sum of maxima falls by this much for each unit of its multiplier.
        compliance = (1 / totals).sum(axis=0)
        sums = ((rates * (arguments + of_cuts.slack) + pushes) / totals).sum(axis=(0, 1))
        aimed, follow_kinks = self._kinks.aim(of_kinks, sums, barrier, kinks_ahead)

        def follow(movement: Array) -> Pairs:
            means = (rates * movement).sum(axis=0) / totals
            multipliers = (aimed + curvatures * means.sum(axis=0)) / (1 + curvatures * compliance)
            slack = (pushes.sum(axis=0) - multipliers) / totals - (movement - means)
            kinks = follow_kinks(means.sum(axis=0) - multipliers * compliance)
            return self._joined(Pairs(slack, pushes - rates * slack - of_cuts.dual), kinks)

        return pushes - rates * (pushes.sum(axis=0) - aimed / (1 + curvatures * compliance)) / totals, follow
