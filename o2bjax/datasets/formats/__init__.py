"""Parsers for each file format. They find a table's cells or a LIBSVM file's entries."""

from o2bjax.datasets.formats._delimited import Delimited as Delimited
from o2bjax.datasets.formats._frames import TYPED_FORMATS as TYPED_FORMATS
from o2bjax.datasets.formats._frames import read_frame as read_frame
from o2bjax.datasets.formats._frames import typed_tables as typed_tables
from o2bjax.datasets.formats._libsvm import is_libsvm as is_libsvm
from o2bjax.datasets.formats._libsvm import read_libsvm as read_libsvm
from o2bjax.datasets.formats._text import Text as Text
from o2bjax.datasets.formats._text import open_text as open_text
