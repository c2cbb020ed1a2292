"""The model of the objective in few enough dimensions to keep a matrix.

It is the cuts, plus the Hessian of a sample of the rows, plus a damping term whose metric is the second moment of the
gradients. On a smooth loss the damping fades, which leaves Newton's method. On a piecewise linear one the Hessian is 0,
which leaves a proximal bundle method.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from o2bjax import _numerics as nx
from o2bjax.solver.bundle._bound import is_cancelled
from o2bjax.solver.bundle._cutting_planes import CuttingPlanes
from o2bjax.solver.bundle._state import BundleState, Mixture, Plane, Probe, TrialStep
from o2bjax.solver.bundle._subproblem import ACCURACY, Subproblem, Target, cholesky
from o2bjax.solver.bundle.models._base import LEAST_DAMPING, BundleModel
from o2bjax.solver.bundle.models._scales import FEW_ROWS, Scales, singular_directions
from o2bjax.solver.bundle.models._structure import HalfSpaces, Structure
from o2bjax.solver.interior import Kinks
from o2bjax.solver.problem import UNRESOLVED, in_batches

_NEGLIGIBLE = 64  # Gradients that spread by fewer than this many of the loss's machine epsilons hold only rounding.
_CONFINEMENT = 0.3  # The weight in the metric of the penalty's slopes, and of the domain's inverse widths.
_OFF_FACES = 1e-4  # The Hessian is taken this many units inside the domain's bounds.
_SMOOTH = 0.5  # A loss counts as smooth if its Hessian explains this share of the gradient's change over a step.
_ARRIVED = 0.01  # A search is near its end once the predicted decrease is below this share of the decrease so far.
_OVERSHOOT = 3  # A step that rises by this many times its predicted decrease says nothing about smoothness.
_KINKED = 0.25  # If the Hessian explains less than this share, it says nothing about standard errors.
_FIRST_PUSH = 0.1  # The constraints' first multipliers balance this share of the gradient, or the steps would stall.
_PROOF_DAMPING = 1e-8  # A proof's Newton matrix gets this share of the damping, so that its steps stay finite.


class DenseMetric(NamedTuple):
    """The shape of the objective near the best point.

    Attributes:
        root: A matrix R such that `R Rᵀ` is the inverse of the metric. Its columns keep to the domain's equations.
        is_unresolved: The columns of `root` along which the gradients hold only rounding.
        hessian: The sample's Hessian in the coordinates of `root`.
        scale: The size of the differences between the rows' losses.
        units: For each coordinate, a move that changes the loss by about `scale`.
        measured_at: The objective when those were measured.
        damping: The weight of the metric in a subproblem.
        explained: The share of the gradient's change over the last step that the Hessian predicted.
        spread: The factor that makes scattered points rise as far as they are meant to.
        ellipsoid: A root of the inverse of the last subproblem's curvature, which is thin across active constraints.
    """

    root: Array
    is_unresolved: Array
    hessian: Array
    scale: Array
    units: Array
    measured_at: Array
    damping: Array
    explained: Array
    spread: Array
    ellipsoid: Array
    half_spaces: HalfSpaces

    @property
    def is_smooth(self) -> Array:
        return self.explained > _SMOOTH


def _resolved_by_hessian(metric: DenseMetric) -> DenseMetric:
    """Rescales the unresolved directions that have curvature, as collinear columns do with an L2 term in the loss.

    The gradients' spread cannot show such a term, since it is the same in every row.
    """
    is_pair = jnp.outer(metric.is_unresolved, metric.is_unresolved)
    curvatures, axes = jnp.linalg.eigh(is_pair * metric.hessian - jnp.diag(~metric.is_unresolved))
    is_curved = curvatures > jnp.maximum(UNRESOLVED, LEAST_DAMPING * curvatures[-1])
    axes *= jnp.where(is_curved, curvatures, 1) ** -0.5
    is_unresolved = ~is_curved & (curvatures > -0.5)  # The columns that were resolved have been marked with −1.
    return metric._replace(root=metric.root @ axes, hessian=axes.T @ metric.hessian @ axes, is_unresolved=is_unresolved)


class DenseModel(BundleModel):
    """Measures the metric, and solves the subproblems in it."""

    patience = 40

    def init(self) -> DenseMetric:
        matrix, one = jnp.zeros((self.space.size,) * 2), jnp.ones(())
        return DenseMetric(
            matrix,
            matrix[0] > 0,
            matrix,
            one,
            matrix[0],
            np.inf * one,
            one,
            one,
            one,
            matrix,
            HalfSpaces.none(self.space),
        )

    def measured(self, metric: DenseMetric, best: Probe) -> DenseMetric:
        space, scales = self.space, Scales.at(best, self.lagrangian)
        moves = jnp.asarray(space.lower < space.upper)
        # Where the loss is flat, the penalty and the domain still limit how far it makes sense to move.
        limits = _CONFINEMENT * (
            space.l1 + jnp.sqrt(space.l2) * jnp.sqrt(scales.loss) + nx.divide(scales.loss, space.widths)
        )
        sizes = jnp.hypot(scales.sizes, limits)
        root, is_unresolved = jnp.eye(space.size), metric.is_unresolved
        if self.lagrangian.rows >= FEW_ROWS:
            spreads, root = singular_directions(
                jnp.vstack([scales.gradients * (scales.sizes / sizes), jnp.diag(limits / sizes)]) * moves
            )
            is_unresolved = ~(spreads > max(_NEGLIGIBLE * self.lagrangian.epsilon, UNRESOLVED))
            root /= jnp.where(is_unresolved, 1, spreads)
        root = space.symmetrised(root * (moves * jnp.sqrt(scales.loss) / sizes)[:, None])
        if len(space.sums):
            across = jnp.linalg.qr((space.sums @ root).T)[0]
            root -= root @ across @ across.T
        units = jnp.minimum(scales.loss / sizes, space.widths)
        return metric._replace(
            root=root, is_unresolved=is_unresolved, scale=scales.loss, units=units, measured_at=best.value
        )

    def learned(self, metric: DenseMetric, trial: TrialStep, before: Probe, found: Probe, fall: Array) -> DenseMetric:
        """Records how much of the gradient's change over the last step the Hessian predicted."""
        step, promise = trial.mixture.step, trial.mixture.promise
        after, earlier = (self.lagrangian.gradient(each, trial.mixture.multipliers) for each in (found, before))
        explained = step @ metric.hessian @ step / jnp.abs((after - earlier) @ metric.root @ step)
        is_informative = ~trial.is_jump & (promise > before.rounding) & (-fall < _OVERSHOOT * promise)
        return metric._replace(explained=jnp.where(is_informative, explained, metric.explained))

    def refreshed(self, metric: DenseMetric, best: Probe, multipliers: Array) -> DenseMetric:
        """With the Lagrangian's Hessian at the best point."""
        # On a face of the domain the curvature may be infinite, as that of `x log x` is, which would allow no step.
        space, point, inward = self.space, best.nearby, _OFF_FACES * metric.units
        if space.has_bounds:
            point = space.around(
                point, inward * (point - space.lower < inward) - inward * (space.upper - point < inward)
            )
        gradient = jax.grad(lambda x: self.lagrangian.sampled(x, multipliers))
        hessian = in_batches(jax.linearize(gradient, point)[1], metric.root.T) @ metric.root
        metric = metric._replace(hessian=jnp.where(jnp.isfinite(hessian).all(), (hessian + hessian.T) / 2, 0))
        is_curved = metric.is_unresolved & (metric.hessian.diagonal() > UNRESOLVED)
        return jax.lax.cond(is_curved.any(), _resolved_by_hessian, lambda metric: metric, metric)  # type: ignore[no-any-return]

    def curvature_along(self, metric: DenseMetric, step: Array) -> Array:
        return nx.divide(step @ metric.hessian @ step, step @ step)

    def minimise(
        self, metric: DenseMetric, planes: CuttingPlanes, unit: Array, wanted: Array, target: Target
    ) -> tuple[Mixture, DenseMetric, Array]:
        space, centre, size = self.space, planes.best.point, self.space.size
        root, weight = metric.root * jnp.sqrt(unit), planes.objective_weight
        gradient = self.lagrangian.objective([each.slopes for each in planes.best.tangents]) + space.l2 * centre
        reach, gradient = jnp.linalg.norm(root, axis=1), weight * gradient / unit
        steepness = 1 + (jnp.abs(gradient) + space.l1 / unit) @ reach
        structure = Structure.of(space, metric.half_spaces, centre, reach, unit / weight, steepness)
        basis = jax.scipy.linalg.block_diag(root, jnp.diag(structure.scales))
        of_squares = (metric.root.T * (weight * space.l2)) @ metric.root if space.penalty is not None else 0
        of_loss, identity = metric.hessian, jnp.eye(size)

        def padded(matrix: Array) -> Array:
            return jnp.pad(matrix, (0, len(basis) - size))

        def fall(z: Array, move: Array, arguments: list[Array], slopes: list[Array]) -> Array:
            of_penalty = weight * (space.penalty_at(centre) - space.penalty_at(centre + move[:size])) / unit
            of_cuts = planes.fall(arguments, planes.mixed(slopes)[1], target.is_proof, unit)
            return of_penalty + of_cuts - ~target.is_proof * (z[:size] @ of_loss @ z[:size]) / 2

        def wall(slopes: list[Array]) -> Plane:
            return nx.scale(unit, structure.wall(slopes, size))  # type: ignore[no-any-return]

        offsets = [each / unit for each in planes.offsets(target.is_proof)]
        cut_parts = planes.parts(offsets, [cuts.slopes / unit for cuts in planes.cuts])
        least_barrier = jnp.max(structure.costs * structure.scales, initial=0)
        if self.lagrangian.constraints or structure.walls:
            least_barrier += _FIRST_PUSH * jnp.linalg.norm(gradient @ root)
        subproblem = Subproblem(
            [*cut_parts, *structure.parts],
            basis,
            jnp.concatenate([weight * space.l2 * centre / unit, structure.costs]),
            padded(of_squares + ~target.is_proof * (of_loss + metric.damping * identity)),
            _PROOF_DAMPING * (metric.damping + jnp.pad(metric.is_unresolved, (0, len(basis) - size))),
            fall,
            lambda slopes: is_cancelled(space, planes.plane(*planes.mixed(slopes)).plus(wall(slopes))),
            space.is_free,
            least_barrier,
        )
        z, pairs, promise = subproblem.solve(target)
        parts = list(zip(subproblem.parts, pairs, strict=True))
        slopes = [part.term.slopes(own) for part, own in parts]
        of_structure = zip(structure.parts, slopes[len(cut_parts) :], strict=True)
        pulls = [unit * part.pull(own, len(basis))[:size] for part, own in of_structure]
        norm_slope = sum(pulls[len(structure.intervals) :][: len(structure.of_penalty)], jnp.zeros(size))
        if space.has_norms:
            norm_slope += unit * slopes[len(cut_parts)][0]
        point, step = centre + root @ z[:size], jnp.sqrt(unit) * z[:size]
        mixture = Mixture(
            point, *planes.mixed(slopes), norm_slope, sum(pulls) - norm_slope, wall(slopes), unit * promise, step
        )

        # Where there are kinks the metric itself is the best guess at the curvature, whatever the damping is.
        damping = jnp.where(metric.is_smooth, metric.damping, jnp.maximum(metric.damping, 1))
        curvature = padded(of_squares + metric.hessian + damping * identity)
        limits = [
            *(each for each in parts[: len(cut_parts)] if isinstance(each[0].term, Kinks)),
            *parts[len(cut_parts) :],
        ]
        curvature += sum(part.term.curvature(own, part.image(basis)) for part, own in limits)
        ellipsoid = jax.scipy.linalg.solve_triangular(cholesky(curvature), basis[:size].T, lower=True)[:size]
        metric = metric._replace(ellipsoid=jnp.where(target.is_proof, metric.ellipsoid, ellipsoid / jnp.sqrt(unit)))
        if not len(metric.half_spaces.limits):
            return mixture, metric, jnp.array(False)
        half_spaces, distance = metric.half_spaces.excluding(space, point)
        is_outside = distance > ACCURACY * jnp.linalg.norm(point - centre)
        return mixture, metric._replace(half_spaces=half_spaces), is_outside

    def surrounding_slopes(self, state: BundleState) -> tuple[Array, Any]:
        return state.cuts[0].slopes, np.arange(self.space.size)

    def scattered(self, metric: DenseMetric, rise: Array, noise: Array) -> Array:
        """Moves that raise the objective by about `rise`, from uniform noise."""
        moves = metric.spread * jnp.sqrt(6 * rise / self.space.size) * noise @ metric.ellipsoid
        return jnp.where(jnp.isfinite(moves), moves, 0)

    def is_settled(
        self, metric: DenseMetric, mixture: Mixture, best: Probe, fall_so_far: Array, standard_errors: Array
    ) -> Array:
        """Applies the score test, with the gradient's covariance estimated from differences between blocks."""
        if self.lagrangian.rows < FEW_ROWS:
            return jnp.array(True)
        differences = jnp.diff(best.of_loss.slopes, axis=0) @ metric.root
        factor = cholesky(differences.T @ differences / 2, UNRESOLVED * jnp.square(differences).mean())
        of_squares = (self.space.l2 * (metric.root @ mixture.step)) @ metric.root
        gradient = metric.hessian @ mixture.step + metric.damping * mixture.step + of_squares
        score = jnp.linalg.norm(jax.scipy.linalg.solve_triangular(factor, gradient, lower=True))
        # Far from the minimum of an exponential loss the Hessian explains little too, so wait until near the end.
        has_arrived = ~metric.hessian.any() | (mixture.promise < _ARRIVED * fall_so_far)
        is_kinked = ~(metric.explained > _KINKED) & has_arrived
        return is_kinked | ~(score > standard_errors) | (mixture.promise <= best.rounding)
