import socket
import stat
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from fireside.cli import client
from fireside.runtime.core.errors import FiresideError
from fireside.runtime.ipc import background
from tests.conftest import fireside
from tests.support.models import install
from tests.support.scripted import scripted_model
from tests.support.servers import serving, wait_for


@pytest.fixture
def model(home, tmp_path):
    return install(scripted_model(tmp_path / "m.gguf", ["One", " two"]), "test/plain")


def servers():
    """The background servers that this test process started, and that still run."""
    children = psutil.Process().children()
    alive = [child for child in children if child.status() != psutil.STATUS_ZOMBIE]
    return [child for child in alive if "fireside.runtime.server" in child.cmdline()]


def start():
    before = servers()
    background.connect().close()
    client.ps()
    [server] = [server for server in servers() if server not in before]
    return server


def test_commands_at_once_share_one_server_in_place_of_a_stale_socket(model):
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(background.socket_path()))
    with ThreadPoolExecutor(6) as threads:
        replies = list(threads.map(lambda _: fireside("chat", model, "Hi").stdout, range(6)))
    assert replies == ["One two\n"] * 6
    assert background.log_path().read_text().count("/fireside/chat 200") == 6
    assert stat.S_IMODE(background.socket_path().stat().st_mode) == 0o600

    header, row = fireside("ps").stdout.splitlines()
    assert header.split() == ["NAME", "DEVICE", "MEMORY", "CONTEXT", "REQUESTS", "DRAFT", "HEAD"]
    assert (row.split()[:2], "4,096" in row) == ([model, "CPU"], True)
    assert fireside("stop", model).stderr == f"unloaded {model}\n"
    assert fireside("stop", model).returncode == 1
    assert fireside("ps", "--json").stdout == "[]\n"


def test_stop_ends_the_server(home):
    server = start()
    assert fireside("stop").returncode == 0
    assert background.connect(start=False) is None
    wait_for(lambda: server not in servers())


def test_an_idle_server_exits(model, monkeypatch):
    monkeypatch.setenv("FIRESIDE_KEEP_ALIVE", "0")
    assert fireside("chat", model, "Hi").stdout == "One two\n"
    wait_for(lambda: not background.socket_path().exists())


def test_a_wrong_keep_alive_is_named(model, monkeypatch):
    monkeypatch.setenv("FIRESIDE_KEEP_ALIVE", "5m")
    assert "FIRESIDE_KEEP_ALIVE is '5m'" in fireside("chat", model, "Hi").stderr


def test_a_server_of_another_version_is_replaced(home):
    old = start()
    path = background.socket_path()
    renamed = path.rename(path.with_name(path.name.replace(background.VERSION, "0.0.0")))
    new = start()
    wait_for(lambda: old not in servers())
    assert (new in servers(), renamed.exists()) == (True, False)


def test_serve_takes_the_socket_from_an_idle_server_but_not_from_another_serve(model):
    idle = start()
    with serving(model):
        wait_for(lambda: idle not in servers())
        with serving() as second:
            assert "another server" in second.log
        assert [status.name for status in client.ps()] == [model]
    assert not background.socket_path().exists()


def test_a_folder_that_others_can_enter_is_refused(monkeypatch):
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setenv("XDG_RUNTIME_DIR", folder)
        assert background.socket_path().is_relative_to(Path(folder))
        background.socket_path().parent.chmod(0o755)
        with pytest.raises(FiresideError, match="not a private folder"):
            background.socket_path()
