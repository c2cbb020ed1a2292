"""From a table's columns to the matrix of features that a schema describes."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse

from o2bjax.datasets._calendar import PARTS, UNITS, levels_of, offsets_in
from o2bjax.datasets._cells import MISSING, Cells, name_key, spelling_key
from o2bjax.datasets._hashing import as_numbers, bags_of_words, category_hashes, category_places
from o2bjax.datasets._schema import Column, Doubt, Schema
from o2bjax.datasets.tables._columns import category_token

_MISSING_HASHES = category_hashes(as_numbers(sorted(MISSING)))
_MAX_DENSE_CELLS = 2**23  # A larger matrix stays sparse if it is mostly zeros.
_MOSTLY_ZEROS = 4  # "Mostly zeros" means that fewer than one in this many entries of a row is stored.


class Found(NamedTuple):
    """A column of the schema, its cells in this table, and their numbers or seconds."""

    column: Column
    cells: Cells
    values: np.ndarray


def _category_codes(column: Column, cells: Cells, schema: Schema, notes: list[str]) -> np.ndarray:
    """Returns each cell's position among the categories, or -1 if training never saw it."""
    key = spelling_key if schema.merges_spellings else name_key
    lookup = {key(category): code for code, category in enumerate(column.categories)}
    lookup |= {category: code for code, category in enumerate(column.categories)}
    texts = ("" if cell.lower() in MISSING else " ".join(cell.split()) for cell in cells.distinct)
    codes = np.array([lookup[text] if text in lookup else lookup.get(key(text), -1) for text in texts])[cells.codes]
    if (missing := cells.among(MISSING)).any():
        treatment = "form a category of their own" if "" in lookup else "count as no category"
        notes.append(f"Column {column.name!r}: {missing.sum()} missing cell(s) {treatment}.")
    if (unseen := (codes < 0) & ~missing).any():
        row = int(unseen.argmax())
        count = f"Column {column.name!r}: {unseen.sum()} cell(s) unseen in training count as no category"
        notes.append(Doubt(f"{count}, first {cells.cell(row)[:40]!r} at {cells.place(row)}."))
    return codes


def _entries(
    found: list[Found], schema: Schema, notes: list[str]
) -> Iterator[tuple[np.ndarray | int, np.ndarray | int]]:
    """Yields the values and feature indices, over all rows, of each column that is not free text and each date part."""
    first = 0
    for column, cells, values in found:
        if column.is_measured:
            if missing := np.isnan(values).sum():
                mean = f", {column.fill:g}" * (column.kind == "number")
                notes.append(f"Column {column.name!r}: {missing} missing cell(s) get the mean{mean}.")
            measured = (values - column.origin) / (UNITS[column.unit] if column.unit else 1)
            yield np.where(np.isnan(values), column.fill, measured), first
            first += 1
        local = values + offsets_in(column.zone, values) if column.parts else values
        coded = [(levels_of(local, part), len(PARTS[part].levels)) for part in column.parts]
        if column.kind == "text":
            coded.append((_category_codes(column, cells, schema, notes), len(column.categories)))
        for codes, width in coded:
            yield codes >= 0, first + np.maximum(codes, 0)
            first += width
    hashed = [_hashed_places(column, cells, schema) for column, cells, _ in found if column.kind == "hashed"]
    if hashed:  # NumPy sorts each row's places far faster than SciPy would.
        yield from ((1, places) for places in np.sort(np.stack(hashed, axis=1), axis=1).T)


def _plain_hashes(cells: np.ndarray, merges_spellings: bool) -> np.ndarray | None:
    """The hashes of cells that came as bytes, if lower case is all that `category_token` would do to them."""
    numbers = as_numbers(cells)
    if not (text := numbers.tobytes()).isascii() or any(mark in text for mark in b" \t\v\f."):
        return None
    lowered = category_hashes(np.frombuffer(text.lower(), numbers.dtype).reshape(numbers.shape))
    hashes = lowered if merges_spellings else category_hashes(numbers)
    return np.where(np.isin(lowered, _MISSING_HASHES), 0, hashes)


def _hashed_places(column: Column, cells: Cells, schema: Schema) -> np.ndarray:
    hashes = _plain_hashes(cells.values, schema.merges_spellings) if cells.values.dtype.kind == "S" else None
    if hashes is None:
        tokens = [category_token(cell, schema.merges_spellings) for cell in cells.distinct]
        hashes = category_hashes(as_numbers(tokens))[cells.codes]
    return schema.width - schema.hashed + category_places(hashes, column.name, schema.hashed)


def encode(found: list[Found], schema: Schema, notes: list[str]) -> np.ndarray | sparse.csr_matrix:
    """Builds the feature matrix. It is built sparse, so that memory does not grow with the number of categories."""
    count, length = len(found[0].values), sum((each.column.kind != "words") + len(each.column.parts) for each in found)
    data, indices = np.empty((length, count)), np.empty((length, count), np.int32)
    for place, entry in enumerate(_entries(found, schema, notes)):
        data[place], indices[place] = entry
    if schema.width == length and not schema.hashed:
        return np.ascontiguousarray(data.T)
    X = sparse.csr_matrix((data.T.ravel(), indices.T.ravel(), np.arange(count + 1) * length), (count, schema.width))
    X.eliminate_zeros()
    if not schema.hashed:
        is_mostly_zeros = schema.width > _MOSTLY_ZEROS * length
        return X if count * schema.width > _MAX_DENSE_CELLS and is_mostly_zeros else X.toarray()
    for column, cells, _ in found:
        if column.kind == "words":
            texts = ["" if cell.lower() in MISSING else cell for cell in cells.distinct]
            bags = bags_of_words(texts, column.name, schema.hashed)[cells.codes]
            X += sparse.csr_matrix((bags.data, bags.indices + schema.width - schema.hashed, bags.indptr), X.shape)
    X.sum_duplicates()
    return X
