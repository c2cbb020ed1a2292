import csv
import io

from hypothesis import example, given
from hypothesis import strategies as st

from o2bjax._csv import csv_bytes


def parsed(rows):
    return list(csv.reader(io.StringIO(csv_bytes(rows).decode(), newline="")))


@given(st.lists(st.lists(st.text('\r\n\t ,"=+-@a', max_size=5), min_size=1, max_size=3), max_size=3))
@example([["a\r=1+1", "b"], ["\r\n"], [""]])
def test_every_cell_stays_one_cell_of_text(rows):
    for row, written in zip(rows, parsed(rows), strict=True):
        for cell, text in zip(row, written, strict=True):
            assert text in (cell, "'" + cell) and not text.lstrip().startswith(("=", "+", "-", "@"))


def test_only_plain_numbers_keep_a_bare_sign():
    assert csv_bytes([["-1.5e-3", "+1", -2.0, None, "-inf", "-1_0"], ["a"]]) == b"-1.5e-3,+1,-2.0,,'-inf,'-1_0\na\n"
