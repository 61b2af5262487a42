"""A base URL works with or without /v1, and a wrong route gets a hint that is true."""

import anthropic
import openai
import pytest

from tests.runtime.server.conftest import HI, PLAIN


@pytest.mark.parametrize("end", ["", "/v1"])
def test_the_sdks_work_with_either_base_url(server, end):
    options = {"base_url": server.url + end, "api_key": "none", "max_retries": 0}
    with openai.OpenAI(**options) as client:
        reply = client.chat.completions.create(model=PLAIN, messages=HI)
        assert reply.choices[0].message.content == "One two three"
        assert client.models.retrieve(PLAIN).id == PLAIN
    with anthropic.Anthropic(**options) as client:
        message = client.messages.create(model=PLAIN, messages=HI, max_tokens=9)
        assert message.content[0].text == "One two three"
        with pytest.raises(anthropic.NotFoundError) as refusal:
            client.messages.create(model="absent", messages=HI, max_tokens=9)
        assert refusal.value.body["error"]["type"] == "not_found_error"


@pytest.mark.parametrize(
    ("path", "hint"),
    [
        ("/v1/api/chat", "the route is /api/chat, so take '/v1' off the end of the base URL"),
        ("/openai/v1/chat/completions", "take '/openai' off"),
        ("/api/api/generate", "take '/api' off"),
        ("/v1/chat/completion", "did you mean /v1/chat/completions?"),
        ("/api/pull", "fireside pull"),
        ("/v1/responses/resp_1/cancel", "fetched or deleted by its id"),
        ("/v1/audio/speech", "neither transcribes nor speaks"),
        ("/v1/fine_tuning/jobs", "the routes are /v1/models, "),
        ("/v1/models", "use GET"),
    ],
)
def test_an_unknown_route_gets_a_true_hint(server, path, hint):
    response = server.post(path)
    assert response.status_code == (405 if hint == "use GET" else 404)
    assert hint in response.text
    assert ("base URL" in response.text) == ("take" in hint)
