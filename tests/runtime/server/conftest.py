"""One server with scripted models, shared by the protocol tests."""

import anthropic
import ollama
import openai
import pytest

from tests.conftest import isolate
from tests.support.models import install
from tests.support.scripted import scripted_model
from tests.support.servers import serving
from tests.support.sources import real_template

THINKER, CALLER, PLAIN, ENDLESS = "test/thinker", "test/caller", "test/plain", "test/endless"

THOUGHT = ["<think>", "add", " up", "</think>", "\n\n", "Seven", " in", " all"]
CALLS = [
    "Checking.",
    '\n<tool_call>\n{"name": "weather", "arguments": {"city": ',
    '"Os',
    'lo"}',
    '}\n</tool_call>\n<tool_call>\n{"name": "time", "arguments": {"zone": ',
    '"CET"}',
    "}\n</tool_call>",
]
EXPECTED_CALLS = [("weather", {"city": "Oslo"}), ("time", {"zone": "CET"})]


def _function(name, field):
    properties = {field: {"enum": ["Oslo", "CET"]}}
    schema = {"type": "object", "properties": properties, "required": [field]}
    return {"name": name, "parameters": schema | {"additionalProperties": False}}


FUNCTIONS = [_function("weather", "city"), _function("time", "zone")]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
TOTAL = {
    "type": "object",
    "properties": {"total": {"type": "integer", "minimum": 0, "maximum": 99}},
    "required": ["total"],
    "additionalProperties": False,
}
HI = [{"role": "user", "content": "Hi"}]


def store(folder, name, script, *args, **options):
    path = folder / f"{name.replace('/', '-')}.gguf"
    return install(scripted_model(path, script, *args, **options), name)


def store_endless(folder):
    return store(folder, ENDLESS, ["la", "la"], context=2**18)


@pytest.fixture(scope="package")
def shared_home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    with pytest.MonkeyPatch.context() as patch:
        isolate(folder, patch)
        store(folder, THINKER, THOUGHT, real_template("Qwen-Qwen3-0.6B"))
        calling = real_template("Qwen-Qwen2.5-7B-Instruct")
        store(folder, CALLER, CALLS, calling, tags=[], cues={"<tool_response>": ["Sunny"]})
        store(folder, PLAIN, ["One", " two", " three"])
        store_endless(folder)
        yield folder


@pytest.fixture(scope="package")
def server(shared_home):
    with serving(THINKER) as running:
        yield running


@pytest.fixture(scope="package")
def openai_client(server):
    options = {"max_retries": 0, "_strict_response_validation": True}
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", **options) as client:
        yield client


@pytest.fixture(scope="package")
def anthropic_client(server):
    with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture(scope="package")
def ollama_client(server):
    return ollama.Client(server.url)
