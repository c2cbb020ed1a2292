"""Sums of maxima of planes."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from o2bjax.solver.interior._mehrotra import Pairs, Term


class Maxima(Term):
    """`Σ_b max_k arguments[k, b]`. The multipliers are weights that add up to 1 in each block b.

    Each maximum is an unknown, which is eliminated from Newton's equations.
    """

    def __init__(self, count: int) -> None:
        self.count = count

    def start(self, arguments: Array, barrier: Array, margin: Array | None = None) -> Pairs:
        """Pairs whose products are near `barrier`."""
        slack = arguments.max(axis=0) - arguments + barrier * len(arguments) / 2
        return Pairs(slack, 1 / slack / (1 / slack).sum(axis=0))

    def curvature(self, pairs: Pairs, rows: Array) -> Array:
        rates = (pairs.dual / pairs.slack)[..., None]
        spread = (rows - (rates * rows).sum(axis=0) / rates.sum(axis=0)) * jnp.sqrt(rates)
        spread = spread.reshape(self.count, -1)
        return spread.T @ spread

    def aim(
        self, pairs: Pairs, arguments: Array, barrier: Array, predictor: Pairs
    ) -> tuple[Array, Callable[[Array], Pairs]]:
        rates, pushes = pairs.dual / pairs.slack, (barrier - predictor.slack * predictor.dual) / pairs.slack
        lift = (pushes.sum(axis=0) - 1) / rates.sum(axis=0)
        weights = pushes - rates * lift

        def follow(movement: Array) -> Pairs:
            rises = movement - (rates * movement).sum(axis=0) / rates.sum(axis=0)
            return Pairs(lift - rises, weights - pairs.dual + rates * rises)

        return weights, follow
