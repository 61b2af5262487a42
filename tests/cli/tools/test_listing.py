"""Whatever a server lists as a schema, the model's request holds a valid one."""

import json
import random
from pathlib import Path

import pytest
from mcp_types.methods import validate_server_result

from fireside.cli.tools.arguments import check_arguments
from fireside.cli.tools.listing import repair_tools
from fireside.runtime.core.errors import FiresideError
from fireside.templates.parsing.metaschema import find_schema_error
from tests.support.mcp_wire import tool

CORPUS = Path(__file__).parents[2] / "templates/schemas/tools.jsonl"
REAL = [json.loads(line)["inputSchema"] for line in CORPUS.read_text().splitlines()]


def repaired(schema):
    [entry] = repair_tools([{"name": "a", "inputSchema": schema}])
    return entry["inputSchema"]


@pytest.mark.parametrize(
    ("listed", "kept"),
    [
        (7, {}),
        ({"type": "int", "description": "Count."}, {"description": "Count."}),
        ({"type": ["string", "nil"], "minLength": 1}, {"minLength": 1}),
        ({"type": "string", "required": "yes", "enum": "a"}, {"type": "string"}),
        ({"properties": {"properties": "string"}}, {"properties": {"properties": {}}}),
        ({"items": {"properties": ["a"]}}, {"items": {}}),
        ({"anyOf": [{"type": "str"}, {"type": "null"}]}, {"anyOf": [{}, {"type": "null"}]}),
    ],
)
def test_only_what_is_invalid_is_taken_out(listed, kept):
    rest = {"type": "object", "required": ["a"]}
    assert repaired(rest | {"properties": {"a": listed}}) == rest | {"properties": {"a": kept}}


def test_a_bound_in_an_older_drafts_spelling_refuses_no_right_call():
    share = {"type": "number", "minimum": 0, "exclusiveMinimum": True}
    schema = repaired({"properties": {"share": share}})
    check_arguments("a", {"share": 0.5}, schema)
    with pytest.raises(FiresideError, match="no argument `shar`"):
        check_arguments("a", {"shar": 0.5}, schema)


def test_real_schemas_are_unchanged():
    for schema in REAL:
        assert repaired(schema) == schema


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def test_a_damaged_schema_becomes_valid():
    rng = random.Random(0)
    small = [schema for schema in REAL if len(json.dumps(schema)) < 1000]
    for _ in range(1000):
        schema = json.loads(json.dumps(rng.choice(small)))
        for _ in range(3):
            holder, key = rng.choice(list(places(schema)))
            holder[key] = rng.choice([None, 7, True, "x", "http://[", [], [7], {}, {"type": 7}])
        result = repaired(schema)
        assert find_schema_error(result) is None
        validate_server_result("tools/list", "2025-11-25", {"tools": [tool("a", schema=result)]})
