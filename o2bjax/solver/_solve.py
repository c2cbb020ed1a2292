"""`solve` and `certify`: they check their arguments, run the policies, and say what came of it."""

import contextlib
import numbers
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from o2bjax import _numerics as nx
from o2bjax._inputs import require_start
from o2bjax._settings import PyTree, is_traced, require_count
from o2bjax._threads import own_threads
from o2bjax.conversions import Method
from o2bjax.domains import Domain, Unconstrained
from o2bjax.driver.readers import is_iterator
from o2bjax.engine import LossFunction, Result, require_loss
from o2bjax.learners import Constrained
from o2bjax.losses import require_labels
from o2bjax.penalties import as_penalty
from o2bjax.solver._convexity import NotConvexError, try_far_points
from o2bjax.solver._finishing import Descent, Surrounding, move_to_zeros
from o2bjax.solver._results import Proof, Solution, Trace
from o2bjax.solver._search import PASSES_TO_SETTLE, Goal, NoMinimumError, Search
from o2bjax.solver._stages import Stages
from o2bjax.solver.problem import FlatLoss, RowTable, Space

_TIGHTNESS = 1.5  # `certify` stops once its gap is at most this many times its floor.
_AS_GOOD_AS_OPTIMAL = 1e-8  # It also stops at this share of the objective, since the floor is 0 at a minimiser.

_NOT_CONVEX = (
    "the loss of some rows lies below one of its own tangents, so it is not convex or its gradient is wrong, "
    "and there is no bound"
)
_NO_MINIMUM = (
    "the objective keeps falling as the point grows without limit, so it seems to have no minimum. Add a penalty or "
    "a domain. If the minimum really is that far away, rescale the data or start nearer"
)


def solve(
    loss: LossFunction,
    x0: PyTree,
    data: PyTree,
    domain: Domain | None = None,
    penalty: PyTree = None,
    rtol: float = 1e-3,
    atol: float = 0.0,
    *,
    method: Method | None = None,
    max_epochs: int = 1000,
    progress: bool = False,
) -> Solution:
    """Minimises `F(x) = mean loss(x, example) + penalty(x)` for any convex loss, and proves how near it has come.

    It needs no step size, radius or key, and the loss need not be smooth. It computes in float64, runs on the host
    and so not under `jit`, and gives the same bits when it is repeated.

    Args:
        loss: A function of a point and one example, which is convex in the point.
        x0: The start: any pytree of arrays. The answer has the same kind of leaves, in float64 where these have
            64 bits and in float32 elsewhere.
        data: A pytree of arrays with one row an example, which may be sharded or memory-mapped, or None for a
            deterministic objective.
        domain: One of `o2bjax.domains`; all of space by default.
        penalty: One of `o2bjax.penalties`, or a pytree of them with None for the parts to leave alone.
        rtol: It stops once `gap ≤ atol + rtol × |F(x)|`.
        atol: Give this if the minimum may be 0.
        method: Your own method for the stochastic stages. Its domain is the default for `domain`.
        max_epochs: The most passes' worth of rows to read.
        progress: Show the epochs, the value and the gap as it goes.

    Returns:
        A `Solution`. If it has not converged, a `RuntimeWarning` gives the gap that was reached and the reason.

    Raises:
        FloatingPointError: The loss at the start is NaN or infinite, as it usually is if the data holds such values.

    Examples:
        >>> import numpy as np, o2bjax as o2b
        >>> solution = o2b.solve(lambda x, row: abs(x - row), 0.0, np.array([1.0, 2.0, 7.0]))
        >>> round(float(solution.x), 1), solution.converged, solution.gap <= 0.002
        (2.0, True, True)
    """
    goal = Goal(_tolerance("rtol", rtol), _tolerance("atol", atol), require_count("max_epochs", max_epochs))
    if not rtol and not atol:
        raise ValueError("rtol and atol cannot both be 0, since no gap can be proved to be exactly 0")
    method, domain = _with_one_domain(method, domain)
    with _arithmetic(), _bar(progress) as show:
        search = _begin(loss, x0, data, domain, penalty, goal, show)
        reason = _run(search, Stages(method))
        converged = bool(search.gap <= search.tolerance)
        if not converged:
            reason = reason or _shortfall(search, takes_atol=True)
        history = Trace(*np.array([*search.history[:-1], (search.epochs, search.best.value, search.gap)]).T)
        x = search.space.as_given(search.best.point)
        show(search)
    if reason:
        message = f"solve stopped at a gap of {search.gap:.3g}, and {search.tolerance:.3g} was asked for: {reason}."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    value, gap = search.best.value, float(search.gap)
    return Solution(x, value, gap, converged, search.bound.slope, search.epochs, history, reason)


def certify(
    loss: LossFunction,
    x: PyTree,
    data: PyTree,
    domain: Domain | None = None,
    penalty: PyTree = None,
    *,
    max_epochs: int = 300,
    progress: bool = False,
) -> Proof:
    """Proves how far a point from any optimiser is above the minimum of a convex objective.

    It makes passes until the upper end of the interval is within 1.5 times the lower, or below 10⁻⁸ of the objective.

    Args:
        loss: As in `solve`, like every argument that is not described here.
        x: The point to judge. It must lie in the domain.
        data: The examples.
        domain: The set over which the minimum is taken.
        penalty: What is added to the mean loss.
        max_epochs: The most passes to make.
        progress: Show how it goes.

    Returns:
        A `Proof`. If its gap is infinite, a `RuntimeWarning` says why.

    Examples:
        >>> import numpy as np, o2bjax as o2b
        >>> proof = o2b.certify(lambda x, row: abs(x - row), 3.5, np.array([1.0, 2.0, 7.0]))
        >>> proof.floor <= 0.5 <= proof.gap <= 0.75
        True
    """
    goal = Goal(_AS_GOOD_AS_OPTIMAL, 0.0, require_count("max_epochs", max_epochs), _TIGHTNESS - 1, rounds_points=False)
    with _arithmetic(), _bar(progress) as show:
        search = _begin(loss, x, data, domain, penalty, goal, show, must_contain=True)
        point = search.space.flatten(x)
        is_inside = np.array_equal(point, search.first.point)
        given = search.first if is_inside else search.probe_outside(point)
        reason = _run(search, None)
        if search.gap + given.rounding - search.best.rounding > search.tolerance:
            reason = reason or _shortfall(search, takes_atol=False)
        best_x = search.space.as_given(search.best.point)
        show(search)
    gap = max(given.value + given.rounding - search.bound.value, 0.0)
    if gap == np.inf:
        warnings.warn(f"certify has proved nothing: {reason}.", RuntimeWarning, stacklevel=2)
    floor = given.value - search.best.value - given.rounding - search.best.rounding
    # A point that rounding has put outside the domain may really be below the minimum.
    floor = max(floor, 0.0) if is_inside else floor
    return Proof(float(floor), float(gap), best_x, given.value, search.bound.slope, search.epochs, reason)


def _run(search: Search, stages: Stages | None) -> str | None:
    """Runs the policies in turn, and returns the reason if the problem turns out to be one that has no proof."""
    try:
        search.begin()
        if stages is not None:
            stages.run(search)
        # With fewer blocks than dimensions, scattering takes many passes, which pay off only on a smooth loss.
        scatters = not search.sizing.is_wide and (Descent().run(search) or search.passes.blocks >= search.space.size)
        Surrounding().run(search, scatters)
        if search.gap > search.wanted:
            Surrounding().settle(search)
        elif stages is not None:
            move_to_zeros(search)
        try_far_points(search.passes, search.space, search.first.point, search.centre, search.units, search.generator)
    except (NotConvexError, NoMinimumError) as error:
        search.withdraw_bound()
        return _NOT_CONVEX if isinstance(error, NotConvexError) else _NO_MINIMUM
    return None


def _shortfall(search: Search, takes_atol: bool) -> str:
    """Why a search that found nothing wrong with the problem has not reached its tolerance."""
    if search.gap <= search.wanted:
        near_zero = "pass atol" if takes_atol else "judge the gap by its absolute size"
        return f"rounding allows no smaller gap. If the minimum is near 0, {near_zero}. Centre any columns far from 0"
    if search.epochs_left < 1 + PASSES_TO_SETTLE:
        return f"it ran out of epochs after {search.epochs:.0f}. Raise max_epochs, or accept a wider gap"
    is_rounded = search.goal.rounds_points and search.space.is_narrow.any()
    in_float64 = ". The answer is rounded to float32 like x0, so a float64 x0 may do better" if is_rounded else ""
    return (
        "further passes have stopped helping. The minimum may not be attained, which a small L2 penalty settles, or "
        f"rounding may hide it, as it does with wild values, a wild start or columns far from 0{in_float64}"
    )


def _begin(
    loss: LossFunction,
    x0: PyTree,
    data: PyTree,
    domain: Domain | None,
    penalty: PyTree,
    goal: Goal,
    show: Callable[[Search], None],
    must_contain: bool = False,
) -> Search:
    """Checks the arguments that `solve` and `certify` share, and makes the first pass."""
    require_loss(loss)
    if callable(data) or is_iterator(data):
        raise TypeError(
            "a proof needs every row, so data must be arrays with one row an example, or None. "
            "Draw the examples first, or use minimize or drive, which take samplers and iterators."
        )
    if is_traced((x0, data, domain, penalty)):
        raise TypeError("solve and certify run on the host, so they cannot be under jit, vmap or grad; minimize can")
    if not isinstance(domain, Domain | None):
        is_array = hasattr(domain, "shape")
        remedy = "Pass several arrays as one data=(X, y)" if is_array else "For a set on each leaf, use Product({...})"
        raise TypeError(
            f"domain must be a set from o2bjax.domains, such as Box(0.0, inf); got a {type(domain).__name__}. {remedy}."
        )
    if isinstance(x0, Solution | Result):
        raise TypeError(f"the point must be arrays, and not a {type(x0).__name__}; pass its .x")
    require_start(x0)
    require_labels(loss, data)
    space = Space(x0, domain or Unconstrained(), as_penalty(penalty))
    start = space.flatten(x0)
    if not np.isfinite(start).all():
        raise FloatingPointError("the start holds NaN or infinite values")
    if must_contain and not space.is_free and not space.domain.contains(space.shapes.unflatten(start)):
        raise ValueError(f"x lies outside {domain}, so its gap means nothing. Pass domain.project(x).")
    return Search(FlatLoss(loss, space.shapes), space, RowTable(data), space.project(start), goal, show)


def _tolerance(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real | jax.Array) or not 0 <= float(value) < np.inf:
        raise ValueError(f"{name} must be a number of at least 0, got {value!r}")
    return float(value)


def _with_one_domain(method: Method | None, domain: Domain | None) -> tuple[Method | None, Domain | None]:
    """The method and the domain, each completed from the other."""
    if method is None:
        return None, domain
    if not isinstance(method, Method):
        raise TypeError(f"method must be a learner inside a conversion, such as classic(learner); got {method!r}")
    if domain is None:
        return method, method.feasible_set
    is_free = isinstance(method.learner.feasible_set, Unconstrained)
    return method.replace(learner=Constrained(method.learner, domain)) if is_free else method, domain


@contextlib.contextmanager
def _arithmetic() -> Iterator[None]:
    """Turns on float64 for this call alone, and silences NumPy, since a probe that overflows is simply discarded.

    The inner problems get one thread, since the idle threads of BLAS would spin on the cores that the passes need.
    """
    with jax.enable_x64(True), nx.promoting(), np.errstate(all="ignore"), own_threads():
        yield


@contextlib.contextmanager
def _bar(progress: bool) -> Iterator[Callable[[Search], None]]:
    """Gives a function that shows the state of a search on a progress bar, or does nothing."""
    if not isinstance(progress, bool):
        raise TypeError(f"progress must be True or False, got {progress!r}")
    if not progress:
        yield lambda search: None
        return
    from tqdm.auto import tqdm

    with tqdm(bar_format="{n:.1f} epochs in {elapsed}{postfix}") as bar:

        def show(search: Search) -> None:
            bar.set_postfix_str(f"value {search.best.value:.7g}, gap {search.gap:.3g}", refresh=False)
            bar.update(search.epochs - bar.n)

        yield show
