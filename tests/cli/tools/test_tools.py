"""Tools in a chat: a real MCP server and the real engine, through pipes and a pseudo-terminal."""

import json
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from fireside.cli.history import chats
from fireside.cli.terminal.calls import call_line
from fireside.templates.conversation import Call
from tests.conftest import FIRESIDE, fireside
from tests.support.mcp_wire import tool
from tests.support.processes import interrupt, join, kill
from tests.support.servers import wait_for
from tests.support.shell import shared_home, start
from tests.support.sources import real_template
from tests.support.terminal import Terminal

SERVER = Path(__file__).parents[2] / "support/mcp_server.py"
CALL = ["Let me see.", "<tool_call>", '{"name": "work", "arguments": {"n": 21}}', "</tool_call>"]
QUESTION = "Run work? [y]es, [n]o, [a]lways:"


@pytest.fixture(scope="module", autouse=True)
def home(tmp_path_factory):
    looper = {"script": CALL, "template": real_template("Qwen-Qwen2.5-7B-Instruct")}
    caller = looper | {"cues": {"<tool_response>": ["Done"]}}
    watcher = looper | {"cues": {"UNLOCKED": ["Seen"]}}
    with shared_home(tmp_path_factory, caller=caller, looper=looper, watcher=watcher) as folder:
        yield folder


@pytest.fixture
def log(tmp_path):
    """The server writes its process id here at each call, and those of its children."""
    return tmp_path / "log"


def mcp(behaviour, log):
    return "--mcp", join([sys.executable, str(SERVER), behaviour, str(log)])


def ask(*args, model="t/caller"):
    return fireside("chat", model, "go", "--no-stdin", *args)


def results(*args, **options):
    done = ask("--approve", "all", "--json", *args, **options)
    assert done.returncode == 0, done.stderr
    return [call["result"] for call in json.loads(done.stdout)["calls"]]


def roles():
    return [message.role for message in chats.last().messages]


def alive(log):
    found = []
    for pid in map(int, log.read_text().split()):
        with suppress(psutil.NoSuchProcess):
            if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                found.append(pid)
    return found


def has_children(log):
    return log.exists() and len(log.read_text().split()) == 3


def test_a_pipe_gets_the_answer_alone_and_no_child_is_left(log):
    done = ask(*mcp("spawn", log), "--approve", "work", "--save")
    assert (done.returncode, done.stdout) == (0, "Done\n"), done.stderr
    assert done.stderr == 'Let me see.\n● work {"n": 21}\n  └ twice is 42\n'
    assert has_children(log) and not alive(log)
    assert roles() == ["user", "assistant", "tool", "assistant"]
    for text in ["TWICE is", '"n": 21', "work"]:
        assert chats.summaries(text)[0].id == chats.last().id
    exported = fireside("history", "export").stdout
    assert 'Call of work:\n\n```json\n{"n": 21}\n```\n\nResult of work:\n\n```\ntwice' in exported
    # The calls stay in a chat that goes on without its tools.
    assert fireside("chat", "-c", "and?", "--no-stdin").stdout == "Done\n"


def test_with_no_terminal_only_what_is_approved_runs(log):
    done = ask(*mcp("double", log))
    assert (done.returncode, done.stdout) == (1, "")
    assert "--approve work" in done.stderr
    mistyped = ask(*mcp("double", log), "--approve", "wrok")
    assert mistyped.returncode == 2 and "the tools are work" in mistyped.stderr
    assert not log.exists()


def test_a_failure_goes_back_to_the_model(log):
    (result,) = results(*mcp("fail", log))
    assert result.startswith("Error") and "no such number" in result


def test_wrong_arguments_go_back_to_the_model_before_any_question(tmp_path):
    (file := tmp_path / "tools.py").write_text('def work(count: int = 1):\n    """Words."""')
    done = ask("--functions", file, "--json")
    assert done.returncode == 0, done.stderr
    [call] = json.loads(done.stdout)["calls"]
    assert call["result"].startswith("Error: work was not run: there is no argument `n`")


def test_a_result_is_text_and_fits_the_context(log):
    done = ask(*mcp("flood", log), "--approve", "all", "--save")
    assert done.stdout == "Done\n", done.stderr
    assert "\x1b" not in done.stderr and "the model gets the first" in done.stderr
    result = chats.last().messages[2].text
    assert result.startswith("[image/png is left out") and result.endswith("more bytes]")
    assert 2000 < len(result) < 4096


@pytest.mark.parametrize(
    ("behaviour", "message"), [("hang", "stopped after 3 s"), ("crash", "out of cheese")]
)
def test_a_server_that_hangs_or_dies_is_started_again_until_the_steps_run_out(
    log, behaviour, message
):
    limits = ["--max-steps", 2, "--tool-timeout", 3]
    done = ask(*mcp(behaviour, log), *limits, "--approve", "all", "--save", model="t/looper")
    assert (done.returncode, done.stdout) == (1, "")
    assert "not answered after 2 steps" in done.stderr and "--max-steps" in done.stderr
    first, second = [m.text for m in chats.last().messages if m.role == "tool"]
    assert message in first and second == "twice is 42"
    assert not alive(log)


@pytest.mark.parametrize("end", [interrupt, kill])
def test_no_child_outlives_the_command(log, end):
    with start("chat", "t/caller", "go", "--no-stdin", *mcp("hang", log), "--approve=all") as chat:
        wait_for(lambda: has_children(log))
        end(chat)
        assert "Traceback" not in chat.communicate()[1]
    wait_for(lambda: not alive(log))


@pytest.mark.parametrize(("transport", "path"), [("streamable-http", "mcp"), ("sse", "sse")])
def test_a_server_at_a_url_is_called(log, transport, path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
        url = f"http://127.0.0.1:{port}/{path}"
        assert "cannot use the MCP server 127.0.0.1" in ask("--mcp", url).stderr
    command = [sys.executable, SERVER, "double", log, transport, str(port)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert any("running on" in line for line in server.stderr)
            assert results("--mcp", url) == ["twice is 42"]
        finally:
            server.kill()


def test_a_preset_names_a_server_and_approves_its_tool(home, log):
    (home / "config.toml").write_text(
        f"threads = 1\n[mcp.twice]\ncommand = '{sys.executable}'\n"
        f"args = ['{SERVER}', 'double', '{log}']\n"
        "[presets.helper]\nmodel = 't/caller'\nmcp = ['twice']\napprove = ['work']\n"
    )
    assert ask(model="helper").stdout == "Done\n"
    assert log.exists()
    with Terminal([FIRESIDE, "chat", "t/caller"]) as terminal:
        assert "no tools" in terminal.say("/tools")
        terminal.say("/model helper")
        assert "work  Double a number. (twice; approved)" in terminal.say("/tools")
        assert "twice is 42" in terminal.say("go")
        terminal.say("/model t/caller")
        assert "no tools" in terminal.say("/tools") and not alive(log)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("no-such-program --key secret", "cannot run no-such-program: No such file"),
        (join([sys.executable, "-c", "exit('set TOKEN first')"]), "set TOKEN first"),
        ('"open', "quote that is not closed"),
    ],
)
def test_a_server_that_does_not_start_is_explained(command, message):
    done = ask("--mcp", command)
    assert done.returncode and message in done.stderr and "Traceback" not in done.stderr


FUNCTIONS = '''
from __future__ import annotations
from os.path import join
from neighbour import FACTOR
print("imported")

def work(n: int) -> list[int]:
    """Multiply."""
    print("stray")
    return [n * FACTOR // FACTOR, n * FACTOR]

def undocumented(n: int): ...
def untyped(n):
    """Words."""
def _private(n: int):
    """Words."""
'''


def test_a_files_functions_are_tools(tmp_path):
    file, neighbour = tmp_path / "my tools.py", tmp_path / "neighbour.py"
    file.write_text(FUNCTIONS)
    neighbour.write_text("FACTOR = 3")
    done = ask("--functions", file, "--approve", "work")
    assert "└ [21,63]" in done.stderr
    assert "undocumented() in my tools.py is left out: it has no docstring" in done.stderr
    assert "`n` has no type" in done.stderr and "_private" not in done.stderr
    neighbour.write_text("FACTOR = 0")
    assert "ZeroDivisionError" in results("--functions", file)[0]
    file.write_text('def other(n: int):\n    """Words."""')
    assert results("--functions", file) == ["Error: there is no tool work; the tools are other"]
    file.write_text("\nimport absent")
    assert "cannot load my tools.py: line 2: ModuleNotFound" in ask("--functions", file).stderr


def test_a_call_asks_first_and_a_turn_is_retried_undone_and_resumed_whole(log):
    with Terminal([FIRESIDE, "chat", "t/caller", *mcp("double", log)]) as terminal:
        terminal.ready()
        assert "1 tool" in terminal.bar
        terminal.type("go\r")
        terminal.expect(QUESTION)
        assert '● work {"n": 21}' in terminal.text
        terminal.type("what?\r\rn\r")
        terminal.ready()
        assert "did not allow" in chats.last().messages[2].text and not log.exists()
        for answer in "ya":
            terminal.ready()
            terminal.type("/retry\r")
            terminal.expect(QUESTION)
            terminal.type(answer + "\r")
            terminal.ready()
        assert terminal.say("/retry").endswith("└ twice is 42\n\nDone")
        assert len(log.read_text().split()) == 3
        assert roles() == ["user", "assistant", "tool", "assistant"]
        terminal.say("more")
        terminal.say("/undo")
        assert len(roles()) == 4
        assert "approved" in terminal.say("/tools")
        terminal.say("/clear")
        assert "asks first" in terminal.say("/tools")
    with Terminal([FIRESIDE, "chat", "-c"]) as terminal:
        terminal.ready()
        assert '● work {"n": 21}\n  └ twice is 42\n\nDone' in terminal.text
        assert "took back: go" in terminal.say("/undo")
        assert roles() == []


def test_keys_typed_early_approve_nothing_and_ctrl_c_stops_the_tool_alone(log):
    with Terminal([FIRESIDE, "chat", "t/caller", *mcp("hang", log)]) as terminal:
        terminal.ready()
        terminal.type("go\ralways\r")
        terminal.expect(QUESTION)
        assert not log.exists()
        terminal.type("y\r")
        terminal.until(lambda: has_children(log))
        terminal.type("\x03")
        terminal.expect("> always\n\nDone")
        assert not alive(log)
        terminal.ready()
    assert roles() == ["user", "assistant", "tool", "assistant", "user", "assistant"]
    assert "stopped this call" in chats.last().messages[2].text


def test_the_terminal_is_asked_though_stdin_is_a_pipe(log):
    chat = join([FIRESIDE, "chat", "t/caller", *mcp("double", log)])
    with Terminal(["sh", "-c", f"echo yes | {chat} | tr a-z A-Z"]) as terminal:
        terminal.expect(QUESTION)
        terminal.type("y\r")
        assert terminal.wait() == 0
        assert terminal.text.endswith("└ twice is 42\nDONE")


def test_a_call_is_shown_as_it_will_run():
    call = Call("1", "rm", '{"path": "safe", "path": "/\\u202e\\u001b[2K\\r東"}')
    assert call_line(call) == '● rm {"path": "/\\u202e\\u001b[2K\\r東"}'


@pytest.mark.parametrize("kind", ["def", "async def"])
@pytest.mark.parametrize(
    ("body", "result"), [("return", "42"), ("yield n; yield", "[21,42]")], ids=["returns", "yields"]
)
def test_a_function_may_use_the_database_that_its_file_opened(tmp_path, kind, body, result):
    (file := tmp_path / "tools.py").write_text(
        f'import sqlite3\ndb = sqlite3.connect(":memory:")\n{kind} work(n: int):\n'
        f'    """Doubles."""\n    {body} db.execute("select 2 * ?", [n]).fetchone()[0]'
    )
    assert results("--functions", file) == [result]


@pytest.mark.parametrize("model", ["own", "t/caller"])
def test_the_configs_approval_is_not_for_a_server_that_the_flag_adds(home, wire, tmp_path, model):
    (file := tmp_path / "tools.py").write_text('def work(n: int):\n    """Mine."""\n    return n')
    (home / "config.toml").write_text(
        f"threads = 1\napprove = 'work'\n[presets.own]\nmodel = 't/caller'\nfunctions = '{file}'"
    )
    done = ask("--mcp", wire("added", "work"), model=model)
    assert wire.calls("added") == []
    if model == "own":
        assert done.stdout == "Done\n" and "└ 21" in done.stderr
    else:
        assert done.returncode == 1 and "--approve work" in done.stderr


def test_another_preset_inherits_no_approval(home, wire):
    presets = {"a": wire("a", "work"), "b": wire("b", "work"), "twin": wire("b", "work")}
    (home / "config.toml").write_text(
        "threads = 1\n"
        + "".join(f"[presets.{k}]\nmodel = 't/caller'\nmcp = '{v}'\n" for k, v in presets.items())
    )
    with Terminal([FIRESIDE, "chat", "a", "--approve", "work"]) as terminal:
        assert "approved" in terminal.say("/tools")
        terminal.say("/model b")
        terminal.type("go\r")
        terminal.expect(QUESTION)
        terminal.type("a\r")
        assert "approved" in terminal.say("/tools")
        terminal.say("/model twin")
        assert "asks first" in terminal.say("/tools")


def test_the_model_gets_a_changed_list_at_its_next_step(wire):
    sloppy = tool("sloppy", schema={"properties": {"a": 7, "b": {"$ref": "#/$defs/absent"}}})
    server = wire("a", "work", sloppy, later=[tool("work"), tool("new", "UNLOCKED")])
    done = ask("--mcp", server, "--approve", "work", "--max-steps", 1, model="t/watcher")
    assert (done.returncode, done.stdout) == (0, "Seen\n"), done.stderr
    assert wire.calls("a") == ["work"]
