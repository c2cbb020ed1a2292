"""Read LIBSVM files and delimited tables into arrays."""

from o2bjax.datasets._read import read
from o2bjax.datasets._schema import MAX_FEATURES, Column, DataError, Dataset, Schema

__all__ = ["MAX_FEATURES", "Column", "DataError", "Dataset", "Schema", "read"]
