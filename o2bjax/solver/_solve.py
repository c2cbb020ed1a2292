"""`solve` and `certify`: they choose a method for a problem, run it, and say what came of it."""

import contextlib
import numbers
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np

from o2bjax._settings import PyTree, is_traced, require_count
from o2bjax.constraints import Constraint
from o2bjax.conversions import Method
from o2bjax.domains import Domain, Unconstrained
from o2bjax.engine import LossFunction
from o2bjax.learners import Constrained
from o2bjax.losses import Loss
from o2bjax.solver._arguments import Arguments, is_transformed
from o2bjax.solver._derivatives import run_transformed
from o2bjax.solver._results import Proof, SearchResult, Solution, Trace
from o2bjax.solver._run import arithmetic, first_start, is_unfinished, next_start, run, run_on_host, searches_for
from o2bjax.solver._status import Status
from o2bjax.solver.bundle import MOST_DENSE_DIMENSIONS
from o2bjax.solver.problem import Goal, HostRows, Table, is_streamed, where_not_finite

Show: TypeAlias = Callable[[Any], None] | None

_DEFAULT_RTOL = 1e-3
# `solve` promises a tenth of a standard error. It aims at half that, as the errors are estimates.
_STANDARD_ERRORS = 0.05
_TIGHTNESS = 1.5  # `certify` stops once its gap is at most this many times its floor.
_AS_GOOD_AS_OPTIMAL = 1e-8  # It also stops at this share of the objective, since the floor is 0 at a minimiser.


def solve(
    loss: LossFunction,
    x0: PyTree,
    data: PyTree,
    domain: Domain | None = None,
    penalty: PyTree = None,
    rtol: float | None = None,
    atol: float | None = None,
    *,
    constraints: Sequence[Constraint] = (),
    sample_weight: Any = None,
    method: Method | None = None,
    max_epochs: int = 1000,
    progress: bool = False,
) -> Solution:
    """Minimises `F(x) = mean loss(x, example) + penalty(x)` for any convex loss, and proves how near it has come.

    It needs no step size, radius or key, and the loss need not be smooth. It computes in float64. It is pure,
    so with `jax_enable_x64` it works under `jit`, `vmap` and `grad`.

    With one of `o2bjax.losses`, it uses the estimators' faster methods if the rows are in the host's memory and all the
    columns have the same penalty. A column of ones with the strength 0 is then an intercept. A domain, constraints,
    `method` or a transformation rules those methods out, and the general one pads each sparse row to the longest.

    A domain of your own is learnt from its projections, which is slower. Above 128 unknowns a method with no matrix may
    be tried first, and if that stalls a second program is compiled. Under a transformation, `history` has a fixed
    length and ends in NaN.

    Args:
        loss: A function of a point and one example, which is convex in the point.
        x0: The start: any pytree of arrays. The answer has the same kind of leaves, in float64 where these have
            64 bits and in float32 elsewhere.
        data: A pytree of arrays with one row an example, which may be sharded or memory-mapped, or None for a
            deterministic objective. With one of `o2bjax.losses` it is `(X, y)`, and X may be a SciPy sparse matrix.
        domain: One of `o2bjax.domains`; all of space by default.
        penalty: One of `o2bjax.penalties`, or a pytree of them with None for the parts to leave alone.
        rtol: It stops once `gap ≤ atol + rtol × |F(x)|`. It is 0.001 by default. With neither tolerance, a smooth loss
            is also solved until more passes would move the answer by less than a tenth of its standard error.
        atol: Give this if the minimum may be 0.
        constraints: A list from `o2bjax.constraints`. `x0` need not meet them.
        sample_weight: A weight of at least 0 for each row, which makes the mean a weighted one. A row of weight 0
            may hold NaN.
        method: Your own method for the stochastic stages. Its domain is the default for `domain`. It runs in your
            coordinates, on one row a step.
        max_epochs: The most passes' worth of rows to read.
        progress: Show the epochs, the value and the gap as it goes.

    Returns:
        A `Solution`. If it has not converged, a `RuntimeWarning` gives the gap that was reached and the reason.
        Under a transformation nothing is raised or warned of, so read `converged`.

    Raises:
        FloatingPointError: The loss at the start is NaN or infinite, as it usually is if the data holds such values.

    Examples:
        >>> import numpy as np, o2bjax as o2b
        >>> solution = o2b.solve(lambda x, row: abs(x - row), 0.0, np.array([1.0, 2.0, 7.0]))
        >>> round(float(solution.x), 1), solution.converged, solution.gap <= 0.002
        (2.0, True, True)
    """
    standard_errors = _STANDARD_ERRORS if rtol is None and atol is None else np.inf
    rtol, atol = _tolerance("rtol", rtol, _DEFAULT_RTOL), _tolerance("atol", atol, 0.0)
    if not is_traced((rtol, atol)) and not rtol and not atol:
        raise ValueError("rtol and atol cannot both be 0, since no gap can be proved to be exactly 0")
    goal = Goal(rtol, atol, float(require_count("max_epochs", max_epochs)), 0.0, standard_errors)
    method, domain = _with_one_domain(method, domain)
    found = _searched(loss, x0, data, domain, penalty, constraints, sample_weight, goal, method, progress)
    converged, history = found.status == Status.CONVERGED.value, Trace(*found.history.T)
    shared = found.slope, found.epochs, history, found.status, found.violation, found.multipliers
    solution = Solution(found.x, found.value, found.gap, converged, *shared)
    if converged is False:
        asked = f"{goal.tolerance(found.value, found.value):.3g} was asked for"
        asked += f", with a constraint violated by {found.violation:.3g}" * (found.violation > 0)
        warnings.warn(f"solve stopped at a gap of {found.gap:.3g}, and {asked}: {solution.reason}.", RuntimeWarning, 2)
    return solution


def certify(
    loss: LossFunction,
    x: PyTree,
    data: PyTree,
    domain: Domain | None = None,
    penalty: PyTree = None,
    *,
    constraints: Sequence[Constraint] = (),
    sample_weight: Any = None,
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
        constraints: What else limits the minimum. If `x` violates them, the result says by how much.
        sample_weight: The weights of the rows.
        max_epochs: The most passes to make.
        progress: Show how it goes.

    Returns:
        A `Proof`. If its gap is infinite or `x` violates a constraint, a `RuntimeWarning` says why.

    Examples:
        >>> import numpy as np, o2bjax as o2b
        >>> proof = o2b.certify(lambda x, row: abs(x - row), 3.5, np.array([1.0, 2.0, 7.0]))
        >>> proof.floor <= 0.5 <= proof.gap <= 0.75
        True
    """
    epochs = float(require_count("max_epochs", max_epochs))
    goal = Goal(_AS_GOOD_AS_OPTIMAL, 0.0, epochs, _TIGHTNESS - 1, judges_start=True)
    found = _searched(loss, x, data, domain, penalty, constraints, sample_weight, goal, None, progress)
    shared = found.slope, found.epochs, found.status, found.first_violation, found.multipliers
    proof = Proof(found.floor, found.first_gap, found.x, found.first_value, *shared)
    if not is_traced(proof) and proof.gap == np.inf:
        warnings.warn(f"certify has proved nothing: {proof.reason}.", RuntimeWarning, stacklevel=2)
    elif not is_traced(proof) and proof.status == Status.VIOLATED:
        warnings.warn(f"certify found a violation of {proof.violation:.3g}: {proof.reason}.", RuntimeWarning, 2)
    return proof


def _searched(
    loss: LossFunction,
    x0: PyTree,
    data: PyTree,
    domain: Domain | None,
    penalty: PyTree,
    constraints: Sequence[Constraint],
    sample_weight: Any,
    goal: Goal,
    method: Method | None,
    progress: bool,
) -> SearchResult:
    """The outcome with its point shaped like `x0` and, outside a transformation, with Python numbers."""
    is_traced_call = is_transformed("solve or certify")
    if is_traced_call and progress:
        raise TypeError("progress=True needs the host, so it cannot be under jit, vmap or grad")
    with arithmetic():
        arguments = Arguments.checked(loss, x0, data, domain, penalty, constraints, sample_weight, goal.judges_start)
    with _bar(progress) as show:
        found = None if is_traced_call or method is not None else _by_linear_methods(arguments, goal, show)
        with arithmetic():
            if found is None:
                run_general = _by_transformed_bundle if is_traced_call else _by_bundle
                found = run_general(arguments.with_dense_rows(), goal, method, show)
            return found._replace(x=arguments.as_given(found.x))


def _by_linear_methods(arguments: Arguments, goal: Goal, show: Show) -> SearchResult | None:
    """Returns None to leave the problem to the bundle method, which copes better with nearly collinear columns."""
    with arithmetic():
        penalty = arguments.linear_penalty()
    if penalty is None:
        return None
    from o2bjax.solver.linear import search  # This loads SciPy.

    loss, shapes = cast(Loss, arguments.loss.loss), arguments.loss.shapes
    start, data = arguments.start.reshape(penalty.l1.shape), (*arguments.data, arguments.weights)
    dtype = np.float32 if shapes.is_narrow[0] else np.float64
    found = search(loss, start, data, penalty, goal, dtype, show or (lambda entry: None))
    is_stuck = found is not None and found.status in (Status.STALLED, Status.COLLINEAR)
    return None if is_stuck and shapes.size <= MOST_DENSE_DIMENSIONS else found


def _by_transformed_bundle(arguments: Arguments, goal: Goal, method: Method | None, show: Show) -> SearchResult:
    table = Table.of(arguments.data, arguments.rows, arguments.weights)
    return run_transformed(
        searches_for(arguments.problem(), goal, method, table), table, first_start(arguments.start, goal)
    )  # type: ignore[no-any-return]


def _by_bundle(arguments: Arguments, goal: Goal, method: Method | None, show: Show) -> SearchResult:
    parts = arguments.data, arguments.rows, arguments.weights
    rows = HostRows(*parts) if is_streamed(arguments.data) else Table.of(*parts)
    start = first_start(arguments.start, goal)
    for search in searches_for(arguments.problem(), goal, method, rows):
        if show is None and isinstance(rows, Table):
            found = run(search, rows, start)
        else:
            found = run_on_host(search, rows, start, show or (lambda entry: None))
        found = jax.tree.map(lambda leaf: np.array(leaf) if leaf.ndim else leaf.item(), found)
        if not is_unfinished(found, goal):
            break
        start = next_start(found, start, goal)
    if found.status == Status.NOT_FINITE:
        culprit = where_not_finite(arguments.data)
        for place, each in enumerate(arguments.constraints):
            culprit = culprit or where_not_finite(getattr(each, "data", None), f"constraints[{place}].data")
        raise FloatingPointError(
            f"{culprit} holds NaN or infinite values. Drop those rows or fill them in."
            if culprit
            else "the loss or its gradient is NaN or infinite at the start"
            + ", or a constraint is" * bool(arguments.constraints)
            + ". Start from another point."
        )
    if found.status == Status.DIVERGED:
        raise FloatingPointError("method met a NaN or an infinity. Lower its step size, or leave method= out.")
    if show is not None:
        show((found.epochs, found.value, found.gap))
    return found._replace(history=found.history[~np.isnan(found.history[:, 0])])


def _tolerance(name: str, value: Any, default: float) -> Any:
    if value is None or is_traced(value):
        return default if value is None else jnp.asarray(value, float)
    if isinstance(value, bool) or not isinstance(value, numbers.Real | jax.Array) or not 0 <= float(value) < np.inf:
        raise ValueError(f"{name} must be a number of at least 0, got {value!r}")
    return float(value)


def _with_one_domain(method: Method | None, domain: Domain | None) -> tuple[Method | None, Domain | None]:
    """Takes a missing domain from the method, or constrains an unconstrained method to the given domain."""
    if method is None:
        return None, domain
    if not isinstance(method, Method):
        raise TypeError(f"method must be a learner inside a conversion, such as classic(learner); got {method!r}")
    if domain is None:
        return method, method.feasible_set
    is_free = isinstance(method.learner.feasible_set, Unconstrained)
    return method.replace(learner=Constrained(method.learner, domain)) if is_free else method, domain


@contextlib.contextmanager
def _bar(progress: bool) -> Iterator[Show]:
    """Gives a function that shows the epochs, the value and the gap on a progress bar, or None."""
    if not isinstance(progress, bool):
        raise TypeError(f"progress must be True or False, got {progress!r}")
    if not progress:
        yield None
        return
    from tqdm.auto import tqdm

    with tqdm(bar_format="{n:.1f} epochs in {elapsed}{postfix}") as bar:

        def show(entry: Any) -> None:
            epochs, value, gap = np.asarray(entry).tolist()
            bar.set_postfix_str(f"value {value:.7g}, gap {gap:.3g}", refresh=False)
            bar.update(epochs - bar.n)

        yield show
