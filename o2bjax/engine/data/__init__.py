"""Picks the examples of each step."""

from o2bjax.engine.data._indices import first_position, positions, scramble
from o2bjax.engine.data._shards import Layout, ShardedData, as_sharded
from o2bjax.engine.data._sources import (
    PROBE_EXAMPLES,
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
    "PROBE_EXAMPLES",
    "Layout",
    "NoData",
    "Regime",
    "Rows",
    "Sampler",
    "Sampling",
    "ShardedData",
    "Source",
    "as_sharded",
    "as_source",
    "count_rows",
    "first_position",
    "positions",
    "require_sampling",
    "scramble",
    "shard_rows",
]
