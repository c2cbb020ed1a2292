"""The built-in meanings of a config's `start` and `record_state`, used when they name no imported function."""

from typing import Any

import jax
import numpy as np
from jax import Array

from o2bjax._settings import PyTree, Settings, static
from o2bjax.conversions import Method
from o2bjax.domains import Domain


def normal_start(middle: np.ndarray, spread: float, domain: Domain, key: Array) -> Array:
    return domain.project(middle + spread * jax.random.normal(key, middle.shape, middle.dtype))  # type: ignore[no-any-return]


class StateReader(Settings):
    """Reads the query point, or a field of the state by a path such as `learner.step_size`."""

    method: Method
    path: str = static()

    def __call__(self, state: Any) -> PyTree:
        if self.path == "query":
            return {"query": self.method.query(state)}
        for name in self.path.split("."):
            if name not in (fields := getattr(state, "_fields", ())):
                known = f"It has {', '.join(fields)}." if fields else "It has no named parts."
                raise ValueError(f'record_state must be "query" or a path in the state, which has no {name!r}. {known}')
            state = getattr(state, name)
        return {self.path: state}
