"""The formats of data files, each read as far as its cells or its entries."""

from o2bjax.datasets.formats._delimited import Delimited
from o2bjax.datasets.formats._frames import (
    is_numbered,
    is_typed_file,
    libsvm_of_frame,
    parquet_tables,
    read_typed_file,
    table_of_frame,
)
from o2bjax.datasets.formats._libsvm import is_libsvm, read_libsvm
from o2bjax.datasets.formats._text import open_text

__all__ = [
    "Delimited",
    "is_libsvm",
    "is_numbered",
    "is_typed_file",
    "libsvm_of_frame",
    "open_text",
    "parquet_tables",
    "read_libsvm",
    "read_typed_file",
    "table_of_frame",
]
