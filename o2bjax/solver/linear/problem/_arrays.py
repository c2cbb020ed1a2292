"""Prepares arrays for the compiled loops."""

from typing import Any

import jax
import numpy as np

from o2bjax._numerics import aligned_zeros


def padded(array: Any, length: int, dtype: type = np.float32) -> Any:
    """The array with zeros added to its first axis, in memory that JAX can take over without a copy."""
    longer = aligned_zeros((length, *array.shape[1:]), dtype)
    longer[: len(array)] = array
    return longer


def cpu() -> Any:
    """The device for steps on one row or one entry, which are too small for an accelerator."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS may leave the CPU out.
        return jax.local_devices()[0]


def on_cpu(tree: Any) -> Any:
    return jax.device_put(tree, cpu())
