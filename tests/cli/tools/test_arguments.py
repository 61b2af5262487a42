"""A call's arguments against its tool's schema."""

import asyncio
import enum
import socket
from typing import Literal

import pytest
from mcp.server.mcpserver import MCPServer
from pydantic import BaseModel

from fireside.cli.tools.arguments import check_arguments
from fireside.runtime.core.errors import FiresideError


class Stop(BaseModel):
    town: str
    nights: int = 1


class Stars(enum.IntEnum):
    THREE = 3


def trip(
    city: str,
    days: int = 1,
    budget: float | None = None,
    fast: bool = False,
    unit: Literal["C", "F"] = "C",
    stars: Stars = Stars.THREE,
    stops: list[Stop] | None = None,
    tags: set[str] | None = None,
    notes: dict[str, int] | None = None,
):
    return "ok"


SERVER = MCPServer("test")
SERVER.add_tool(trip)
[TRIP] = asyncio.run(SERVER.list_tools())
A = {"properties": {"a": {"type": "integer"}}}


def problem(arguments, schema=TRIP.input_schema):
    try:
        check_arguments("trip", arguments, schema)
    except FiresideError as error:
        return str(error)
    return ""


@pytest.mark.parametrize(
    "arguments",
    [
        {"days": "7"},
        {"days": 7.0, "budget": "1.5"},
        {"days": True, "fast": 1},
        {"fast": "yes", "budget": "null"},
        {"stars": "3"},
        {"stops": '[{"town": "Moss"}]'},
        {"stops": [{"town": "Moss", "nights": "2"}]},
        {"tags": ["a", "a"], "notes": {"any": "1"}},
    ],
)
def test_what_the_function_would_coerce_is_let_through(arguments):
    arguments = {"city": "Oslo"} | arguments
    assert not asyncio.run(SERVER.call_tool("trip", arguments)).is_error
    assert not problem(arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"date": "today"}, "there is no argument `date` (the names are city, days, budget, "),
        ({"stops": [{"town": "Moss", "day": 1}]}, "`stops.0.day` (the names are town, nights)"),
        ({"days": "many"}, "`days`: 'many' is not of type 'integer'"),
        ({"days": "7.5"}, "`days`: '7.5' is not of type 'integer'"),
        ({"city": 7}, "`city`: 7 is not of type 'string'"),
        ({"unit": "K"}, "`unit`: 'K' is not one of ['C', 'F']"),
        ({"stops": [{}]}, "`stops.0`: 'town' is a required property"),
    ],
)
def test_a_wrong_argument_is_named_with_what_is_right(arguments, message):
    assert message in problem({"city": "Oslo"} | arguments)


def test_all_the_problems_come_at_once_and_each_once():
    schema = A | {"required": ["a"], "additionalProperties": False}
    assert problem({"b": 1}, schema) == (
        "trip was not run: there is no argument `b` (the names are a); "
        "'a' is a required property; call it again with correct arguments"
    )
    assert "it takes none" in problem({"b": 1}, {"properties": {}})


@pytest.mark.parametrize(
    "schema",
    [
        {},
        {"type": "object"},
        A | {"additionalProperties": True},
        A | {"additionalProperties": {}},
        A | {"patternProperties": {"^b": {}}},
        {"allOf": [A, {"$ref": "#/$defs/B"}], "$defs": {"B": {"properties": {"b": {}}}}},
        # Broken, or beyond Python's regular expressions.
        {"properties": {"a": {"type": "int"}, "b": {"pattern": r"\p{L}"}}},
        {"properties": 7},
        {"$ref": "#"},
    ],
)
def test_a_schema_that_admits_other_names_or_cannot_be_read_refuses_nothing(schema):
    assert not problem({"a": 1, "b": "x"}, schema)


def test_a_remote_reference_is_not_fetched():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        reference = {"$ref": f"http://127.0.0.1:{listener.getsockname()[1]}/a.json"}
        assert not problem({"a": {"b": 1}}, {"properties": {"a": reference}})
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
