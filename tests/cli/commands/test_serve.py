"""`fireside serve` takes its options from config.toml, and can be found while it runs."""

import socket

import pytest

from fireside.runtime.ipc import discovery
from tests.conftest import fireside
from tests.runtime.server.conftest import HI, PLAIN, store
from tests.support.processes import interrupt
from tests.support.servers import serving, wait_for


@pytest.fixture
def taken():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


def test_options_come_from_the_config_and_flags_beat_them(home, tmp_path, taken):
    store(tmp_path, PLAIN, ["One"])
    (home / "mine.jinja").write_text("Mine: {{ messages[0].content }}")
    (home / "config.toml").write_text(
        f'threads = 1\nmodel = "{PLAIN}"\nport = {taken}\napi-key = "open"\ncatch_all = true\n'
        'allow_host = ["llm.example"]\nkeep_alive = 0.5\ntemplate = "mine.jinja"\n'
    )
    assert f"port {taken} is in use" in fireside("serve").stderr
    assert f"error: port {taken} is in use" in fireside("logs").stdout
    with serving() as server:
        assert server.chat().status_code == 401
        server.http.headers.update({"x-api-key": "open", "Host": "llm.example"})
        prompt = server.post("/apply-template", model="unknown", messages=HI).json()["prompt"]
        assert prompt.endswith("Mine: Hi")
        wait_for(lambda: not server.http.get("/api/ps").json()["models"])


def test_ps_and_doctor_show_the_address_for_as_long_as_it_is_served(home):
    with serving() as server:
        assert f"serving on {server.url}\n" in fireside("ps").stderr
        assert f"{server.url}, served by process {server.pid}" in fireside("doctor").stdout
        server.kill()
        assert discovery.api_urls() == {}
    with serving() as server:
        assert discovery.api_urls() == {server.pid: server.url}
    assert not discovery.read_records()


def test_commands_go_to_the_second_server_when_the_first_ends(home):
    with serving() as first, serving() as second:
        interrupt(first.process)
        first.process.wait(20)
        assert fireside("ps").stderr == f"serving on {second.url}\nno model is loaded\n"
        assert f"[{second.pid}] GET /fireside/ps 200" in fireside("logs").stdout
