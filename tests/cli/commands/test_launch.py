"""`fireside launch`, with stand-ins that read their settings as the real agents do."""

import json
import os
import signal
import socket
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from fireside.cli.agents import AGENTS
from fireside.runtime.core import system
from tests.conftest import fireside
from tests.support.processes import write_program
from tests.support.scripted import scripted_model
from tests.support.servers import serving
from tests.support.shell import shared_home, start

STAND_IN = """
import json, os, sys, urllib.request
name, args, env = os.path.basename(sys.argv[0]), sys.argv[1:], os.environ
flags = dict(arg.removeprefix("--config=").split("=", 1) for arg in args if "=" in arg)
file = flags.get("--model-metadata-file")
if name == "claude":
    url, key = env["ANTHROPIC_BASE_URL"] + "/v1", env["ANTHROPIC_AUTH_TOKEN"]
    model, ctx = env["ANTHROPIC_MODEL"], env["CLAUDE_CODE_MAX_CONTEXT_TOKENS"]
    timers = ["CLAUDE_ENABLE_STREAM_WATCHDOG", "CLAUDE_ENABLE_BYTE_WATCHDOG"]
    waits_ms = [300_000 for timer in [*timers, "API_FORCE_IDLE_TIMEOUT"] if env.get(timer) != "0"]
    waits_ms += [env["API_TIMEOUT_MS"], env["CLAUDE_ASYNC_AGENT_STALL_TIMEOUT_MS"]]
elif name == "codex":
    provider = "model_providers." + flags["model_provider"]
    url, key = flags[provider + ".base_url"], env[flags[provider + ".env_key"]]
    model, ctx = flags["model"], flags["model_context_window"]
    assert int(flags["model_auto_compact_token_limit"]) == int(ctx) * 3 // 4
    waits_ms = [flags[provider + ".stream_idle_timeout_ms"]]
elif name == "opencode":
    config = json.loads(env["OPENCODE_CONFIG_CONTENT"])
    provider, model = config["model"].split("/", 1)
    provider = config["provider"][provider]
    url, key = provider["options"]["baseURL"], provider["options"]["apiKey"]
    ctx = provider["models"][model]["limit"]["context"]
    waits_ms = [provider["options"]["headerTimeout"], provider["options"]["chunkTimeout"]]
else:
    url, key = flags["--openai-api-base"], env["AIDER_OPENAI_API_KEY"]
    model, limits = flags["--model"].split("/", 1)[1], json.load(open(file))[flags["--model"]]
    ctx = limits["max_input_tokens"] + limits["max_output_tokens"]
    waits_ms = [1000 * int(flags["--timeout"])]
body = json.dumps({"model": model, "messages": [{"role": "user", "content": "Hi"}]}).encode()
headers = {"Authorization": "Bearer " + key}
request = urllib.request.Request(url + "/chat/completions", body, headers)
said = json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]
seen = {"url": url, "key": key, "model": model, "ctx": int(ctx), "args": args, "file": file}
print(json.dumps(seen | {"said": said, "waits_ms": [*map(int, waits_ms)]}), flush=True)
sys.exit(int(sys.stdin.read() or 0))
"""


@pytest.fixture(scope="module", autouse=True)
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agents")
    for name in AGENTS:
        write_program(folder / name, STAND_IN)
    models = {"coder": {"script": ["Done"], "context": 65536}}
    with shared_home(tmp_path_factory, **models) as home, pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
        yield home


def launch(*args, status=0):
    with start("launch", *args) as process:
        out, err = process.communicate(str(status))
    assert process.returncode == status, err
    return json.loads(out), err


@pytest.mark.parametrize("name", AGENTS)
def test_each_agent_reaches_the_model_knows_its_context_and_waits_for_it(name):
    seen, err = launch(name, "t/coder", "--ctx", 3000, status=7)
    assert (seen["said"], seen["model"], seen["ctx"]) == ("Done", "t/coder", 3000)
    assert f"--ctx {AGENTS[name].min_ctx}" in err
    # JavaScript's timers fire at once when they are given more than 31 bits.
    assert all(3_600_000 < wait < 2**31 for wait in seen["waits_ms"])
    assert seen["key"] not in " ".join(seen["args"])
    assert not (seen["file"] and Path(seen["file"]).exists())


def test_what_follows_the_dashes_is_the_agents_even_without_a_model():
    passed = ["exec", "--ctx", "--", "-h", "$key", ""]
    seen, _ = launch("codex", "--", *passed)
    assert (seen["model"], seen["args"][-len(passed) :]) == ("t/coder", passed)


def test_a_models_file_works_under_a_server_with_a_key_and_past_a_proxy(tmp_path, monkeypatch):
    name = "my %OS% $key" if system.IS_WINDOWS else 'my "$key"'
    path = scripted_model(tmp_path / f"{name}.gguf", ["Mine"], context=32768)
    with serving("--api-key", "secret"), socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{closed.getsockname()[1]}")
        for variable in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(variable, raising=False)
        seen, err = launch("opencode", path)
    assert (seen["said"], seen["model"], seen["ctx"]) == ("Mine", name, 32768)
    assert urlsplit(seen["url"]).hostname == "127.0.0.1"
    assert "warning" not in err


@pytest.mark.posix("Windows has no SIGTERM")
def test_ctrl_c_is_left_to_the_agent_and_sigterm_reaches_it():
    with start("launch", "claude", "t/coder") as process:
        assert json.loads(process.stdout.readline())["said"] == "Done"
        process.send_signal(signal.SIGINT)
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 128 + signal.SIGTERM


def test_an_unknown_or_missing_agent_is_told_before_any_model_is_looked_for(monkeypatch, tmp_path):
    assert "claude, codex, opencode, aider" in fireside("launch", "cursor", "absent").stderr
    monkeypatch.setenv("PATH", str(tmp_path))
    missing = fireside("launch", "codex", "absent")
    assert (missing.returncode, "npm install -g @openai/codex" in missing.stderr) == (1, True)
