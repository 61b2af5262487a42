"""Every spelling of the options for thinking, on every route, and the report of a cut."""

import json

import ollama
import pytest

from fireside.runtime.core.requests import ChatRequest, Target
from fireside.runtime.server.protocols.thinking import apply_thinking_options
from fireside.templates.conversation import Conversation
from tests.runtime.server.conftest import HI, THINKER, store
from tests.support.sources import real_template

ROUTES = {
    "/v1/chat/completions": {"messages": HI},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": HI},
    "/api/chat": {"messages": HI},
    "/api/generate": {"prompt": "Hi"},
}
PROMPT_ROUTES = {
    path: {"messages": HI} for path in ["/apply-template", "/v1/messages/count_tokens"]
}
OFF = [
    {"enable_thinking": False},
    {"think": False},
    {"think": "false"},
    {"thinking": {"type": "disabled"}},
    {"reasoning": {"enabled": False}},
    {"reasoning": {"effort": "none"}},
    {"reasoning_effort": "none"},
    {"chat_template_kwargs": {"enable_thinking": False}},
]
ON = [
    {"enable_thinking": True},
    {"think": True},
    {"think": "high"},
    {"thinking": {"type": "enabled"}},
    {"thinking": {"type": "adaptive"}},
    {"reasoning": {"enabled": True}},
    {"reasoning": {"effort": "high"}},
    {"reasoning_effort": "high"},
    {"chat_template_kwargs": {"enable_thinking": True}},
]
BUDGETS = [
    {"thinking_budget": 4},
    {"reasoning_budget_tokens": 4},
    {"thinking_budget_tokens": 4},
    {"thinking_token_budget": "4"},
    {"thinking": {"type": "enabled", "budget_tokens": 4}},
    {"reasoning": {"max_tokens": 4}},
]


def post(server, path, fields, **more):
    return server.post(path, **(ROUTES | PROMPT_ROUTES)[path], **{"stream": False} | fields | more)


@pytest.fixture(scope="module")
def endless_thinker(shared_home):
    script = {"": ["<think>", "hm", "hm"], "</think>": ["\n\n", "Seven"]}
    return store(shared_home, "test/endless-thought", script, real_template("Qwen-Qwen3-0.6B"))


@pytest.mark.parametrize("path", ROUTES)
def test_every_switch_is_obeyed(server, path):
    for fields in OFF + ON:
        reply = post(server, path, fields).text
        assert ("Seven in all" in reply, "add up" in reply) == (True, fields in ON), fields
        assert "thinking_cut" not in reply


@pytest.mark.parametrize("path", PROMPT_ROUTES)
def test_the_routes_that_show_a_prompt_obey_them_too(server, path):
    [off] = {post(server, path, fields).text for fields in OFF}
    assert off not in {post(server, path, fields).text for fields in ON}


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize("stream", [False, True])
def test_every_budget_is_obeyed_and_reported_once(server, endless_thinker, path, stream):
    limits = [(fields, "budget") for fields in BUDGETS] + [({"thinking_seconds": 0}, "time")]
    for fields, reason in limits:
        reply = post(server, path, fields, model=endless_thinker, stream=stream).text
        assert reply.count("thinking_cut") == reply.count(f'"thinking_cut":"{reason}"') == 1, fields


def test_the_official_clients_read_the_reason(
    endless_thinker, openai_client, anthropic_client, server
):
    request = {"model": endless_thinker, "extra_body": {"thinking_budget": 4}}
    chat, messages = openai_client.chat.completions, anthropic_client.messages
    *_, chunk = chat.create(messages=HI, stream=True, **request)
    *_, completed = openai_client.responses.create(input="Hi", stream=True, **request)
    *_, event, _ = messages.create(messages=HI, max_tokens=500, stream=True, **request)
    holders = [
        chat.create(messages=HI, **request).choices[0],
        chunk.choices[0],
        openai_client.responses.create(input="Hi", **request),
        completed.response,
        messages.create(messages=HI, max_tokens=500, **request),
        event.delta,
    ]
    assert [holder.thinking_cut for holder in holders] == ["budget"] * 6
    *_, line = post(
        server, "/api/chat", BUDGETS[0], model=endless_thinker, stream=True
    ).iter_lines()
    assert json.loads(line)["thinking_cut"] == "budget"
    assert ollama.ChatResponse(**json.loads(line)).done


def read(fields, **options):
    chat = apply_thinking_options(ChatRequest(Target(""), Conversation([])), fields, **options)
    return chat.input.think, chat.input.effort, chat.think_budget


ADAPTIVE, LOW = {"thinking": {"type": "adaptive"}}, {"output_config": {"effort": "low"}}


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({}, (None, None, None)),
        ({"reasoning": [], "reasoning_effort": "", "think": None}, (None, None, None)),
        (LOW, (True, "low", None)),
        (ADAPTIVE, (None, None, None)),
        (ADAPTIVE | LOW, (True, "low", None)),
        ({"enable_thinking": False, "reasoning_effort": "high"}, (False, None, None)),
        ({"think": True, "reasoning_effort": "none"}, (True, None, None)),
        ({"enable_thinking": False, "think": True}, (False, None, None)),
        ({"reasoning_effort": "max", "think": "low"}, (True, "max", None)),
        ({"thinking_budget": 0, "reasoning": {"max_tokens": 9}}, (None, None, 0)),
        ({"thinking_budget": -1}, (None, None, None)),
    ],
)
def test_a_switch_beats_an_effort_and_the_first_field_wins(fields, options):
    assert read(fields) == options


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({}, False),
        (LOW, False),
        ({"chat_template_kwargs": {"custom": 1}}, False),
        (LOW | {"chat_template_kwargs": {"enable_thinking": False}}, False),
        (LOW | ADAPTIVE, True),
    ],
)
def test_anthropics_route_thinks_only_if_a_field_opts_in(server, fields, thinks):
    reply = post(server, "/v1/messages", fields, model=THINKER).json()
    expected = ["thinking", "text"] if thinks else ["text"]
    assert [block["type"] for block in reply["content"]] == expected


@pytest.mark.parametrize("path", ROUTES | PROMPT_ROUTES)
def test_a_wrong_value_is_refused_with_the_right_ones(server, path):
    for fields, field, right in [
        ({"reasoning_effort": "hard"}, "reasoning_effort", "none, minimal, low, medium, high"),
        ({"output_config": {"effort": 3}}, "output_config.effort", "none, minimal, low"),
        ({"think": "hard"}, "think", "true, false or one of none"),
        ({"thinking": {"type": "on"}}, "thinking.type", "enabled, disabled or adaptive"),
        ({"thinking": True}, "thinking", "an object with `type` or `budget_tokens`"),
        ({"enable_thinking": True, "reasoning": {"enabled": 7}}, "reasoning.enabled", "true or"),
        ({"thinking_token_budget": -2}, "thinking_token_budget", "-1 for no limit"),
        ({"thinking_seconds": "10s"}, "thinking_seconds", "a number of seconds"),
        ({"chat_template_kwargs": "x"}, "chat_template_kwargs", "an object"),
    ]:
        response = post(server, path, fields)
        assert response.status_code == 400, fields
        assert f"`{field}` has an invalid value: " in response.text and right in response.text
