"""From a rectangle of text to features and labels."""

import collections
import dataclasses
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import sparse

from o2bjax.datasets._cells import MISSING, Cells, check_numbers, holds_numbers, parse_columns, read_labels
from o2bjax.datasets._grid import Grid, name_key
from o2bjax.datasets._schema import MAX_FEATURES, Column, DataError, Dataset, Schema
from o2bjax.datasets._totals import count_data_rows

_MAX_DENSE_CELLS = 2**23
_OR_CATEGORICAL = ", or name the column in --categorical"


def read_table(
    grid: Grid,
    label: str | int | None,
    schema: Schema | None,
    labelled: bool,
    decimal: str | None,
    categorical: Sequence[str | int],
) -> Dataset:
    notes = grid.notes
    names = [name or f"column_{i}" for i, name in enumerate(grid.names or [""] * grid.cells.shape[1])]
    label_at = None if label is None else _choose(label, names, "--label")
    if schema:
        positions = _match(schema, names, grid)
        if label_at is None and labelled and schema.label:
            label_at = positions.get(schema.label)
        numeric = {positions[column.name] for column in schema.columns if column.kind == "number"}
        if label_at is not None and not schema.text_labels:
            numeric.add(label_at)
    else:
        _refuse_duplicates(names, set(names))
        positions = {name: position for position, name in enumerate(names)}
        if label_at is None and labelled:
            label_at = len(names) - 1
        chosen = [categorical] if isinstance(categorical, str) else categorical
        numeric = set(positions.values()) - {_choose(name, names, "--categorical") for name in chosen}

    cells = [Cells(f"column {name!r}", grid.cells[:, i], grid.lines) for i, name in enumerate(names)]
    parsed, decimal = parse_columns([cells[i] for i in sorted(numeric)], decimal, grid.separator, schema)
    end = count_data_rows(grid, parsed, schema)
    cells = [Cells(title, text[:end], lines[:end]) for title, text, lines in cells]
    values = [np.full(end, np.nan)] * len(names)
    for position, column_values in zip(sorted(numeric), parsed, strict=True):
        values[position] = column_values[:end]

    y, spellings = None, ()
    if label_at is not None:
        notes.append(f"The label is column {names[label_at]!r}.")
        y, spellings = read_labels(cells[label_at], values[label_at], schema, notes, _OR_CATEGORICAL)
    if schema is None:
        columns = tuple(
            Column(name, "label") if i == label_at else _learn(name, cells[i], values[i], i not in numeric, notes)
            for i, name in enumerate(names)
        )
        if grid.names and not grid.names[0] and label_at != 0 and _counts_rows(values[0]):
            notes.append("Left out the unnamed first column, which numbers the rows.")
            columns = (dataclasses.replace(columns[0], kind="unused"), *columns[1:])
        schema = Schema(
            "table",
            _width(columns),
            columns,
            header=grid.names is not None,
            separator=grid.separator,
            decimal=decimal,
            text_labels=y is not None and y.dtype == object,
            spellings=spellings,
        )
    features = [
        (column, cells[positions[column.name]], values[positions[column.name]])
        for column in schema.columns
        if column.kind in ("number", "text")
    ]
    return Dataset(_encode(features, end, schema.width, notes), y, schema, tuple(notes))


def _listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:12]) + (", ..." if len(names) > 12 else "")


def _refuse_duplicates(names: list[str], needed: set[str]) -> None:
    if twice := [name for name, count in collections.Counter(names).items() if count > 1 and name in needed]:
        raise DataError(f"the header has duplicate column names: {_listed(twice)}; rename them")


def _choose(choice: str | int, names: list[str], option: str) -> int:
    if choice in names:
        return names.index(str(choice))
    alike = [i for i, name in enumerate(names) if isinstance(choice, str) and name_key(name) == name_key(choice)]
    if len(alike) == 1:
        return alike[0]
    if re.fullmatch(r"-?\d+", str(choice)) and -len(names) <= int(choice) < len(names):
        return int(choice) % len(names)
    raise DataError(f"{option} {choice!r} is neither a position from 0 to {len(names) - 1} nor one of {_listed(names)}")


def _match(schema: Schema, names: list[str], grid: Grid) -> dict[str, int]:
    """Returns the position in this file of each training column that it has."""
    wanted = [column.name for column in schema.columns]
    if grid.names is None or not schema.header:
        unlabelled = [name for name in wanted if name != schema.label]
        if len(names) not in (len(wanted), len(unlabelled)):
            raise DataError(
                f"line {grid.lines[0]} has {len(names)} column(s); without names in both files columns go "
                f"by position, and the training file had {len(unlabelled)} besides any label"
            )
        return {name: i for i, name in enumerate(wanted if len(names) == len(wanted) else unlabelled)}

    # Exact names come first, since "A" and "a" may be two columns.
    _refuse_duplicates(names, set(wanted))
    exact = {name: position for position, name in enumerate(names)}
    positions = {name: exact[name] for name in wanted if name in exact}
    spare = collections.defaultdict(list)
    for position, name in enumerate(names):
        if name not in positions:
            spare[name_key(name)].append(position)
    for name in wanted:
        if name not in positions and len(spare[name_key(name)]) == 1:
            positions[name] = spare[name_key(name)].pop()
    if absent := [c.name for c in schema.columns if c.kind in ("number", "text") and c.name not in positions]:
        raise DataError(f"missing the training column(s) {_listed(absent)}; the header has {_listed(names)}")
    if extra := [names[position] for group in spare.values() for position in group]:
        grid.notes.append(f"Ignored column(s) that training did not have: {_listed(extra)}.")
    return positions


def _counts_rows(values: np.ndarray) -> bool:
    return bool((values == np.floor(values)).all()) and len(pd.unique(values)) == len(values)


def _learn(name: str, cells: Cells, values: np.ndarray, categorical: bool, notes: list[str]) -> Column:
    if holds_numbers(cells, values):
        check_numbers(cells, values, _OR_CATEGORICAL)
        present = values[~np.isnan(values)]
        return Column(name, "number", fill=float(np.sum(present / len(present))))
    missing = cells.among(MISSING)
    categories = {" ".join(cell.split()) for cell in set(cells.text[~missing].tolist())}
    if not categories:
        notes.append(f"Left out column {name!r}, which is empty.")
        return Column(name, "unused")
    if not categorical and len(categories) > max(20, 0.9 * np.count_nonzero(~missing)):
        notes.append(f"Left out column {name!r}: its text differs in nearly every row, like an identifier.")
        return Column(name, "unused")
    notes.append(f"Column {name!r} is text with {len(categories)} categories.")
    return Column(name, "text", categories=tuple(sorted(categories | ({""} if missing.any() else set()))))


def _width(columns: tuple[Column, ...]) -> int:
    width = sum(len(column.categories) + (column.kind == "number") for column in columns)
    if width == 0:
        found = _listed([column.name for column in columns])
        raise DataError(f"no usable feature among the column(s) {found}; check --separator and --label")
    if width > MAX_FEATURES:
        raise DataError(f"the categories make {width:,} features; the limit is {MAX_FEATURES:,}")
    return width


def _category_codes(column: Column, cells: Cells, notes: list[str]) -> np.ndarray:
    """Returns each cell's position among the categories, or -1 if training never saw it."""
    lookup = {name_key(category): code for code, category in enumerate(column.categories)}
    lookup |= {category: code for code, category in enumerate(column.categories)}
    missing = cells.among(MISSING)
    rows, distinct = pd.factorize(np.where(missing, "", cells.text.astype(object)))
    codes = np.array([lookup.get(" ".join(cell.split()), lookup.get(name_key(cell), -1)) for cell in distinct])[rows]
    if missing.any():
        treatment = "form a category of their own" if "" in lookup else "count as no category"
        notes.append(f"Column {column.name!r}: {missing.sum()} missing cell(s) {treatment}.")
    if (unseen := (codes < 0) & ~missing).any():
        row = unseen.argmax()
        notes.append(
            f"Column {column.name!r}: {unseen.sum()} cell(s) unseen in training count as no category, "
            f"first {cells.text[row][:40]!r} at line {cells.lines[row]}."
        )
    return codes


def _encode(
    features: list[tuple[Column, Cells, np.ndarray]], count: int, width: int, notes: list[str]
) -> np.ndarray | sparse.csr_matrix:
    # Each cell gives one entry, so memory does not grow with the number of categories.
    data = np.empty((count, len(features)))
    indices = np.empty(data.shape, np.int32)
    offset = 0
    for position, (column, cells, values) in enumerate(features):
        if column.kind == "number":
            check_numbers(cells, values)
            if missing := np.isnan(values).sum():
                notes.append(f"Column {column.name!r}: {missing} missing cell(s) get the mean, {column.fill:g}.")
            data[:, position], indices[:, position] = np.nan_to_num(values, nan=column.fill), offset
        else:
            codes = _category_codes(column, cells, notes)
            data[:, position], indices[:, position] = codes >= 0, offset + np.maximum(codes, 0)
        offset += len(column.categories) or 1
    if width == len(features):
        return data
    X = sparse.csr_matrix((data.ravel(), indices.ravel(), np.arange(count + 1) * len(features)), (count, width))
    X.eliminate_zeros()
    return X if count * width > _MAX_DENSE_CELLS and width > 4 * len(features) else X.toarray()
