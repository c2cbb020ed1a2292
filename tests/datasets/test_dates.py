import datetime

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from o2bjax.datasets import DataError, read

FORMATS = ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%Y/%m/%d", "%d-%b-%y", "%b %d, %Y", "%A, %d %B %Y"]
FORMATS += ["%Y%m%d", "%d%b%Y", "%b-%d-%Y", "%Y-%b-%d"]
CLOCKS = " %H:%M", " %H:%M:%S", " %I:%M %p"


def frame(cells):
    return pd.DataFrame({"at": cells, "y": np.arange(len(cells)) % 2})


@given(
    st.lists(st.datetimes(datetime.datetime(1970, 1, 3), datetime.datetime(2068, 1, 1)), min_size=1, max_size=5),
    st.sampled_from(FORMATS),
    st.sampled_from(CLOCKS),
)
def test_any_format_gives_pythons_own_differences(times, date, clock):
    times = [datetime.datetime(1969, 12, 25), *(each.replace(second=0, microsecond=0) for each in times)]
    days = [(each - times[0]) / datetime.timedelta(days=1) for each in times]
    np.testing.assert_allclose(read(frame([each.strftime(date + clock) for each in times])).X[:, 0], days)
    np.testing.assert_allclose(read(frame([each.strftime(date) for each in times])).X[:, 0], np.floor(days))
    np.testing.assert_allclose(read(frame(pd.to_datetime(times))).X[:, 0], days)


def test_day_and_month_are_never_guessed():
    unclear = frame(["01/02/2024", "01/03/2024"])
    with pytest.raises(DataError, match=r"row 0, column 'at': '01/02/2024' is ambiguous.*--dates dmy or --dates mdy"):
        read(unclear)
    assert [read(unclear, dates=order).X[1, 0] for order in ("dmy", "mdy")] == [29, 1]
    assert read(unclear, dates="text").schema.columns[0].kind == "text"
    with pytest.raises(DataError, match="--dates dmy or --dates ymd"):
        read(frame(["25-02-13", "25-02-14"]))


def test_later_rows_take_the_training_order_unless_they_show_their_own():
    schema = read(frame(["31/01/2024", "29/02/2024"])).schema
    assert "order mdy, where training had dmy" in read(frame(["02/13/2024"]), schema=schema).notes[-1]
    assert [read(frame([cell]), schema=schema).X[0, 0] for cell in ("01/02/2024", "02/13/2024", "2024-02-02")] == [
        1,
        13,
        2,
    ]


@pytest.mark.parametrize("odd", ["soon", "31/02/2024", "01/14/2024"])
def test_a_cell_that_is_no_date_is_located(odd):
    with pytest.raises(DataError, match=f"row 3, column 'at': '{odd}' is not a date"):
        read(frame(["13/01/2024", "14/01/2024", "15/01/2024", odd]))


@pytest.mark.parametrize(
    ("step", "count", "parts"),
    [
        ("D", 9, ()),
        ("D", 60, ("weekday",)),
        ("D", 800, ("weekday", "month")),
        ("MS", 48, ("month",)),
        ("h", 100, ("hour",)),
        ("YS", 60, ()),
    ],
)
def test_the_span_decides_the_calendar_parts(step, count, parts):
    times = pd.date_range("2021-01-01", periods=count, freq=step)
    data = read(frame(times))
    assert data.schema.columns[0].parts == parts
    names = np.array(data.schema.feature_names)
    expected = {"weekday": f"{times[-1]:%a}", "month": f"{times[-1]:%b}", "hour": f"{times[-1]:%H}"}
    assert names[data.X[-1] != 0].tolist() == ["at", *(f"at:{part}={expected[part]}" for part in parts)]


def test_dotted_halves_of_the_day_and_midnight():
    data = read(frame(["12:00 a.m.", "2:30 p.m.", "3:00p.m"]))
    assert data.X[:, 0].tolist() == [0, 870, 900] and "from 00:00:00 to 15:00:00" in data.notes[-1]
    assert read(frame(["2025-02-13 1:00 a.m.", "Feb 13, 2025 1:00 P.M."])).X[:, 0].tolist() == [0, 720]


def test_clock_times_zones_gaps_and_lookalikes():
    assert read(frame(["9:00", "10:30", "1:00 pm", "NA"])).X[:, 0].tolist() == [0, 90, 240, 110]
    zoned = ["2024-01-01T10:00:00+02:00", "2024-01-01T09:00:00Z", "2024-01-01 9:30 PM EST", "Mon Jan 1 10:05:00 2024"]
    assert read(frame(zoned)).X[:, 0].tolist() == [0, 60, 1110, 5]
    months = ["2021-01", "Apr-21", "04/2021", "2021 Apr", "April 2021", "2021 Q2"]
    assert read(frame(months)).X[:, 0].tolist() == [0] + [90] * 5
    for cells in (
        ["1.2.10", "1.3.11"],
        ["May", "June"],
        ["10-19", "20-29"],
        ["2019-20", "2020-21"],
        ["Mark-12", "Mark-13"],
    ):
        assert read(frame(cells)).schema.columns[0].kind == "text"
