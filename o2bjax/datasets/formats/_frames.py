"""Tables whose cells come with their types: DataFrames, and Parquet, Excel and ARFF files."""

import dataclasses
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.io import arff

from o2bjax.datasets._cells import RawTable, as_text
from o2bjax.datasets._names import joined_names, wanted_names
from o2bjax.datasets._options import ReadingOptions, encoding_of
from o2bjax.datasets._schema import DataError, Dataset, Schema, listed
from o2bjax.datasets.formats._layout import filled_rows, find_grid
from o2bjax.datasets.tables import read_table

TYPED_FORMATS = {".parquet": "Parquet", ".pq": "Parquet", ".arff": "ARFF"}
TYPED_FORMATS |= dict.fromkeys([".xlsx", ".xlsm", ".xls"], "Excel")
_ARFF_WEIGHT = re.compile(r",\s*\{([\d.E+-]+)\}\s*$")


def _with_one_level(frame: pd.DataFrame, options: ReadingOptions, schema: Schema | None) -> pd.DataFrame:
    levels = [list(map(as_text, frame.columns.get_level_values(level))) for level in range(frame.columns.nlevels)]
    return frame.set_axis(joined_names(levels, wanted_names(options, schema)), axis=1) if levels[1:] else frame


def _table(frame: pd.DataFrame, may_end_in_totals: bool) -> RawTable:
    """Columns that are only numbered 0, 1, 2, … have no names. The index is no part of the table."""
    if frame.empty:
        raise DataError(f"the table has no {'data rows' if frame.shape[1] else 'columns'}")
    header = None if _is_numbered(frame) else list(map(as_text, frame.columns))
    arrays = [_array(column) for _, column in frame.items()]
    return RawTable.of(header, arrays, frame.index, "row", [], may_end_in_totals)


def _is_numbered(frame: pd.DataFrame) -> bool:
    return bool(frame.columns.equals(pd.RangeIndex(frame.shape[1])))


def read_frame(frame: pd.DataFrame, options: ReadingOptions, schema: Schema | None) -> Dataset:
    if given := [name for name in ("header", "separator", "encoding") if getattr(options, name) is not None]:
        raise DataError(f"{given[0]} applies only to files")
    if schema and schema.format == "libsvm":
        return _libsvm_of_frame(frame, schema)
    frame = _with_one_level(frame, options, schema)
    indexes = [name for name in frame.index.names if name is not None and name not in frame.columns]
    if wanted := [column.name for column in schema.columns if column.name in indexes] if schema else []:
        frame = frame.reset_index(wanted).set_axis(frame.index)
    if schema and not schema.header and frame.columns.dtype.kind == "i" and not _is_numbered(frame):
        # The integer column names are positions in the training table, so a subset of the columns still matches.
        frame, schema = frame.add_prefix("column_"), dataclasses.replace(schema, header=True)
    # Under a schema every row needs a prediction, so none is dropped as a row of totals.
    table = _table(frame, may_end_in_totals=schema is None)
    if indexes and schema is None:
        table.notes.append(f"The index, {listed(indexes)}, is not used; reset_index() makes it a column.")
    return read_table(table, options.with_numbers_as_names(frame.columns), schema)


def _array(column: pd.Series) -> Any:
    if column.dtype.kind == "m":
        return (column / pd.Timedelta(days=1)).to_numpy()
    return column.to_numpy() if isinstance(column.dtype, np.dtype) and column.dtype.kind != "M" else column.array


def typed_tables(path: Path, options: ReadingOptions, schema: Schema | None, cells: int) -> Iterator[RawTable]:
    """The file's table, or for a stream its chunks of about this many cells."""
    kind, first_row = TYPED_FORMATS[path.suffix.lower()], 1
    path.open("rb").close()  # The system's own message is the clearest for a file that cannot be read.
    if options.separator:
        raise DataError(f"{kind} files have no --separator")
    if options.streams and kind != "Parquet":
        raise DataError(f"{kind} files are read whole; leave out --stream, or save it as CSV")
    try:
        if kind != "Parquet":
            yield (_first_sheet if kind == "Excel" else _arff_table)(path, options, schema)
            return
        import pyarrow.parquet

        file = pyarrow.parquet.ParquetFile(path) if options.streams else None
        batches = file.iter_batches(cells // len(file.schema_arrow) + 1) if file and file.metadata.num_rows else None
        for frame in (batch.to_pandas() for batch in batches) if batches else [pd.read_parquet(path)]:
            # A named index was a column before it was saved.
            frame = _with_one_level(frame, options, schema).reset_index(drop=None in frame.index.names)
            yield _table(frame.set_axis(frame.index + first_row), may_end_in_totals=False)
            first_row += len(frame)
    except ImportError:
        remedy = "save it as .xlsx" if path.suffix.lower() == ".xls" else "run pip install 'o2bjax[tables]'"
        raise DataError(f"no reader of this {kind} file is installed; {remedy}") from None
    except (DataError, MemoryError, UnicodeError):
        raise
    except Exception as error:
        raise DataError(f"it cannot be read as {kind}: {str(error) or 'it ends too soon'}") from None


def _arff_table(path: Path, options: ReadingOptions, schema: Schema | None) -> RawTable:
    head, *body = re.split(
        r"(?im)^\s*@data.*", path.read_text(encoding_of(options, schema)).lstrip("\ufeff"), maxsplit=1
    )
    lines = [line for line in "".join(body).split("\n") if line.strip() and not line.startswith("%")]
    # SciPy infers the quote character from the first row alone, so it gets a dummy row first. It ignores weights.
    quote = re.search(r"""(?m)(?:^|,) *(['"])""", "\n".join(lines))
    first = [", ".join([f"{quote[1]}?{quote[1]}"] * head.lower().count("@attribute"))] if quote else []
    rows, attributes = arff.loadarff(io.StringIO("\n".join([head, "@data" * bool(body), *first, *lines])))
    nominal = dict.fromkeys((name for name in attributes if attributes[name][0] == "nominal"), "category")
    table = _table(pd.DataFrame(rows[len(first) :], range(1, len(lines) + 1)).astype(nominal), may_end_in_totals=False)
    weights = np.array([float(match[1]) if (match := _ARFF_WEIGHT.search(line)) else 1 for line in lines])
    notes = ["The numbers in braces weight the rows."]
    return table if np.all(weights == 1) else dataclasses.replace(table, weights=weights, notes=notes)


def _first_sheet(path: Path, options: ReadingOptions, schema: Schema | None) -> RawTable:
    with pd.ExcelFile(path) as book:
        sheet = pd.read_excel(book, header=None, dtype=object, keep_default_na=False, na_values=[""])
        names = book.sheet_names
    rows = enumerate((list(map(as_text, row)) for row in sheet.to_numpy()), 1)
    header, used, _, lines, notes = find_grid(filled_rows(rows), options, schema)
    if len(names) > 1:
        notes.append(f"Read the first sheet, {names[0]!r}, and not {listed(names[1:])}.")
    columns = sheet.iloc[np.array(lines) - 1, np.flatnonzero(used)].infer_objects()
    arrays = [_array(column) for _, column in columns.items()]
    return RawTable.of(header, arrays, lines, "row", notes)


def _libsvm_of_frame(frame: pd.DataFrame, schema: Schema) -> Dataset:
    """A frame as a LIBSVM model's features. Its columns are all the features in order, or are named by index."""
    names = list(map(as_text, frame.columns))
    places = np.array([int(name) - schema.index_base if name.isdecimal() else -1 for name in names], np.int64)
    are_indices = ((places >= 0) & (places < schema.width)).all() and len(set(names)) == len(names)
    if not are_indices and len(names) != schema.width:
        indices = f"{schema.index_base} to {schema.index_base + schema.width - 1}"
        raise DataError(
            f"the model learnt from a LIBSVM file, so the columns must be all {schema.width:,} of its features in "
            f"order, or be named by their indices, {indices}; they are {listed(names)}"
        )
    for name, (_, column) in zip(names, frame.items(), strict=True):
        if column.dtype.kind not in "biuf" or not np.isfinite(column.to_numpy(float, na_value=np.nan)).all():
            raise DataError(f"column {name!r} must hold finite numbers, since the model learnt from a LIBSVM file")
    X = sparse.csr_matrix(frame.to_numpy(float))
    if are_indices:
        X = sparse.csr_matrix((X.data, places[X.indices], X.indptr), (len(frame), schema.width))
    return Dataset(X, None, schema, ())
