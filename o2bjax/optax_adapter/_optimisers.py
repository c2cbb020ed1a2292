"""Ready-made optimisers for networks."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax.numpy as jnp
import optax
from jax import Array

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree, Scalar, Settings
from o2bjax.conversions import schedule_free
from o2bjax.learners import OGD, StepSize, step_size_at
from o2bjax.optax_adapter._prodigy import Prodigy
from o2bjax.optax_adapter._transformation import as_optax, trained_part
from o2bjax.weights import Polynomial

Mask: TypeAlias = PyTree | Callable[[PyTree], PyTree]


class OptimiserSettings(Settings):
    """Checks the arguments of the ready-made optimisers under their own names."""

    b1: Scalar
    b2: Scalar
    eps: Scalar
    weight_decay: Scalar
    learning_rate: StepSize = 1.0
    warmup_steps: Scalar = 0

    def __post_init__(self) -> None:
        self._require("b1", lambda b1: (b1 >= 0) & (b1 <= 1), "from 0 to 1")
        self._require("b2", lambda b2: (b2 >= 0) & (b2 < 1), "at least 0 and below 1 (bfloat16 rounds 0.999 to 1)")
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
    warmup = 0 if warmup_steps is None else warmup_steps
    OptimiserSettings(b1, b2, eps, weight_decay, learning_rate, warmup)

    def warmed(update_number: Array) -> Array:
        return jnp.minimum(jnp.asarray(update_number, float) / jnp.maximum(jnp.asarray(warmup, float), 1.0), 1)

    direction = optax.chain(
        optax.scale_by_rms(b2, eps, eps_in_sqrt=False, bias_correction=True),
        optax.add_decayed_weights(weight_decay, mask),
    )
    learner = OGD(lambda count: step_size_at(learning_rate, count) * warmed(count + 1))
    method = schedule_free(learner, lambda t: warmed(t - 1) ** 2, b1, average_only=True)
    return optax.chain(_widened(direction), as_optax(method))


def schedule_free_prodigy(
    *, b1: Scalar = 0.9, b2: Scalar = 0.999, eps: Scalar = 1e-8, weight_decay: Scalar = 0.0, mask: Mask = None
) -> optax.GradientTransformationExtraArgs:
    """An optimiser with no learning rate, no schedule and no horizon. Evaluate at `averaged_params`.

    It is Prodigy (Mishchenko and Defazio 2023) without momentum, inside `schedule_free` with the weights t⁴ on
    the average. Its step size starts at 1e-6 and only grows, which serves as warm-up. No bound is known for it.

    Args:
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
    OptimiserSettings(b1, b2, eps, weight_decay)
    learner = Prodigy(b2, eps, optax.add_decayed_weights(weight_decay, mask))
    return as_optax(schedule_free(learner, Polynomial(4), b1, average_only=True))


def _widened(tx: optax.GradientTransformation) -> optax.GradientTransformation:
    """Runs `tx` in float32 or wider; in bfloat16 a moving average with decay 0.999 would never decay."""

    def update(grads: PyTree, state: Any, params: PyTree = None) -> tuple[PyTree, Any]:
        params = nx.widen(trained_part(params, grads))
        with nx.promoting():
            return tx.update(nx.cast_like(grads, params), state, params)

    return optax.GradientTransformation(lambda params: tx.init(nx.widen(params)), update)  # type: ignore[arg-type]
