import json

import ollama
import pytest

from tests.runtime.server.conftest import CALLER, EXPECTED_CALLS, HI, PLAIN, THINKER, TOOLS, TOTAL


def test_chat_whole_and_streamed(ollama_client):
    whole = ollama_client.chat(THINKER, HI)
    assert (whole.message.thinking, whole.message.content) == ("add up", "Seven in all")
    parts = list(ollama_client.chat(THINKER, HI, stream=True))
    assert "".join(part.message.thinking or "" for part in parts) == "add up"
    assert "".join(part.message.content for part in parts) == "Seven in all"
    assert [part.done for part in parts[-2:]] == [False, True]
    assert (parts[-1].done_reason, parts[-1].eval_count) == ("stop", whole.eval_count)


def test_generate_with_think_options_and_raw(ollama_client):
    cut = ollama_client.generate(THINKER, "Hi", think=False, options={"num_predict": 2})
    assert (cut.thinking, cut.response, cut.done_reason) == (None, "Seven in", "length")
    options = {"stop": [" three"], "num_ctx": 2048, "seed": -1}
    parts = list(ollama_client.generate(PLAIN, "Hi", raw=True, options=options, stream=True))
    assert "".join(part.response for part in parts) == "One two"
    assert parts[-1].prompt_eval_count == 2


def test_format_constrains_the_answer_to_a_schema(ollama_client):
    assert json.loads(ollama_client.chat(THINKER, HI, format=TOTAL).message.content)["total"] >= 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop(ollama_client, stream):
    reply = ollama_client.chat(CALLER, HI, tools=TOOLS, stream=stream)
    [message] = [part.message for part in (reply if stream else [reply]) if part.message.tool_calls]
    assert [(c.function.name, c.function.arguments) for c in message.tool_calls] == EXPECTED_CALLS
    results = [{"role": "tool", "tool_name": name, "content": "18"} for name, _ in EXPECTED_CALLS]
    last = ollama_client.chat(CALLER, [*HI, message, *results], tools=TOOLS)
    assert last.message.content == "Sunny"


def test_models_are_listed_shown_and_loaded(ollama_client, server):
    first = ollama_client.list().models[0]
    assert (first.model, first.details.family) == (THINKER, "llama")
    assert "thinking" in ollama_client.show(THINKER).capabilities
    shown = ollama_client.show(f"{PLAIN}:latest")
    assert shown.capabilities == ["completion", "tools"]
    assert shown.modelinfo["llama.context_length"] == 4096
    assert ollama_client.generate(PLAIN).done_reason == "load"
    assert {model.model: model.context_length for model in ollama_client.ps().models}[PLAIN] == 4096
    assert server.http.get("/api/version").json()["version"].count(".") == 2


def test_errors_have_ollamas_shape(ollama_client):
    with pytest.raises(ollama.ResponseError, match="absent") as raised:
        ollama_client.chat("absent", HI)
    assert raised.value.status_code == 404
    with pytest.raises(ollama.ResponseError, match="`template` is not supported"):
        ollama_client.generate(PLAIN, "Hi", template="{{ .Prompt }}")
