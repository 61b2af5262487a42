"""What `--schema` takes."""

import json

import pytest

from fireside.cli.inputs.schema import read_schema
from fireside.runtime.core.errors import InvalidRequest


def test_the_short_form_is_an_object_with_these_fields_in_this_order():
    schema = json.loads(read_schema("name, age INT,\n ok: bool, n list[float], mood v1.0|n/a,"))
    assert schema == {
        "type": "object",
        "properties": {
            "name": {"type": "string"},
            "age": {"type": "integer"},
            "ok": {"type": "boolean"},
            "n": {"type": "array", "items": {"type": "number"}},
            "mood": {"enum": ["v1.0", "n/a"]},
        },
        "required": ["name", "age", "ok", "n", "mood"],
        "additionalProperties": False,
    }
    assert json.loads(read_schema("ok yes|n/a"))["required"] == ["ok"]


@pytest.mark.parametrize(
    ("written", "schema"),
    [
        ("int|null", {"type": ["integer", "null"]}),
        ("str | None", {"type": ["string", "null"]}),
        ("true|false", {"type": "boolean"}),
        ("list[a|b]", {"type": "array", "items": {"enum": ["a", "b"]}}),
        ("text|image", {"enum": ["text", "image"]}),
        ("some|none", {"enum": ["some", "none"]}),
    ],
)
def test_a_union_of_types_is_not_an_enum(written, schema):
    assert json.loads(read_schema(f"x {written}"))["properties"]["x"] == schema


def test_a_file_wins_over_a_field_of_the_same_name(tmp_path):
    (tmp_path / "person").write_text('{"type": "null"}', "utf-16")
    assert read_schema("person", tmp_path) == '{"type": "null"}'


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("person.json", "cannot read person.json"),
        ("name, age years", "'age years', which is not a name and a type"),
        ("a, a int", "twice"),
        ("mood (good|bad)", "not a name and a type"),
        ('mood "good"|"bad"', "not a name and a type"),
        ("name, phone number", "may be one name"),
        (",", "no fields"),
        ("[1]", "not a name and a type"),
        ('{"type": ', "not a JSON object"),
    ],
)
def test_an_invalid_schema_is_refused_with_its_cause(argument, message):
    with pytest.raises(InvalidRequest, match=message):
        read_schema(argument)
