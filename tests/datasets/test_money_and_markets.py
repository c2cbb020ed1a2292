"""Amounts, zones and headers as spreadsheets and pandas save them, in files, frames and streams."""

import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from o2bjax.datasets import DataError, Doubt, ReadingOptions, Schema, _read, read, read_chunks


def frame(cells):
    return pd.DataFrame({"a": cells, "y": np.arange(len(cells)) % 2})


def indian(cents):
    digits = str(abs(cents) // 100)
    pairs = [digits[:-3][max(end - 2, 0) : end] for end in range(len(digits) - 3, 0, -2)]
    return "-" * (cents < 0) + "₹" + ",".join([*pairs[::-1], digits[-3:]]) + f".{abs(cents) % 100:02}"


SPELLINGS = {
    "accounting": lambda c: f" $({-c / 100:,.2f})" if c < 0 else f" ${c / 100:,.2f} " if c else " $-   ",
    "bare": lambda c: f"({-c / 100:.2f})" if c < 0 else f"{c / 100:.2f}" if c else "-",
    "German": lambda c: f"{abs(c) / 100:,.2f}".translate({44: 46, 46: 44}) + "-" * (c < 0) + " €",
    "code": lambda c: f"USD {c / 100:,.2f}",
    "thousands": lambda c: f"{c / 100_000:.5f}K",
    "words": lambda c: f"{'-' * (c < 0)}£{abs(c) / 1e8:.8f} million",
    "Indian": indian,
}


@given(st.lists(st.integers(-(10**11), 10**11), max_size=8), st.sampled_from(sorted(SPELLINGS)))
def test_any_amounts_come_back_from_their_spelling(cents, spelling):
    cents = [-123456, 0, 250, *cents]
    data = read(frame(list(map(SPELLINGS[spelling], cents))))
    np.testing.assert_allclose(data.X[:, 0], np.array(cents) / 100, rtol=1e-14)


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["(5%)", "(2.5)%", "10%"], [-0.05, -0.025, 0.1]),
        (["980.2K", "2.3M", "1B", "750"], [980_200, 2.3e6, 1e9, 750]),
        (["45k", "50k", "1m"], [45e3, 50e3, 1e6]),
        (["$5M", "($12M)", "$7M"], [5e6, -12e6, 7e6]),
        (["5M", "6M", "5M"], None),
        (["3M", "6M", "2T"], None),
        (["6.5M", "7M", "8W"], None),
        (["1.5m", "1.8m", "2m"], None),
        (["5K", "10K", "Marathon"], None),
        (["2.0T", "1.8T", "2.0T"], None),
    ],
)
def test_the_whole_column_decides(cells, numbers):
    data = read(frame(cells))
    assert any(note.startswith("In column 'a'") for note in data.notes)
    if numbers is None:
        assert data.schema.columns[0].categories == tuple(sorted(set(cells)))
    else:
        assert data.X[:, 0].tolist() == numbers
        assert read(frame(cells), categorical="a").schema.width == len(cells)


def test_a_later_row_is_read_in_the_notation_of_training():
    scaled, plain = read(frame(["5M", "6M"]), numeric="a"), read(frame(["1.5", "-", "2.5"]))
    assert read(frame(["7M"]), schema=scaled.schema).X.tolist() == [[7e6]]
    assert read(frame(["-"]), schema=read(frame(["(1.5)", "2"])).schema).X.tolist() == [[0]]
    assert read(frame(["-", "(3)", "1.5K"]), schema=plain.schema).X.tolist() == [[2], [-3], [1500]]
    for cells, schema in (["1.5m"], plain.schema), (["1.5K", "2.5M", "oops"], None), (["1", "2", "3B"], None):
        with pytest.raises(DataError, match="is not a number"):
            read(frame(cells), schema=schema)


def test_names_that_look_like_amounts_stay_names(load):
    assert load("day,1M,3M\n2024-01-02,5.1,5.2\n2024-01-03,5.3,5.1\n").schema.label == "3M"
    for classes in ["4K", "8K"], ["(1)", "(2)"], ["CAD1", "CAD2"]:
        assert read(frame(classes), label="a").y.tolist() == classes


def test_a_stream_reads_amounts_as_the_whole_file_does(tmp_path, monkeypatch):
    monkeypatch.setattr(_read, "_CHUNK", 5000)
    cents = np.append(-5, np.random.default_rng(0).integers(0, 3, 9000)) * 150
    frame(list(map(SPELLINGS["bare"], cents))).to_csv(tmp_path / "a.csv", index=False)
    chunks = list(read_chunks(tmp_path / "a.csv", ReadingOptions()))
    assert len(chunks) > 3 and np.vstack([chunk.X for chunk in chunks])[:, 0].tolist() == (cents / 100).tolist()


@pytest.mark.parametrize("zone", ["Europe/Berlin", "America/New_York", "Asia/Kolkata"])
def test_times_are_instants_with_the_hours_of_the_training_zone(load, zone):
    times = pd.date_range("2025-03-01", periods=1000, freq="h", tz=zone)
    data = load(frame(times).to_csv(index=False))
    np.testing.assert_allclose(data.X[:, 0], np.arange(1000) / 24)
    assert data.X[:, 1:25].argmax(axis=1).tolist() == times.hour.tolist()
    assert read(frame(times)).X.tolist() == data.X.tolist()
    for same in times.tz_convert("Asia/Tokyo"), times.tz_convert("UTC").strftime("%FT%TZ"), times.tz_localize(None):
        assert read(frame(same), schema=data.schema).X.tolist() == data.X.tolist()


def test_zones_are_ignored_by_an_older_schema_and_doubted_by_one_without():
    later, schema = (
        frame(["2025-06-01 12:00+00:00", "2025-06-01 14:00+02:00"]),
        read(frame(["2025-06-01 12:00"])).schema,
    )
    assert isinstance(read(later, schema=schema).notes[-1], Doubt)
    stored = read(later).schema.to_dict() | {"version": 2}
    del stored["columns"][0]["zone"]
    assert read(later, schema=Schema.from_dict(stored)).X[:, 0].tolist() == [0, 120]


@pytest.mark.parametrize("tickers", [["ACME"], ["ACME", "BOLT"]])
@pytest.mark.parametrize("names", [["Price", "Ticker"], None])
@pytest.mark.parametrize("kind", ["csv", "xlsx"])
def test_a_header_of_several_rows(load, tickers, names, kind):
    columns = pd.MultiIndex.from_product([["Open", "Close", "Volume"], tickers], names=names)
    values = np.random.default_rng(0).uniform(size=(8, len(columns))).round(3)
    prices = pd.DataFrame(values, pd.date_range("2024-03-04", periods=8, name="Date"), columns)
    getattr(prices, "to_csv" if kind == "csv" else "to_excel")(file := io.BytesIO())
    data, clean = load(file.getvalue(), f"a.{kind}"), read(prices.reset_index())
    assert data.schema.feature_names[:2] == ["Date", "Open" if len(tickers) == 1 else "Open ACME"]
    assert data.X.tolist() == np.column_stack([np.arange(8), values[:, :-1]]).tolist()
    assert load(file.getvalue(), f"a.{kind}", schema=clean.schema).X.tolist() == data.X.tolist()
    assert read(prices, schema=data.schema).X.tolist() == data.X.tolist()
    assert read(prices, label="Open ACME").y.tolist() == values[:, 0].tolist()


def test_a_first_row_with_words_among_numbers_is_no_header(load):
    with pytest.raises(DataError, match=r"line 2.*'absent' is not a number"):
        load("name,a,b\nAl,absent,absent\nBo,1,2\nCy,3,4\nDi,5,6\nEd,7,8\n")


@pytest.mark.parametrize("name", ["id", "Row No.", ""])
def test_an_identifier_alone_is_no_feature(load, name):
    text = f"{name},rate\n" + "".join(f"{row},0.{row % 7}\n" for row in range(1, 26))
    with pytest.raises(DataError, match=r"no usable feature.*Left out"):
        load(text)
    assert load(text, numeric=0).X.shape == (25, 1)


def test_arff_weights_and_quotes(load):
    head = "@relation r\n@attribute 'my size' real\n@attribute c {a,'b, c'}\n@attribute y {u,v}\n@data\n"
    data = load(head + "1.5,a,u,{5}\n% a comment\n2,'b, c',v\n3,a,?,{2}\n", "a.arff")
    assert data.schema.feature_names == ["my size", "c=a", "c=b, c"] and data.weights.tolist() == [5, 1]


def test_categories_in_a_later_first_row_are_no_header(load):
    schema = load("a,b,y\n1,2+,0\n3+,1,1\n2,1,1\n", categorical=["a", "b"], header=True).schema
    assert len(load("a,b\n3+,2+\n1,1\n2,1\n", schema=schema).X) == 3


def test_a_level_may_be_numbers_and_the_index_may_have_no_name(load):
    table = pd.DataFrame(
        np.arange(24).reshape(6, 4) ** 2 / 2, columns=pd.MultiIndex.from_product([["v", "w"], [2020, 2021]])
    )
    assert load(table.rename_axis("k").to_csv()).y.tolist() == table["w", 2021].tolist()
    named = table.rename(columns={2020: "a", 2021: "b"}).rename_axis(columns=["Price", "Ticker"])
    assert load(named.to_csv()).schema.feature_names == ["v a", "v b", "w a"]


def test_daily_bars_keep_their_day_when_the_clocks_change(load):
    winter, spring = (
        pd.bdate_range(start, periods=80, tz="America/New_York") for start in ("2023-11-06", "2024-04-01")
    )
    schema = load(frame(winter).to_csv(index=False)).schema
    assert read(frame(spring), schema=schema).X[:, 1:8].argmax(axis=1).tolist() == spring.day_of_week.tolist()
    assert len(read(frame(["2020-01-01 09:30+01:00", "2020-07-01 09:30+02:00", "9999-12-31 23:59:59+01:00"])).X) == 3


@pytest.mark.parametrize("rows", range(2495, 2530, 5))
def test_a_stream_drops_the_totals_wherever_its_chunks_end(tmp_path, monkeypatch, rows):
    monkeypatch.setattr(_read, "_CHUNK", 40_000)
    (path := tmp_path / "a.csv").write_text("n,a,y\n" + "x,100,1\n" * rows + f"Total,{100 * rows},{rows}\n")
    assert sum(len(chunk.y) for chunk in read_chunks(path, ReadingOptions())) == rows
