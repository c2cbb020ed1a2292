import bz2
import gzip
import io
import lzma

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.datasets import dump_svmlight_file

from o2bjax.datasets import MAX_FEATURES, DataError, _read, read

CLEAN = b"+1 1:0.5 3:2\n-1\n-1 2:-4\n"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a", CLEAN),
        ("a.gz", gzip.compress(CLEAN, mtime=0)),
        ("a.bz2", bz2.compress(CLEAN)),
        ("a.XZ", lzma.compress(CLEAN)),
        ("a", b"\xef\xbb\xbf" + CLEAN.replace(b"\n", b" \r\n\r\n")),
        ("a", b"# a comment, 1:2\n" + CLEAN.replace(b"\n", b" # 9:9\n")),
        ("a", b"+1\tqid:1\t1:0.5\t3:2\n-1 qid:1\n-1 qid:2 2:-4"),
    ],
)
def test_ways_to_save_one_file(load, name, content):
    data = load(content, name)
    assert data.X.toarray().tolist() == [[0.5, 0, 2], [0, 0, 0], [0, -4, 0]]
    assert data.X.indices.dtype == data.X.indptr.dtype == np.int32
    assert data.y.tolist() == [1, -1, -1]
    assert data.schema.spell(data.y) == ["+1", "-1", "-1"]
    assert data.schema.feature_names == ["1", "2", "3"]


@pytest.mark.parametrize("zero_based", [False, True])
def test_reads_what_scikit_learn_writes(load, zero_based):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(30, 6)) * (rng.random((30, 6)) < 0.3), rng.normal(size=30)
    file = io.BytesIO()
    dump_svmlight_file(X, y, file, zero_based=zero_based)
    data = load(file.getvalue())
    assert_allclose(data.X.toarray(), X)
    assert_allclose(data.y, y)


def test_columns_do_not_shift(load):
    schema = load("1 0:1 4:1\n0 2:1\n").schema
    assert_array_equal(load("1 1:7 2:8\n", schema=schema).X.toarray(), [[0, 7, 8, 0, 0]])


def test_unseen_indices_are_reported_and_labels_may_be_absent(load):
    data = load("0:5 1:7 9:8\n2:1\n", schema=load(CLEAN).schema)
    assert_array_equal(data.X.toarray(), [[7, 0, 0], [0, 1, 0]])
    assert data.y is None
    assert "Ignored 2 value(s)" in " ".join(data.notes)


@pytest.mark.parametrize("index", [2**40, 2 * 10**9, 10**30, MAX_FEATURES + 1, -1])
def test_index_out_of_range(load, index):
    with pytest.raises(DataError, match=rf"data\.txt: line 2: '{index}:1'.*67,108,864"):
        load(f"1 1:1\n0 {index}:1\n")


@pytest.mark.parametrize(
    "row", ["1 2:x", "1 2:", "1 2", "1 2:nan", "1 2:inf", "1 2:1 1:1 2:1", "1 2:1:1", "1 2:0,5", "1,2 1:1", "x 1:1"]
)
def test_damaged_row_is_located(load, row):
    with pytest.raises(DataError, match="line 5"):
        load(CLEAN + f"\n{row}\n".encode())


def test_formats_must_agree(load):
    with pytest.raises(DataError, match="training file was LIBSVM"):
        load("a,y\n1,2\n", schema=load(CLEAN).schema)
    with pytest.raises(DataError, match="training file was a table"):
        load(CLEAN, schema=load("a,y\n1,2\n").schema)


def test_unreadable_files(load, tmp_path):
    with pytest.raises(DataError, match="is a directory"):
        read(tmp_path)
    with pytest.raises(DataError, match="absent: cannot be read"):
        read(tmp_path / "absent")
    with pytest.raises(DataError, match="cannot be read"):
        load(gzip.compress(CLEAN)[:-9], "cut.gz")


def test_indices_may_be_unsorted_and_large(load):
    data = load("1 7:1 2:3\n0 20000000:2\n4:1\n")
    assert data.X.shape == (2, 20_000_000) and data.X.indices.tolist() == [1, 6, 19_999_999]
    assert data.X.data.tolist() == [3, 1, 2] and "1 row(s) without a label, first line 3" in data.notes[0]


def test_blocks_join_and_keep_their_line_numbers(load, monkeypatch):
    X = sparse.random_array((9000, 40), density=0.3, rng=0, format="csr")
    dump_svmlight_file(X, np.arange(9000) % 3, file := io.BytesIO())
    monkeypatch.setattr(_read, "_BLOCK", 100_000)
    assert_allclose(load(file.getvalue()).X.toarray(), X.toarray(), rtol=1e-14)
    with pytest.raises(DataError, match="line 9001: '3:x'"):
        load(file.getvalue() + b"1 3:x\n")
