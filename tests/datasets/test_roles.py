"""What each column is taken for, by its contents or by its role."""

import numpy as np
import pandas as pd
import pytest
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.preprocessing import normalize

from o2bjax.datasets import DataError, read

TABLE = "key,x,note,w,o,y\n007,1.5,Good food,2,0.5,1\n008,2.5,bad FOOD,0,-1,0\n"


def kinds(data):
    return [column.kind for column in data.schema.columns]


def test_roles(load):
    data = load(TABLE, drop="KEY", text=["note"], weight="w", offset=4, keep="key")
    assert kinds(data) == ["unused", "number", "words", "weight", "offset", "label"]
    assert (data.weights.tolist(), data.offsets.tolist(), data.kept["key"].tolist()) == (
        [2, 0],
        [0.5, -1],
        ["007", "008"],
    )
    assert set(data.schema.names_at(data.X[1].indices)) == {"x", "note:bad", "note:food"}
    later = load("o,note,x\n3,food bad,2.5\n", schema=data.schema)
    assert later.weights is None and later.offsets == [3] and (data.X[1] != later.X).nnz == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"drop": "x", "text": "x"}, "both --text and --drop"),
        ({"label": "w", "weight": "w"}, "both --label and --weight"),
        ({"weight": "o"}, "line 3, column 'o': '-1' is no weight"),
        ({"offset": "note"}, "line 2, column 'note': 'Good food' is no offset"),
        ({"drop": "absent"}, "--drop 'absent' is neither"),
        ({"numeric": "note"}, "'Good food' is not a number"),
        ({"hash_bits": 40}, "--hash-bits must be from 1 to 25"),
    ],
)
def test_misused_roles(load, options, message):
    with pytest.raises(DataError, match=message):
        load(TABLE, **options)


def test_free_text_has_the_geometry_of_its_words():
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(["oak", "elm", "ash", "fir", "yew", "box"], 4)) for _ in range(30)]
    X = read(pd.DataFrame({"note": texts, "y": range(30)})).X
    exact = normalize(CountVectorizer(binary=True).fit_transform(texts))
    np.testing.assert_allclose((X @ X.T).toarray(), (exact @ exact.T).toarray())


@pytest.mark.parametrize(
    ("name", "values", "kind"),
    [
        ("id", range(1, 31), "unused"),
        ("PassengerId", range(500, 800, 10), "unused"),
        ("Sample No.", range(30), "unused"),
        ("customerid", range(1001, 1031), "unused"),
        ("store_id", [1, 2, 3] * 10, "number"),
        ("paid", range(30), "number"),
        ("year", range(1990, 2020), "number"),
        ("price index", range(0, 300, 10), "number"),
    ],
)
def test_identifiers(name, values, kind):
    frame = pd.DataFrame({name: values, "x": 1.5, "y": np.arange(30) // 15})
    assert kinds(read(frame))[0] == kind and kinds(read(frame, numeric=name))[0] == "number"


def test_a_first_column_without_a_name_that_counts_is_an_identifier(load):
    assert kinds(load("".join(f"{i},{i % 3},{i // 15}\n" for i in range(1, 31))))[0] == "unused"


def test_spellings_of_one_value(load):
    content = "drink,y\ncaf\u00e9,no\ncafe\u0301,No\nCAF\u00c9,no\ncaf\u00e9,Yes\ntea,Yes\n"
    data = load(content)
    assert data.schema.feature_names == ["drink=café", "drink=tea"] and data.y.tolist() == ["no"] * 3 + ["Yes"] * 2
    assert sum("--exact-text" in note for note in data.notes) == 2
    assert load("drink,y\nTEA,YES\n", schema=data.schema).y.tolist() == ["Yes"]
    exact = load(content, exact_text=True)
    assert exact.X.shape == (5, 4) and len(set(exact.y)) == 3


@pytest.mark.parametrize(
    ("labels", "kept"),
    [("1.5 NA 2", [1.5, 2]), ("yes NA no", ["yes", "no"]), ("EU NA AS", ["EU", "NA", "AS"]), ("u ? v", ["u", "v"])],
)
def test_rows_without_a_label(load, labels, kept):
    content = "x,y\n1,{}\n20,{}\n3,{}\n".format(*labels.split())
    data = load(content)
    assert data.y.tolist() == kept and data.X.shape[0] == len(kept) == 3 - data.unlabelled
    assert load(content, schema=data.schema).X.shape[0] == 3
    assert load(content, schema=data.schema, labelled="only").y.tolist() == kept


def test_a_header_given_as_pandas_takes_it_is_refused(load):
    with pytest.raises(TypeError, match="True or False"):
        load("a,b\n1,2\n", header=0)
