import dataclasses
import json

import pytest

from o2bjax.datasets import DataError, Schema

VERSION_1 = """{"version": 1, "format": "table", "width": 3, "columns": [
  {"name": "a", "kind": "number", "fill": 2.0, "categories": []},
  {"name": "b", "kind": "text", "fill": 0.0, "categories": ["u", "v"]},
  {"name": "y", "kind": "label", "fill": 0.0, "categories": []}],
  "header": true, "separator": ";", "decimal": ",", "index_base": 0, "text_labels": false,
  "spellings": [[-1, "-1"], [1, "+1"]]}"""


def test_version_1_opens_and_reads_as_it_did(load):
    schema = load("a;b;y\n1,5;u;+1\n2,5;v;-1\n").schema
    assert Schema.from_dict(json.loads(VERSION_1)) == dataclasses.replace(schema, merges_spellings=False)
    old = Schema.from_dict(json.loads(VERSION_1.replace('["u", "v"]', '["2020-01-01", "\\u00e9"]')))
    assert load("a,b\n1,2020-01-01\n2,e\u0301\n3,É\n", schema=old).X.tolist() == [[1, 1, 0], [2, 0, 0], [3, 0, 1]]


def test_a_schema_goes_through_json(load):
    schema = load("day,note,w,y\n13/01/2020,a b,1,u\n14/01/2020,cc dd,2,v\n", text="note", weight="w").schema
    assert Schema.from_dict(json.loads(json.dumps(schema.to_dict()))) == schema


@pytest.mark.parametrize(("change", "cause"), [({"version": 4}, "version 4"), ({"columns": [{}]}, "missing")])
def test_foreign_schema_is_refused(change, cause):
    with pytest.raises(DataError, match=cause):
        Schema.from_dict(json.loads(VERSION_1) | change)


VERSION_3 = """{"version": 3, "format": "table", "width": 2, "columns": [
  {"name": "at", "kind": "date", "fill": 30.0, "categories": [], "origin": 1748779200.0, "unit": "minutes",
   "parts": [], "order": null, "tokens": [], "zone": "UTC+02:00", "notation": []},
  {"name": "net", "kind": "number", "fill": 1.0, "categories": [], "origin": 0.0, "unit": null, "parts": [],
   "order": null, "tokens": [], "zone": null, "notation": ["accounting", "scaled"]}],
  "header": true, "separator": ",", "decimal": ".", "index_base": 0, "text_labels": false, "spellings": [],
  "encoding": null, "merges_spellings": true, "classes": [], "hashed": 0}"""


def test_version_3_keeps_its_zone_and_notation(load):
    data = load("at,net\n2025-06-01 14:05,5M\n2025-06-01T12:10Z,-\n", schema=Schema.from_dict(json.loads(VERSION_3)))
    assert data.X.tolist() == [[5, 5e6], [10, 0]]
