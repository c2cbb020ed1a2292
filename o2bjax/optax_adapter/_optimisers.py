"""Ready-made optimisers for networks."""

import jax.numpy as jnp
import optax
from jax import Array

from o2bjax._settings import Scalar, Settings, is_traced
from o2bjax.conversions import schedule_free
from o2bjax.learners import OGD, Prodigy, StepSize
from o2bjax.optax_adapter._directions import Directed, Normalised, Orthogonalised, WarmedRate, WarmedWeights
from o2bjax.optax_adapter._matrices import Mask
from o2bjax.optax_adapter._transformation import Optimiser, as_compact_optax, as_optax
from o2bjax.weights import Polynomial

_RECENT_WEIGHTS = Polynomial(4)  # The average then forgets the first iterates, with no horizon to be given.
_FIRST_RATE, _STEADY_STEPS = 0.02, 300  # Muon's default rate falls as 1/√t after about this many updates.


class OptimiserSettings(Settings):
    """Checks the arguments of the ready-made optimisers under their own names."""

    b1: Scalar
    b2: Scalar
    eps: Scalar
    weight_decay: Scalar
    learning_rate: StepSize = 1.0
    warmup_steps: Scalar = 0
    momentum: Scalar = 0

    @property
    def _title(self) -> str:
        return "the optimiser"

    def __post_init__(self) -> None:
        self._require("b1", lambda b1: (b1 >= 0) & (b1 <= 1), "from 0 to 1")
        self._require("b2", lambda b2: (b2 >= 0) & (b2 < 1), "at least 0 and below 1 (bfloat16 rounds 0.999 to 1)")
        self._require("momentum", lambda decay: (decay >= 0) & (decay < 1), "at least 0 and below 1")
        self._require_positive("eps")
        self._require_non_negative("weight_decay", "warmup_steps")
        if not callable(self.learning_rate):
            self._require_non_negative("learning_rate")


def schedule_free_adamw(
    learning_rate: StepSize = 0.0025,
    warmup_steps: int | Array | None = None,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0.0,
    mask: Mask = None,
    *,
    lean: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Schedule-Free AdamW (Defazio et al. 2024). Evaluate at `averaged_params`.

    It divides each gradient by its root mean square, adds weight decay at the query point, and gives the result
    to `schedule_free(OGD(...))`. Without warm-up, `params` follow those of `optax.contrib.schedule_free_adamw`.

    Args:
        learning_rate: The rate after warm-up. It needs no decay, though a schedule is accepted.
        warmup_steps: Update k has the rate `learning_rate × min(1, k/warmup_steps)`, and the iterate that it
            makes is averaged with the square of that factor as its weight.
        b1: The average's share in the query point, from 0 to 1. It acts like momentum.
        b2: The decay of the squared gradients.
        eps: Added to their root.
        weight_decay: Decoupled weight decay, which the learning rate multiplies.
        mask: Which leaves decay: booleans shaped like the parameters, or a function that makes them.
        lean: Hold two copies of the parameters and not four, by reading the average off `params` as Optax does.
            `b1` must then be positive. Leaves narrower than float32 take three copies.

    Examples:
        >>> import jax, jax.numpy as jnp, optax, o2bjax as o2b
        >>> tx, params = o2b.schedule_free_adamw(0.5, warmup_steps=10), jnp.zeros(())
        >>> state, update = tx.init(params), jax.jit(tx.update)
        >>> for _ in range(100):
        ...     updates, state = update(jax.grad(lambda x: (x - 2) ** 2)(params), state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> round(float(o2b.averaged_params(state, params)), 1)
        2.0
    """
    given = OptimiserSettings(b1, b2, eps, weight_decay, learning_rate, 0 if warmup_steps is None else warmup_steps)
    learner = OGD(WarmedRate(given.learning_rate, given.warmup_steps))
    direction = Normalised(given.b2, given.eps, given.weight_decay, mask)
    method = Directed(learner, WarmedWeights(given.warmup_steps), given.b1, direction)
    return _chained(method, _compact(method, lean) if lean else as_optax(method.conversion))


def schedule_free_muon(
    learning_rate: StepSize | None = None,
    *,
    matrices: Mask = None,
    warmup_steps: int | Array = 10,
    b1: Scalar = 0.6,
    momentum: Scalar = 0.8,
    b2: Scalar = 0.99,
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0.1,
    mask: Mask = None,
    lean: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Muon (Jordan et al. 2024) inside Schedule-Free, with no tuning and no horizon. Evaluate at `averaged_params`.

    The hidden matrices step along their orthogonalised momentum. The other leaves step as in `schedule_free_adamw`,
    but up to ten times more slowly if their entries are small. The average has the weights t⁴. No bound is known.

    By default, a matrix with m inputs and n outputs takes a step whose spectral norm is about
    `1.75 √max(1, n/m) (64/m)^¼` times the rate.

    Args:
        learning_rate: By default it is `0.02/√(1 + k/300)` in update k, and each matrix's step is set by its shape. A
            rate or a schedule that you give serves all the leaves alike, on the scale of AdamW's.
        matrices: Which leaves to orthogonalise: booleans shaped like the parameters, or a function that makes them.
            An `optax.contrib.MuonDimensionNumbers` in place of True names a leaf's axes. By default they are the
            kernels of dense, convolutional and attention layers, stacked or not, less the embeddings and the head.
        warmup_steps: Update k has the rate `learning_rate × min(1, k/warmup_steps)`.
        b1: The average's share in the query point, above 0 and at most 1.
        momentum: The decay of the matrices' momentum.
        b2: The decay of the other leaves' squared gradients.
        eps: Added to their root.
        weight_decay: Decoupled weight decay, which the learning rate multiplies.
        mask: Which leaves decay: booleans shaped like the parameters, or a function that makes them. By default they
            are the orthogonalised matrices.
        lean: Hold two copies of the parameters and not three, by reading the average off `params`. Leaves narrower
            than float32 still take three.

    Examples:
        >>> import jax, jax.numpy as jnp, optax, o2bjax as o2b
        >>> tx, params = o2b.schedule_free_muon(), {"kernel": jnp.eye(2), "bias": jnp.zeros(2)}
        >>> loss = lambda params: jnp.sum((jnp.ones(2) @ params["kernel"] + params["bias"]) ** 2)
        >>> state, update = tx.init(params), jax.jit(tx.update)
        >>> for _ in range(300):
        ...     updates, state = update(jax.grad(loss)(params), state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> bool(loss(o2b.averaged_params(state, params)) < 0.01)
        True
    """
    rate = _falling_rate if learning_rate is None else learning_rate
    given = OptimiserSettings(b1, b2, eps, weight_decay, rate, warmup_steps, momentum)
    direction = Orthogonalised(
        given.momentum, given.b2, given.eps, given.weight_decay, matrices, mask, learning_rate is None
    )
    method = Directed(OGD(WarmedRate(given.learning_rate, given.warmup_steps)), _RECENT_WEIGHTS, given.b1, direction)
    return _chained(method, _compact(method, lean))


def _falling_rate(count: Array) -> Array:
    return _FIRST_RATE / jnp.sqrt(1 + jnp.asarray(count + 1, float) / _STEADY_STEPS)


def schedule_free_prodigy(
    *,
    scale: Scalar = 2.0,
    initial_step_size: Scalar = 1e-6,
    max_step_size: Scalar = 1e6,
    growth: Scalar = 0.03,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0.0,
    mask: Mask = None,
) -> optax.GradientTransformationExtraArgs:
    """An optimiser with no learning rate, no schedule and no horizon. Evaluate at `averaged_params`.

    It is `learners.Prodigy` (Mishchenko and Defazio 2023) inside `schedule_free`, with the weights t⁴ on the average.
    Its step size only grows, and gradually, which serves as warm-up. No bound is known for it.

    Args:
        scale: Multiplies the step size that it estimates.
        initial_step_size: The first step size. Keep it well below a good learning rate.
        max_step_size: A cap on the step size. The default keeps a loss with no minimum from overflowing float32.
        growth: The share by which a step size of 0.01 or more may grow in one update. Smaller ones grow faster.
        b1: The average's share in the query point, from 0 to 1. It acts like momentum.
        b2: The decay of the squared gradients.
        eps: Added to their root.
        weight_decay: Decoupled weight decay at the learner's iterate, which the step size multiplies.
        mask: Which leaves decay: booleans shaped like the parameters, or a function that makes them.

    Examples:
        >>> import jax, jax.numpy as jnp, optax, o2bjax as o2b
        >>> tx, params = o2b.schedule_free_prodigy(), jnp.zeros(())
        >>> state, update = tx.init(params), jax.jit(tx.update)
        >>> for _ in range(200):
        ...     updates, state = update(jax.grad(lambda x: (x - 2) ** 2)(params), state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> round(float(o2b.averaged_params(state, params)), 1)
        2.0
    """
    OptimiserSettings(b1, b2, eps, weight_decay)  # This checks them.
    learner = Prodigy(scale, initial_step_size, max_step_size, growth, b2, eps, weight_decay, mask)
    return as_optax(schedule_free(learner, _RECENT_WEIGHTS, b1, average_only=True))


def _compact(method: Directed, is_lean: bool) -> Optimiser:
    if not is_traced(method.interpolation) and method.interpolation == 0:
        raise ValueError("b1 must be positive here, since this state finds the average from its share in the query")
    return as_compact_optax(method.conversion, is_lean)


def _chained(method: Directed, conversion: optax.GradientTransformation) -> Optimiser:
    """The direction of `method` followed by `conversion`, which is its conversion with a full or a compact state."""
    direction = optax.GradientTransformation(method.direction.init, method.direction.update)  # type: ignore[arg-type]
    return Optimiser.of(method, *optax.chain(direction, conversion))
