"""A state that stores no average, since the iterate and the query point determine it."""

from typing import Any, NamedTuple

import jax
from jax import Array

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree
from o2bjax.conversions import Average, Interpolated


class CompactState(NamedTuple):
    """The state of `schedule_free(OGD(...))` between two updates. Stored Optax states hold these names.

    Attributes:
        inner: The method's state, with only the total weight of its average.
        query: The query point, with None at the leaves where the parameters hold it accurately enough.
        reach: The average is `iterate + reach × (query − iterate)`.
    """

    inner: Any
    query: PyTree
    reach: Array

    @classmethod
    def of(cls, method: Interpolated, state: Any, is_lean: bool) -> "CompactState":
        """Replaces the average by the query point. A lean state stores that only for leaves narrower than float32."""

        def kept(query: Array, like_params: Array) -> Array | None:
            return None if is_lean and query.dtype == like_params.dtype else query

        query = jax.tree.map(kept, method.wide_query(state), state.dtypes)
        inner = state._replace(average=Average(None, None, state.average.total), dtypes=None)
        return cls(inner, query, method.reach(state).astype(state.average.total.value.dtype))

    def average(self, params: PyTree) -> PyTree:
        return nx.add_scaled(self.inner.learner.x, self.reach, self._from_iterate(params))

    def unfolded(self, params: PyTree) -> Any:
        """The method's state, with its average anchored at the iterate."""
        total = self.inner.average.total
        deviation = nx.cast_like(nx.scale(self.reach * total.value, self._from_iterate(params)), self.inner.learner.x)
        average = Average(self.inner.learner.x, deviation, total)
        return self.inner._replace(average=average, dtypes=nx.float_dtypes(params))

    def _from_iterate(self, params: PyTree) -> PyTree:
        """The query point less the iterate."""
        query = jax.tree.map(lambda leaf, kept: leaf if kept is None else kept, params, self.query)
        return nx.subtract(query, self.inner.learner.x)
