"""When `fireside serve` requires a key. No test here listens beyond loopback."""

import os

import pytest

from fireside.cli.options.serving import build_access, merge_with_config
from fireside.runtime.core import keys
from fireside.runtime.core.settings import Serving
from tests.conftest import FIRESIDE, fireside
from tests.support.servers import serving
from tests.support.terminal import Terminal

EXPOSED = [
    *(Serving(host=host) for host in ["0.0.0.0", "[::]", "[]", "192.0.2.7", "box.example"]),
    *(Serving(allow_host=name) for name in ["*", "llm.example", "localhost, *.example"]),
    *(Serving(allow_origin=page) for page in ["*", "https://*", "*://*", "h*", "null"]),
    Serving(allow_origin=("https://app.example", "HTTPS://*.example/")),
]
PRIVATE = [
    *(Serving(host=host) for host in [None, "localhost", "127.0.0.2", "[::1]"]),
    *(Serving(allow_origin=page) for page in ["https://app.example", "app://*", "http://a:*"]),
    Serving(allow_host="app.localhost"),
]


def test_a_server_that_strangers_can_reach_has_the_homes_key(home):
    assert [each for each in PRIVATE if build_access(each).key] == []
    assert [each for each in EXPOSED if build_access(each).key != keys.get_or_create("api")] == []


@pytest.mark.parametrize(
    ("config", "flags", "key"),
    [
        ("", {"no_api_key": True}, None),
        ("no_api_key = true", {}, None),
        ('api_key = "file"', {}, "file"),
        ('api_key = "file"', {"no_api_key": True}, None),
        ("no_api_key = true", {"api_key": "flag"}, "flag"),
    ],
)
def test_the_user_chooses_another_key_or_none(home, config, flags, key):
    (home / "config.toml").write_text(config)
    assert build_access(merge_with_config(Serving(host="0.0.0.0", **flags))).key == key


@pytest.mark.parametrize(
    ("config", "flags", "variables", "cause"),
    [
        ("", ["--api-key", " "], {}, "--api-key is empty"),
        ("", [], {keys.API_VARIABLE: ""}, "FIRESIDE_API_KEY is empty"),
        ('api_key = ""', [], {}, "`api_key` in config.toml is empty"),
        ("", ["--no-api-key"], {keys.API_VARIABLE: "k"}, "are both set"),
        ('api_key = "k"\nno_api_key = true', [], {}, "are both set"),
    ],
)
def test_an_unclear_key_is_refused(home, config, flags, variables, cause):
    (home / "config.toml").write_text(config)
    done = fireside("serve", "--print-key", *flags, env=os.environ | variables)
    assert (done.returncode, cause in done.stderr) == (2, True)


def test_the_key_is_shown_on_a_terminal_alone_and_lasts(home):
    with Terminal([FIRESIDE, "serve", "--port", 0, "--allow-origin", "*"], 120) as terminal:
        terminal.expect("listening on")
        key = fireside("serve", "--print-key").stdout.strip()
        assert f"API key: {key}" in terminal.text
    with serving("--allow-origin", "*") as server:
        assert server.http.get("/v1/models").status_code == 401
        assert server.http.get("/v1/models", headers={"x-api-key": key}).is_success
        assert "--print-key" in server.log and key not in server.log + fireside("logs").stdout
