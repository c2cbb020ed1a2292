"""Tells the compiled steps when a user's loss or method has changed."""

import jax
import numpy as np
from jax import Array

from o2bjax.conversions import Method
from o2bjax.engine import method_calls
from o2bjax.losses import Loss
from o2bjax.tracing import Code, code_of


def _use_loss(loss: Loss, scores: Array) -> tuple[Array, ...]:
    return loss.value(scores, scores), loss.derivative(scores, scores)  # type: ignore[return-value]


def steps_code(loss: Loss | None, method: Method | None, outputs: int) -> Code:
    """An argument for a jitted function, which makes JAX trace it again if the loss or the method has changed."""
    like = jax.ShapeDtypeStruct((2, outputs), np.float32)
    return code_of([(_use_loss, loss, like), *([] if method is None else method_calls(method, like, False))])
