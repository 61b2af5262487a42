"""`fireside service`, against stand-ins for systemd and launchd that really run the server."""

import random
import socket
import stat

import httpx
import pytest

from fireside.cli.service.systemd import Systemd
from tests.conftest import fireside
from tests.runtime.server.conftest import HI
from tests.support import service_managers as managers
from tests.support.scripted import scripted_model

FILES = {
    "systemctl": ".config/systemd/user/fireside.service",
    "launchctl": "Library/LaunchAgents/fireside.serve.plist",
}
ODD = 'a "b" 100% ${HOME} \\n <&> é'


@pytest.fixture(params=FILES)
def file(request, home, tmp_path, monkeypatch):
    """Where the service's definition goes."""
    managers.put_on_path(request.param, tmp_path, monkeypatch)
    yield tmp_path / FILES[request.param]
    managers.stop(managers.state())


def test_a_service_serves_its_options_and_survives_a_bad_change(file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scripted_model(tmp_path / f"{ODD}.gguf", ["One"])
    (tmp_path / "t.jinja").write_text("Mine: {{ messages[0].content }}")
    options = ["--port", 0, "--ctx", 512, "--template", "t.jinja", "--api-key", "a $ecret%"]
    options += ["--catch-all", "--no-disk-cache", "--keep-alive", -1, "--allow-host", "a.example"]
    done = fireside("service", "install", f"./{ODD}.gguf", *options)
    assert done.returncode == 0, done.stderr
    assert done.stdout.strip() in fireside("service", "status").stdout
    assert (managers.state()["enabled"], stat.S_IMODE(file.stat().st_mode)) == (True, 0o600)
    assert "ecret" not in " ".join(managers.running(managers.state()).cmdline())

    url, key = done.stdout.split()[-1], {"x-api-key": "a $ecret%", "Host": "a.example"}
    with httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
        assert http.get("/props").status_code == 401
        assert http.get("/props", headers=key).json()["default_generation_settings"]["n_ctx"] == 512
        sent = http.post("/apply-template", headers=key, json={"model": "any", "messages": HI})
        assert sent.json()["prompt"].endswith("Mine: Hi")

    before = file.read_bytes()
    (tmp_path / "cut.gguf").write_bytes(b"GGUF")
    refused = fireside("service", "install", "./cut.gguf", "--port", 0)
    assert "cut.gguf is truncated" in refused.stderr and "earlier options" in refused.stderr
    assert (refused.returncode, file.read_bytes()) == (1, before)
    server = managers.running(managers.state())
    assert "--ctx=512" in server.cmdline()

    assert fireside("service", "remove").returncode == 0
    assert not (file.exists() or managers.running(managers.state()) or managers.state()["enabled"])


def test_a_service_that_cannot_start_is_not_left_behind(file):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = fireside("service", "install", "--port", taken.getsockname()[1])
    assert (done.returncode, "is in use" in done.stderr) == (1, True)
    assert not (file.exists() or managers.state()["enabled"])
    status = fireside("service", "status")
    assert (status.returncode, "no service is installed" in status.stderr) == (1, True)


def test_an_unreachable_manager_is_reported(file, tmp_path):
    (tmp_path / "manager.json").write_text('{"unreachable": true}')
    done = fireside("service", "install", "--port", 0)
    assert (done.returncode, "No medium found" in done.stderr, file.exists()) == (1, True, False)


def test_the_users_own_file_is_left_alone(file):
    file.parent.mkdir(parents=True)
    file.write_text("mine")
    for action in (["install", "--port", 0], ["remove"]):
        assert "was not written by fireside" in fireside("service", *action).stderr
    assert (file.read_text(), managers.state()) == ("mine", {})


def test_without_a_manager_it_says_so(home, tmp_path):
    done = fireside("service", "install", env={"PATH": str(tmp_path), "HOME": str(tmp_path)})
    assert (done.returncode, "neither systemd nor launchd" in done.stderr) == (1, True)


def test_any_word_comes_through_a_unit_file():
    dice = random.Random(15)
    pieces = [*"\"'\\%$; \n\t#=é\u2028\udcff{}", "%h", "$HOME", "${HOME}", "\\n", "\\x41", "a"]
    for _ in range(300):
        words = ["".join(dice.choices(pieces, k=dice.randrange(5))) for _ in range(3)]
        service = ["/a $b/fireside", *words], {"A": words[0], "B": words[1]}
        assert managers.read_unit(Systemd().definition(*service).decode()) == service
