"""LIBSVM files: one `label index:value ...` line a row."""

import io
import itertools
import math
import re
from typing import NoReturn

import numpy as np
from scipy import sparse
from sklearn.datasets import load_svmlight_file

from o2bjax.datasets._cells import TEXT, Cells, parse_numbers, read_labels
from o2bjax.datasets._schema import MAX_FEATURES, DataError, Dataset, Schema

# Narrow enough that a table with a column of clock times does not match.
_ROW = re.compile(r"[-+]?[\d.,]+\s+(qid|-?\d+):[^\s:]*(\s+\S*:\S*)*|([^\s,;|:]+\s+)?\d+:[-+.\w]+(\s+\d+:[-+.\w]+)*")


def _content(line: str) -> str:
    return line.partition("#")[0].strip()


def is_libsvm(lines: list[str], schema: Schema | None) -> bool:
    """Tells from the first rows; those that are a bare label say nothing either way."""
    rows = (row for row in map(_content, lines) if re.search(r"[\s:,;|]", row))
    sample = list(itertools.islice(rows, 20))
    if not sample:
        return schema is not None and schema.format == "libsvm"
    return 2 * sum(bool(_ROW.fullmatch(row)) for row in sample) >= len(sample)


def read_libsvm(lines: list[str], schema: Schema | None, labelled: bool) -> Dataset:
    # Labels are split off, since scikit-learn would lose their spelling and refuses a row without one.
    labels, line_numbers, features = [], [], io.BytesIO()
    for number, row in enumerate(map(_content, lines), 1):
        if row:
            first = row.split(maxsplit=1)[0]
            if "," in first:
                raise DataError(f"line {number}: {first!r} has a comma; a LIBSVM row has one plain label")
            label = "" if ":" in first else first
            labels.append(label)
            line_numbers.append(number)
            features.write(f"0 {row[len(label) :]}\n".encode())
    if not labels:
        raise DataError("the file has no data rows")
    features.seek(0)
    try:
        X, _ = load_svmlight_file(features, zero_based=True)
    except (ValueError, OverflowError) as error:
        _raise_first_fault(lines, str(error))
    if X.shape[1] > MAX_FEATURES + 1 or not np.isfinite(X.data).all():
        _raise_first_fault(lines, "an index or a value is out of range")

    notes: list[str] = []
    y, spellings = None, ()
    if labelled:
        cells = Cells("the label", np.array(labels, TEXT), np.array(line_numbers))
        y, spellings = read_labels(cells, parse_numbers(cells.text, "."), schema, notes)
    if schema is None:
        if X.nnz == 0:
            raise DataError("no row has an index:value pair")
        base = 0 if (X.indices == 0).any() else 1
        text_labels = y is not None and y.dtype == object
        schema = Schema("libsvm", X.shape[1] - base, index_base=base, text_labels=text_labels, spellings=spellings)
    first_index, end = schema.index_base, schema.index_base + schema.width
    if outside := np.count_nonzero((X.indices < first_index) | (X.indices >= end)):
        notes.append(f"Ignored {outside} value(s) outside the training indices, {first_index} to {end - 1}.")
    X.resize(X.shape[0], end)
    X = sparse.csr_matrix(X[:, first_index:])
    X.indices, X.indptr = X.indices.astype(np.int32), X.indptr.astype(np.int32)
    return Dataset(X, y, schema, tuple(notes))


def _raise_first_fault(lines: list[str], fallback: str) -> NoReturn:
    """Finds the place, which scikit-learn's messages lack."""
    for number, line in enumerate(lines, 1):
        previous = -1
        for position, pair in enumerate(_content(line).split()):
            if (position == 0 and ":" not in pair) or pair.startswith("qid:"):
                continue
            place = f"line {number}: {pair[:40]!r}"
            index_text, _, value_text = pair.partition(":")
            try:
                index, value = int(index_text), float(value_text)
            except ValueError:
                raise DataError(f"{place} is not an index:value pair of numbers") from None
            if not 0 <= index <= MAX_FEATURES:
                raise DataError(f"{place} has an index out of range; the limit is 0 to {MAX_FEATURES:,}")
            if index <= previous:
                raise DataError(f"{place} follows index {previous}; indices must increase along a line")
            if not math.isfinite(value):
                raise DataError(f"{place} has a value that is not finite")
            previous = index
    raise DataError(f"not a valid LIBSVM file: {fallback}")
