"""Tables whose cells come with their types: DataFrames, and Parquet, Excel and ARFF files."""

import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from o2bjax.datasets._cells import RawTable, as_text
from o2bjax.datasets._names import joined_names, wanted_names
from o2bjax.datasets._options import ReadingOptions, encoding_of
from o2bjax.datasets._schema import DataError, Dataset, Schema, listed
from o2bjax.datasets.formats._layout import filled_rows, find_grid
from o2bjax.datasets.tables import read_table

_FORMATS = {".parquet": "Parquet", ".pq": "Parquet", ".arff": "ARFF"} | dict.fromkeys(
    [".xlsx", ".xlsm", ".xls"], "Excel"
)
_ARFF_CELL = re.compile(r"""'((?:\\.|[^'])*)'|"((?:\\.|[^"])*)"|%.*|([^,\s%]+)""")


def is_typed_file(path: Path) -> bool:
    return path.suffix.lower() in _FORMATS


def _table(frame: pd.DataFrame, options: ReadingOptions, schema: Schema | None, may_end_in_totals: bool) -> RawTable:
    """Columns that are only numbered 0, 1, 2, … have no names. The index is no part of the table."""
    if frame.empty:
        raise DataError(f"the table has no {'data rows' if frame.shape[1] else 'columns'}")
    levels = [list(map(as_text, frame.columns.get_level_values(level))) for level in range(frame.columns.nlevels)]
    header = None if _is_numbered(frame) else joined_names(levels, wanted_names(options, schema))
    arrays = [_array(column) for _, column in frame.items()]
    return RawTable.of(header, arrays, frame.index, "row", [], may_end_in_totals)


def _is_numbered(frame: pd.DataFrame) -> bool:
    return bool(frame.columns.equals(pd.RangeIndex(frame.shape[1])))


def read_frame(frame: pd.DataFrame, options: ReadingOptions, schema: Schema | None) -> Dataset:
    if given := [name for name in ("header", "separator", "encoding") if getattr(options, name) is not None]:
        raise DataError(f"{given[0]} applies only to files")
    if schema and schema.format == "libsvm":
        return _libsvm_of_frame(frame, schema)
    indexes = [name for name in frame.index.names if name is not None and name not in frame.columns]
    if wanted := [column.name for column in schema.columns if column.name in indexes] if schema else []:
        frame = frame.reset_index(wanted).set_axis(frame.index)
    if schema and not schema.header and frame.columns.dtype.kind == "i" and not _is_numbered(frame):
        # These labels are the training table's positions, and so survive a selection of its columns.
        frame, schema = frame.add_prefix("column_"), dataclasses.replace(schema, header=True)
    # Each row of a frame gets its own prediction, whatever it holds.
    table = _table(frame, options, schema, may_end_in_totals=schema is None)
    if indexes and schema is None:
        table.notes.append(f"The index, {listed(indexes)}, is not used; reset_index() makes it a column.")
    return read_table(table, options.with_numbers_as_names(frame.columns), schema)


def _array(column: pd.Series) -> Any:
    if column.dtype.kind == "m":
        return (column / pd.Timedelta(days=1)).to_numpy()
    return column.to_numpy() if isinstance(column.dtype, np.dtype) and column.dtype.kind != "M" else column.array


def typed_tables(path: Path, options: ReadingOptions, schema: Schema | None, cells: int) -> Iterator[RawTable]:
    """The file's table, or for a stream its chunks of about this many cells."""
    kind, first_row = _FORMATS[path.suffix.lower()], 1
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
            frame = frame.reset_index(drop=None in frame.index.names)  # A named index was a column before it was saved.
            yield _table(frame.set_axis(frame.index + first_row), options, schema, may_end_in_totals=False)
            first_row += len(frame)
    except ImportError:
        remedy = "save it as .xlsx" if path.suffix.lower() == ".xls" else "run pip install 'o2bjax[tables]'"
        raise DataError(f"no reader of this {kind} file is installed; {remedy}") from None
    except (DataError, MemoryError, UnicodeError):
        raise
    except Exception as error:
        raise DataError(f"it cannot be read as {kind}: {str(error) or 'it ends too soon'}") from None


def _arff_table(path: Path, options: ReadingOptions, schema: Schema | None) -> RawTable:
    """SciPy's reader drops row weights and extra cells in silence, and reads quotes only if the first row has some."""
    types, rows, weights = dict[str, Any](), {}, []
    for number, line in enumerate(path.read_text(encoding_of(options, schema)).lstrip("\ufeff").split("\n"), 1):
        cells = [match[match.lastindex] for match in _ARFF_CELL.finditer(line) if match.lastindex]
        cells = [re.sub(r"\\(.)", r"\1", cell) for cell in cells] if "\\" in line else cells
        if line.lstrip().lower().startswith("@attribute"):
            types[cells[1]] = "category" if cells[2].startswith("{") else object
        elif cells and not line.lstrip().startswith("@"):
            weight = re.fullmatch(r"\{([\d.]+(E-?\d+)?)\}", "".join(cells[len(types) :]) or "{1}")
            if not weight or len(cells) < len(types) or line.lstrip().startswith("{"):
                raise ValueError(f"line {number} is sparse, or lacks one cell for each of the {len(types)} attributes")
            rows[number] = cells[: len(types)]
            weights.append(float(weight[1]))
    table = _table(pd.DataFrame(rows.values(), list(rows), list(types)).astype(types), options, schema, False)
    if set(weights) == {1}:
        return table
    return dataclasses.replace(table, weights=np.array(weights), notes=["The numbers in braces weight the rows."])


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
    """The features of a model that learnt from a LIBSVM file: all its columns in order, or any that indices name."""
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
