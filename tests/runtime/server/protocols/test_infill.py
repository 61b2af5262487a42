"""Filling in the middle, on each of its three routes."""

import json

import ollama
import pytest

from tests.runtime.server.conftest import PLAIN, store
from tests.runtime.server.protocols.helpers import complete
from tests.support.servers import payloads

PRE, SUF, MID = "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"
BODY = ["    x = 1", "\n  ", "  return x", "\n\n", "print", "(f())"]
WHOLE = "".join(BODY)
GAP = {"input_prefix": "def f():\n", "input_suffix": "\nf()\n"}


@pytest.fixture(scope="module")
def coder(shared_home):
    """It writes the body only after MID, and would then go on to another gap."""
    script = {"": ["?"], MID: [*BODY, SUF, "more"], PRE: ["!"]}
    return store(shared_home, "test/coder", script, context=1024)


def test_every_route_fills_the_gap(coder, server, openai_client, ollama_client):
    prefix, suffix = GAP.values()
    reply = complete(openai_client, model=coder, prompt=prefix, suffix=suffix)
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (WHOLE, "stop")
    assert ollama_client.generate(coder, prefix, suffix=suffix).response == WHOLE
    assert ollama_client.generate(coder, suffix=suffix).response == WHOLE
    assert server.post("/infill", model=coder, **GAP).json()["content"] == WHOLE
    *pieces, last = payloads(server.post("/infill", model=coder, stream=True, **GAP))
    assert "".join(piece["content"] for piece in pieces) == WHOLE
    assert (last["stop"], last["stop_type"], last["truncated"]) == (True, "eos", False)
    assert complete(openai_client, model=coder, prompt=prefix).choices[0].text == "?"


@pytest.mark.parametrize(
    ("limit", "content"),
    [
        ({"n_indent": 4}, "    x = 1\n    return x\n\n"),
        ({"n_indent": 5}, "    x = 1\n"),
        ({"t_max_predict_ms": 1e-9}, "    x = 1\n"),
        ({"stop": ["return"], "n_indent": 4}, "    x = 1\n    "),
        ({"n_predict": 2}, "    x = 1\n  "),
        ({"n_predict": 0}, ""),
    ],
)
def test_an_editors_limits_end_the_reply(coder, server, limit, content):
    assert server.post("/infill", model=coder, **GAP, **limit).json()["content"] == content


def fills(server, model, prefix, suffix, **options):
    """What each route puts in the gap, whole and streamed, as a set."""
    routes = {
        "/infill": ({"input_prefix": prefix, "input_suffix": suffix}, lambda r: r["content"]),
        "/v1/completions": (
            {"prompt": prefix, "suffix": suffix},
            lambda r: r["choices"][0]["text"],
        ),
    }
    texts = set()
    for path, (gap, text) in routes.items():
        body = {"model": model, **gap, **options}
        texts.add(text(server.post(path, **body).json()))
        chunks = payloads(server.post(path, stream=True, **body))
        texts.add("".join(text(chunk) for chunk in chunks if chunk != "[DONE]"))
    lines = server.post("/api/generate", model=model, prompt=prefix, suffix=suffix, options=options)
    return texts | {"".join(json.loads(line)["response"] for line in lines.iter_lines())}


@pytest.fixture(scope="module")
def repeater(shared_home):
    """It spells `return` only as one token, and goes on into the suffix and past it."""
    line = ["return", " a + b", "\n\n", "print(add", "(1, 2))", "\n", "# more", "# more"]
    script = {"": [" = a + b"], MID: line, PRE: ["!"], SUF: ["?"]}
    return store(shared_home, "test/repeater", script, context=1024)


@pytest.mark.parametrize("typed", ["", "r", "ret", "retur"])
def test_half_a_token_is_healed_and_the_reply_ends_at_the_suffix(repeater, server, typed):
    prefix, suffix = f"def add(a, b):\n{typed}", "\n\n\nprint(add(1, 2))\n"
    assert fills(server, repeater, prefix, suffix) == {"return a + b".removeprefix(typed)}


def test_a_repeated_suffix_ends_the_work_and_logprobs_spell_the_reply(repeater, openai_client):
    gap = {"prompt": "ret", "suffix": "\nprint(add(1, 2))"}
    reply = complete(openai_client, model=repeater, logprobs=0, **gap)
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("stop", 6)
    assert reply.choices[0].logprobs.tokens[:2] == ["urn", " a + b"]


def test_a_grammar_constrains_the_reply_from_the_cursor_on(repeater, server):
    gap = {"input_prefix": "ret", "input_suffix": "", "grammar": 'root ::= "ry"'}
    assert server.post("/infill", model=repeater, **gap).json()["content"] == "ry"


def test_a_keystroke_prefills_only_itself(coder, openai_client):
    def uncached(typed):
        gap = {"prompt": "b = 2\n" * 40 + typed, "suffix": "\nc = 3" * 40}
        usage = complete(openai_client, model=coder, **gap).usage
        return usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens

    assert uncached("t") > 400
    assert [uncached("total"[:n]) for n in range(2, 6)] == [1] * 4


def test_response_fields_selects_the_replys_fields(coder, server):
    fields = ["content", "timings/prompt_per_token_ms", "tokens_cached", "unknown"]
    reply = server.post("/infill", model=coder, response_fields=fields, **GAP).json()
    assert list(reply) == fields[:3]


def test_a_long_prompt_is_truncated_on_infill_and_refused_elsewhere(coder, server):
    prefix = "b = 2\n" * 400
    reply = server.post("/infill", model=coder, input_prefix=prefix, input_suffix=prefix).json()
    assert (reply["content"], reply["truncated"]) == (WHOLE, True)
    assert "around the gap was truncated" in reply["warnings"][0]
    refused = server.post("/v1/completions", model=coder, prompt=prefix, suffix="x")
    assert refused.json()["error"]["code"] == "context_length_exceeded"


def test_an_empty_suffix_is_a_gap_only_from_an_editor(coder, server, ollama_client):
    assert ollama_client.generate(coder, "def f():\n", suffix="").response == WHOLE
    assert ollama_client.generate(coder, "Hi").response == "?"
    assert ollama_client.generate(coder, "Hi", suffix="", raw=True).response == "?"
    assert ollama_client.generate(PLAIN, "Hi", suffix="").response == "One two three"
    assert ollama_client.generate(coder, suffix="").done_reason == "load"
    # As Ollama's Go client writes a plain prompt.
    empty = {"suffix": "", "system": "", "template": "", "options": None, "stream": False}
    assert server.post("/api/generate", model=coder, prompt="Hi", **empty).json()["response"] == "?"


def test_ollamas_clients_are_shown_which_models_fill_gaps(coder, ollama_client):
    for model, fills_gaps in [(coder, True), (PLAIN, False)]:
        shown = ollama_client.show(model)
        assert ("insert" in shown.capabilities, ".Suffix" in shown.template) == (fills_gaps,) * 2


def test_llama_vims_request_is_answered(coder, server):
    options = {"samplers": ["top_k", "top_p", "infill"], "top_k": 40, "top_p": 0.9, "id_slot": 0}
    options |= {"cache_prompt": True, "t_max_prompt_ms": 500, "response_fields": ["content"]}
    assert server.post("/infill", model=coder, **GAP, **options).json() == {
        "content": WHOLE,
        "warnings": ["`samplers` was ignored, since there is no `infill` sampler"],
    }


def test_a_model_without_the_tokens_says_so(server, ollama_client):
    problem = "has no fill-in-the-middle tokens"
    assert problem in server.post("/infill", model=PLAIN, **GAP).json()["error"]["message"]
    assert problem in server.post("/v1/completions", model=PLAIN, prompt="a", suffix="b").text
    with pytest.raises(ollama.ResponseError, match=problem):
        ollama_client.generate(PLAIN, "a", suffix="b")
