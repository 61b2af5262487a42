"""`fireside service`, against stand-ins for systemd and launchd that really run the server."""

import os
import random
import socket
import stat
from pathlib import Path

import httpx
import pytest

from fireside.cli.service.systemd import Systemd
from fireside.runtime.core import keys
from tests.conftest import fireside
from tests.runtime.server.conftest import HI
from tests.support import service_managers as managers
from tests.support.scripted import scripted_model

pytestmark = pytest.mark.posix("Windows has neither systemd nor launchd")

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
    refused = fireside("service", "install", "./cut.gguf", "--unset", "template")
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
        assert managers.read_unit(Systemd().render(*service).decode()) == service
        assert Systemd().parse(Systemd().render(*service)) == service


def installed():
    """The running server's arguments and variables."""
    server = managers.running(managers.state())
    return server.cmdline()[server.cmdline().index("serve") + 1 :], server.environ()


def status_without_key(done):
    assert done.returncode == 0, done.stderr
    return httpx.get(f"{done.stdout.split()[-1]}/v1/models", trust_env=False).status_code


def test_a_released_service_keeps_all_that_a_new_install_leaves_out(file, home, tmp_path):
    model = str(scripted_model(tmp_path / "m 100%.gguf", ["One"]))
    file.parent.mkdir(parents=True)
    released = (Path(__file__).parents[2] / "fixtures/service-0.1.0" / file.name).read_text()
    file.write_text(released.replace("/FOLDER", str(tmp_path)))
    # As from a shell that has none of the service's variables.
    shell = {name: value for name, value in os.environ.items() if name != "FIRESIDE_HOME"}
    done = fireside("service", "install", env=shell)
    assert status_without_key(done) == 401
    arguments, variables = installed()
    assert arguments == [model, "--port=0", "--ctx=512", "--no-disk-cache"]
    assert (variables["FIRESIDE_API_KEY"], variables["FIRESIDE_HOME"]) == ("a $ecret%", str(home))
    assert variables["CUDA_VISIBLE_DEVICES"] == "1"
    assert "--ctx=512 --no-disk-cache --api-key=(hidden)" in done.stderr
    assert "ecret" not in done.stderr

    changed = fireside("service", "install", "--ctx", 256, "--unset", "model")
    assert status_without_key(changed) == 401
    assert installed()[0] == ["--port=0", "--ctx=256", "--no-disk-cache"]

    moved = fireside("service", "install", env=os.environ | {"FIRESIDE_HOME": str(tmp_path / "b")})
    assert (moved.returncode, "--reset" in moved.stderr) == (2, True)

    assert status_without_key(fireside("service", "install", "--reset", "--port", 0)) == 200
    assert installed()[0] == ["--port=0"]


def test_install_and_status_show_a_key_that_was_made(file):
    done = fireside("service", "install", "--port", 0, "--allow-host", "llm.example")
    assert status_without_key(done) == 401
    shown = f"API key: {keys.get_or_create('api')}"
    assert shown in done.stderr and shown in fireside("service", "status").stderr


def test_options_that_an_edit_has_hidden_are_not_dropped(file):
    file.parent.mkdir(parents=True)
    released = (Path(__file__).parents[2] / "fixtures/service-0.1.0" / file.name).read_text()
    edited = released.replace("Restart=", "EnvironmentFile=/key\nRestart=").replace("</array>", "")
    file.write_text(edited)
    done = fireside("service", "install")
    assert (done.returncode, "--reset" in done.stderr, file.read_text()) == (1, True, edited)
