"""LIBSVM files: one `label index:value ...` line a row."""

import csv
import io
import itertools
import math
import re
from collections.abc import Iterable
from typing import NoReturn

import numpy as np
import pandas as pd
from scipy import sparse

from o2bjax.datasets._cells import TEXT, Cells
from o2bjax.datasets._labels import Labels, read_labels
from o2bjax.datasets._numbers import parse_numbers
from o2bjax.datasets._options import ReadingOptions
from o2bjax.datasets._schema import MAX_FEATURES, DataError, Dataset, Doubt, Schema

# This is narrow enough that a table with a column of clock times does not match.
_ROW = re.compile(r"[-+]?[\d.,]+\s+(qid|-?\d+):[^\s:]*(\s+\S*:\S*)*|([^\s,;|:]+\s+)?\d+:[-+.\w]+(\s+\d+:[-+.\w]+)*")
_IGNORED = re.compile(r"#.*|\bqid:\S*")
_LINE_START = re.compile(rb"\n[ \t]*([^\s:]++(?!:)|)")
_ONE_A_LINE = bytes.maketrans(b" \t", b"\n\n")
_LONGEST_LABEL = 256  # Labels go in a fixed-width array, so one huge label would widen them all.
_SAMPLE_ROWS = 20  # Only half of these must look like LIBSVM, so that a damaged row gets a LIBSVM error.
_PAIR = {0: np.int64, 1: np.float64}


def _content(line: str) -> str:
    return line.partition("#")[0].strip()


def is_libsvm(lines: list[str], schema: Schema | None) -> bool:
    """Tells from the first rows; those that are a bare label say nothing either way."""
    rows = (row for row in map(_content, lines) if re.search(r"[\s:,;|]", row))
    sample = list(itertools.islice(rows, _SAMPLE_ROWS))
    if not sample:
        return schema is not None and schema.format == "libsvm"
    return 2 * sum(bool(_ROW.fullmatch(row)) for row in sample) >= len(sample)


def _parse_block(text: str, first_line: int) -> tuple[np.ndarray, np.ndarray, sparse.csr_array]:
    """Returns labels, line numbers and entries. pandas, given one pair a line, is 4 times as fast as scikit-learn."""
    plain = _IGNORED.sub("", text) if "#" in text or "qid:" in text else text
    parts = _LINE_START.split(b"\n" + plain.encode().removesuffix(b"\n"))
    if max(map(len, parts[1::2])) > _LONGEST_LABEL:
        _raise_first_fault(text, first_line, f"a label has more than {_LONGEST_LABEL} bytes")
    labels = np.array(parts[1::2], bytes)
    try:
        # A sentinel pair with index -1 marks the start of each row.
        pairs = io.BytesIO(b"\n-1:0 ".join(parts[::2]).translate(_ONE_A_LINE))
        table = pd.read_csv(pairs, sep=":", header=None, dtype=_PAIR, na_filter=False, quoting=csv.QUOTE_NONE)
        indices, values = table[0].to_numpy(), table[1].to_numpy()
        starts = np.flatnonzero(~(is_entry := indices >= 0))
        if len(starts) != len(labels) or indices.max() > MAX_FEATURES or not np.isfinite(values).all():
            raise ValueError("an index or a value is out of range")
        ends = np.append(starts, len(indices)) - np.arange(len(starts) + 1)
        rows = np.flatnonzero((np.diff(ends) > 0) | (labels != b""))
        arrays = values[is_entry], indices[is_entry].astype(np.int32), np.append(ends[rows], ends[-1]).astype(np.int32)
        X = sparse.csr_array(arrays, (len(rows), MAX_FEATURES + 1))
        X.sort_indices()
        if not X.has_canonical_format or (np.strings.find(labels, b",") >= 0).any():
            raise ValueError("a row is malformed")
    except (ValueError, OverflowError) as error:
        _raise_first_fault(text, first_line, str(error))
    return labels[rows], (first_line + rows).astype(np.min_scalar_type(first_line + len(labels))), X


def _joined(blocks: Iterable[tuple[str, int]]) -> tuple[np.ndarray, np.ndarray, sparse.csr_array]:
    # A bytearray grows in place, so the entries are never held twice.
    values, indices, by_row = bytearray(), bytearray(), []
    for labels, lines, X in itertools.starmap(_parse_block, blocks):
        values += X.data.data
        indices += X.indices.data
        by_row.append((labels, lines, np.diff(X.indptr)))
    if len(indices) // 4 > np.iinfo(np.int32).max:
        raise DataError("it has more than 2³¹ entries; use --stream")
    labels, lines, lengths = map(np.concatenate, zip(*by_row, strict=True))
    arrays = np.frombuffer(values), np.frombuffer(indices, np.int32), np.insert(lengths, 0, 0).cumsum(dtype=np.int32)
    return labels, lines, sparse.csr_array(arrays, (len(lines), MAX_FEATURES + 1))


def read_libsvm(blocks: Iterable[tuple[str, int]], options: ReadingOptions, schema: Schema | None) -> Dataset:
    """Reads some blocks of text, each with the number of its first line."""
    texts, lines, X = _joined(blocks)
    if not len(lines) and not (schema and options.streams):
        raise DataError("the file has no data rows")
    notes, labels = list[str](), Labels()
    if options.labelled:
        cells = Cells("the label", texts, lines)
        values = parse_numbers(np.array(cells.distinct, TEXT), ".")[cells.codes]
        labels = read_labels(cells, values, schema, options, notes)
    if schema is None:
        if X.nnz == 0:
            raise DataError("no row has an index:value pair")
        base = 0 if options.streams else min(int(X.indices.min()), 1)
        hashed = 2**options.hash_bits * options.streams
        width = hashed or int(X.indices.max()) + 1 - base
        facts = {"encoding": options.encoding, "merges_spellings": not options.exact_text, **(labels.facts or {})}
        schema = Schema("libsvm", width, index_base=base, hashed=hashed, **facts)
    X = _on_training_indices(X if labels.rows is None else X[labels.rows], schema, options.streams, notes)
    return Dataset(X, labels.y, schema, tuple(notes), unlabelled=labels.left_out)


def _on_training_indices(X: sparse.csr_array, schema: Schema, streams: bool, notes: list[str]) -> sparse.csr_matrix:
    """`X` with the schema's columns. Its arrays are changed in place, so that they are never held twice."""
    X.indices -= schema.index_base
    is_inside = X.indices.min(initial=0) >= 0 and X.indices.max(initial=0) < schema.width
    if not is_inside and schema.hashed:
        wrapping = f"Indices from {schema.hashed:,} on wrap around and share features; --hash-bits gives more room."
        notes.extend([Doubt(wrapping)] * streams)
        X.indices %= schema.hashed
    elif not is_inside:
        outside, last = (X.indices < 0) | (X.indices >= schema.width), schema.index_base + schema.width - 1
        notes.append(
            Doubt(f"Ignored {outside.sum()} value(s) outside the training indices, {schema.index_base} to {last}.")
        )
        X.indices[outside], X.data[outside] = 0, 0
    X = sparse.csr_matrix((X.data, X.indices, X.indptr), (X.shape[0], schema.width))
    if not is_inside:
        X.sum_duplicates()
        X.eliminate_zeros()
    return X


def _raise_first_fault(text: str, first_line: int, fallback: str) -> NoReturn:
    """Raises an error that names the first faulty line, which pandas's own messages do not."""
    for number, line in enumerate(text.split("\n"), first_line):
        seen = set()
        for position, pair in enumerate(_content(line).split()):
            if position == 0 and "," in pair:
                raise DataError(f"line {number}: {pair!r} has a comma; a LIBSVM row has one plain label")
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
            if index in seen:
                raise DataError(f"{place} repeats an index of its line")
            if not math.isfinite(value):
                raise DataError(f"{place} has a value that is not finite")
            seen.add(index)
    raise DataError(f"not a valid LIBSVM file: {fallback}")
