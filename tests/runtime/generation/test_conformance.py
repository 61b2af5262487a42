import asyncio
import json
import socket

import pytest

from fireside.runtime.generation import conformance, validation
from fireside.runtime.generation.conformance import Schemas
from fireside.templates.conversation import Message


def violation(schema, value):
    return validation.first_violation(json.dumps(value).encode(), "it", json.dumps(schema))


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        ({"uniqueItems": True}, [{"a": 1}, {"a": 2}], [{"a": 1}, {"a": 1}]),
        ({"not": {"const": "a"}}, "b", "a"),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, 1.5, 1),
        ({"if": {"minimum": 5}, "then": {"maximum": 7}}, 6, 8),
        ({"dependentRequired": {"a": ["b"]}}, {"b": 1}, {"a": 1}),
        ({"dependencies": {"a": ["b"]}}, {"b": 1}, {"a": 1}),
        ({"contains": {"const": 1}}, [2, 1], [2]),
        ({"multipleOf": 0.01}, 19.99, 19.995),
        ({"pattern": r"^(?!\.)\p{L}+$"}, "Zoë", "Zo3"),
        ({"format": "date"}, "2024-02-29", "2023-02-29"),
        ({"format": "date-time"}, "2024-02-29t10:00:00z", "2023-02-29T10:00:00Z"),
        ({"format": "path", "type": "string"}, "a", 1),
        ({"items": [{"const": 1}], "additionalItems": False}, [1], [1, 2]),
        ({"minimum": 0, "exclusiveMinimum": True}, 0.5, 0),
        (
            {"$schema": "http://json-schema.org/draft-07/schema#", "prefixItems": [{"const": 1}]},
            [1],
            [2],
        ),
    ],
)
def test_every_rule_is_checked(schema, right, wrong):
    assert violation(schema, right) is None
    assert violation(schema, wrong).startswith("it breaks its schema's")


def test_a_reference_is_never_downloaded():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        schema = {"not": {"$ref": f"http://127.0.0.1:{listener.getsockname()[1]}/a.json"}}
        assert "could not be checked" in violation(schema, 1)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_pattern_that_backtracks_times_out(monkeypatch):
    monkeypatch.setattr(validation, "PATTERN_TIMEOUT_S", 0.01)
    assert "timed out" in violation({"pattern": "^(a|a)+$"}, "a" * 60 + "!")


def test_an_endless_check_times_out_without_blocking_others(monkeypatch):
    monkeypatch.setattr(conformance, "TIMEOUT_S", 2)
    monkeypatch.setattr(conformance, "_idle_processes", [])
    doubling = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(50)}
    endless = {"$ref": "#/$defs/d0", "$defs": doubling | {"d50": {}}}

    def check(schema):
        schemas = Schemas(json.dumps(schema), "", {}, asyncio.Lock())
        return asyncio.create_task(schemas.find_violation(Message("assistant", ["1"])))

    async def both():
        slow = check(endless)
        await asyncio.sleep(0.1)
        monkeypatch.setattr(conformance, "TIMEOUT_S", 60)
        return await check({"type": "integer"}), await slow

    quick, slow = asyncio.run(both())
    for process in conformance._idle_processes:
        process.close()
    assert (quick, "could not be checked" in slow) == (None, True)
