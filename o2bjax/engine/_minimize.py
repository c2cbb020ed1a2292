"""One run."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array

from o2bjax._inputs import key_parts
from o2bjax._settings import PyTree, is_traced
from o2bjax.conversions import Method
from o2bjax.engine._batch_loss import BatchLoss
from o2bjax.engine._objective import LossFunction
from o2bjax.engine._options import Options, RecordAt
from o2bjax.engine._plan import Plan, is_start_function, prepare, start_for
from o2bjax.engine._program import Program
from o2bjax.engine._result import Progress, Result
from o2bjax.engine.data import Sampling, Source, as_source
from o2bjax.engine.loop import Loop
from o2bjax.optax_adapter import MethodLike, as_method
from o2bjax.oracles import Oracle


def minimize(
    loss: LossFunction | BatchLoss,
    x0: PyTree,
    data: PyTree | Callable[[Array], PyTree],
    method: MethodLike,
    *,
    steps: int,
    key: Array | None = None,
    batch_size: int = 1,
    sampling: Sampling = "iid",
    penalty: PyTree = None,
    variance_reduction: bool = False,
    oracle: Oracle | None = None,
    record: Callable[..., PyTree] | None = None,
    record_at: RecordAt = None,
    record_state: Callable[[Any], PyTree] | None = None,
    regret: PyTree = None,
    certificate: Any = None,
    interval: float | None = None,
    resume: Result | None = None,
    loop: Loop = "auto",
) -> Result:
    """Minimises `F(x) = E loss(x, example)` in one compiled loop.

    It is pure, so it works under `jit`, `vmap` and `grad`. Called bare it is already compiled, and other
    numbers (settings, starts, keys, data of the same shape, `steps`) compile nothing new. Functions are
    compared by what they compute when it is called.

    That comparison reads any NumPy arrays that they capture, at about a millisecond a megabyte. A captured JAX array
    above 64 KiB is not read, and counts as changed if it is a new object. The range of a traced setting is not checked.

    It works under JAX's strict promotion of ranks and dtypes. It also works under `jax_debug_key_reuse`, unless the
    learner's state holds a key.

    Args:
        loss: A differentiable function of a point and one example, or a `BatchLoss`.
        x0: The start: any pytree of arrays, or a function that makes one from a key, which comes from `key`.
        data: A pytree of arrays with one row an example, a function from a key to an example, or None for a
            deterministic objective.
        method: A learner inside a conversion, such as `classic(OGD(0.1))`, or one of o2bjax's Optax optimisers.
        steps: How many gradients to take in this call. Memory does not grow with it.
        key: A JAX random key. Which examples a step sees depends on the key and the step's number alone. It also
            varies any random numbers of the method's own.
        batch_size: Examples a step; the gradient is their mean.
        sampling: `"iid"` draws rows with replacement, as the theorem assumes. `"shuffle"` makes passes, each in
            a new order. `"sequential"` cycles through the rows and needs no key.
        penalty: One of `o2bjax.penalties`, or a pytree of them with None for the parts to leave alone. F, regret and
            the certificates then include it, and the answer under a sparse one has exact zeros. Regret
            bounds the gap of the average without those zeros, `method.average(result.state)`.
        variance_reduction: Correct each gradient by a pass over the rows that is made once an epoch (SVRG). The
            iterates then converge linearly on a smooth, strongly convex problem, and so does a `Suffix` average.
        oracle: One of `o2bjax.oracles`, which says how a gradient is got. By default it is the true one.
        record: A function of the answer, whose values go to `result.history`. If the loss has a state, that is
            its second argument.
        record_at: How many log-spaced records to make (16 by default), or the steps of this call to make them at.
        record_state: A function of the method's state, such as `method.query`, whose values go to `history.states`.
        regret: A point to measure the linearised regret against, shaped like `x0`, or True for the best point
            of the domain.
        certificate: One of `o2bjax.certificates`, or a list or dict of them.
        interval: A level, such as 0.95, for a confidence interval around the answer, in `result.interval`. It needs
            `classic(OGD(...))` with a step size that falls as a power of t between ½ and 1, and fresh rows.
        resume: An earlier result to go on from, as if the run had not stopped. `x0` is then unused, and
            `key` defaults to that run's.
        loop: The hardware to shape the loop for: `"cpu"`, `"accelerator"`, or by default whichever runs it. Either
            shape runs anywhere. `"kernel"` makes a block of steps one kernel on an NVIDIA GPU. All visit the same rows.

    Examples:
        >>> import jax, jax.numpy as jnp, o2bjax as o2b
        >>> loss, rows = lambda x, row: (x - row) ** 2, jnp.array([1.0, 2.0, 3.0])
        >>> method = o2b.classic(o2b.learners.OGD(0.05))
        >>> result = o2b.minimize(loss, 0.0, rows, method, steps=10_000, key=jax.random.key(0))
        >>> round(float(result.x), 1)
        2.0
    """
    options = Options(
        steps,
        record,
        record_at,
        regret,
        certificate,
        resume,
        penalty,
        variance_reduction,
        loop,
        oracle=oracle,
        record_state=record_state,
        interval=interval,
    )
    return plan_run(loss, x0, as_source(data, batch_size, sampling), as_method(method), key, options).finish()


def plan_run(
    loss: LossFunction | BatchLoss, x0: PyTree, source: Source, method: Method, key: Array | None, options: Options
) -> Plan:
    """The plan of the run that `minimize` makes."""
    resume = options.resume
    if key is None and resume is None and source.needs_key:
        raise ValueError('random sampling needs a key: pass key=jax.random.key(0), or sampling="sequential"')
    key_data, key_type = key_parts(key)
    if resume is None and is_start_function(x0):
        if key is None:
            raise ValueError("x0 is a function of a key, so the run needs one: pass key=jax.random.key(0)")
        x0 = start_for(x0, key_data, key_type)
    program, start, offsets = prepare(loss, x0, source, [method], key_type, options)
    if resume is None:
        progress = program.begin(method, x0, key_data)
    elif resume.step.ndim:
        raise ValueError("resume holds several runs; pass it to sweep")
    elif key is not None and resume._premises and _reshuffles(source, key_data, resume.progress.key_data):
        raise ValueError("a new key would reshuffle an unfinished pass and void the certificate; leave key= out")
    else:
        progress = resume.progress if key is None else resume.progress._replace(key_data=key_data)

    def advance(program: Program, progress: Progress, *span: PyTree) -> Result:
        return program.advance(method, source.colocate(progress), *span)

    return Plan(advance, program, progress, start, offsets, x0)


def _reshuffles(source: Source, key_data: Array, earlier: Array) -> bool:
    shuffled = source.regime == "epochs" and source.needs_key
    return shuffled and not is_traced((key_data, earlier)) and not np.array_equal(key_data, earlier)
