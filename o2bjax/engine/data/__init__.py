"""Picks the examples of each step."""

from o2bjax.engine.data._indices import first_position, positions
from o2bjax.engine.data._sources import (
    NoData,
    Regime,
    Rows,
    Sampler,
    Sampling,
    Source,
    as_source,
    count_rows,
    require_sampling,
    shard_rows,
)

__all__ = [
    "NoData",
    "Regime",
    "Rows",
    "Sampler",
    "Sampling",
    "Source",
    "as_source",
    "count_rows",
    "first_position",
    "positions",
    "require_sampling",
    "shard_rows",
]
