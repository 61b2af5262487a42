"""The loopback port of commands and of launched agents."""

import time

import httpx
import pytest

from fireside.cli import client
from fireside.runtime.core import logfile
from fireside.runtime.core.errors import NotFound
from fireside.runtime.core.requests import LoadRequest, Target
from fireside.runtime.core.settings import LoadOptions
from fireside.runtime.engine.cache import disk
from fireside.runtime.ipc import discovery
from tests.conftest import fireside
from tests.runtime.server.conftest import HI, PLAIN, store
from tests.support.processes import request_stop
from tests.support.scripted import scripted_model
from tests.support.servers import serving, wait_for


def launch(model, **flags):
    return client.endpoint(LoadRequest(Target(model), LoadOptions(**flags)))


def ask(endpoint, model, key=None, messages=HI):
    headers, body = {"x-api-key": key or endpoint.key}, {"model": model, "messages": messages}
    url = f"{endpoint.url}/v1/chat/completions"
    return httpx.post(url, json=body, headers=headers, timeout=60, trust_env=False)


def said(endpoint, model):
    return ask(endpoint, model).json()["choices"][0]["message"]["content"]


def test_the_background_server_stays_while_an_agent_runs(home, tmp_path, monkeypatch):
    monkeypatch.setenv("FIRESIDE_KEEP_ALIVE", "0")
    file = scripted_model(tmp_path / "local.gguf", ["Mine"])
    with launch(str(file), parallel=3) as endpoint:
        assert (endpoint.model, said(endpoint, "local")) == ("local", "Mine")
        assert ask(endpoint, "local", "another key").status_code == 401
        assert fireside("stop").stderr == f"unloaded {file}\n"
        with serving() as server:
            assert "another server" in server.log
        time.sleep(2)
        assert said(endpoint, "claude-haiku-4-5") == "Mine"
        assert [status.parallel for status in client.ps()] == [3]
    wait_for(lambda: not discovery.read_records())


def test_serve_shares_its_models_with_an_agent_but_not_its_key_or_default(home, tmp_path):
    other = store(tmp_path, "test/other", ["Other"])
    with serving(store(tmp_path, PLAIN, ["One"]), "--api-key", "k") as server:
        with pytest.raises(NotFound), launch("absent"):
            pass
        with launch(other) as endpoint:
            assert [said(endpoint, name) for name in ["", "x", PLAIN]] == ["Other", "Other", "One"]
            server.http.headers["x-api-key"] = "k"
            assert (server.say(), server.chat(model="x").status_code) == ("One", 404)
            assert len(server.http.get("/api/ps").json()["models"]) == 2
            request_stop(server.process)
            assert server.process.wait(20) == 0


def test_only_the_token_opens_the_commands_routes(home, tmp_path):
    def status(path, key):
        headers = {"x-api-key": key} if key else {}
        return httpx.get(record.url + path, headers=headers, trust_env=False).status_code

    with serving(store(tmp_path, PLAIN, ["One"]), "--api-key", "api-key") as server:
        [record] = discovery.read_records().values()
        with launch(PLAIN) as agent:
            assert status("/v1/models", agent.key) == status("/fireside/ps", record.token) == 200
            log = logfile.path().read_text()
            for key in ["", "api-key", record.proof, agent.key]:
                assert status("/fireside/ps", key) == status("/fireside/handshake", key) == 401
            assert status("/v1/models", "") == status("/health", "api-key") == 401
            assert logfile.path().read_text() == log
        wait_for(lambda: status("/v1/models", agent.key) == 401)
        server.http.headers["x-api-key"] = "api-key"
        assert server.http.get("/fireside/ps").status_code == 404


@pytest.mark.parametrize(("flags", "is_cached"), [({}, True), ({"disk_cache": 0}, False)])
def test_an_agents_prompts_stay_off_the_disk_if_its_launch_says_so(
    home, tmp_path, flags, is_cached
):
    with launch(store(tmp_path, PLAIN, ["One"], context=8192), **flags) as endpoint:
        assert ask(endpoint, "", messages=[{"role": "user", "content": "x" * 5000}]).is_success
    fireside("stop")
    assert (disk.usage()[0] > 0) == is_cached


def test_a_flag_beats_its_preset_for_that_command_alone(home, tmp_path):
    store(tmp_path, PLAIN, ["One"])
    (home / "config.toml").write_text(
        f'threads = 1\n[presets.p]\nmodel = "{PLAIN}"\nparallel = 2\n'
    )
    for flags, parallel in [(["--parallel", 5], 5), ([], 2)]:
        assert fireside("chat", "p", "Hi", *flags).stdout == "One\n"
        assert [status.parallel for status in client.ps()] == [parallel]
