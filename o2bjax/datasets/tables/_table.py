"""From a rectangle of cells to features and labels."""

import dataclasses
from typing import NamedTuple

import numpy as np

from o2bjax.datasets._calendar import instants_of, spelt_time
from o2bjax.datasets._cells import Cells, RawTable
from o2bjax.datasets._dates import parse_dates
from o2bjax.datasets._labels import Labels, read_labels
from o2bjax.datasets._names import choose, match, refuse_duplicates, roles_by_position
from o2bjax.datasets._numbers import Notation, check_numbers, notation_of, parse_columns
from o2bjax.datasets._options import ReadingOptions
from o2bjax.datasets._schema import FEATURE_KINDS, MAX_FEATURES, Column, DataError, Dataset, Doubt, Schema, listed
from o2bjax.datasets.tables._columns import (
    OR_CATEGORICAL,
    is_numeric_identifier,
    learn_column,
    might_number_the_rows,
    names_the_rows,
)
from o2bjax.datasets.tables._features import Found, encode
from o2bjax.datasets.tables._totals import count_data_rows


class _Rows(NamedTuple):
    """Each column's cells, and their numbers, which are NaN if it was not read as numbers."""

    cells: list[Cells]
    values: list[np.ndarray]

    def take(self, rows: np.ndarray | slice | None) -> "_Rows":
        if rows is None:
            return self
        return _Rows([each.take(rows) for each in self.cells], [each[rows] for each in self.values])


def read_table(table: RawTable, options: ReadingOptions, schema: Schema | None) -> Dataset:
    return _training_table(table, options) if schema is None else _later_table(table, options, schema)


def _data_rows(
    table: RawTable, notations: dict[int, Notation], options: ReadingOptions, schema: Schema | None
) -> tuple[_Rows, str | None]:
    """The rows above any totals, and the decimal mark. The columns that have `notations` are read as numbers."""
    numeric, count = [(table.columns[at], each) for at, each in notations.items()], len(table.columns[0].places)
    parsed, decimal = parse_columns(numeric, options.decimal, table.separator, schema)
    by_position, blank = dict(zip(notations, parsed, strict=True)), np.full(count, np.nan)
    rows = _Rows(table.columns, [by_position.get(at, blank) for at in range(len(table.names))])
    end = count_data_rows(table, parsed, schema) if table.may_end_in_totals else count
    return rows.take(slice(end) if end < count else None), decimal


def _labels(table: RawTable, rows: _Rows, at: int | None, options: ReadingOptions, schema: Schema | None) -> Labels:
    if at is None:
        return Labels()
    table.notes.append(f"The label is column {table.names[at]!r}.")
    return read_labels(rows.cells[at], rows.values[at], schema, options, table.notes, OR_CATEGORICAL * (not schema))


def _training_table(table: RawTable, options: ReadingOptions) -> Dataset:
    names, notes = table.names, table.notes
    roles, label = roles_by_position(options, names)
    refuse_duplicates(names, set(names))
    for at, cells in enumerate(table.columns):
        if cells.values.dtype.name == "category" and at != label:
            roles.setdefault(at, "categorical")
    numeric = [at for at in range(len(names)) if roles.get(at) not in ("categorical", "text", "drop")]
    notations = {at: notation_of(table.columns[at], at in roles, at == label, notes) for at in numeric}
    rows, decimal = _data_rows(table, notations, options, None)
    labels = _labels(table, rows, label, options, None)
    roles |= dict.fromkeys(_identifiers(table, rows, roles, label), "drop")
    rows, found = rows.take(labels.rows), []
    for at, (name, cells, values) in enumerate(zip(names, *rows, strict=True)):
        role = "label" if at == label else roles.get(at)
        if role in ("label", "weight", "offset", "drop"):
            column = Column(name, "unused" if role == "drop" else role)  # type: ignore[arg-type]
        else:
            column, values = learn_column(name, cells, values, role, options, notes)
        notation = tuple(each for each in notations.get(at, ()) if each != "codes")
        found.append(Found(dataclasses.replace(column, notation=notation), cells, values))
    columns = tuple(each.column for each in found)
    hashed = 2**options.hash_bits * any(column.kind in ("words", "hashed") for column in columns)
    if not (width := sum(column.width for column in columns) + hashed):
        reasons = [note for note in notes if note.startswith("Left out")] or ["Check --separator and --label."]
        raise DataError(" ".join([f"no usable feature among the column(s) {listed(names)}.", *reasons[:3]]))
    if width > MAX_FEATURES:
        raise DataError(f"the categories make {width:,} features; the limit is {MAX_FEATURES:,}")
    facts = {"encoding": options.encoding, "merges_spellings": not options.exact_text, **(labels.facts or {})}
    schema = Schema("table", width, columns, table.header is not None, table.separator, decimal, hashed=hashed, **facts)
    return _dataset(table, rows, found, labels, options, schema)


def _identifiers(table: RawTable, rows: _Rows, roles: dict[int, str], label: int | None) -> list[int]:
    """The positions of the identifier columns. In a file sorted by label, they would leak the label."""
    free = [at for at in range(len(table.names)) if at != label and at not in roles]
    features, chosen = len(free) + sum(role in ("categorical", "numeric", "text") for role in roles.values()), []
    is_unnamed = table.header is None and features > 1  # A counter that is the only feature is taken for a time.
    for at in free:
        name, values = table.names[at], rows.values[at]
        if at == 0 and table.header and not table.header[0] and names_the_rows(rows.cells[0], values):
            table.notes.append(
                "Left out the unnamed first column, which numbers or names the rows; --numeric 0 keeps it."
            )
            chosen.append(at)
        elif is_numeric_identifier(name, values, at == 0 and is_unnamed):
            table.notes.append(f"Left out column {name!r}, an identifier of the rows; --numeric keeps it.")
            chosen.append(at)
        elif might_number_the_rows(values):
            table.notes.append(f"Column {name!r} counts the rows. If it is an identifier, name it in --drop.")
    return chosen


def _later_table(table: RawTable, options: ReadingOptions, schema: Schema) -> Dataset:
    positions = match(schema, table, options)
    label = positions.get(schema.label or "") if options.labelled else None
    label = label if options.label is None else choose(options.label, table.names, "label")
    present = [(column, positions[column.name]) for column in schema.columns if column.name in positions]
    known = {at: column.notation for column, at in present if column.kind in ("number", "weight", "offset")}
    if label is not None and not schema.text_labels:
        known[label] = next((column.notation for column in schema.columns if column.kind == "label"), ())
    rows, decimal = _data_rows(table, known, options, schema)
    if options.streams and decimal:  # The next chunk may not show the mark.
        schema = dataclasses.replace(schema, separator=table.separator, decimal=decimal)
    labels = _labels(table, rows, label, options, schema)
    rows, found = rows.take(labels.rows), []
    for column, at in present:
        cells, values = rows.cells[at], rows.values[at]
        if column.kind == "number":
            check_numbers(cells, values)
        elif column.kind == "date":
            # A stream's chunks are parts of one file, so they all use the first chunk's order of day and month.
            order = None if options.dates == "text" else options.dates or (column.order if options.streams else None)
            clock, offsets, shown = parse_dates(cells, order, column.order, ", or give --dates" * options.streams)
            is_daily = "hour" not in column.parts and " " not in spelt_time(column.origin, None, column.zone)
            values = instants_of(clock, offsets, column.zone, is_daily)
            if column.zone == "" and not np.isnan(offsets).all():
                table.notes.append(Doubt(f"The zones in column {column.name!r} are ignored, since training had none."))
            if not order and column.order and shown not in (None, column.order):
                change = f"has the order {shown}, where training had {column.order}"
                table.notes.append(Doubt(f"Column {column.name!r} {change}. If a date is mistyped, correct it."))
        elif column.kind == "weight" and options.labelled != "only" and not (values >= 0).all():
            table.notes.append(f"The weights in {cells.title} are incomplete, and are not used.")
            continue
        found.append(Found(column, cells, values))
    return _dataset(table, rows, found, labels, options, schema)


def _dataset(
    table: RawTable, rows: _Rows, found: list[Found], labels: Labels, options: ReadingOptions, schema: Schema
) -> Dataset:
    X = encode([each for each in found if each.column.kind in FEATURE_KINDS], schema, table.notes)
    kept = {table.names[at]: rows.cells[at].text for at in (choose(each, table.names, "keep") for each in options.keep)}
    weights, offsets = (_complete_numbers(found, kind) for kind in ("weight", "offset"))
    if table.weights is not None:
        kept_rows = slice(None) if labels.rows is None else labels.rows
        weights = table.weights[kept_rows] * (1 if weights is None else weights)
    return Dataset(X, labels.y, schema, tuple(table.notes), weights, offsets, kept, labels.left_out)


def _complete_numbers(found: list[Found], kind: str) -> np.ndarray | None:
    for column, cells, values in found:
        if column.kind == kind:
            if (faults := ~np.isfinite(values) | ((values < 0) & (kind == "weight"))).any():
                needed = "a number of 0 or more" if kind == "weight" else "a number"
                raise cells.fault(faults, f"is no {kind}; each row needs {needed}")
            return values
    return None
