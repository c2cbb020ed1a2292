"""Tables whose cells come with their types: DataFrames, and Parquet, Excel and ARFF files."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.io import arff

from o2bjax.datasets._cells import RawTable, as_text
from o2bjax.datasets._options import ReadingOptions
from o2bjax.datasets._schema import DataError, Dataset, Schema, listed
from o2bjax.datasets.formats._layout import filled_rows, find_grid

_FORMATS = {
    ".parquet": "Parquet",
    ".pq": "Parquet",
    ".xlsx": "Excel",
    ".xlsm": "Excel",
    ".xls": "Excel",
    ".arff": "ARFF",
}


def is_typed_file(path: Path) -> bool:
    return path.suffix.lower() in _FORMATS


def is_numbered(frame: pd.DataFrame) -> bool:
    return bool(frame.columns.equals(pd.RangeIndex(frame.shape[1])))


def table_of_frame(frame: pd.DataFrame, may_end_in_totals: bool) -> RawTable:
    """Columns that are only numbered 0, 1, 2, … have no names. The index is no part of the table."""
    if frame.empty:
        raise DataError(f"the table has no {'data rows' if frame.shape[1] else 'columns'}")
    header = None if is_numbered(frame) else list(map(_name, frame.columns))
    arrays = [_array(column) for _, column in frame.items()]
    return RawTable.of(header, arrays, frame.index, "row", notes=[], may_end_in_totals=may_end_in_totals)


def _array(column: pd.Series) -> Any:
    if column.dtype.kind == "m":
        return (column / pd.Timedelta(days=1)).to_numpy()
    return column.to_numpy() if isinstance(column.dtype, np.dtype) and column.dtype.kind != "M" else column.array


def _name(name: object) -> str:
    return " ".join(map(as_text, name)).strip() if isinstance(name, tuple) else as_text(name)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[str]:
    """Gives the file's format, and turns the many errors of the libraries that read it into one."""
    kind = _FORMATS[path.suffix.lower()]
    path.open("rb").close()  # The system's own message is the clearest for a file that cannot be read.
    try:
        yield kind
    except ImportError:
        remedy = "save it as .xlsx" if path.suffix.lower() == ".xls" else "run pip install 'o2bjax[tables]'"
        raise DataError(f"no reader of this {kind} file is installed; {remedy}") from None
    except (DataError, MemoryError):
        raise
    except Exception as error:
        raise DataError(f"it cannot be read as {kind}: {str(error) or 'it ends too soon'}") from None


def _table_from_row(frame: pd.DataFrame, first_row: int) -> RawTable:
    """A frame from a file, whose rows messages will count from `first_row`."""
    frame = frame.reset_index(drop=None in frame.index.names)  # A named index was a column before it was saved.
    return table_of_frame(frame.set_axis(frame.index + first_row), may_end_in_totals=False)


def read_typed_file(path: Path, options: ReadingOptions, schema: Schema | None) -> RawTable:
    with _reading(path) as kind:
        if options.separator:
            raise DataError(f"{kind} files have no --separator")
        if kind == "Excel":
            return _first_sheet(path, options, schema)
        frame = pd.read_parquet(path) if kind == "Parquet" else _arff_frame(path, options, schema)
        return _table_from_row(frame, 1)


def parquet_tables(path: Path, cells: int) -> Iterator[RawTable]:
    """A Parquet file in chunks of about this many cells."""
    with _reading(path) as kind:
        if kind != "Parquet":
            raise DataError(f"{kind} files are read whole; leave out --stream, or save it as CSV")
        import pyarrow.parquet

        file, first_row = pyarrow.parquet.ParquetFile(path), 1
        for batch in file.iter_batches(cells // len(file.schema_arrow) + 1):
            yield _table_from_row(batch.to_pandas(), first_row)
            first_row += len(batch)
        if first_row == 1:
            raise DataError("the table has no data rows")


def _arff_frame(path: Path, options: ReadingOptions, schema: Schema | None) -> pd.DataFrame:
    with path.open(encoding=options.encoding or (schema and schema.encoding) or "utf-8-sig") as file:
        try:
            rows, attributes = arff.loadarff(file)
        except UnicodeDecodeError:
            raise DataError(f"it is not {options.encoding or 'UTF-8'} text; give its --encoding") from None
    nominal = [name for name in attributes if attributes[name][0] == "nominal"]
    return pd.DataFrame(rows).astype(dict.fromkeys(nominal, "category"))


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
    return RawTable.of(header, arrays, lines, "row", notes=notes)


def libsvm_of_frame(frame: pd.DataFrame, schema: Schema) -> Dataset:
    """The features of a model that learnt from a LIBSVM file: all its columns in order, or any that indices name."""
    names = list(map(_name, frame.columns))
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
