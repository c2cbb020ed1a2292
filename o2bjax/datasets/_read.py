"""Open a file and hand it to the reader of its format."""

import bz2
import gzip
import lzma
import os
import re
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from o2bjax.datasets._grid import split_table
from o2bjax.datasets._libsvm import is_libsvm, read_libsvm
from o2bjax.datasets._schema import DataError, Dataset, Schema
from o2bjax.datasets._table import read_table

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_SEPARATOR_NAMES = {"comma": ",", "semicolon": ";", "tab": "\t", r"\t": "\t", "pipe": "|", "space": " "}


def read(
    path: str | os.PathLike[str],
    *,
    label: str | int | None = None,
    schema: Schema | None = None,
    labelled: bool = True,
    header: bool | None = None,
    decimal: str | None = None,
    separator: str | None = None,
    categorical: Sequence[str | int] = (),
) -> Dataset:
    """Reads a LIBSVM file or a delimited table.

    Args:
        path: UTF-8 text, compressed if the name ends in `.gz`, `.bz2` or `.xz`.
        label: The label column's name, or its position from 0 (negative from the end). The default
            is the last column, or the schema's.
        schema: The training file's schema. The result then has the training file's features, and
            `y` is `None` if the labels are absent or incomplete.
        labelled: If false, `y` is `None`, and without a schema every column is a feature.
        header: Whether the table's first row holds names. Inferred by default.
        decimal: `"."` or `","`. Inferred by default.
        separator: One character, or `comma`, `semicolon`, `tab`, `pipe` or `space`. Inferred by
            default. Giving one reads the file as a table.
        categorical: Names or positions of columns to read as text whatever they hold.

    Returns:
        The features, labels and schema, with notes to show to the user.

    Raises:
        DataError: If the file is unreadable, damaged or ambiguous, or does not fit the schema.

    Examples:
        >>> from pathlib import Path
        >>> from o2bjax.datasets import read
        >>> _ = Path("houses.csv").write_text("rooms,area,price\\n2,50,1.5\\n4,120,3.5\\n")
        >>> data = read("houses.csv", label="price")
        >>> data.X.shape, data.y.tolist()
        ((2, 2), [1.5, 3.5])
    """
    try:
        if decimal not in (None, ".", ","):
            raise DataError(f"--decimal must be '.' or ',', not {decimal!r}")
        if separator is not None:
            separator = _SEPARATOR_NAMES.get(separator, separator)
            if len(separator) != 1 or separator in '"\r\n':
                raise DataError(f"--separator must be one character, 'tab' or 'space', not {separator!r}")
        if label is not None and not labelled:
            raise DataError("a label column was named for a file that is read without labels")
        lines = _read_lines(Path(path))
        if separator is None and is_libsvm(lines, schema):
            if schema and schema.format != "libsvm":
                raise DataError("this is a LIBSVM file, but the training file was a table")
            if label not in (None, 0, "0") or categorical:
                raise DataError("a LIBSVM file has no columns to choose with --label or --categorical")
            return read_libsvm(lines, schema, labelled)
        if schema and schema.format != "table":
            raise DataError("the training file was LIBSVM ('label index:value ...'), but this file is not")
        grid = split_table(lines, separator, header, label, schema)
        del lines
        return read_table(grid, label, schema, labelled, decimal, categorical)
    except DataError as error:
        raise DataError(f"{os.fspath(path)}: {error}") from None


def _read_lines(path: Path) -> list[str]:
    if path.is_dir():
        raise DataError("this is a directory; name a data file")
    try:
        with _OPENERS.get(path.suffix.lower(), open)(path, "rb") as file:
            text = file.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise DataError(f"line {line} is not UTF-8 text; save the file as UTF-8 ('CSV UTF-8')") from None
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise DataError(f"cannot be read: {getattr(error, 'strerror', None) or error}") from None
    if "\0" in text:
        raise DataError("it holds NUL bytes, so it is damaged or not UTF-8 text")
    if not text or text.isspace():
        raise DataError("the file is empty")
    return re.split(r"\r\n?|\n", text)
