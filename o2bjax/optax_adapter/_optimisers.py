"""Ready-made optimisers for networks."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree, Scalar, Settings
from o2bjax.conversions import schedule_free
from o2bjax.learners import OGD
from o2bjax.learners._base import StepSize, step_size_at
from o2bjax.optax_adapter._transformation import as_optax, trained_part

Mask = PyTree | Callable[[PyTree], PyTree]


def schedule_free_adamw(
    learning_rate: StepSize = 0.0025,
    warmup_steps: int | Array | None = None,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0.0,
    mask: Mask = None,
) -> optax.GradientTransformationExtraArgs:
    """Schedule-Free AdamW (Defazio et al. 2024). Evaluate at `averaged_params`."""
    def warmed(updates):
        return jnp.minimum(updates / jnp.maximum(0 if warmup_steps is None else warmup_steps, 1), 1)

    learner = OGD(lambda count: step_size_at(learning_rate, count) * warmed(count + 1))
    method = schedule_free(learner, lambda t: warmed(t - 1) ** 2, b1, average_only=True)
    direction = optax.chain(
        optax.scale_by_rms(b2, eps, eps_in_sqrt=False, bias_correction=True),
        optax.add_decayed_weights(weight_decay, mask),
    )
    return optax.chain(_widened(direction), as_optax(method))


def _widened(tx: optax.GradientTransformation) -> optax.GradientTransformation:
    """Runs `tx` in float32 or wider; in bfloat16 a moving average with decay 0.999 would never move."""

    def update(grads: PyTree, state: Any, params: PyTree = None) -> tuple[PyTree, Any]:
        params = nx.widen(trained_part(params, grads))
        return tx.update(nx.cast_like(grads, params), state, params)

    return optax.GradientTransformation(lambda params: tx.init(nx.widen(params)), update)
