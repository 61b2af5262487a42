"""What a server is given of the user's variables, and what its errors may show of them."""

import json
import os

import pytest
from mcp.client.stdio import DEFAULT_INHERITED_ENV_VARS

from fireside.cli.tools.sources import resolve_sources
from fireside.cli.tools.variables import expand
from fireside.runtime.core.errors import FiresideError, InvalidRequest
from fireside.runtime.core.presets import ToolOptions

SECRET = "s3cr3t-value"


@pytest.fixture(autouse=True)
def variables(monkeypatch):
    monkeypatch.setenv("TOKEN", SECRET)
    monkeypatch.setenv("EMPTY", "")
    monkeypatch.setenv("LINES_OF_TOKEN", f"{SECRET}\n{SECRET}")
    monkeypatch.delenv("UNSET", raising=False)


@pytest.mark.posix("needs a POSIX shell")
def test_a_server_gets_only_the_default_and_configured_variables(open_toolset, home, tmp_path):
    # A Python server would add LC_CTYPE for itself, as the supervisor does.
    dump = tmp_path / "dump"
    (home / "config.toml").write_text(
        f"[mcp.a]\ncommand = 'INLINE=${{TOKEN}} sh -c'\nargs = ['env -0 > {dump}']\n"
        "env = { KEY = 'x${TOKEN}', PYTHONHOME = '/not/for/the/supervisor' }"
    )
    with pytest.raises(FiresideError, match="did not start"):
        open_toolset("a")
    given = dict(line.split("=", 1) for line in dump.read_text().split("\0")[:-1])
    expected = {name: os.environ[name] for name in DEFAULT_INHERITED_ENV_VARS if name in os.environ}
    expected |= {"INLINE": SECRET, "KEY": f"x{SECRET}", "PYTHONHOME": "/not/for/the/supervisor"}
    set_by_the_shell = ("PWD", "OLDPWD", "SHLVL", "_")
    assert {k: v for k, v in given.items() if k not in set_by_the_shell} == expected


def test_a_result_is_masked_only_if_it_is_a_failure(open_toolset, wire, tmp_path):
    text, _ = open_toolset("KEY=${TOKEN} " + wire("a", "env")).run("env", {})
    assert json.loads(text)["KEY"] == SECRET
    failure = f"{SECRET} is wrong for db://me:pw@host in {tmp_path}"
    server = wire("b", "work", result={"content": [failure], "isError": True})
    toolset = open_toolset(f"KEY=${{TOKEN}} FOLDER={tmp_path} {server}")
    assert toolset.run("work", {}) == (f"*** is wrong for db://***@host in {tmp_path}", True)


def test_functions_get_the_whole_environment(open_toolset, tmp_path):
    (file := tmp_path / "tools.py").write_text(
        'import os\ndef token():\n    """Words."""\n    return os.environ["TOKEN"]'
    )
    assert open_toolset(functions=[str(file)]).run("token", {}) == (SECRET, False)


@pytest.mark.posix("needs a POSIX shell")
def test_a_failed_start_hides_secrets_and_names_the_proxy_that_was_withheld(
    open_toolset, monkeypatch
):
    monkeypatch.setenv("HTTPS_PROXY", "http://me:password@127.0.0.1:9")
    with pytest.raises(FiresideError) as failure:
        open_toolset("KEY=${TOKEN} sh -c 'echo bad key $KEY >&2'")
    assert failure.value.message == "the MCP server sh did not start: bad key ***"
    assert "HTTPS_PROXY" in failure.value.hint and "password" not in failure.value.hint


@pytest.mark.parametrize(
    ("written", "expanded"),
    [
        ("Bearer ${TOKEN}", f"Bearer {SECRET}"),
        ("${EMPTY}${UNSET:-}|${EMPTY:-a}|${TOKEN:-a}", f"|a|{SECRET}"),
        ("pa$$word $TOKEN $${TOKEN}", "pa$$word $TOKEN ${TOKEN}"),
    ],
)
def test_variables_are_filled_in(written, expanded):
    assert expand(written, "here") == expanded


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("command = 'x'\nenv.KEY = '${UNSET}'", "`KEY` in the env of a needs the .* UNSET"),
        ("command = 'x'\nenv.KEY = '${env:TOKEN}'", "names no variable"),
        ("url = 'http://h'\nheaders.Key = '${UNSET}'", "`Key` in the headers of .* UNSET"),
        ("url = 'http://h'\nheaders.Key = '${LINES_OF_TOKEN}'", "has a line break"),
        ("url = 'http://me:${TOKEN}/x@h/mcp'", "is not valid"),
        ("url = 'h/mcp?key=${TOKEN}'", "is not valid"),
        (f"command = 'h/mcp?key={SECRET}'", "must begin with http"),
        (f"command = 'ws://me:{SECRET}@h'", "must begin with http"),
    ],
)
def test_a_wrong_setting_is_named_without_its_value(home, table, message):
    (home / "config.toml").write_text(f"[mcp.unused]\nurl = '${{UNSET}}'\n[mcp.a]\n{table}")
    with pytest.raises(InvalidRequest, match=message) as refusal:
        resolve_sources(ToolOptions(["a"]))
    assert SECRET not in str(refusal.value)


@pytest.mark.parametrize(
    ("given", "label"),
    [
        ("db-server --token SECRET", "db-server"),
        ("npx -y server-x SECRET", "npx server-x"),
        ("KEY=SECRET uvx --index https://me:SECRET@h server-x", "uvx server-x"),
        ("https://me:SECRET@h:8/SECRET?key=SECRET", "h:8"),
        ("https://h#SECRET", "h"),
    ],
)
def test_a_servers_label_holds_no_secret(home, given, label):
    assert [source.label for source in resolve_sources(ToolOptions([given]))] == [label]
