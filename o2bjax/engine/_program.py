"""A run as a compiled program: the method, the objective and the monitors, put through the scan."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from o2bjax import _numerics as nx
from o2bjax import _tally
from o2bjax._inputs import require_shaped_like
from o2bjax._numerics import row_of
from o2bjax._random import KeyStream
from o2bjax._settings import PyTree, Scalar, Settings, static
from o2bjax.certificates import (
    Monitor,
    PathSums,
    Round,
    Snapshot,
    first_landmark,
    is_monitor,
    is_refuted,
    vetted,
    void_if_refuted,
)
from o2bjax.conversions import Conversion, Interpolated, Method, as_keyword, require_points_like, reseeded
from o2bjax.engine._batch_loss import BatchLoss, Carried, step_key
from o2bjax.engine._objective import LossFunction, SampledObjective
from o2bjax.engine._result import History, HistoryWithMetrics, HistoryWithStates, Progress, Result
from o2bjax.engine._variance_reduction import Anchor
from o2bjax.engine.data import Source
from o2bjax.engine.loop import Loop, gains_from_lanes, scan, unwrap_keys, wrap_keys
from o2bjax.learners import OGD
from o2bjax.oracles import Oracle
from o2bjax.penalties import Minorant, Penalty, ZeroEvidence
from o2bjax.tracing import Code, jit_by_code


def _only_if(condition: Array, function: Callable[[Progress], PyTree], progress: Progress) -> PyTree:
    """`function(progress)` if `condition` holds, and otherwise zeros of the same shapes."""
    traced_once = jax.jit(function)
    shapes = traced_once.eval_shape(progress)
    if not jax.tree.leaves(shapes):
        return shapes
    return jax.lax.cond(condition, traced_once, lambda _: jax.tree.map(jnp.zeros_like, shapes), progress)


def _penalty_plane(penalty: Penalty, method: Method, state: Any, round_: Round) -> Minorant:
    """The tangent of the penalty whose slope is added to this round's gradient."""
    if not method.charges_penalty_at_iterate(state):
        return penalty.minorant(round_.query, round_.estimate)
    # The penalty at the average is at most its mean over the iterates, so it is charged there and not at the query.
    learner, fed = method.learner, method.feedback(state, round_.estimate)
    assert fed is not None
    with nx.promoting():
        # Projecting after a proximal step solves the constrained proximal problem only if the domain is a box.
        length = learner.step_length(*fed) if learner.feasible_set.separable else None
    return penalty.minorant(learner.iterate(fed.state), fed.grad, length)


def _penalised_value(penalty: Penalty | None, round_: Round) -> Array:
    """The loss at the query point, plus the value there of the penalty's tangent plane if there is a penalty."""
    if penalty is None or round_.plane is None:
        return round_.value
    with nx.promoting():
        return round_.value + penalty.value(round_.query) - penalty.height_above(round_.plane, round_.query)


def _remembering_refutations(progress: Progress, certificate: Any) -> tuple[Progress, Any]:
    """Keeps a certificate void once it has found the loss non-convex, since a later report may miss the evidence."""
    if progress.refuted is None:
        return progress, certificate
    refuted = jax.tree.map(is_refuted, progress.refuted, certificate)
    return progress._replace(refuted=refuted), jax.tree.map(void_if_refuted, progress.refuted, certificate)


class Stops(NamedTuple):
    """Where one call of a program stops, counted from its start, and what it does there.

    At a stop where `is_read` is False, the records and reports are skipped and come out as zeros. So one compiled
    program serves every chunk of a run.
    """

    offsets: Any
    is_read: Any
    is_record: Any


class Program(Settings):
    """What is compiled for a run: everything about it but its method, its start and its key.

    Attributes:
        monitors: The regret monitor or None, and any container of certificates.
        record: What to compute from the average at each record.
        records: How many of the stops that `advance` is given are recorded.
        key_type: The implementation of the keys, whose raw data is what a run stores.
        max_steps: A bound on the steps of one call, which reverse-mode differentiation needs, or None.
        anchor_every: The steps between the anchors of variance reduction, or None if there is none.
        loop: The hardware for which the loop is shaped.
        side_by_side: How many runs one device makes at once.
        in_lanes: Whether a CPU makes them in the lanes of its vector registers.
        code: What the user's code in this program and in its method computes, by the name of its argument.
        interval: The level of the confidence interval, or None.
    """

    loss: LossFunction | BatchLoss
    source: Source
    monitors: tuple[Monitor | None, PyTree]
    record: Callable[..., PyTree] | None
    records: int = static()
    key_type: Any = static()
    max_steps: int | None = static()
    penalty: Penalty | None = None
    anchor_every: int | None = static(default=None)
    loop: Loop = static(default="cpu")
    side_by_side: int = static(default=1)
    in_lanes: bool = static(default=False)
    code: dict[str, Code] | None = None
    oracle: Oracle | None = None
    record_state: Callable[[Any], PyTree] | None = None
    interval: Scalar | None = None

    @property
    def finds_zeros(self) -> bool:
        return self.penalty is not None and self.penalty.makes_zeros

    @property
    def is_monitored(self) -> bool:
        return bool(jax.tree.leaves(self.monitors, is_monitor))

    def objective(self, key_data: Array) -> SampledObjective:
        key = jax.random.wrap_key_data(key_data, impl=self.key_type)
        return SampledObjective(self.loss, self.source, key, self.penalty)

    def _snapshot(self, method: Method, progress: Progress) -> Snapshot:
        objective = self.objective(progress.key_data)
        return Snapshot(method, objective, progress.origin, progress.state, progress.step, progress.zeros)

    def _is_short(self, method: Method) -> bool:
        """Whether a step is no more than a gradient, a subtraction and the average."""
        is_plain = type(method) is Interpolated and method.interpolation is None and self.penalty is None
        is_plain &= self.oracle is None and self.interval is None
        learner = getattr(method, "learner", None)
        return is_plain and type(learner) is OGD and learner.domain is None and not self.is_monitored

    def recorded(self, answer: PyTree, loss_state: PyTree) -> PyTree:
        """What `record` makes of the answer, and of the loss's state if it has one."""
        if self.record is None:
            return None
        return self.record(answer) if loss_state is None else self.record(answer, loss_state)

    def _draw(self, method: Method, progress: Progress, steps: Array) -> tuple[PyTree, PyTree]:
        """The tickets of these steps: the source's, and the oracle's random numbers."""
        # Each use wraps the key anew, because JAX's key-reuse checker rejects a key that nested loops capture.
        tickets = self.source.draw(self.objective(progress.key_data).key, steps)
        if (oracle := self.oracle) is None:
            return tickets, None
        key = KeyStream.ORACLE.of(self.objective(progress.key_data).key)
        like = jax.tree.map(jnp.zeros_like, jax.eval_shape(method.query, progress.state))
        return tickets, jax.vmap(lambda step: unwrap_keys(oracle.draw(jax.random.fold_in(key, step), like)))(steps)

    def _first_ticket(self, method: Method, progress: Progress) -> PyTree:
        return row_of(self._draw(method, progress, progress.step[None]), progress.step)

    def _evaluate_batch_loss(self, x: PyTree, batch: PyTree, progress: Progress, state: PyTree) -> tuple[Array, PyTree]:
        assert isinstance(self.loss, BatchLoss)
        key = step_key(self.objective(progress.key_data).key, progress.step)
        return self.loss.evaluate(x, self.source.whole(batch), key, state)

    def _first_carried(self, loss: BatchLoss, method: Method, progress: Progress) -> Carried:
        def first_metrics() -> PyTree:
            batch = self.source.fetch(self._first_ticket(method, progress)[0])
            return self._evaluate_batch_loss(method.query(progress.state), batch, progress, loss.state)[1][1]

        return Carried.first(loss.state, jax.eval_shape(first_metrics))

    def _differentiated(
        self, objective: SampledObjective, progress: Progress, query: PyTree, batch: PyTree
    ) -> tuple[Round, Progress]:
        if (carried := progress.carried) is None:
            return Round(query, *jax.value_and_grad(objective.mean_loss)(query, batch)), progress
        differentiated = jax.value_and_grad(self._evaluate_batch_loss, has_aux=True)
        (value, returned), grad = differentiated(query, batch, progress, carried.state)
        return Round(query, value, grad), progress._replace(carried=carried.after(*returned))

    def _estimated(self, progress: Progress, query: PyTree, batch: PyTree, drawn: PyTree) -> tuple[Round, Progress]:
        """The round with the oracle's estimate of the gradient, and the progress with the oracle's new state."""
        assert self.oracle is not None
        examples, carried = (
            self.objective(progress.key_data).for_oracle(batch, progress.step, progress.loss_state),
            progress.carried,
        )
        value, grad, state = self.oracle.estimate(examples, query, wrap_keys(drawn), progress.oracle_state)
        require_shaped_like(f"the gradient of {self.oracle._title}", grad, query)
        if carried is not None:
            carried = carried.after(*self._evaluate_batch_loss(query, batch, progress, carried.state)[1])
        return Round(query, value, nx.cast_like(grad, nx.zeros_like(query))), progress._replace(
            oracle_state=state, carried=carried
        )

    def _observe(
        self, method: Method, objective: SampledObjective, progress: Progress, ticket: PyTree
    ) -> tuple[Round, PyTree, Progress]:
        """Takes a gradient. It also gives the monitors' terms, and the progress with the loss's and oracle's states."""
        run = Snapshot(method, objective, progress.origin, progress.state, progress.step, progress.zeros)
        query, batch = method.query(run.state), self.source.fetch_for_step(ticket[0], self._is_short(method))
        if self.oracle is None:
            round_, after = self._differentiated(objective, progress, query, batch)
        else:
            round_, after = self._estimated(progress, query, batch, ticket[1])
        if progress.anchor is not None:
            round_ = round_._replace(corrected=progress.anchor.corrected(round_.grad, objective, batch))
        if self.penalty is not None:
            round_ = round_._replace(plane=_penalty_plane(self.penalty, method, run.state, round_))

        def terms(monitor: Monitor) -> PyTree:
            seen = round_
            if self.oracle is not None:
                true = self._differentiated(objective, progress, query, batch)[0]
                seen = round_._replace(value=true.value, grad=true.grad, from_oracle=round_.grad)
            if monitor.needs_epochs and objective.regime == "epochs":
                seen = seen._replace(by_epoch=objective.by_epoch(query, batch, run.step, seen.value, seen.grad))
            return monitor.terms(run, seen)

        with nx.promoting():  # The weights and their totals may be wider than the point.
            return round_, jax.tree.map(terms, self.monitors, is_leaf=is_monitor), after

    def _precision(self) -> contextlib.AbstractContextManager[Any]:
        """Asks for full-precision products in a monitored run, since rounded operands would invalidate the reports."""
        return jax.default_matmul_precision("highest") if self.is_monitored else contextlib.nullcontext()

    @jit_by_code
    def begin(self, method: Method, x0: PyTree, key_data: Array) -> Progress:
        """The progress of a run that has made no step."""
        with self._precision():
            state = reseeded(method.init(x0), key_data, self.key_type)
            steps_made = None if isinstance(method, Conversion) else nx.zero_count()
            require_points_like(method, state, x0)
            progress = Progress(state, jnp.array(True), self.monitors, None, key_data, steps_made)
            if isinstance(self.loss, BatchLoss):
                progress = progress._replace(carried=self._first_carried(self.loss, method, progress))
            if self.anchor_every is not None:
                progress = progress._replace(anchor=Anchor.unset(method.query(state)))
            if self.oracle is not None:
                oracle_state = jax.tree.map(jnp.asarray, self.oracle.init(method.query(state)))
                progress = progress._replace(oracle_state=reseeded(oracle_state, key_data, self.key_type))
            if self.interval is not None:
                progress = progress._replace(path_sums=PathSums.empty(method.query(state)))
            if self.finds_zeros:
                progress = progress._replace(zeros=ZeroEvidence.empty(method.query(state)))
            if not self.is_monitored:
                return progress
            query = method.query(state)
            fed = method.feedback(state, query)
            origin = nx.widen(query if fed is None else method.learner.iterate(fed.state))
            return self._with_monitors(method, progress._replace(origin=origin, tallies=None))

    def _with_monitors(self, method: Method, progress: Progress) -> Progress:
        """Adds the monitors' state that `progress` lacks: all of it in a new run, some in one of an older release."""
        if progress.origin is None:
            return progress
        blank, landmark = self._blank_monitors(method, progress._replace(tallies=None, landmark=None))
        landmark = landmark if progress.landmark is None else progress.landmark
        if progress.refuted is None:
            refuted = jax.tree.map(lambda _: jnp.array(False), self.monitors[1], is_leaf=is_monitor)
            progress = progress._replace(refuted=refuted)
        return progress._replace(tallies=_tally.extended(progress.tallies, blank), landmark=landmark)

    @jit_by_code
    def _blank_monitors(self, method: Method, progress: Progress) -> tuple[PyTree, Array | None]:
        objective, run = self.objective(progress.key_data), self._snapshot(method, progress)
        terms = jax.eval_shape(
            lambda: self._observe(method, objective, progress, self._first_ticket(method, progress))[1]
        )
        blank = _tally.empty(terms)
        certificates = jax.tree.leaves(self.monitors[1], is_monitor)
        return blank, first_landmark(run, certificates) if certificates else None

    def _step(self, method: Method, objective: SampledObjective, progress: Progress, ticket: PyTree) -> Progress:
        round_, terms, progress = self._observe(method, objective, progress, ticket)
        if progress.zeros is not None and round_.plane is not None:
            zeros = progress.zeros.add(progress.step, round_.query, round_.estimate, round_.plane)
            progress = progress._replace(zeros=zeros)
        if progress.path_sums is not None:
            progress = progress._replace(path_sums=progress.path_sums.add(method, progress.state))
        value = _penalised_value(self.penalty, round_) if method.takes_value else None
        return progress._replace(
            state=method.advance(progress.state, round_.fed, **as_keyword(value)),
            ok=progress.ok & jnp.isfinite(round_.value),
            tallies=_tally.add(progress.tallies, terms),
            steps_made=None if progress.steps_made is None else progress.steps_made + 1,
        )

    def suits_lanes(self, method: Method, progress: Progress) -> bool:
        """Whether a CPU makes such runs faster in teams. Only the shapes of the arguments matter."""
        return Program._true_if_it_suits_lanes.trace(self, method, progress).out_info is not None

    @jit_by_code
    def _true_if_it_suits_lanes(self, method: Method, progress: Progress) -> bool | None:
        # True and None have different pytree structures, so the cached trace holds the answer and nothing has to run.
        progress, objective = self._with_monitors(method, progress), self.objective(progress.key_data)
        step = jax.make_jaxpr(functools.partial(self._step, method, objective))(
            progress, self._first_ticket(method, progress)
        )
        record = jax.make_jaxpr(self.recorded)(method.average(progress.state), progress.loss_state)
        return gains_from_lanes(step, record) or None

    def _run(self, method: Method, progress: Progress, start: Array, stop: Array) -> Progress:
        objective = self.objective(progress.key_data)
        progress = scan(
            functools.partial(self._step, method, objective),
            progress,
            start,
            stop,
            draw=functools.partial(self._draw, method, progress),
            settle=lambda progress: progress._replace(state=method.settle(progress.state)),
            max_steps=self.max_steps,
            period=self.anchor_every,
            refresh=lambda progress: progress._replace(anchor=Anchor.at(method.query(progress.state), objective)),
            loop=self.loop,
            side_by_side=self.side_by_side,
            in_lanes=self.in_lanes,
            tables=self.source.read_at_random,
        )
        return progress._replace(ok=progress.ok & nx.all_finite((progress.state, progress.loss_state)))

    def _reports(self, method: Method, progress: Progress) -> tuple[Any, Any]:
        run = self._snapshot(method, progress)

        def report(monitor: Monitor, tally: PyTree) -> Any:
            return vetted(monitor.report(run, _tally.totals(tally)), run, tally, progress.ok, progress.landmark)

        with nx.promoting():
            return jax.tree.map(report, self.monitors, progress.tallies, is_leaf=is_monitor)

    @jit_by_code
    def advance(self, method: Method, progress: Progress, start: Array, stops: Stops) -> Result:
        """Runs from step `start` through `stops`. `start` repeats `progress.step`, so that runs can share a counter."""
        with self._precision():
            return self._advance(method, self._with_monitors(method, progress), start, stops)

    def _advance(self, method: Method, progress: Progress, start: Array, stops: Stops) -> Result:
        ends = start + stops.offsets
        if not self.records:
            progress = self._run(method, progress, start, ends[-1])
            regret, certificate = _only_if(stops.is_read[-1], functools.partial(self._reports, method), progress)
            progress, certificate = _remembering_refutations(progress, certificate)
            return self._result(method, progress, None, regret, certificate)

        def read(progress: Progress) -> tuple[PyTree, PyTree, Any, Any]:
            values = self.recorded(self._snapshot(method, progress).answer, progress.loss_state)
            states = None if self.record_state is None else self.record_state(progress.state)
            return values, states, *self._reports(method, progress)

        def segment(progress: Progress, plan: tuple[Array, ...]) -> tuple[Progress, Any]:
            first, end, is_read, is_record = plan
            progress = self._run(method, progress, first, end)
            values, states, regret, certificate = _only_if(is_read, read, progress)
            progress, certificate = _remembering_refutations(progress, certificate)
            entry = progress.step, values, regret, certificate
            if (carried := progress.carried) is not None:
                progress = progress._replace(carried=carried.restarted_if(is_record))
            metrics = None if carried is None else carried.mean_metrics()
            if self.record_state is not None:
                return progress, HistoryWithStates(*entry, metrics, states)
            return progress, History(*entry) if carried is None else HistoryWithMetrics(*entry, metrics)

        plans = jnp.append(start, ends[:-1]), ends, stops.is_read, stops.is_record
        progress, segments = jax.lax.scan(segment, progress, plans)
        regret, certificate = jax.tree.map(lambda leaf: leaf[-1], (segments.regret, segments.certificate))
        history = jax.tree.map(lambda leaf: leaf[: self.records], segments)
        return self._result(method, progress, history, regret, certificate)

    def _result(self, method: Method, progress: Progress, history: Any, regret: Any, certificate: Any) -> Result:
        answer, interval = self._snapshot(method, progress).answer, None
        if self.interval is not None and progress.path_sums is not None:
            # A row that comes up again in a second pass is no fresh sample.
            is_fresh = self.source.regime == "iid" or progress.step <= min(self.source.steps_in_first_pass, 2**31 - 1)
            interval = progress.path_sums.interval(answer, progress.state, self.interval, progress.ok & is_fresh)
        return Result(answer, history, regret, certificate, progress, interval=interval)
