"""The cutting-plane model of every function at the best point, as terms of a subproblem."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from o2bjax.solver.bundle._lagrangian import Lagrangian
from o2bjax.solver.bundle._prices import cost, with_multipliers
from o2bjax.solver.bundle._state import Cuts, Plane, Prices, Probe
from o2bjax.solver.bundle._subproblem import Part
from o2bjax.solver.interior import Excesses, Kinks, Maxima
from o2bjax.solver.problem import rounding_share


class CuttingPlanes(NamedTuple):
    """The cuts of all the functions. Lists have an item for each function, with the leading axes (cuts, blocks).

    Attributes:
        heights: The values of the cuts at the best point.
    """

    lagrangian: Lagrangian
    cuts: list[Cuts]
    heights: list[Array]
    best: Probe
    prices: Prices
    objective_weight: Any = 1.0

    def weighted(self, weight: Array) -> "CuttingPlanes":
        """With the objective multiplied by 1 or by 0. At 0, a subproblem finds the least violation."""
        cuts, heights = list(self.cuts), list(self.heights)
        for place, own in enumerate(self.best.tangents[: self.lagrangian.objectives]):
            cuts[place] = cuts[place]._replace(slopes=weight * cuts[place].slopes)
            heights[place] = jnp.where(weight == 0, own.values, heights[place])
        return self._replace(cuts=cuts, heights=heights, objective_weight=weight)

    def offsets(self, is_proof: Array) -> list[Array]:
        """The cuts' values, relative to the best value in the objective, and to the tightened bound in a constraint."""
        lagrangian, count = self.lagrangian, self.lagrangian.objectives
        of_objective = [
            heights - best.values for heights, best in zip(self.heights[:count], self.best.tangents, strict=False)
        ]
        margins = lagrangian.by_block(~is_proof * self.prices.margins)
        each = zip(self.heights[count:], margins[count:], lagrangian.sizes[count:], strict=True)
        return of_objective + [heights + margin / sizes.blocks for heights, margin, sizes in each]

    def parts(self, offsets: Sequence[Array], slopes: Sequence[Array]) -> list[Part]:
        lagrangian, parts = self.lagrangian, []
        prices = [None] * lagrangian.objectives + lagrangian.by_constraint(self.prices.prices)
        for function, price, own, rows in zip(lagrangian.functions, prices, offsets, slopes, strict=True):
            shape: Any = own.shape
            if price is None:
                term: Any = Maxima(own.size)
            elif function.is_affine:
                term, shape = Kinks(-price if function.is_equality else 0 * price, price), price.shape
            else:
                shape = len(own), own.shape[1] // len(price), len(price)
                term = Excesses(price, shape)
            parts.append(Part(term, own.reshape(shape), rows.reshape(*shape, -1)))
        return parts

    def mixed(self, duals: Sequence[Array]) -> tuple[list[Array], Array]:
        """Splits the duals of the `parts` into weights that add up to 1 in each block, and the multipliers."""
        lagrangian = self.lagrangian
        duals = [own.reshape(heights.shape) for own, heights in zip(duals, self.heights, strict=False)]
        totals = [own.sum(axis=0) for own in duals]
        weights = [
            own / total if len(own) > 1 else jnp.ones_like(own) for own, total in zip(duals, totals, strict=True)
        ]
        # The loss's weights sum to 1 only up to rounding. The multipliers are rescaled alike, so that slopes cancel.
        totals = [each / totals[0].mean() for each in totals]
        return weights, lagrangian.excesses(
            [total / sizes.blocks for total, sizes in zip(totals, lagrangian.sizes, strict=True)]
        )

    def fall(self, arguments: Sequence[Array], multipliers: Array, is_proof: Array, unit: Any) -> Array:
        """The decrease of the merit function, in multiples of `unit`, if the `offsets` become `arguments`.

        For a proof it is measured from the best objective, and violations have the subproblem's penalty weights.
        """
        lagrangian = self.lagrangian
        tops = [own.reshape(heights.shape).max(axis=0) for own, heights in zip(arguments, self.heights, strict=False)]
        prices, violations = (
            with_multipliers(self.prices, multipliers),
            lagrangian.violations(lagrangian.excesses(tops)),
        )
        of_step = cost(lagrangian, prices, self.best.excesses) / unit - prices.in_merit @ violations
        return jnp.where(is_proof, -prices.prices @ violations, of_step) - lagrangian.objective(tops)  # type: ignore[no-any-return]

    def violations_at(self, x: Array) -> Array:
        return self.lagrangian.violations(self.lagrangian.excesses([cuts.heights(x).max(axis=0) for cuts in self.cuts]))

    def plane(self, weights: Sequence[Array], multipliers: Array, has_objective: bool = True) -> Plane:
        """The aggregate cut. At feasible points it is below the objective, or below 0 if that is left out."""
        lagrangian, plane = self.lagrangian, Plane(0.0, 0.0, 0.0)
        factors = lagrangian.by_block(jnp.where(lagrangian.is_equality, multipliers, jnp.maximum(multipliers, 0)))
        first = 0 if has_objective else lagrangian.objectives
        for cuts, heights, own, factor in list(zip(self.cuts, self.heights, weights, factors, strict=True))[first:]:
            own = jnp.maximum(own, 0)
            own = own / own.sum(axis=0) * factor
            height = jnp.sum(own * heights - rounding_share(lagrangian.epsilon) * jnp.abs(own) * cuts.sizes)
            terms = own[..., None] * cuts.slopes
            plane = plane.plus(Plane(height, terms.sum(axis=(0, 1)), jnp.abs(terms).sum(axis=(0, 1))))
        return plane
