"""On every route, a field is obeyed, refused, or named in the reply's warnings."""

import json
from itertools import count

import pytest

from fireside.runtime.core.requests import ChatRequest, Target
from fireside.runtime.core.settings import Sampling
from fireside.runtime.server.protocols.fields import apply_sampling_options
from tests.runtime.server.conftest import CALLER, HI, PLAIN, TOOLS, TOTAL, store

ROUTES = {
    "/v1/chat/completions": {"messages": HI},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": HI},
    "/api/chat": {"messages": HI},
    "/api/generate": {"prompt": "Hi"},
}
every_route = pytest.mark.parametrize("path", ROUTES)


def ask(server, path, stream=False, **options):
    options = {"options": options} if path.startswith("/api/") else options
    return server.post(path, model=PLAIN, stream=stream, **ROUTES[path], **options)


@every_route
def test_an_unsupported_field_is_refused_by_name(server, path):
    for name, value in {
        "top_n_sigma": 1.5,
        "bad_words": ["two"],
        "allowed_token_ids": [5],
        "min_tokens": 9,
        "mirostat": 2,
        "samplers": ["temperature", "top_k"],
        "repeat_last_n": -2,
    }.items():
        refusal = ask(server, path, **{name: value})
        assert (refusal.status_code, name in refusal.text) == (400, True)


@every_route
def test_the_neutral_defaults_that_front_ends_send_are_accepted(server, path):
    defaults = {"top_n_sigma": 0, "typical_p": 1.0, "tfs_z": 1, "mirostat": 0, "mirostat_tau": 5}
    defaults |= {"xtc_probability": 0, "xtc_threshold": 0.1, "min_keep": 0, "repeat_last_n": 0}
    defaults |= {"bad_words": [], "stop_token_ids": [], "grammar": "", "length_penalty": 1}
    defaults |= {"skip_special_tokens": True, "num_ctx": 2048, "user": "ada", "unheard_of": None}
    defaults["samplers"] = ["penalties", "top_k", "tfs_z", "typ_p", "top_p", "min_p", "temperature"]
    response = ask(server, path, **defaults)
    assert ("One two three" in response.text, "warnings" in response.json()) == (True, False)


@pytest.fixture(scope="module")
def third_token(server):
    def text(token):
        return server.post("/detokenize", model=PLAIN, tokens=[token]).json()["content"]

    return next(token for token in count(256) if text(token) == " three")


@every_route
def test_stop_tokens_end_the_reply(server, path, third_token):
    assert '"One two"' in ask(server, path, stop_token_ids=[third_token]).text
    assert ask(server, path, stop_token_ids=[10**9]).status_code == 400


@every_route
def test_an_unknown_field_is_named_in_the_reply_whole_and_streamed(server, path):
    warnings = ["these fields were ignored: `temprature`, `top_a`"]
    assert ask(server, path, top_a=0.2, temprature=0).json()["warnings"] == warnings
    streamed = ask(server, path, stream=True, top_a=0.2, temprature=0).text
    assert streamed.count(f'"warnings":{json.dumps(warnings)}') == 1
    assert "temprature" not in server.log


def test_a_list_of_samplers_turns_the_others_off():
    fields = {"samplers": ["top_k", "xtc", "min_p"], "top_k": 5, "temperature": 0.2, "top_p": 0.5}
    penalties = {"repeat_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
    assert apply_sampling_options(ChatRequest(Target(""), ""), fields, []).sampling == Sampling(
        top_k=5, temperature=1, top_p=1, dry_multiplier=0, **penalties
    )


def test_openais_sdk_shows_skipped_tools_and_parts_of_messages(openai_client):
    messages = [{"role": "user", "name": "ada", "content": "Hi", "images": ["AAAA"]}]
    reply = openai_client.chat.completions.create(
        model=PLAIN, messages=messages, tools=[{"type": "web_search"}], n=2
    )
    assert reply.warnings == [
        "skipped a tool of type 'web_search', which only its own provider has",
        "these keys of messages were ignored: `images`",
        "the model is not shown the `name` of a message's author",
    ]


def test_anthropics_sdk_shows_skipped_tools_and_blocks(anthropic_client):
    blocks = [{"type": "redacted_thinking", "data": "x"}, {"type": "text", "text": "Hello"}]
    request = {"model": PLAIN, "messages": [*HI, {"role": "assistant", "content": blocks}, *HI]}
    request["tools"] = [{"type": "web_search_20250305", "name": "web_search"}]
    tool, block = anthropic_client.messages.create(**request, max_tokens=9).warnings
    assert ("web_search_20250305" in tool, "redacted_thinking" in block) == (True, True)
    assert anthropic_client.messages.count_tokens(**request).warnings == [tool, block]


def test_an_option_outside_ollamas_options_is_named(server):
    reply = server.post("/api/chat", model=PLAIN, messages=HI, temperature=0, stream=False)
    assert reply.json()["warnings"] == ["these fields were ignored: `temperature`"]


def test_an_empty_answer_and_unavailable_thinking_give_warnings(server, shared_home):
    reply = server.chat(model=store(shared_home, "test/mute", []), think=True).json()
    no_thought, no_answer = reply["warnings"]
    assert ("not a thinking model" in no_thought, "without an answer" in no_answer) == (True, True)


def test_a_call_of_a_tool_that_is_not_allowed_gives_a_warning(server):
    allowed = {"mode": "auto", "tools": TOOLS[1:]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    reply = server.chat(model=CALLER, tools=TOOLS, tool_choice=choice).json()
    assert reply["warnings"] == ["the model called 'weather', which is not an allowed tool"]


def test_descriptions_and_examples_reach_the_prompt(server):
    format = {"type": "json_schema", "json_schema": {"schema": TOTAL, "description": "In cents"}}
    function = {"name": "f", "input_schema": TOTAL, "input_examples": [{"total": 42}]}
    for fields, texts in [
        ({"response_format": format}, ["In cents"]),
        ({"tools": [{"type": "function", "function": function}]}, ["maximum", "42"]),
    ]:
        prompt = server.post("/apply-template", model=CALLER, messages=HI, **fields).json()[
            "prompt"
        ]
        assert all(text in prompt for text in texts)


def test_instructions_after_the_billing_line_are_kept(server):
    def count(system):
        return server.post("/v1/messages/count_tokens", model=PLAIN, messages=HI, system=system)

    assert count("x-anthropic-billing-header: a\nBe brief").json() == count("Be brief").json()


@pytest.mark.parametrize(
    ("path", "key"), [("/v1/messages", "messages"), ("/v1/responses", "input")]
)
def test_another_protocols_keys_are_named(server, path, key):
    fields = {key: [HI[0] | {"name": "ada"}], "reasoning": {"exclude": True}}
    name, thought = server.post(path, model=PLAIN, **fields).json()["warnings"]
    assert ("`name`" in name, "the thought is sent" in thought) == (True, True)


def test_input_under_the_other_routes_field_is_refused(server):
    assert server.post("/api/chat", model=PLAIN, prompt="Hi").status_code == 400
    assert server.post("/api/generate", model=PLAIN, messages=HI).status_code == 400
