"""The loopback port of commands and of launched agents."""

import time

import httpx
import pytest

from fireside.cli import client
from fireside.runtime.core import logfile
from fireside.runtime.core.errors import NotFound
from fireside.runtime.core.requests import Target
from fireside.runtime.ipc import discovery
from tests.conftest import fireside
from tests.runtime.server.conftest import HI, PLAIN, store
from tests.support.scripted import scripted_model
from tests.support.servers import serving, wait_for


def ask(endpoint, model, key=None):
    headers, body = {"x-api-key": key or endpoint.key}, {"model": model, "messages": HI}
    url = f"{endpoint.url}/v1/chat/completions"
    return httpx.post(url, json=body, headers=headers, timeout=60, trust_env=False)


def said(endpoint, model):
    return ask(endpoint, model).json()["choices"][0]["message"]["content"]


def test_the_background_server_stays_while_an_agent_runs(home, tmp_path, monkeypatch):
    monkeypatch.setenv("FIRESIDE_KEEP_ALIVE", "0")
    file = scripted_model(tmp_path / "local.gguf", ["Mine"])
    with client.endpoint(Target(str(file), ctx=512)) as endpoint:
        assert (endpoint.model, said(endpoint, "local")) == ("local", "Mine")
        assert ask(endpoint, "local", "another key").status_code == 401
        assert fireside("stop").stderr == f"unloaded {file}\n"
        with serving() as server:
            assert "another server" in server.log
        time.sleep(2)
        assert said(endpoint, "claude-haiku-4-5") == "Mine"
        assert [status.name for status in client.ps()] == [str(file)]
    wait_for(lambda: not discovery.read_records())


def test_serve_shares_its_models_with_an_agent_but_not_its_key_or_default(home, tmp_path):
    other = store(tmp_path, "test/other", ["Other"])
    with serving(store(tmp_path, PLAIN, ["One"]), "--api-key", "k") as server:
        with pytest.raises(NotFound), client.endpoint(Target("absent")):
            pass
        with client.endpoint(Target(other)) as endpoint:
            assert [said(endpoint, name) for name in ["", "x", PLAIN]] == ["Other", "Other", "One"]
            server.http.headers["x-api-key"] = "k"
            assert (server.say(), server.chat(model="x").status_code) == ("One", 404)
            assert len(server.http.get("/api/ps").json()["models"]) == 2
            server.process.terminate()
            assert server.process.wait(20) == 0


def test_only_the_token_opens_the_commands_routes(home, tmp_path):
    def status(path, key):
        headers = {"x-api-key": key} if key else {}
        return httpx.get(record.url + path, headers=headers, trust_env=False).status_code

    with serving(store(tmp_path, PLAIN, ["One"]), "--api-key", "api-key") as server:
        [record] = discovery.read_records().values()
        with client.endpoint(Target(PLAIN)) as agent:
            assert status("/v1/models", agent.key) == status("/fireside/ps", record.token) == 200
            log = logfile.path().read_text()
            for key in ["", "api-key", record.proof, agent.key]:
                assert status("/fireside/ps", key) == status("/fireside/handshake", key) == 401
            assert status("/v1/models", "") == status("/health", "api-key") == 401
            assert logfile.path().read_text() == log
        wait_for(lambda: status("/v1/models", agent.key) == 401)
        server.http.headers["x-api-key"] = "api-key"
        assert server.http.get("/fireside/ps").status_code == 404
