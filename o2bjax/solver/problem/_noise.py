"""The solver's random numbers. They are a hash of their place, which compiles far quicker than a JAX key does."""

import math

import jax.numpy as jnp
from jax import Array

from o2bjax.engine.data import scramble


def noise(shape: tuple[int, ...], seed: Array | int) -> Array:
    """Numbers that are uniform between −1 and 1."""
    places = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    return (scramble(places + scramble(jnp.asarray(seed, jnp.uint32) + 1)).astype(float) + 0.5) / 2**31 - 1
