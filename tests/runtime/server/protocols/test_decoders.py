"""Any body gets a reply or a 4xx error, and never a 500."""

import base64
import copy
import io
import json
import random
import socket

import pytest
from PIL import Image

from fireside.runtime.generation.generate import MAX_MESSAGES
from fireside.runtime.server.http import body as limits
from tests.runtime.server.conftest import FUNCTIONS, HI, PLAIN, TOOLS, TOTAL
from tests.support.models import install, real_model, real_projector

SAMPLING = {"temperature": 0.5, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "seed": 1}
SAMPLING |= {"repeat_penalty": 1.1, "presence_penalty": 0.1, "frequency_penalty": 0.1}
SAMPLING |= {"dry_multiplier": 0.8, "dry_base": 2, "dry_allowed_length": 1}
SAMPLING |= {"dry_penalty_last_n": -1, "dry_sequence_breakers": ["\n"]}
CALL = {"id": "a", "type": "function", "function": {"name": "time", "arguments": "{}"}}
TEXT = {"type": "text", "text": "Hi"}
TURNS = [
    {"role": "system", "content": "Help"},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "So", "thinking": "hm", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "a", "content": "noon"},
]
CHAT = SAMPLING | {
    "messages": [*TURNS, {"role": "user", "content": [TEXT]}],
    "tools": TOOLS[:1],
    "tool_choice": "auto",
    "n": 1,
    "stop": ["x"],
    "logit_bias": {"5": 1},
    "logprobs": True,
    "top_logprobs": 1,
    "thinking_budget": 5,
    "thinking_seconds": 5,
    "reasoning": {"enabled": True, "max_tokens": 5},
    "reasoning_effort": "low",
    "chat_template_kwargs": {"enable_thinking": True, "messages": 1},
}
MESSAGES = {
    "system": [TEXT],
    "messages": [
        *HI,
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "a", "name": "t", "input": {}}],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "1"}]},
    ],
    "tools": [{"type": "custom", "name": "t", "input_schema": TOTAL}],
    "tool_choice": {"type": "tool", "name": "t"},
    "thinking": {"type": "enabled", "budget_tokens": 3},
    "stop_sequences": ["x"],
}
CUSTOM = {"type": "custom", "name": "c", "format": {"syntax": "regex", "definition": "x"}}
NAMESPACE = {"type": "namespace", "name": "n", "description": "d", "tools": [CUSTOM]}
OPTIONS = SAMPLING | {"stop": ["x"], "num_predict": 4}
BODIES = {
    "/v1/chat/completions": CHAT,
    "/apply-template": CHAT,
    "/v1/completions": {"prompt": [[5, 6], "a"], "logprobs": 1, "grammar": 'root ::= "a"'},
    "/v1/responses": {
        "instructions": "Help",
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}]},
            {"type": "function_call", "call_id": "a", "name": "time", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": "noon"},
            {"type": "custom_tool_call", "call_id": "b", "name": "c", "input": "x"},
            {"type": "tool_search_call", "call_id": "c", "arguments": {}},
            {"type": "tool_search_output", "call_id": "c", "tools": [NAMESPACE]},
        ],
        "tools": [{"type": "function", **FUNCTIONS[1]}],
        "text": {"format": {"type": "json_schema", "schema": TOTAL}},
        "max_output_tokens": 4,
        "metadata": {"a": "b"},
    },
    "/v1/messages": MESSAGES,
    "/v1/messages/count_tokens": MESSAGES,
    "/v1/embeddings": {"input": ["a", [5]], "dimensions": 2, "encoding_format": "base64"},
    "/api/chat": {"messages": TURNS, "tools": TOOLS[:1], "think": "low", "options": OPTIONS},
    "/api/generate": {"prompt": "Hi", "format": TOTAL, "keep_alive": "5m", "options": OPTIONS},
    "/api/embed": {"input": "a", "truncate": True},
    "/api/embeddings": {"prompt": "a", "keep_alive": "5m"},
    "/v1/rerank": {"query": "a", "documents": ["b", {"text": "c"}], "top_n": 1},
    "/infill": {"input_prefix": "a", "input_suffix": "b", "input_extra": [{"text": "c"}]},
    "/api/show": {},
    "/tokenize": {"content": "Hi", "add_special": True},
    "/detokenize": {"tokens": [5, 6]},
}
ODD = [None, True, 0, -1, -2, 0.5, 1e-300, 1e308, 2**31, 2**63, -(2**64), 10**400, float("nan")]
ODD += ["", " ", "\0", "\ud800", "+", "../x", "é" * 600, "<|im_end|>", "{{ 1 }}", "null"]
ODD += [[], [[]], [None], [-1], [2**31 - 1], [""], {}, {"": None}, {"type": []}, {"type": "text"}]
ODD += [json.loads("[" * 90 + "]" * 90), json.loads('{"items":' * 90 + "{}" + "}" * 90)]


def json_positions(value):
    """Every (container, key) within a JSON value."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from json_positions(value[key])


@pytest.mark.parametrize("path", BODIES)
def test_odd_values_get_a_reply_or_a_refusal(server, path):
    rng = random.Random(path)
    valid = {"model": "test/thinker", "max_tokens": 4, "stream": False} | BODIES[path]
    statuses = set()
    for _ in range(80):
        body = json.loads(json.dumps(valid))
        container, key = rng.choice(list(json_positions(body)))
        container[key] = copy.deepcopy(rng.choice(ODD))
        response = server.http.post(path, content=json.dumps(body))
        assert response.status_code in (200, 400, 404), (key, container[key], response.text)
        statuses.add(response.status_code)
    assert 400 in statuses


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"", "not valid JSON"),
        (b'{"messages": "\xff"}', "not valid JSON"),
        (b"[]", "must be a JSON object"),
        (b"[" * 101 + b"]" * 101, "more than 100 levels"),
        (b"[" * 500_000, "more than 100 levels"),
        (b"[" + b"[]," * limits.MAX_VALUES, "more than 2,000,000"),
        (json.dumps({"messages": HI * (MAX_MESSAGES + 1)}).encode(), "at most 10,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_or_oversized_body_is_rejected_with_the_reason(server, content, problem):
    response = server.http.post("/v1/chat/completions", content=content)
    assert response.status_code == 400
    assert problem in response.json()["error"]["message"]


def test_a_body_may_have_crlf_and_a_byte_order_mark(server):
    text = json.dumps({"model": PLAIN, "messages": HI}, indent=2).replace("\n", "\r\n")
    assert server.http.post("/v1/chat/completions", content=text.encode("utf-8-sig")).is_success


def test_a_large_body_overflows_the_context_and_a_larger_one_gets_413(server):
    assert server.chat("7 " * 2**20).json()["error"]["code"] == "context_length_exceeded"
    whole = b" " * (limits.MAX_BYTES + 1)
    for content in [whole, iter([whole])]:
        response = server.http.post("/v1/chat/completions", content=content)
        assert response.status_code == 413
        assert "64 MiB" in response.json()["error"]["message"]


def with_image(url, data):
    """A request with one image in each protocol, as a URL or as base64 as that protocol has it."""
    ask = "What is this?"
    source = {"type": "base64", "media_type": "image/png", "data": data}
    contents = {
        "/v1/chat/completions": {"type": "image_url", "image_url": {"url": url}},
        "/v1/messages": {"type": "image", "source": source if data != url else {"url": url}},
    }
    bodies = {
        path: {"messages": [{"role": "user", "content": [image, {"type": "text", "text": ask}]}]}
        for path, image in contents.items()
    }
    parts = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": ask}]
    return bodies | {
        "/v1/responses": {"input": [{"role": "user", "content": parts}]},
        "/api/chat": {"messages": [{"role": "user", "content": ask, "images": [data]}]},
        "/api/generate": {"prompt": ask, "images": [data]},
    }


def test_no_protocol_fetches_a_url_or_opens_a_path(server, tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        mock = f"http://127.0.0.1:{listener.getsockname()[1]}/a.png"
        for url in [mock, (tmp_path / "a.png").as_uri()]:
            for path, body in with_image(url, url).items():
                response = server.post(path, **body)
                assert (response.status_code, "inline" in response.text) == (400, True)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_an_inline_image_reaches_the_engine_in_every_protocol(server):
    # Encoding an image takes a CPU many seconds. This one is refused once its size is read.
    file = io.BytesIO()
    Image.new("1", (9000, 9000)).save(file, "PNG")
    data = base64.b64encode(file.getvalue()).decode()
    name = install(real_model("smolvlm"), "test/eyes", real_projector("smolvlm"))
    assert "vision" in server.post("/api/show", model=name).json()["capabilities"]
    for path, body in with_image(f"data:image/png;base64,{data}", data).items():
        for model, problem in [(name, "64 million"), (PLAIN, "image")]:
            response = server.post(path, model=model, **body)
            assert (response.status_code, problem in response.text) == (400, True)
