import json

import pytest

from o2bjax.datasets import DataError, Schema

VERSION_1 = """{"version": 1, "format": "table", "width": 3, "columns": [
  {"name": "a", "kind": "number", "fill": 2.0, "categories": []},
  {"name": "b", "kind": "text", "fill": 0.0, "categories": ["u", "v"]},
  {"name": "y", "kind": "label", "fill": 0.0, "categories": []}],
  "header": true, "separator": ";", "decimal": ",", "index_base": 0, "text_labels": false,
  "spellings": [[-1, "-1"], [1, "+1"]]}"""


def test_frozen_sample(load):
    schema = load("a;b;y\n1,5;u;+1\n2,5;v;-1\n").schema
    assert Schema.from_dict(json.loads(VERSION_1)) == schema
    assert json.loads(json.dumps(schema.to_dict())) == json.loads(VERSION_1)


@pytest.mark.parametrize(("change", "cause"), [({"version": 2}, "version 2"), ({"columns": [{}]}, "lacks")])
def test_foreign_schema_is_refused(change, cause):
    with pytest.raises(DataError, match=cause):
        Schema.from_dict(json.loads(VERSION_1) | change)
