"""Context overflow: each agent recovers only from the error format of its own provider."""

import re

import openai
import pytest

from tests.runtime.server.conftest import PLAIN, store
from tests.support.servers import payloads

LONG = [{"role": "user", "content": "x" * 5000}]


@pytest.mark.parametrize("stream", [False, True])
def test_an_overflow_has_the_wording_that_litellm_and_claude_code_match(server, stream):
    request = {"model": PLAIN, "messages": LONG, "stream": stream}
    tokens = len(server.post("/apply-template", **request).json()["tokens"])
    refusal = server.post("/v1/chat/completions", **request)
    error = refusal.json()["error"]
    assert (refusal.status_code, error["code"]) == (400, "context_length_exceeded")
    assert error["message"].startswith(
        "This model's maximum context length is 4096 tokens. "
        f"However, your messages resulted in {tokens} tokens"
    )
    refusal = server.post("/v1/messages", **request)
    sizes = re.search(r"prompt is too long\D*(\d+) tokens > (\d+)", refusal.text)
    assert (refusal.status_code, sizes.groups()) == (400, (str(tokens), "4095"))


def test_a_streamed_overflow_ends_in_the_failed_response_that_codex_needs(server, openai_client):
    events = payloads(server.post("/v1/responses", model=PLAIN, input=LONG, stream=True))
    assert [event["type"] for event in events[-2:]] == ["error", "response.failed"]
    assert events[-1]["response"]["error"]["code"] == "context_length_exceeded"
    with pytest.raises(openai.APIError, match="maximum context length is 4096"):
        list(openai_client.responses.create(model=PLAIN, input=LONG, stream=True))
    with pytest.raises(openai.BadRequestError, match="maximum context length is 4096"):
        openai_client.responses.create(model=PLAIN, input=LONG)


def test_truncation_drops_the_oldest_turns_only_when_asked_and_says_so(server, shared_home):
    model = store(shared_home, "test/forgetter", ["Gone"], cues={"OLDEST": ["Seen"]})
    turn = [{"role": "user", "content": "x" * 300}, {"role": "assistant", "content": "Yes"}]

    def respond(opening, turns, last="Well?", **fields):
        items = [opening, *turn * turns, {"role": "user", "content": last}]
        return server.post("/v1/responses", model=model, input=items, **fields).json()

    def text_and_warnings(response):
        return response["output"][0]["content"][0]["text"], response.get("warnings")

    user, system = ({"role": role, "content": "OLDEST"} for role in ("user", "developer"))
    assert text_and_warnings(respond(user, 3, truncation="auto")) == ("Seen", None)
    warning = "the first 8 of 18 turns were left out to fit the context"
    assert text_and_warnings(respond(user, 16, truncation="auto")) == ("Gone", [warning])
    assert text_and_warnings(respond(system, 100, truncation="auto"))[0] == "Seen"
    for refusal in (respond(user, 16), respond(user, 16, "x" * 5000, truncation="auto")):
        assert refusal["error"]["code"] == "context_length_exceeded"
