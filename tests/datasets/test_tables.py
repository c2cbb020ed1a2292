import csv
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from o2bjax.datasets import DataError, read

CLEAN = "size,colour,age,y\n1.5,red,30,yes\n2.5,blue,41,no\n5,red,19,no\n7,blue,22,yes\n"
X = [[1.5, 0, 1, 30], [2.5, 1, 0, 41], [5, 0, 1, 19], [7, 1, 0, 22]]
Y = ["yes", "no", "no", "yes"]
HEADERLESS = CLEAN.partition("\n")[2]
VARIANTS = {
    "clean": CLEAN,
    "headerless": HEADERLESS,
    "semicolons": CLEAN.replace(",", ";").replace(".", ","),
    "headerless semicolons": HEADERLESS.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", " | "),
    "spaces": CLEAN.replace(",", "   "),
    "quoted decimal commas": CLEAN.replace("1.5", '"1,5"').replace("2.5", '"2,5"'),
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,,\n"),
    "title": "Survey of 2024, final\nsep=,\n\n" + CLEAN,
    "padded title": "Survey,,,\nMade by,Ann,,\n" + CLEAN,
    "headerless title": "My survey\n" + HEADERLESS,
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators below the header": "size,colour,age,y\n" + HEADERLESS.replace("\n", ",\n"),
    "aligned quotes": CLEAN.replace("red,", '"red"   ,').replace("yes", '"yes" '),
    "row names": CLEAN[:18] + "".join(f"r{i},{row}\n" for i, row in enumerate(HEADERLESS.split())),
    "totals": CLEAN + "Total,,112,\n",
    "totals and means": CLEAN + "16,Total,112,\n4,Average,28,\n",
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_ways_to_save_one_table(load, variant):
    for schema in (None, load(CLEAN).schema, load(VARIANTS["semicolons"]).schema):
        data = load(VARIANTS[variant], schema=schema)
        assert_array_equal(data.X, X)
        assert data.y.tolist() == Y


@settings(derandomize=True, max_examples=30, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.floats(-1e300, 1e300), st.integers(-9, 9)), min_size=1, max_size=3),
    st.sampled_from([(",", "."), (";", ","), ("\t", ","), ("|", "."), (" ", ".")]),
    st.booleans(),
)
def test_reads_what_pandas_writes(rows, dialect, header):
    frame = pd.DataFrame([(0.5, 1), *rows], columns=["x", "y"])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table.csv")
        frame.to_csv(path, sep=dialect[0], decimal=dialect[1], header=header, index=False)
        data = read(path)
    assert_array_equal(data.X, frame[["x"]])
    assert_array_equal(data.y, frame["y"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "big,red,3,no\n", "line 6, column 'size': 'big' is not a number"),
        (CLEAN + "1_0,red,3,no\n", "line 6, column 'size': '1_0' is not a number"),
        (CLEAN + "\n1,red,-inf,no\n", "line 7, column 'age': '-inf' is not finite"),
        (CLEAN + "1,red,1e999,no\n", "line 6, column 'age': '1e999' is not finite"),
        ("a,y\n1,\n3,?\n", "no row has a label"),
        (CLEAN + "1,re", "line 6 .* 2 cell"),
        (CLEAN + "1,5,red,3,no\n", "line 6 .* 5 cell"),
        ("1,red\n" + HEADERLESS, "line 1 .* 2 cell"),
        (CLEAN + '1,"red,3,no\n2,red,3,no\n', "line 6: a quote"),
        (CLEAN.replace("age", "size"), "duplicate column names: 'size'"),
        (CLEAN.replace("age", "2024"), "line 1 could be column names or data.*--header"),
        ("a;y\n1.234;0\n2.500;1\n", "line 2, column 'a': '1.234' is ambiguous.*--decimal"),
        ("a\n1\n2\n", "no usable feature.*--separator"),
        ("a,b,y\n", "no data rows"),
        (",,\n", "no data rows"),
        (" \n", "empty"),
        ("a,y\n1,caf\xe9\n".encode("latin-1"), "line 2 is not UTF-8 text; give its --encoding"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
)
def test_faults_name_the_file_cause_and_place(load, content, message):
    with pytest.raises(DataError, match=rf"data\.txt: .*{message}"):
        load(content)


def test_options_settle_ambiguity(load):
    assert load("a;y\n1.234;0\n", decimal=",").X.tolist() == [[1234]]
    assert load("a;y\n1.234;0\n", decimal=".").X.tolist() == [[1.234]]
    assert_array_equal(load(CLEAN.replace("age", "2024"), header=True).X, X)
    assert_array_equal(load(CLEAN.replace(",", "~"), separator="~").X, X)
    assert load("n,y\n1,0\n2,1\n3+,0\n", categorical=["n"]).schema.feature_names == ["n=1", "n=2", "n=3+"]


def test_formatted_numbers(load):
    data = load('a,b,c,y\n"$1,200.50",12%,−3,0\n"2,000",50%,4,1\n')
    assert data.X.tolist() == [[1200.5, 0.12, -3], [2000, 0.5, 4]]


@pytest.mark.parametrize("label", ["age", " AGE", 2, "2", -2])
def test_choosing_the_label(load, label):
    data = load(CLEAN, label=label)
    assert data.y.tolist() == [30, 41, 19, 22]
    assert data.schema.label == "age"
    assert data.schema.feature_names == ["size", "colour=blue", "colour=red", "y=no", "y=yes"]


def test_unknown_label(load):
    with pytest.raises(DataError, match=r"--label 'z'.*'colour'"):
        load(CLEAN, label="z")


def test_unlabelled_with_names_that_differ_only_in_case(load):
    data = load("A,a\n1.010,0.990\n", labelled=False)
    assert data.y is None
    assert load("a,A\n2,1\n", schema=data.schema).X.tolist() == [[1, 2]]


@pytest.mark.parametrize(
    "labels", [["1", "0"], ["007", "7"], ["NA", "None"], ["1.0", "2.50"], ["+1", "-1"], ["True", "false"]]
)
def test_labels_keep_their_spelling(load, labels):
    data = load("x,y\n1,{}\n2,{}\n".format(*labels))
    assert data.schema.spell(data.y) == labels


def test_missing_cells(load):
    train = load("a,b,y\n1,u,0\n,?,1\n5,u,0\n")
    assert train.X.tolist() == [[1, 0, 1], [3, 1, 0], [5, 0, 1]]
    assert sum("1 missing cell" in note for note in train.notes) == 2
    assert load("a,b\nNA,\n9,u\n", schema=train.schema).X.tolist() == [[3, 1, 0], [9, 0, 1]]


@pytest.mark.parametrize("total", ["Total,10,100,2", "All,10,100,2", "Grand total:,,,"])
def test_totals_row_is_left_out_and_reported(load, total):
    data = load(f"shop,a,b,y\nu,1,10,0\nv,2,20,1\nu,3,30,0\nv,4,40,1\n{total}\n")
    assert data.y.tolist() == [0, 1, 0, 1]
    assert "Left out line 6, a totals row." in data.notes


def test_totals_row_at_the_top_is_reported(load):
    data = load("shop,a,y\nTotal,6,1\nu,1,0\nv,2,1\nu,3,0\n")
    assert any("look like totals" in note and "line 2" in note for note in data.notes)


def test_signs_that_cancel_make_no_totals_row(load):
    data = load("a,b,y\n1,1,1\n1,-1,-1\n-1,1,1\n1,1,-1\n-1,-1,1\n1,1,1\n")
    assert len(data.y) == 6 and not any("totals" in note for note in data.notes)


def test_a_huge_cell_is_not_blamed_on_quotes_alone(load, request):
    before = csv.field_size_limit(131_072)  # SciPy's ARFF reader lifts the limit for the whole process.
    request.addfinalizer(lambda: csv.field_size_limit(before))
    with pytest.raises(DataError, match="line 3: a cell has more than 131,072 characters"):
        load("a,y\nshort,0\n" + "long" * 40_000 + ",1\n")


def test_options_of_the_wrong_type_are_named(load):
    with pytest.raises(TypeError, match="header takes True or False"):
        load(CLEAN, header="no")
    with pytest.raises(DataError, match="--hash-bits must be from 1 to 25"):
        load(CLEAN, hash_bits=18.0)


def test_prediction_keeps_rows_that_resemble_totals(load):
    schema = load("loss,a,y\nTotal,1,0\nPart,5,1\nTotal,2,1\n").schema
    assert len(load("loss,a\nPart,1\nPart,2\nPart,3\nTotal,6\n", schema=schema).X) == 4


def test_identifiers_are_left_out_and_many_categories_are_sparse(load):
    data = load("id,town,y\n" + "".join(f"r{i},t{i // 2:04},{i % 2}\n" for i in range(5000)))
    assert data.X.shape == (5000, 2500)
    assert data.X.indices.dtype == np.int32
    assert_array_equal(data.X.indices, np.arange(5000) // 2)
    assert any("'id'" in note and "identifier" in note for note in data.notes)


def test_row_numbers_written_by_pandas_are_no_feature(load):
    assert load(",a,y\n0,5,1\n1,7,0\n").X.tolist() == [[5], [7]]


def test_columns_are_matched_by_name(load):
    schema = load(CLEAN).schema
    data = load("note; AGE ;Colour;size\nhi;3;RED;1,5\nho;4;pink;2\n", schema=schema)
    assert data.X.tolist() == [[1.5, 0, 1, 3], [2, 0, 0, 4]]
    assert data.y is None
    assert any("'pink' at line 3" in note for note in data.notes)
    with pytest.raises(DataError, match=r"missing the training column.*'age'"):
        load("size,colour,y\n1,red,no\n", schema=schema)


@pytest.mark.parametrize("row", ["1,red,", "1,red,,", "1,red,,?"])
def test_one_headerless_row_goes_by_position(load, row):
    data = load(row, schema=load(CLEAN).schema)
    assert data.X.tolist() == [[1, 0, 1, 28]]
    assert data.y is None


def test_single_column_with_decimal_commas(load):
    assert load("x\n1,5\n2,5\n", schema=load("x,y\n1,0\n").schema).X.tolist() == [[1.5], [2.5]]


def test_training_settles_the_decimal_mark_within_its_dialect(load):
    schema = load("a;b;y\n0,5;1;0\n").schema
    assert load("a;b\n1,234;1\n", schema=schema).X.tolist() == [[1.234, 1]]
    assert load("a,b\n1.234,1\n", schema=schema).X.tolist() == [[1.234, 1]]
    with pytest.raises(DataError, match="--decimal"):
        load("a;b\n1,234;1\n", schema=load("a,b,y\n0.5,1,0\n").schema)


def test_spacing_does_not_split_a_category(load):
    data = load("town,y\nNew York,1\nNew\u00a0York,0\nRome,1\n", header=True)
    assert data.X.tolist() == [[1, 0], [1, 0], [0, 1]]


def test_a_name_that_starts_with_total_is_data(load):
    assert load("film,a,y\nUp,1,0\nJaws,5,1\nTotal Recall,2,1\n").y.tolist() == [0, 1, 1]


def test_a_header_longer_than_the_rows_is_no_title(load):
    with pytest.raises(DataError, match=r"line 1 .* 3 cell"):
        load("a,b,y\n1,0\n2,1\n")


def test_numbers_between_spaces_are_columns_though_a_tab_follows(load):
    content = '3.5  4   20.\t"red car"\n1.5  8   39.\t"big van"\n2.5  6   29.\t"red car"\n'
    data = load(content, label=0)
    assert data.X.tolist() == [[4, 20, 0, 1], [8, 39, 1, 0], [6, 29, 0, 1]]
    assert_array_equal(load(content, schema=data.schema).X, data.X)


def test_a_blank_line_inside_quotes_is_no_blank_row(load):
    assert "blank" not in " ".join(load('a,x,y\n"u\n\nv",1,0\nw,2,1\n').notes)
    assert "Skipped 1 blank row(s)." in load('a,x,y\n\n"u\n\nv",1,0\n\nw,2,1\n\n').notes


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_an_encoding_is_given_once_and_remembered(load, encoding):
    content = "café,y\nthé,1\nrosé,0\nthé,1\n".encode(encoding)
    data = load(content, encoding=encoding, header=True)
    assert data.schema.feature_names == ["café=rosé", "café=thé"]
    assert_array_equal(load(content, schema=data.schema).X, data.X)
    with pytest.raises(DataError, match="'klingon' is unknown"):
        load(content, encoding="klingon")
