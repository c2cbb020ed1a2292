"""Checks that a method, its data and its options go together, and works out the steps to make."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from o2bjax._inputs import require_start
from o2bjax._random import KeyStream
from o2bjax._settings import PyTree, is_traced, require_count
from o2bjax.certificates import is_certificate, is_monitor, refuse_hidden_penalty, require_averaged_sgd
from o2bjax.conversions import Method
from o2bjax.engine._batch_loss import BatchLoss
from o2bjax.engine._calls import like_point, program_calls
from o2bjax.engine._objective import LossFunction, SampledObjective, require_loss
from o2bjax.engine._options import UNTIL_THE_DATA_ENDS, Options
from o2bjax.engine._program import Program, Stops
from o2bjax.engine._result import Premises, Progress, Result
from o2bjax.engine._variance_reduction import steps_between_anchors
from o2bjax.engine.data import Source
from o2bjax.engine.loop import under_transformation, unwrap_keys
from o2bjax.losses import require_labels
from o2bjax.oracles import Oracle
from o2bjax.tracing import code_of, releases


class Plan(NamedTuple):
    """One run or a sweep, checked and ready to be made in one call or a chunk at a time.

    Attributes:
        advance: `Program.advance` with the method filled in, for the one run or for all of them.
        program: What is compiled.
        progress: Where the runs stand before the first step of this call.
        start: The number of steps that they have made by then.
        offsets: The steps at which to stop, counted from `start`: one for each record, and the last step.
        x0: The start, or if `has_several_starts` those of all the seeds.
    """

    advance: Callable[..., Result]
    program: Program
    progress: Progress
    start: Array | np.ndarray
    offsets: np.ndarray
    x0: PyTree
    has_several_starts: bool = False

    def finish(self) -> Any:
        """Makes all the steps in one call."""
        places = np.arange(len(self.offsets))
        stops = Stops(self.offsets, is_read=places >= 0, is_record=places < self.program.records)
        return self.with_premises(self.advance(self.program, self.progress, self.start, stops))

    def with_premises(self, result: Result) -> Any:
        """Notes on `result` what its certificates assumed, which a run that resumes from it must keep."""
        return result.replace(_premises=_premises(self.program))


def is_start_function(x0: Any) -> bool:
    """Whether `x0` is a function from a key to a start. A callable pytree, such as a model, counts as a point."""
    return callable(x0) and (isinstance(x0, jax.tree_util.Partial) or jax.tree_util.all_leaves([x0]))


def start_for(function: Callable[[Array], PyTree], key_data: Array, key_type: Any) -> PyTree:
    return function(KeyStream.START.of(jax.random.wrap_key_data(key_data, impl=key_type)))


def prepare(
    loss: LossFunction | BatchLoss, x0: PyTree, source: Source, methods: list[Method], key_type: Any, options: Options
) -> tuple[Program, Array | np.ndarray, np.ndarray]:
    """The parts of a plan that one run and a sweep have in common: its `program`, `start` and `offsets`."""
    if not isinstance(loss, BatchLoss):
        require_loss(loss)
        require_labels(loss, getattr(source, "arrays", None))
    elif options.variance_reduction or jax.tree.leaves(options.certificate, is_monitor):
        raise ValueError("certificate= and variance_reduction= need a loss of one example, and not a BatchLoss")
    if options.resume is None:
        require_start(x0)
    if options.oracle is not None and not isinstance(options.oracle, Oracle):
        raise TypeError(
            f"oracle must be one of o2bjax.oracles, such as TwoPoint(0.01), or in a sweep a list of them; "
            f"got {options.oracle!r}"
        )
    if options.oracle is not None and options.variance_reduction:
        raise ValueError("variance_reduction corrects the true gradient, so it cannot go with oracle=")
    monitors = options.monitors
    for method in methods:
        require_method(method)
        if options.resume is None:
            method.learner.check_start(x0)
        if jax.tree.leaves(options.certificate, is_monitor):
            refuse_hidden_penalty(method)
    for monitor in jax.tree.leaves(monitors, is_monitor):
        if options.penalty is not None and not monitor.covers_penalty:
            raise ValueError(
                f"{type(monitor).__name__} does not say that it covers a penalty. Put the penalty in the loss, or "
                "make the certificate include it and set covers_penalty = True."
            )
        monitor.check(methods[0], SampledObjective(loss, source, jax.random.key(0), options.penalty))

    count_type = jax.dtypes.canonicalize_dtype(int)
    start = np.zeros((), count_type) if options.resume is None else _resumed_step(options.resume)
    room = np.iinfo(count_type).max - (0 if is_traced(start) else int(start))
    steps = room if options.steps is UNTIL_THE_DATA_ENDS else require_count("steps", options.steps, 0)
    if steps > room:
        raise ValueError(
            f"steps would take the run past {np.iinfo(count_type).max:,}, the limit of its {count_type} counter. "
            "Raise batch_size, or enable jax_enable_x64."
        )
    x = like_point(x0) if options.resume is None else like_point(options.resume.x, options.resume.ok.ndim)
    if options.interval is not None:
        if any(leaf.dtype.itemsize < 4 for leaf in jax.tree.leaves(x)):
            raise ValueError("interval= needs a point in float32 or wider, since rounding would move its centre")
        is_known = options.steps is not UNTIL_THE_DATA_ENDS and not is_traced(start)
        _require_valid_interval(loss, source, methods, options, int(start) + steps if is_known else 0)
    recorded = options.record_offsets(steps)
    offsets = recorded if steps in recorded else np.append(recorded, steps)
    max_steps = steps if under_transformation() else None
    anchor_every = steps_between_anchors(source) if options.variance_reduction else None
    program = Program(
        loss, source, monitors, options.record, len(recorded), key_type, max_steps, options.penalty, anchor_every
    ).replace(loop=options.loop, oracle=options.oracle, record_state=options.record_state, interval=options.interval)
    program = program.replace(
        code={name: code_of(each) for name, each in program_calls(program, methods[0], x).items()}
    )
    if options.resume is not None:
        _require_resumable(options.resume, program, x)
    return program, start, offsets.astype(count_type)


def require_method(method: Any) -> None:
    if not isinstance(method, Method):
        remedy = f". Call it, as in {method.__name__}(...)" if inspect.isfunction(method) else ""
        raise TypeError(
            f"method must be a learner inside a conversion, such as classic(learner); got {method!r}{remedy}"
        )


def _require_valid_interval(loss: Any, source: Source, methods: list[Method], options: Options, last_step: int) -> None:
    for method in methods:
        require_averaged_sgd(method)
    if isinstance(loss, BatchLoss) or options.oracle is not None or options.variance_reduction:
        raise ValueError(
            "interval= needs the plain gradients of a convex loss, so no BatchLoss, oracle or variance_reduction"
        )
    if options.penalty is not None and options.penalty.makes_zeros:
        raise ValueError("interval= takes no sparse penalty, since at its zeros the answer is not normally distributed")
    if source.regime == "exact":
        raise ValueError("interval= measures the noise of sampling, and this run's gradients are exact")
    if source.regime == "epochs" and last_step > source.steps_in_first_pass:
        raise ValueError(
            f"interval= needs fresh rows, and one pass has {source.steps_in_first_pass:,} steps. Make no more. "
            "For an interval after several passes, use solve and uncertainty."
        )


def _premises(program: Program) -> Premises | None:
    source, certificate = program.source, program.monitors[1]
    if certificate is None:
        return None
    kinds = tuple(type(monitor).__name__ for monitor in jax.tree.leaves(certificate, is_monitor))
    # A resumed run may change batch_size under iid sampling, but not in epochs, whose position is step × batch_size.
    passes = [getattr(source, name, None) for name in ("sampling", "count", "batch_size") if source.regime == "epochs"]
    penalty = [] if program.penalty is None else [str(jax.tree.structure(program.penalty))]
    digest, loss_numbers = program.code["loss"].digest if program.code else None, _numbers(program.loss)
    loss = None if digest is None or loss_numbers is None else (releases(), digest, loss_numbers)
    return Premises((kinds, source.regime, *passes, *penalty), _numbers((certificate, program.penalty)), loss)


def _numbers(settings: PyTree) -> tuple[bytes, ...] | None:
    leaves = jax.tree.leaves(unwrap_keys(settings))
    numbers = [leaf for leaf in leaves if isinstance(leaf, Array | np.ndarray | np.generic | int | float)]
    return None if is_traced(numbers) else tuple(np.asarray(number).tobytes() for number in numbers)


def _require_resumable(resume: Result, program: Program, x: PyTree) -> None:
    """Refuses a result that lacks some state that `program` needs, or whose certificates made other assumptions."""
    counts = [len(jax.tree.leaves(part, is_monitor)) for part in program.monitors]
    earlier = [int(resume.regret is not None), len(jax.tree.leaves(resume.certificate, is_certificate))]
    if counts != earlier:
        raise ValueError("regret= and certificate= need every step, so they must be the same as in the resumed run")
    if (resume.progress.anchor is None) != (program.anchor_every is None):
        raise ValueError("variance_reduction must be the same as in the resumed run")
    if (resume.progress.carried is not None) != isinstance(program.loss, BatchLoss):
        raise ValueError("the loss must be a BatchLoss in both the resumed run and this one, or in neither")
    if (resume.progress.zeros is not None) != program.finds_zeros:
        raise ValueError("a sparse penalty finds its zeros from every step, so resume with the same kind of penalty")
    if (resume.progress.path_sums is None) != (program.interval is None):
        raise ValueError("interval= needs every step, so it must be in both the resumed run and this one, or neither")
    kept = jax.tree.map(lambda leaf: leaf.shape[resume.ok.ndim :], resume.progress.oracle_state)
    if kept != (program.oracle and jax.tree.map(np.shape, jax.eval_shape(program.oracle.init, x))):
        raise ValueError("the oracle must keep the same kind of state as that of the resumed run")
    premises = _premises(program)
    if resume._premises and premises and not resume._premises.agree_with(premises):
        raise ValueError(
            "a certificate covers every step, so resume with the same one, sampling and batch_size, "
            "the same loss and any penalty"
        )


def _resumed_step(resume: Result) -> Array | np.ndarray:
    return resume.step.ravel()[0] if is_traced(resume.step) else np.asarray(np.asarray(resume.step).flat[0])
