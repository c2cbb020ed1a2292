"""Picks the examples of each step."""

from o2bjax.engine.data._indices import first_position, positions
from o2bjax.engine.data._shards import ShardedData, as_sharded, local_rows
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
    "local_rows",
    "positions",
    "require_sampling",
    "shard_rows",
]
