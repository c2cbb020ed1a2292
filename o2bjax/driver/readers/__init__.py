"""Readers, which give the driver the examples for each chunk of steps."""

from o2bjax.driver.readers._base import Reader
from o2bjax.driver.readers._iterator import IteratorReader, is_iterator
from o2bjax.driver.readers._memmap import MemmapReader, has_memmap, release_pages

__all__ = ["IteratorReader", "MemmapReader", "Reader", "has_memmap", "is_iterator", "release_pages"]
