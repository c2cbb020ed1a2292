"""Saddle points: two learners against each other, as one run on the pair of their points."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from o2bjax._settings import PyTree, Settings
from o2bjax.certificates import Certificate, DualityGap, Fault, descending
from o2bjax.conversions import Interpolated, WeightsLike
from o2bjax.engine._minimize import plan_run
from o2bjax.engine._options import Options, RecordAt
from o2bjax.engine._result import Result
from o2bjax.engine.data import Sampling, as_source
from o2bjax.engine.loop import Loop
from o2bjax.learners import Learner, PerBlock


class DescentAscent(Interpolated):
    """The classic conversion on a pair `(x, y)`, which descends in x and ascends in y."""

    def advance(self, state: Any, grad: PyTree, value: Any = None) -> Any:
        # The value is dropped: a learner that uses it needs a lower bound on the loss, and a game gives none.
        return super().advance(state, descending(grad))


class _OfPair(Settings):
    function: Callable[..., Any]

    def __call__(self, pair: tuple[PyTree, PyTree], *rest: PyTree) -> Any:
        return self.function(*pair, *rest)


class MinimaxResult(Settings):
    """The outcome of `minimax`. Pass it as `resume=` to go on.

    Attributes:
        x: The minimiser's average.
        y: The maximiser's average.
        certificate: Its `gap` bounds `max_y f(x, ·) − min_x f(·, y)`, and is infinite unless both domains are bounded.
        run: The run on the pair `(x, y)`.
    """

    x: PyTree
    y: PyTree
    certificate: Certificate
    run: Result

    @property
    def ok(self) -> Array:
        """False if a loss, a gradient or a learner's state was ever NaN or infinite."""
        return self.run.ok

    @property
    def history(self) -> Any:
        """The records and the certificates along the run, if any were asked for."""
        return self.run.history

    def __repr__(self) -> str:
        return f"MinimaxResult(x={self.x!r}, y={self.y!r}, ok={self.ok!r}, certificate={self.certificate!r})"


def minimax(
    loss: Callable[[PyTree, PyTree, PyTree], Array],
    x0: PyTree,
    y0: PyTree,
    data: PyTree | Callable[[Array], PyTree],
    min_learner: Learner,
    max_learner: Learner,
    *,
    steps: int,
    key: Array | None = None,
    batch_size: int = 1,
    sampling: Sampling = "iid",
    weights: WeightsLike = None,
    record: Callable[[PyTree, PyTree], PyTree] | None = None,
    record_at: RecordAt = None,
    resume: MinimaxResult | None = None,
    loop: Loop = "auto",
) -> MinimaxResult:
    """Finds `min_x max_y E loss(x, y, example)` by letting two learners play each other. It is pure, like `minimize`.

    Both move at once, on gradients at their iterates. An optimistic learner gets its last gradient as a hint, and two
    of them close the gap of a smooth game as 1/T (Rakhlin and Sridharan 2013). The certificate holds always, unless
    `data` is a sampling function; then it holds in expectation.

    Args:
        loss: Convex in x and concave in y, if the certificate is to say anything.
        x0: The minimiser's start.
        y0: The maximiser's start.
        data: As in `minimize`, like every argument that is not described here.
        min_learner: The learner that plays x. Its domain is that of x.
        max_learner: The learner that plays y. It gets the gradients with their sign changed.
        steps: How many rounds to play in this call.
        key: A JAX random key.
        batch_size: Examples a round.
        sampling: How rows are drawn.
        weights: The weights of the rounds, in both averages.
        record: A function of the two averages.
        record_at: When to record it and the certificate. Each certificate takes a pass over the rows.
        resume: An earlier result to go on from.
        loop: The hardware to shape the loop for.

    Examples:
        >>> import jax.numpy as jnp, o2bjax as o2b
        >>> payoff, start = jnp.array([[2.0, -1.0], [-1.0, 1.0]]), jnp.zeros(2)
        >>> learner = o2b.learners.OptimisticOGD(domain=o2b.domains.Simplex())
        >>> game = o2b.minimax(lambda x, y, _: x @ payoff @ y, start, start, None, learner, learner, steps=10_000)
        >>> round(float(game.x[0]), 2), bool(game.certificate.gap < 0.002)
        (0.4, True)
    """
    if not callable(loss) or not (record is None or callable(record)):
        raise TypeError("minimax needs functions: loss(x, y, example), and record(x, y) if there is one")
    for name, given in ("min_learner", min_learner), ("max_learner", max_learner):
        if not isinstance(given, Learner):
            raise TypeError(f"{name} must be an online learner with no conversion around it, got {given!r}")
    if not isinstance(resume, MinimaxResult | None):
        raise TypeError(f"resume must be the result of an earlier minimax, got {type(resume).__name__}")
    learner = PerBlock((min_learner, max_learner))
    method = DescentAscent(learner, weights, hint=learner.takes_hints)  # type: ignore[arg-type]
    monitor = DualityGap() if learner.feasible_set.bounded else None
    recorded, earlier = (None if record is None else _OfPair(record)), (None if resume is None else resume.run)
    options = Options(steps, recorded, record_at, certificate=monitor, resume=earlier, loop=loop)
    run = plan_run(_OfPair(loss), (x0, y0), as_source(data, batch_size, sampling), method, key, options).finish()
    certificate = run.certificate or Certificate(jnp.asarray(jnp.inf), "always").unless(True, Fault.UNBOUNDED)
    return MinimaxResult(*run.x, certificate, run)  # type: ignore[call-arg]
