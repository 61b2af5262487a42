"""Which parts of an error go to the log, to an API client and to the owner's commands."""

import json
import random

import pytest

from fireside.runtime.core.errors import ContextOverflow, EngineError, InvalidRequest
from fireside.runtime.server.http.errors import HttpError, for_api_client, log_message
from fireside.runtime.store.library import Library
from tests.conftest import fireside
from tests.runtime.server.conftest import HI, THINKER, store
from tests.runtime.server.protocols.test_decoders import BODIES, json_positions
from tests.support.scripted import scripted_model
from tests.support.servers import serving, wait_for

MARKER = "zanzibar"
# Values that break a request in ways that a message might quote.
MARKED_VALUES = [
    {MARKER: MARKER},
    [MARKER],
    {"type": MARKER},
    {"$ref": f"#/{MARKER}"},
    {"properties": {MARKER: 7}},
    {"type": "function", "function": {"name": MARKER}},
]


@pytest.mark.parametrize("kind", [EngineError, ContextOverflow])
def test_this_machines_details_are_logged_and_not_sent(kind):
    error = kind("it failed", "try again")
    error.private = "/home/ann/m.gguf"
    public = for_api_client(error)
    assert (type(public), str(public)) == (kind, "it failed; try again")
    assert log_message(error) == "it failed: /home/ann/m.gguf"


@pytest.mark.parametrize(
    "error",
    [
        InvalidRequest("it is wrong", "mend it", private=MARKER),
        HttpError(404, "it is wrong", "mend it", private=MARKER),
    ],
)
def test_a_requests_details_are_sent_and_not_logged(error):
    assert str(for_api_client(error)) == f"it is wrong: {MARKER}; mend it"
    assert log_message(error) == "it is wrong"


def marked_bodies(body, rng):
    """Yield copies of `body` with the marker in each string, in each key, and in wrong types."""
    for index in range(len(list(json_positions(body)))):
        for change in ("string", "key", "type"):
            copy = json.loads(json.dumps(body))
            container, key = list(json_positions(copy))[index]
            if change == "string" and isinstance(container[key], str):
                container[key] = MARKER
            elif change == "key" and isinstance(key, str):
                container[MARKER] = container.pop(key)
            elif change == "type":
                container[key] = rng.choice([MARKER, *MARKED_VALUES])
            else:
                continue
            yield copy


def assert_marker_is_not_logged(server, start):
    # A request is logged after its reply is sent, so wait for the line of one that came later.
    server.http.get("/end-of-test")
    wait_for(lambda: "/end-of-test" in server.log[start:])
    assert [line for line in server.log[start:].splitlines() if MARKER in line] == []


@pytest.mark.parametrize("path", BODIES)
def test_no_text_of_a_request_is_logged(server, path):
    # The model's name is left as it is: the log does name the model.
    fixed = {"model": THINKER, "max_tokens": 1, "stream": False}
    start = len(server.log)
    for body in marked_bodies(BODIES[path] | {"user": "ada"}, random.Random(path)):
        response = server.post(path, **fixed | body)
        assert response.status_code in (200, 400, 404), (body, response.text)
    assert_marker_is_not_logged(server, start)


def test_errors_that_quote_a_request_reach_its_client_and_not_the_log(server, shared_home):
    source = """{% set text = messages[-1].content %}
        {{ raise_exception(text) if text.startswith("refuse") }}
        {{ {}[text].field if text.startswith("fail") }}{{ text }}"""
    picky = store(shared_home, "test/picky", ["One"], source)
    twins = [{"type": kind, "name": MARKER} for kind in ("function", "custom")]
    allowed = {"type": "allowed_tools", "tools": twins[:1]}
    start = len(server.log)
    responses = [
        server.chat(f"refuse {MARKER}", model=picky),
        server.chat(f"fail {MARKER}", model=picky),
        server.chat(tool_choice={"type": "function", "function": {"name": MARKER}}),
        server.chat(tool_choice=allowed),
        server.chat(tools=[{"function": {"name": MARKER, "parameters": 7}}]),
        server.chat(json_schema={"properties": {MARKER: 7}}),
        server.post("/v1/responses", input="Hi", tools=twins),
        server.post("/v1/responses", input="Hi", previous_response_id=MARKER),
        server.post("/v1/responses", input=[{"id": MARKER}]),
    ]
    assert [(each.is_client_error, MARKER in each.text) for each in responses] == [(True, True)] * 9
    assert_marker_is_not_logged(server, start)


def test_a_folder_reaches_the_owners_command_but_no_api_client(home, tmp_path):
    path = scripted_model(tmp_path / "mine.gguf", ["One"])
    stored = store(tmp_path, "test/stored", ["One"])
    body = {"model": "mine", "messages": HI, "input": "Hi", "prompt": "Hi"}
    with serving(path) as server:
        replies = [server.http.get(route) for route in ("/v1/models", "/api/tags", "/api/ps")]
        replies += [server.post(route, **body) for route in ("/api/show", "/v1/embeddings")]
        replies += [server.http.get(route) for route in ("/props", "/server_info", "/model_info")]
        replies += [server.chat(), server.http.get("/metrics")]
        fireside("stop")
        for file in [path, Library().find(stored).path]:
            file.write_bytes(file.read_bytes()[:-100])
        failed = [
            server.post(route, **body | {"model": model})
            for route in ("/v1/chat/completions", "/v1/responses", "/v1/messages", "/api/chat")
            for model in ("mine", stored)
        ]
        replies += [server.post("/api/show", model=model) for model in ("mine", stored)]
        assert str(path) in fireside("chat", path, "Hi").stderr
    assert all(reply.is_error for reply in failed)
    folders = [str(tmp_path), str(home)]
    assert [r.text for r in replies + failed if any(folder in r.text for folder in folders)] == []
