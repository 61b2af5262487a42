"""Handshakes, transports, sessions and refusals, as real servers have them."""

import pytest

from fireside.runtime.core.errors import FiresideError
from tests.support.mcp_wire import WireServer, serve_http, tool

RAN = ("ran work", False)
TOKEN = "s3cr3t-value"


@pytest.fixture
def http(tmp_path):
    """A server whose calls are those of `wire.calls("http")`."""
    with serve_http(WireServer([tool("work")], tmp_path / "http.log")) as server:
        yield server


@pytest.mark.parametrize("is_modern", [False, True])
def test_both_handshakes_connect(open_toolset, wire, is_modern):
    toolset = open_toolset(wire("a", "work", *"bcde", is_modern=is_modern))
    assert list(toolset.offered) == ["work", *"bcde"]
    assert toolset.run("work", {}) == RAN


def test_malformed_tools_do_not_hide_the_others(open_toolset, wire):
    tools = [
        {"name": "empty", "inputSchema": {}},
        tool("untyped", schema={"$schema": "http://json-schema.org/draft-07/schema#"}),
        {"name": "bare", "description": None, "annotations": [], "icons": 7},
        tool("work") | {"outputSchema": {"type": "array"}},
        tool("work", "Listed twice."),
        {"description": "No name."},
        tool("\x1b[2K"),
        tool("task") | {"execution": {"taskSupport": "required"}},
    ]
    toolset = open_toolset(wire("a", *tools))
    assert list(toolset.offered) == ["empty", "untyped", "bare", "work"]
    assert toolset.run("empty", {}) == ("ran empty", False)
    assert toolset.run("work", {}) == RAN


def test_too_many_tools_are_refused(open_toolset, wire):
    with pytest.raises(FiresideError, match="more than 1,000 tools"):
        open_toolset(wire("a", *map(str, range(1001))))


@pytest.mark.parametrize("path", ["/mcp", "/sse", "/events"])
@pytest.mark.parametrize("status", [404, 400])
def test_a_forgotten_session_is_replaced(open_toolset, http, wire, path, status):
    toolset = open_toolset(f"http://{http.address}{path}")
    assert toolset.run("work", {}) == RAN
    http.lost_status, http.forgotten = status, set(http.sessions)
    assert toolset.run("work", {}) == RAN
    assert len(http.sessions) == 2 and wire.calls("http") == ["work"] * 2


def test_only_a_call_that_cannot_have_run_is_sent_again(open_toolset, http, wire):
    toolset = open_toolset(f"http://{http.address}/mcp")
    http.refusals["tools/call"] = [404]
    assert toolset.run("work", {}) == RAN
    for statuses in ([404, 404], [502]):
        http.refusals["tools/call"] = list(statuses)
        with pytest.raises(FiresideError, match=f"HTTP {statuses[0]}"):
            toolset.run("work", {})
    assert wire.calls("http") == ["work"]
    http.drops_answers = True
    with pytest.raises(FiresideError, match="the call may have run"):
        toolset.run("work", {})
    assert wire.calls("http") == ["work"] * 2


def test_a_list_that_fails_keeps_the_tools_and_the_session(open_toolset, http):
    toolset = open_toolset(f"http://{http.address}/mcp")
    http.refusals["tools/list"] = [429, 500]
    toolset.refresh()
    assert toolset.run("work", {}) == RAN and len(http.sessions) == 1


@pytest.mark.parametrize("path", ["/mcp", "/sse", "/events"])
def test_a_refused_token_is_explained(open_toolset, home, http, monkeypatch, path):
    http.token = TOKEN
    with pytest.raises(FiresideError, match="HTTP 401 Unauthorized") as failure:
        open_toolset(f"http://{http.address}{path}?key=in-the-query")
    assert 'headers = { Authorization = "Bearer ${TOKEN}" }' in failure.value.hint
    assert "in-the-query" not in str(failure.value)

    monkeypatch.setenv("TOKEN", TOKEN + "\n")
    (home / "config.toml").write_text(
        f"[mcp.a]\nurl = 'http://{http.address}{path}'\nheaders.Authorization = 'Bearer ${{TOKEN}}'"
    )
    toolset = open_toolset("a")
    http.refusals["tools/call"] = [403]
    with pytest.raises(FiresideError, match=r"HTTP 403 Forbidden.*the token in its `headers`"):
        toolset.run("work", {})
    assert toolset.run("work", {}) == RAN
    http.token = "another"
    with pytest.raises(FiresideError, match=r"HTTP 401.*the token in its `headers`") as failure:
        toolset.run("work", {})
    assert TOKEN not in str(failure.value)


def test_a_urls_password_is_not_shown_even_as_it_was_sent(open_toolset, http):
    http.token = TOKEN
    with pytest.raises(FiresideError, match=r"Unauthorized: not Basic \*\*\* /mcp;"):
        open_toolset(f"http://me:pass%40word@{http.address}/mcp")
