"""A result as the model gets it. Most of these are what the named servers really sent."""

import pytest

from fireside.cli.tools.results import result_text

IMAGE = {"type": "image", "data": "eA==", "mimeType": "image/png"}
LEFT_OUT = "[image/png is left out: only text is passed on]"


def text(words):
    return {"type": "text", "text": words}


def resource(**fields):
    return {"type": "resource", "resource": {"uri": "demo://1"} | fields}


@pytest.mark.parametrize(
    ("content", "data", "expected"),
    [
        ([text("2 rows")], {"rows": [1, 2]}, '2 rows\n{"rows":[1,2]}'),
        ([text("rows")], {"rows": []}, 'rows\n{"rows":[]}'),
        ([], {"result": []}, '{"result":[]}'),
        (None, [1], "[1]"),
        # server-everything
        ([text('{"b": 2.0, "a": 1}')], {"a": 1, "b": 2}, '{"b": 2.0, "a": 1}'),
        # FastMCP and Python's SDK
        ([text("3")], {"result": 3}, "3"),
        ([text("a"), text("7")], {"result": ["a", "7"]}, "a\n7"),
        ([text('{"x": 1}'), text("{}")], {"result": [{"x": 1}, {}]}, '{"x": 1}\n{}'),
        # server-filesystem and server-memory
        ([text("[1]")], {"content": "[1]"}, "[1]"),
        ([IMAGE], {"content": [IMAGE]}, LEFT_OUT),
        ([text("[1]")], {"entities": [1]}, "[1]"),
    ],
)
def test_structured_content_is_given_once(content, data, expected):
    assert result_text({"content": content, "structuredContent": data}) == expected


@pytest.mark.parametrize(
    ("block", "expected"),
    [
        (resource(text="words"), "[resource demo://1]\nwords"),
        (resource(blob="d29yZHM=", mimeType="text/plain"), "[resource demo://1]\nwords"),
        (resource(blob="eA==", mimeType="image/png"), f"[resource demo://1]\n{LEFT_OUT}"),
        (
            {"type": "resource_link", "uri": "demo://1", "name": "One", "description": "First"},
            "[link demo://1] One: First",
        ),
        ({"type": "json", "json": [1]}, '{"type":"json","json":[1]}'),
    ],
)
def test_every_kind_of_block_reaches_the_model(block, expected):
    assert result_text({"content": [block], "structuredContent": None}) == expected
