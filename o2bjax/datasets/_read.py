"""Open a file and hand it to the reader of its format."""

import contextlib
import dataclasses
import lzma
import os
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

import pandas as pd

from o2bjax.datasets._options import Choice, ReadingOptions
from o2bjax.datasets._schema import DataError, Dataset, Schema, listed
from o2bjax.datasets.formats import (
    Delimited,
    is_libsvm,
    is_numbered,
    is_typed_file,
    libsvm_of_frame,
    open_text,
    parquet_tables,
    read_libsvm,
    read_typed_file,
    table_of_frame,
)
from o2bjax.datasets.tables import read_table

_BLOCK = 1 << 19  # A whole LIBSVM file is parsed this many characters at a time, which bounds the temporaries.
_CHUNK = 1 << 22  # A stream's chunk of text has about this many characters, which bounds its memory.
_CHUNK_CELLS = 1 << 19  # A table's first chunk and every chunk of a Parquet file have about this many cells instead.


def read(
    path: str | os.PathLike[str] | pd.DataFrame,
    *,
    label: Choice | None = None,
    schema: Schema | None = None,
    labelled: bool | Literal["only"] = True,
    header: bool | None = None,
    decimal: str | None = None,
    separator: str | None = None,
    categorical: Sequence[Choice] = (),
    numeric: Sequence[Choice] = (),
    text: Sequence[Choice] = (),
    drop: Sequence[Choice] = (),
    weight: Choice | None = None,
    offset: Choice | None = None,
    keep: Sequence[Choice] = (),
    encoding: str | None = None,
    dates: str | None = None,
    exact_text: bool = False,
    hash_bits: int = 18,
) -> Dataset:
    """Reads a table or a LIBSVM file. A column is chosen by its name, or by its position from 0 or from the end.

    Args:
        path: A DataFrame, or a file: `.parquet`, `.xlsx`, `.arff`, or text, which is compressed if the name ends in
            `.gz`, `.bz2` or `.xz`.
        label: The label column. The default is the last column, or the schema's.
        schema: The training file's schema. The result then has the training file's features, and
            `y` is `None` if the labels are absent or incomplete.
        labelled: If false, `y` is `None`, and without a schema every column is a feature. `"only"` leaves out the
            rows without a label even under a schema.
        header: Whether the table's first row holds names. Inferred by default.
        decimal: `"."` or `","`. Inferred by default.
        separator: One character, or `comma`, `semicolon`, `tab`, `pipe` or `space`. Inferred by
            default. Giving one reads the file as a table.
        categorical: Columns to read as categories whatever they hold.
        numeric: Columns to read as numbers, even if they look like identifiers.
        text: Columns of free text, whose words are hashed.
        drop: Columns to leave out.
        weight: The column of the rows' weights.
        offset: The column with a known part of each row's score.
        keep: Columns whose text to return in `kept`.
        encoding: The text's encoding. The default is the schema's, or else UTF-8.
        dates: `"dmy"`, `"mdy"` or `"ymd"` for dates that do not show their order, or `"text"` to read none as dates.
        exact_text: Keep categories and labels apart that differ only in letter case or in how accents are coded.
        hash_bits: Hashed words share 2 to this power of features.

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
    with _blamed_on(path):
        roles = categorical, numeric, text, drop, weight, offset, keep
        options = ReadingOptions(
            label, labelled, header, decimal, separator, *roles, encoding, dates, exact_text, hash_bits
        )
        if isinstance(path, pd.DataFrame):
            return _read_frame(path, options, schema)
        if is_typed_file(file := Path(path)):
            _check_format("table", options, schema)
            return read_table(read_typed_file(file, options, schema), options, schema)
        with open_text(file, encoding or (schema.encoding if schema else None)) as lines:
            if options.separator is None and is_libsvm(lines.head, schema):
                _check_format("libsvm", options, schema)
                return read_libsvm(lines.blocks(_BLOCK), options, schema)
            _check_format("table", options, schema)
            return read_table(Delimited(lines, options, schema).first_table(), options, schema)


def read_chunks(path: Path, options: ReadingOptions) -> Iterator[Dataset]:
    """A training file's labelled rows, in chunks of a bounded size. The first settles the schema."""
    options = dataclasses.replace(options, streams=True, labelled="only")
    with _blamed_on(path):
        if is_typed_file(path):
            tables = parquet_tables(path, _CHUNK_CELLS)
            yield (first := read_table(next(tables), options, None))
            yield from (read_table(table, options, first.schema) for table in tables)
            return
        with open_text(path, options.encoding) as lines:
            if options.separator is None and is_libsvm(lines.head, None):
                _check_format("libsvm", options, None)
                yield (first := read_libsvm([next(lines.blocks(_CHUNK))], options, None))
                yield from (read_libsvm([block], options, first.schema) for block in lines.blocks(_CHUNK))
                return
            file = Delimited(lines, options, None)
            yield (first := read_table(file.first_table(_CHUNK_CELLS), options, None))
            yield from (read_table(table, options, first.schema) for table in file.later_tables(first.schema, _CHUNK))


def _read_frame(frame: pd.DataFrame, options: ReadingOptions, schema: Schema | None) -> Dataset:
    if given := [name for name in ("header", "separator", "encoding") if getattr(options, name) is not None]:
        raise DataError(f"{given[0]} applies only to files")
    if schema and schema.format == "libsvm":
        return libsvm_of_frame(frame, schema)
    indexes = [name for name in frame.index.names if name is not None and name not in frame.columns]
    if wanted := [column.name for column in schema.columns if column.name in indexes] if schema else []:
        frame = pd.concat([frame.index.to_frame()[wanted], frame], axis=1)
    if schema and not schema.header and frame.columns.dtype.kind == "i" and not is_numbered(frame):
        # These labels are the training table's positions, and so survive a selection of its columns.
        frame, schema = frame.add_prefix("column_"), dataclasses.replace(schema, header=True)
    # Each row of a frame gets its own prediction, whatever it holds.
    table = table_of_frame(frame, may_end_in_totals=schema is None)
    if indexes and schema is None:
        table.notes.append(f"The index, {listed(indexes)}, is not used; reset_index() makes it a column.")
    return read_table(table, options.with_numbers_as_names(frame.columns), schema)


def _check_format(found: str, options: ReadingOptions, schema: Schema | None) -> None:
    if schema and schema.format != found:
        if found == "libsvm":
            raise DataError("this is a LIBSVM file, but the training file was a table")
        raise DataError("the training file was LIBSVM ('label index:value ...'), but this file is not")
    flags = ["label"] * (options.label not in (None, 0, "0"))  # A LIBSVM row's label does come first.
    flags += [role for role, _ in options.roles()] + ["keep"] * len(options.keep)
    if found == "libsvm" and flags:
        raise DataError(f"a LIBSVM file has no columns to choose with --{flags[0]}")


@contextlib.contextmanager
def _blamed_on(source: str | os.PathLike[str] | pd.DataFrame) -> Iterator[None]:
    """Turns what goes wrong in reading into a `DataError` that names the source."""
    if not isinstance(source, str | os.PathLike | pd.DataFrame):
        raise TypeError(f"the data must be a pandas DataFrame or the path of a file, not {type(source).__name__}")
    name = "the DataFrame" if isinstance(source, pd.DataFrame) else os.fspath(source)
    try:
        yield
    except DataError as error:
        raise DataError(f"{name}: {error}") from None
    except IsADirectoryError:
        raise DataError(f"{name}: this is a directory; name a data file") from None
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise DataError(f"{name}: cannot be read: {getattr(error, 'strerror', None) or error}") from None
