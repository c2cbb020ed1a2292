"""A problem's convex functions together: the objective, plus the constraints times their multipliers."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from o2bjax.solver.bundle._sizes import BundleSizes
from o2bjax.solver.bundle._state import Cuts, Probe
from o2bjax.solver.problem import MeanFunction, Problem, Table, Tangents, functions_of

_ALLOWED_VIOLATION = 1e-6  # A point counts as feasible within this much of a bound, or this share of one above 1.


class Lagrangian:
    """A problem's functions. Lists have an item for each, and vectors have one for each entry of a constraint.

    Attributes:
        sizes: How many blocks and cuts each function has.
        objectives: How many of the functions make up the objective. They come first.
        is_equality: For each entry of a constraint, whether it must be 0.
        is_affine: For each such entry, whether it is affine, so that one cut describes it.
    """

    def __init__(self, problem: Problem, table: Table, table_share: Any, rows: int, sizes: BundleSizes) -> None:
        """`table` holds `table_share` of the weight of all the `rows`."""
        self.table, self.table_share = table, table_share
        self.functions = functions_of(problem, table, sizes.sample_rows, not sizes.is_wide)
        self.loss, self.rows, self.sample = problem.loss, rows, table.sample(sizes.sample_rows)
        self.sizes = [sizes.of_function(each, problem.loss.shapes.size) for each in self.functions]
        self.epsilon = max(each.epsilon for each in self.functions)
        self.constraints = [each for each in self.functions if each.constraint is not None]
        self.objectives = len(self.functions) - len(self.constraints)
        entries = [each.entries for each in self.constraints]
        self._ends = np.cumsum(entries, dtype=int)
        self.is_equality = np.repeat(np.array([each.is_equality for each in self.constraints], bool), entries)
        self.is_affine = np.repeat(np.array([each.is_affine for each in self.constraints], bool), entries)

    def by_constraint(self, vector: Array) -> list[Array]:
        """The part of a flat vector that belongs to each constraint."""
        return [vector[end - each.entries : end] for each, end in zip(self.constraints, self._ends, strict=True)]

    def by_block(self, multipliers: Array) -> list[Any]:
        """The weight in the Lagrangian of each block of each function."""
        pairs = zip(self.by_constraint(multipliers), self.sizes[self.objectives :], strict=True)
        return [1.0] * self.objectives + [jnp.tile(own, sizes.blocks) for own, sizes in pairs]

    def objective(self, by_block: Sequence[Array]) -> Any:
        return sum(each.sum(axis=0) for each in by_block[: self.objectives])

    def excesses(self, by_block: Sequence[Array]) -> Array:
        """The sums over the blocks of each constraint. Any further axes are kept."""
        pairs = zip(by_block[self.objectives :], self.constraints, strict=True)
        sums = [each.reshape(-1, function.entries, *each.shape[1:]).sum(axis=0) for each, function in pairs]
        return jnp.concatenate(sums) if sums else by_block[0][:0]

    def violations(self, excesses: Array) -> Array:
        return jnp.where(self.is_equality, jnp.abs(excesses), jnp.maximum(excesses, 0))

    def tolerances(self, probe: Probe) -> Array:
        """By how much each entry may be violated at a point."""
        bounds = jnp.concatenate([jnp.zeros(0), *(each.bound_sizes for each in self.constraints)])
        lengths = jnp.abs(probe.point)
        steepness = jnp.abs(self.excesses([each.slopes for each in probe.tangents]))
        # A constraint whose values are all small, as a daily variance is, has a tolerance in its own units.
        own_size = bounds + steepness.sum(axis=1) * jnp.maximum(lengths.max(), 1)
        rounding = np.finfo(np.float32).eps * any(self.loss.shapes.is_narrow) * steepness @ lengths
        return _ALLOWED_VIOLATION * jnp.minimum(jnp.maximum(bounds, 1), own_size) + rounding

    def is_feasible(self, probe: Probe) -> Array:
        return jnp.all(self.violations(probe.excesses) <= self.tolerances(probe))

    def sampled(self, x: Array, multipliers: Array) -> Any:
        """The value on samples of the rows, without the functions that have no curvature."""
        pairs = zip(self.functions, [1.0] * self.objectives + self.by_constraint(multipliers), strict=True)
        return sum(jnp.sum(each.terms(x) * own) for each, own in pairs if not each.is_affine)

    def gradient(self, probe: Probe, multipliers: Array) -> Any:
        slopes = [each.slopes for each in probe.tangents]
        return self.objective(slopes) + multipliers @ self.excesses(slopes)

    def evaluated(self, points: Array, of_table: Sequence[Tangents]) -> tuple[list[Array], list[Tangents]]:
        """Each function's points and tangents, from the loss's points and what the pass over its table found."""
        if len(points) == 1:
            points, of_table = jax.tree.map(lambda leaf: jnp.concatenate([leaf, leaf]), (points, of_table))
        on_table, all_points, all_tangents = iter(of_table), [], []
        for function, sizes in zip(self.functions, self.sizes, strict=True):
            is_mean = isinstance(function, MeanFunction)
            is_on_table = isinstance(function, MeanFunction) and not function.is_on_own_rows
            own = points if is_on_table else _redistributed(points, sizes.scattered, sizes.blocks if is_mean else 1)
            all_tangents.append(next(on_table) if is_on_table else function.tangents(own))
            all_points.append(jnp.repeat(own, sizes.blocks * function.entries // own.shape[1], axis=1))
        return all_points, all_tangents

    def no_cuts(self) -> list[Cuts]:
        def zeros(sizes: BundleSizes, entries: int) -> Cuts:
            per_cut = jnp.zeros((sizes.cuts, sizes.blocks * entries))
            slopes = jnp.zeros((*per_cut.shape, self.loss.shapes.size))
            return Cuts(slopes, per_cut, slopes, per_cut, per_cut)

        return [zeros(sizes, each.entries) for sizes, each in zip(self.sizes, self.functions, strict=True)]


def _redistributed(points: Array, scattered: int, blocks: int) -> Array:
    """The loss's points, redistributed over another number of blocks."""
    near, pool = points[:2, np.arange(blocks) % points.shape[1]], points[2:].reshape(-1, points.shape[-1])
    places = np.arange(scattered * blocks).reshape(scattered, blocks) % max(len(pool), 1)
    return jnp.concatenate([near, pool[places]]) if scattered else near
