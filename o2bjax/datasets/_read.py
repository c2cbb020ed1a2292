"""Open a file and hand it to the reader of its format."""

import contextlib
import dataclasses
import lzma
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import pandas as pd

from o2bjax.datasets import formats
from o2bjax.datasets._options import Choice, ReadingOptions, encoding_of
from o2bjax.datasets._schema import DataError, Dataset, Schema
from o2bjax.datasets.tables import read_table

_BLOCK = 1 << 19  # A whole file is parsed this many characters at a time, which bounds the temporaries.
_CHUNK = 1 << 22  # A stream's chunk of text has about this many characters, which bounds its memory.
_CHUNK_CELLS = 1 << 19  # A chunk of a Parquet file has about this many cells.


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
            `y` is `None` if the labels are absent or incomplete. If either file has no header, columns go by position.
            The roles are the training file's, and so are the decimal mark and order of dates unless this shows others.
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
    with _as_data_errors(path):
        roles = categorical, numeric, text, drop, weight, offset, keep
        options = ReadingOptions(
            label, labelled, header, decimal, separator, *roles, encoding, dates, exact_text, hash_bits
        )
        if isinstance(path, pd.DataFrame):
            return formats.read_frame(path, options, schema)
        (data,) = _chunks(Path(path), options, schema)
        return data


def read_chunks(path: Path, options: ReadingOptions, schema: Schema | None = None) -> Iterator[Dataset]:
    """Reads a file in bounded chunks. With no schema, it is inferred from the first and unlabelled rows are dropped."""
    with _as_data_errors(path):
        yield from _chunks(path, dataclasses.replace(options, streams=True, labelled=not schema and "only"), schema)


def _chunks(path: Path, options: ReadingOptions, schema: Schema | None) -> Iterator[Dataset]:
    """Yields the file as data sets: just one, unless the options say to stream."""

    def each(reader: Callable[..., Dataset], parts: Iterable[Any], schema: Schema | None) -> Iterator[Dataset]:
        for part in parts:
            yield (data := reader(part, options, schema))
            schema = data.schema

    if path.suffix.lower() in formats.TYPED_FORMATS:
        _check_format("table", options, schema)
        yield from each(read_table, formats.typed_tables(path, options, schema, _CHUNK_CELLS), schema)
        return
    with formats.open_text(path, encoding_of(options, schema)) as file:
        text, size = formats.Text(file), _CHUNK if options.streams else _BLOCK
        if options.separator is None and formats.is_libsvm(text.head, schema):
            _check_format("libsvm", options, schema)
            parts = zip(text.blocks(size)) if options.streams else [text.blocks(size)]
            yield from each(formats.read_libsvm, parts, schema)
            return
        _check_format("table", options, schema)
        table = formats.Delimited(text, options, schema)
        # The first chunk is half as large, because all its cells are held as text, which takes more memory.
        yield (first := read_table(table.first_table(size // 2, not options.streams), options, schema))
        yield from each(read_table, table.later_tables(first.schema, size), first.schema)


def _check_format(found: str, options: ReadingOptions, schema: Schema | None) -> None:
    if schema and schema.format == "table" != found:
        raise DataError("this is a LIBSVM file, but the training file was a table")
    if schema and schema.format == "libsvm" != found:
        raise DataError("the training file was LIBSVM ('label index:value ...'), but this file is not")
    flags = ["label"] * (options.label not in (None, 0, "0"))  # A LIBSVM row's label does come first.
    flags += [role for role, _ in options.roles()] + ["keep"] * len(options.keep)
    if found == "libsvm" and flags:
        raise DataError(f"a LIBSVM file has no columns to choose with --{flags[0]}")


@contextlib.contextmanager
def _as_data_errors(source: str | os.PathLike[str] | pd.DataFrame) -> Iterator[None]:
    """Turns what goes wrong in reading into a `DataError` that names the source."""
    if not isinstance(source, str | os.PathLike | pd.DataFrame):
        raise TypeError(f"the data must be a pandas DataFrame or the path of a file, not {type(source).__name__}")
    name = "the DataFrame" if isinstance(source, pd.DataFrame) else os.fspath(source)
    try:
        yield
    except DataError as error:
        raise DataError(f"{name}: {error}") from None
    except UnicodeError as error:
        advice = "give its --encoding, such as cp1252 or utf-16, or save it as UTF-8 ('CSV UTF-8')"
        raise DataError(f"{name}: {error}; {advice}") from None
    except IsADirectoryError:
        raise DataError(f"{name}: this is a directory; name a data file") from None
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise DataError(f"{name}: cannot be read: {getattr(error, 'strerror', None) or error}") from None
