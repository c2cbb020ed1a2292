"""One table with dates, text and numbers gives the same features however it was saved, and in whatever chunks."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from o2bjax.datasets import DataError, ReadingOptions, _read, read, read_chunks

rng = np.random.default_rng(0)
ROWS = 3000
FRAME = pd.DataFrame(
    {
        "day": pd.date_range("2020-01-20", periods=ROWS),
        "town": rng.choice(["Ely", "St Ives", "Łódź", "Rye, Sussex", None], ROWS),
        "code": rng.choice(["a1", "B2", "NA"], ROWS),
        "note": [" ".join(rng.choice([f"word{k}" for k in range(30)], 4)) for _ in range(ROWS)],
        "size": np.where(rng.random(ROWS) < 0.1, np.nan, rng.normal(50, 9, ROWS).round(2)),
        "is_new": rng.random(ROWS) < 0.5,
        "sold": rng.choice(["yes", "no"], ROWS),
    }
)


def titled_workbook(frame, path):
    with pd.ExcelWriter(path) as book:
        pd.DataFrame([["Sales of 2020"]]).to_excel(book, header=False, index=False)
        frame.to_excel(book, index=False, startrow=2, startcol=1)


WRITERS = {
    "plain.csv": lambda frame, path: frame.to_csv(path, index=False),
    "index.csv.gz": lambda frame, path: frame.to_csv(path),
    "german.csv": lambda frame, path: frame.to_csv(path, index=False, sep=";", decimal=",", date_format="%d.%m.%Y"),
    "american.txt": lambda frame, path: frame.to_csv(path, index=False, sep="\t", date_format="%m/%d/%y"),
    "table.parquet": lambda frame, path: frame.set_index("day").to_parquet(path),
    "book.xlsx": titled_workbook,
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_gives_what_its_frame_gives(name, tmp_path):
    WRITERS[name](frame := FRAME[:80], tmp_path / name)
    clean = read(frame)
    for data in read(tmp_path / name), read(tmp_path / name, schema=clean.schema):
        assert abs(data.X - clean.X).max() < 1e-12 and data.y.tolist() == frame["sold"].tolist()
        assert data.schema.names_at(range(30)) == clean.schema.names_at(range(30))


def test_arff(load):
    content = (
        "@relation r\n@attribute x numeric\n@attribute grade {1,2}\n@attribute y {u,v}\n@data\n1,1,u\n?,2,v\n3,?,u\n"
    )
    data = load(content, "a.arff")
    assert data.schema.feature_names == ["x", "grade=(missing)", "grade=1", "grade=2"]
    assert data.X.tolist() == [[1, 0, 1, 0], [2, 0, 0, 1], [3, 1, 0, 0]] and data.y.tolist() == ["u", "v", "u"]


@pytest.mark.parametrize(("name", "kind"), [("a.arff", "ARFF"), ("a.parquet", "Parquet"), ("a.xlsx", "Excel")])
def test_a_damaged_file_names_its_format(load, name, kind):
    with pytest.raises(DataError, match=f"{name}: it cannot be read as {kind}"):
        load("x,y\n1,2\n", name)


def test_types_that_frames_have(tmp_path):
    frame = pd.DataFrame(
        {
            "count": pd.array([1, None, 3], "Int64"),
            "zip": pd.Categorical([10, 20, 10]),
            "wait": pd.to_timedelta([60, 120, 180], "D"),
            "mixed": [1, "2.5", None],
            "y": [0.0, 1.0, 0.0],
        }
    )
    assert read(frame).X.tolist() == [[1, 1, 0, 60, 1], [2, 0, 1, 120, 2.5], [3, 1, 0, 180, 1.75]]
    (tmp_path / "a.csv").write_text(frame.astype({"zip": float}).to_csv(index=False))
    assert read(tmp_path / "a.csv", schema=read(frame).schema).X.tolist() == read(frame).X.tolist()
    with pytest.raises(DataError, match="column 'mixed' holds neither"):
        read(frame.assign(mixed=[[1], [2], [3]]))


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(_read, "_CHUNK", 20_000)
    monkeypatch.setattr(_read, "_CHUNK_CELLS", 700)


@pytest.mark.parametrize("name", [name for name in WRITERS if name != "book.xlsx"])
def test_chunks_add_up_to_the_whole_file(name, tmp_path, small_chunks):
    frame = FRAME.copy()
    frame.loc[2500, "town"], frame.loc[2700, "town"], frame.loc[2900, "sold"] = "two\nlines", "long " * 20, None
    WRITERS[name](frame, tmp_path / name)
    chunks = list(read_chunks(tmp_path / name, ReadingOptions()))
    whole = read(frame, schema=chunks[0].schema, labelled="only")
    assert len(chunks) > 4 and abs(sparse.vstack([chunk.X for chunk in chunks]) - whole.X).max() < 1e-9
    assert np.concatenate([chunk.y for chunk in chunks]).tolist() == whole.y.tolist()


@pytest.mark.parametrize(
    ("row", "cause"), [("1,u", "has 2 cell"), ("1,u,0,5", "has 4 cell"), ("x,u,0", "is not a number")]
)
def test_a_late_fault_has_its_line(tmp_path, small_chunks, row, cause):
    (path := tmp_path / "rows.csv").write_text(
        "x,c,y\n" + "1.5,u,0\n2,v,1\n" * 10_000 + row + "\n" + "2,v,1\n" * 20_000
    )
    with pytest.raises(DataError, match=f"line 20002.* {cause}"):
        list(read_chunks(path, ReadingOptions()))


@pytest.mark.parametrize("dtype", ["int64", "uint64", "Int64"])
def test_labels_too_long_for_a_float_stay_apart_as_in_a_file(load, dtype):
    frame = pd.DataFrame({"x": [1, 2, 3], "y": pd.array([2**53, 2**53 + 1, 2**53], dtype)})
    assert read(frame).y.tolist() == load(frame.to_csv(index=False)).y.tolist() == list(map(str, frame.y))


def test_whole_numbers_label_a_frames_columns():
    frame = pd.DataFrame([[1.5, 2.5, 0], [3.5, 4.5, 1]])
    schema = read(frame).schema
    assert read(frame[[2, 1, 0]], schema=schema).X.tolist() == [[1.5, 2.5], [3.5, 4.5]]
    with pytest.raises(DataError, match="missing the training column"):
        read(frame[[1, 2]], schema=schema)
    data = read(frame.set_axis([1, 2, 3], axis=1), label=1, drop=2)
    assert (data.y.tolist(), data.schema.feature_names) == ([1.5, 3.5], ["3"])


def test_a_named_index_is_reported_and_serves_a_model_that_needs_it():
    indexed, clean = FRAME[:50].set_index("day"), read(FRAME[:50])
    assert "reset_index()" in read(indexed).notes[0]
    assert (read(indexed, schema=clean.schema).X != clean.X).nnz == 0
