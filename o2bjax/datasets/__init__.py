"""Read tables and LIBSVM files into arrays."""

from o2bjax.datasets._calendar import spelt_time as spelt_time
from o2bjax.datasets._options import ReadingOptions as ReadingOptions
from o2bjax.datasets._read import read
from o2bjax.datasets._read import read_chunks as read_chunks
from o2bjax.datasets._schema import MAX_FEATURES, Column, DataError, Dataset, Schema
from o2bjax.datasets._schema import Doubt as Doubt
from o2bjax.datasets._schema import listed as listed

__all__ = ["MAX_FEATURES", "Column", "DataError", "Dataset", "Schema", "read"]
