"""The independent streams of random numbers that come from one run's key."""

import enum

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike


@enum.unique
class KeyStream(enum.Enum):
    """A sampler folds the step's number into the key. The other users fold in these, which no step has."""

    NON_CONVEX = 2**32 - 1
    LOSS = 2**32 - 2
    STATE = 2**32 - 3
    ORACLE = 2**32 - 4
    START = 2**32 - 5

    def of(self, key: ArrayLike) -> Array:
        return jax.random.fold_in(key, np.uint32(self.value))
