import ollama._utils
import pytest

from fireside.templates.parsing.metaschema import find_schema_error
from tests.templates.schemas.corpus import EVERY_TOOL


def test_real_tools_are_valid():
    assert {find_schema_error(tool.parameters) for tool in EVERY_TOOL} == {None}


def test_what_ollamas_client_makes_of_a_function_is_valid():
    def find(key: int | str, limit: int | None = None, anything=None):
        """Look a thing up."""

    tool = ollama._utils.convert_function_to_tool(find)
    assert find_schema_error(tool.model_dump()["function"]["parameters"]) is None


@pytest.mark.parametrize(
    "schema",
    [
        True,
        [],
        {"type": "any", "required": True},
        {"minimum": 0, "exclusiveMinimum": True},
        {"items": [{"type": "string"}], "additionalItems": False},
        {"type": "OBJECT", "properties": [], "required": None, "nullable": True},
        {"type": ["string", "null"], "pattern": r"^\p{L}+$", "x-order": 7},
        {"properties": {"type": {}, "required": {}}, "default": {"type": 7}},
    ],
)
def test_other_drafts_and_languages_spellings_are_valid(schema):
    assert find_schema_error({"properties": {"a": schema}}) is None


@pytest.mark.parametrize(
    ("schema", "path"),
    [
        (7, ""),
        (None, ""),
        ("string", ""),
        ({"type": "text"}, ".type"),
        ({"type": 7}, ".type"),
        ({"required": "b"}, ".required"),
        ({"enum": "b"}, ".enum"),
        ({"minLength": -1}, ".minLength"),
        ({"maximum": "9"}, ".maximum"),
        ({"$ref": 7}, ".$ref"),
        ({"properties": ["b"]}, ".properties"),
        ({"anyOf": {"type": "string"}}, ".anyOf"),
        ({"items": {"oneOf": [{}, 7]}}, ".items.oneOf[1]"),
    ],
)
def test_an_error_is_reported_with_its_path(schema, path):
    assert find_schema_error({"properties": {"a": schema}}).startswith(f"`$.properties.a{path}`")
