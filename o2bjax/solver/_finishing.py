"""The two policies that choose where the passes go: first downhill, and then around the minimum to prove it."""

import dataclasses

import numpy as np

from o2bjax.solver._convexity import planes_of
from o2bjax.solver._search import PASSES_TO_SETTLE, Probe, Search
from o2bjax.solver.inner import Planes

_SCATTERED = 3  # With this many random slopes for each dimension, some mixture of them almost surely cancels.
_TAIL_LENGTH = 300  # A logistic tail has underflowed to 0 at about this many times a usual coefficient.
_FAR_TOO_LONG = -10  # A step that achieves less than this share of its promise was too long to count as a failure.
_PLUNGE = 0.25  # A step plunges if it gains this share of the metric's scale.
_LEAST_PROGRESS = 0.01  # A pass is idle unless the value or the gap gains this share of the wanted or the present gap.


@dataclasses.dataclass(frozen=True)
class Descent:
    """Proximal quasi-Newton steps. They use whole gradients and not the blocks' cuts, so the inner problems are tiny.

    A step's *promise* is the fall that the tangents predict, and `achieved` is the share of that which comes true.

    Attributes:
        depth: It ends when a step promises less than the wanted gap over this many times the dimension. The cuts of a
            smooth loss cancel so small a slope at once.
        window: The number of passes over which `least_fall` is measured.
        least_fall: It also ends when they have gained less than this share of the wanted gap, as happens among kinks.
        most_failures: It ends too when this many steps with one metric have not lowered the objective.
        remembered: How many failed steps lend their tangents to the next.
        most_plunges: After this many steps in a row that each removed much of the loss, the steps double.
    """

    depth: float = 2.0
    window: int = 4
    least_fall: float = 0.3
    most_failures: int = 6
    remembered: int = 5
    most_plunges: int = 3

    def run(self, search: Search) -> bool:
        """Returns whether it has come to the full `depth`, as it does on a smooth loss."""
        space, stiffness, promise = search.space, 1.0, search.metric.scale
        values, failed, failures, plunges = [search.best.value], list[Probe](), 0, 0
        while search.goes_on and failures < self.most_failures:
            if search.remeasure_if_due():
                stiffness, failures = min(stiffness, 1), 0
            best, planes = search.best, _whole_tangents([search.best, *failed[-self.remembered :]])
            point = search.model.proximal(planes, search.centre, stiffness, max(promise, search.best.rounding)).point
            promise = best.value - planes.value(point) - space.penalty_at(point)
            has_slowed = (
                len(values) > self.window and values[-1 - self.window] - best.value < self.least_fall * search.wanted
            )
            is_deep = not promise > search.wanted / (self.depth * space.size)
            if is_deep or (has_slowed and promise < search.wanted):
                return is_deep
            found = search.probe(point)
            achieved = (best.value - found.value) / promise if found else -np.inf
            if found:
                search.model.learn(found.point - best.point, found.slope - best.slope)
                failed = [] if achieved > 0 else [*failed, found]
                # The cuts that are kept for the proof should be the best point's and its nearest neighbours'.
                search.bundle.weights *= 0.1 if achieved > 0 else np.where(search.bundle.weights < 1, 1, 0.5)
            failures += _FAR_TOO_LONG < achieved <= 0
            # On an exponential slope, Newton steps would each gain only a factor of e.
            plunges = plunges + 1 if best.value - search.best.value > _PLUNGE * search.metric.scale else 0
            stiffness = stiffness / 2 if plunges > self.most_plunges else _after_descent(stiffness, achieved)
            values.append(search.best.value)
        return False


def _whole_tangents(probes: list[Probe]) -> Planes:
    """The tangents of the whole mean loss at the probes, as the planes of a single block."""
    each = [planes_of(probe.cuts)[0] for probe in probes]
    return Planes(*(np.stack([array.sum(axis=(0, 1)) for array in arrays])[None] for arrays in zip(*each, strict=True)))


def _after_descent(stiffness: float, achieved: float) -> float:
    """The next stiffness, which is 1 for a Newton step. On a quadratic, that achieves half of its promise.

    A step that achieves much more was too short. Otherwise the stiffness moves back toward 1, unless the step was
    far too long. After an ordinary failure it need not rise, because the failed step's tangent shortens the next.
    """
    if achieved < _FAR_TOO_LONG:
        return max(4 * stiffness, stiffness**0.5)
    if achieved > 0.8 or (achieved > 0.3 and stiffness > 1):
        return stiffness / 2
    return stiffness**0.5 if achieved < 0.4 and stiffness < 1 else stiffness


@dataclasses.dataclass(frozen=True)
class Surrounding:
    """A proximal bundle method on the blocks' cuts (Kiwiel 1990), which probes until they close in the minimum.

    Attributes:
        scatter_after: A scattered pass takes each block's cut at a point of its own, which gives slopes in every
            direction at once. One comes first, and another after this many steps have failed.
        hopeful: A proof is tried after a step that promised less than this share of the wanted gap.
        least_stiffness: A proof's inner problem gets this much, so that its point stays finite.
        patience: It gives up after this many passes, for each cut that a block keeps, without progress.
    """

    scatter_after: int = 2
    hopeful: float = 0.5
    least_stiffness: float = 1e-5
    patience: int = 4

    def run(self, search: Search, scatters: bool) -> None:
        """Probes until the wanted gap is proved, the epochs are spent, or passes stop helping.

        Proximal steps alternate with *hopeful* ones, which have only a `faint` stiffness and try to finish the proof.
        `scatters` says whether scattered passes are worth their cost.
        """
        space, model, bundle = search.space, search.model, search.bundle
        bundle.capacity = search.sizing.proof_cuts
        stiffness, faint, promise, is_hopeful = 1.0, self.least_stiffness, search.wanted, scatters
        if scatters and search.goes_on:
            _scatter(search, search.wanted)
        idle, failures = _IdlePasses(search), 0
        while search.goes_on and idle.count() < self.patience * bundle.capacity:
            if failures >= self.scatter_after and scatters and search.passes.blocks >= space.size:
                failures = 0
                _scatter(search, max(promise, search.wanted))
                continue
            search.remeasure_if_due()
            best, centre, wanted = search.best, search.centre, search.wanted
            if is_hopeful:
                mixture = model.lowest(bundle.planes, centre, faint, wanted, best.value - wanted)
            else:
                mixture = model.proximal(bundle.planes, centre, stiffness, max(promise, wanted / 10))
            promise = best.value - bundle.planes.value(mixture.point) - space.penalty_at(mixture.point)
            bound = search.prove(mixture)
            if not search.goes_on:
                return
            if is_hopeful and promise > wanted:
                # The cuts leave a way down. Nearer points that lead the same way make better probes.
                stiffness, promise, is_hopeful = stiffness / 4, wanted, False
                continue
            bundle.weights = mixture.weights.copy()
            if is_hopeful and bound.value == -np.inf and _leave_tails(search):
                is_hopeful = False
                continue
            found = search.probe(mixture.point)
            achieved = (best.value - found.value) / promise if found and promise > 0 else -np.inf
            if is_hopeful:
                # After a step that went too far the next is shorter. Without a bound, the cuts still have a slope
                # that is too slight to matter nearby, and longer steps must follow it to its end.
                faint *= 100 if not found else 0.1 if bound.value == -np.inf else 1
            else:
                stiffness = _after_bundle_step(stiffness, achieved, promise > wanted)
                failures += achieved < 0
            is_hopeful = not is_hopeful and promise < self.hopeful * wanted and found is not None

    def settle(self, search: Search) -> None:
        """Proves a wider gap when the wanted one is out of reach, by scattering ever further until slopes cancel."""
        search.bundle.capacity = search.sizing.proof_cuts
        space, model, planes = search.space, search.model, search.bundle.planes
        point = model.proximal(planes, search.centre, 1.0, search.wanted).point
        rise = max(search.best.value - planes.value(point) - space.penalty_at(point), search.wanted)
        for _ in range(PASSES_TO_SETTLE + 1):
            for faint in (self.least_stiffness, self.least_stiffness**2):
                search.prove(model.lowest(search.bundle.planes, search.centre, faint, rise, -np.inf))
            if search.gap < np.inf or search.epochs_left < 1:
                return
            rise *= 2 * space.size
            _scatter(search, rise)


def _after_bundle_step(stiffness: float, achieved: float, promised_much: bool) -> float:
    """The next stiffness. Overshooting a little helps, since the cuts have to surround the minimum."""
    if achieved > 0:
        return stiffness / (4 if achieved > 0.5 else 2)
    return stiffness * (3 if achieved < -3 else 1.5 if promised_much else 1)


def _scatter(search: Search, rise: float) -> None:
    """Takes each block's cut at a random point where the objective is higher by about `rise`."""
    for _ in range(min(-(-_SCATTERED * search.space.size // search.passes.blocks), int(search.epochs_left))):
        moves = search.model.scattered(search.passes.blocks, search.generator)
        if moves is None:
            return
        search.probe(search.centre, np.sqrt(2 * rise) * moves)


def _leave_tails(search: Search) -> bool:
    """Moves far along each coordinate in which every block still falls, and returns whether there was one.

    The logistic loss of a rare category with only one class falls for ever. No mixture of cuts can cancel such a slope,
    so the coordinate is held where the slope has died away.
    """
    space, best = search.space, search.best
    if best.cuts.sizes.sum() < search.tolerance:
        # Every loss is as good as 0, as on rows that separate. Further along the same way they become exactly flat.
        found = search.probe(space.project(best.point + _TAIL_LENGTH * (best.point - search.first.point)))
        if found is search.best:
            return True
    signs = np.sign(best.slope)
    is_unlimited = np.isinf(np.where(signs > 0, space.lower, space.upper)) & ~space.is_coupled & ~space.is_penalised
    is_tail = is_unlimited & np.all(best.cuts.slopes * signs >= 0, axis=0)
    is_tail &= np.any(search.bundle.planes.slopes != 0, axis=(0, 1)) & ~search.model.is_held
    while is_tail.any() and search.epochs_left >= 1:
        length = _TAIL_LENGTH * np.maximum(np.abs(best.point), np.median(np.abs(best.point)))
        found = search.probe(search.centre - np.where(is_tail, signs * length, 0))
        if found and found.value <= best.value + best.rounding:
            search.best = found
            search.model.is_held |= is_tail & ~found.cuts.slopes.any(axis=0)
            search.bundle.replace_steeper(found.cuts, is_tail)
            return True
        # A slope that has turned was no tail: rows that rise had been hidden in their blocks by rows that fall.
        has_turned = is_tail & np.any(found.cuts.slopes * signs < 0, axis=0) if found else is_tail
        is_tail &= ~has_turned if has_turned.any() else False
    return False


class _IdlePasses:
    """Counts the passes since the best value or the gap last improved by anything that matters."""

    def __init__(self, search: Search) -> None:
        self._search, self._mark = search, (search.epochs, search.best.value, search.gap)

    def count(self) -> float:
        search, (epochs, value, gap) = self._search, self._mark
        if search.best.value < value - _LEAST_PROGRESS * search.wanted or search.gap < (1 - _LEAST_PROGRESS) * gap:
            self._mark = search.epochs, search.best.value, search.gap
            return 0.0
        return search.epochs - epochs


def move_to_zeros(search: Search) -> None:
    """Moves to a point with more exact zeros if a proximal step finds one, and that is still within the tolerance."""
    space, best = search.space, search.best
    if (space.is_free and not space.groups) or search.epochs_left < 1:
        return
    # The slope that the proof mixed is the one that is right at a kink of the loss.
    planes = Planes(np.zeros((1, 1)), search.bound.loss_slope[None, None])
    point = search.model.proximal(planes, search.centre, 1.0, search.wanted).point
    found = search.probe(point) if np.count_nonzero(point) < np.count_nonzero(best.point) else None
    if found and found.value + found.rounding - search.bound.value <= search.goal.tolerance(found.value):
        search.best = found
