"""The command as a Windows program. `scripts/test --windows` runs these."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fireside.cli.history import chats
from fireside.runtime.core import system
from fireside.runtime.store import library, manifest
from tests.conftest import FIRESIDE, fireside
from tests.support import mcp_wire
from tests.support.models import install
from tests.support.processes import write_program
from tests.support.scripted import scripted_model
from tests.support.servers import background_server, engines, serving, wait_for
from tests.support.shell import start
from tests.support.sources import real_template
from tests.support.terminal import Terminal

pytestmark = pytest.mark.windows
REPLY = "Ça va 東京\nfine"
CALL = ["<tool_call>", '{"name": "work", "arguments": {}}', "</tool_call>"]


@pytest.fixture
def tmp_path(tmp_path, monkeypatch):
    """The profile, the home and the working folder all have a space and an accent."""
    (folder := tmp_path / "José García").mkdir()
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def model(home, tmp_path):
    return install(scripted_model(tmp_path / "m.gguf", [REPLY]), "t/m")


def question():
    return chats.last().messages[0].text


def test_a_pipe_is_utf8_and_a_prompt_is_not_expanded(model):
    Path("a.txt").touch()
    for prompt in ["*.txt", "~ $PATH %OS% é 😀"]:
        command = [FIRESIDE, "chat", model, "-p", prompt, "--save"]
        done = subprocess.run(command, input="東京\r\n".encode(), capture_output=True)
        assert (done.stdout, question()) == (f"{REPLY}\n".encode(), f"東京\n\n{prompt}")
    assert "東京.txt" in fireside("chat", model, "-f", "東京.txt").stderr
    assert all(map(system.is_private, chats.path().parent.glob("history.db*")))


def test_nul_is_not_a_terminal(model):
    done = fireside("chat", model, input=None, stdin=subprocess.DEVNULL)
    assert (done.returncode, "the input is empty" in done.stderr) == (2, True), done.stderr


def test_a_glob_is_expanded_without_hidden_files(model, tmp_path):
    import win32api
    import win32con

    Path("notes").mkdir()
    for name in ["a.md", "B.MD", "c.txt", "desktop.md"]:
        Path("notes", name).write_text(f"note {name}")
    win32api.SetFileAttributes(r"notes\desktop.md", win32con.FILE_ATTRIBUTE_HIDDEN)
    done = fireside(
        "chat", model, "-f", rf"{tmp_path}\notes\*.md", r"~\notes\c.txt", "Why?", "--save"
    )
    assert [line for line in question().splitlines() if line.startswith("note ")] == [
        *("note a.md", "note B.MD", "note c.txt")
    ], done.stderr


def test_a_loaded_model_is_replaced_and_removed(hub, tmp_path):
    for reply in ["Old", "New"]:
        hub.repos["a/m"] = {"m-F32.gguf": scripted_model(tmp_path / "m.gguf", [reply]).read_bytes()}
        assert fireside("pull", "a/m").returncode == 0
        assert fireside("chat", "a/m", "Hi").stdout == f"{reply}\n"
    with library.find("a/m").path.open("rb"):
        assert "is open in another program" in fireside("rm", "a/m").stderr
    assert library.find("a/m")
    assert fireside("rm", "a/m").returncode == 0
    assert library.models() == []
    fireside("stop")
    wait_for(
        lambda: not [path for path in manifest.root().rglob("*") if path.stat().st_size > 9999]
    )


def test_an_adapters_name_cannot_lead_from_a_preset_to_another_file(model, home, tmp_path):
    (home / "config.toml").write_text(f"[presets.work]\nmodel = '{tmp_path / 'm.gguf'}'")
    scripted_model(tmp_path / "secret.gguf", ["Secret"])
    with serving() as server:
        assert server.say(model="work") == REPLY
        assert server.chat(model="work+x/../secret.gguf").status_code == 404


def test_retried_rows_wait_until_the_results_are_closed(model):
    rows = f"{'x ' * 200}\nHi\n"
    assert fireside("batch", model, "-o", "out.jsonl", "--ctx", 100, input=rows).returncode == 1
    Path("rows.txt").write_text(rows)
    retry = ["batch", model, "rows.txt", "-o", "out.jsonl", "--ctx", 1000]
    with Path("out.jsonl").open() as viewer, start(*retry) as batch:
        assert any("open in another program" in line for line in batch.stderr)
        viewer.close()
        assert batch.wait() == 0
    assert "error" not in Path("out.jsonl").read_text()


def test_a_toolkit_that_was_uninstalled_does_not_break_the_engine(model, monkeypatch):
    monkeypatch.setenv("CUDA_PATH", r"C:\Program Files\NVIDIA GPU Computing Toolkit\gone")
    assert fireside("chat", model, "Hi").stdout == f"{REPLY}\n"


def test_an_editor_that_exits_at_once_is_waited_for_and_a_missing_one_is_named(model, tmp_path):
    (tmp_path / "quick.cmd").write_text("@exit /b 0")
    with Terminal([FIRESIDE, "chat", model], env={"EDITOR": r".\quick"}) as terminal:
        terminal.ready()
        terminal.type("/edit\r")
        terminal.expect("then press Enter")
    with Terminal([FIRESIDE, "chat", model], env={"EDITOR": "absent"}) as terminal:
        assert "set EDITOR" in terminal.say("/edit")


def test_no_engine_outlives_the_server(model):
    fireside("chat", model, "Hi")
    server = background_server()
    [engine] = engines(server.pid)
    # Both are the real Python, and not a venv's launcher of it.
    assert engine.cmdline()[0] == server.cmdline()[0] == system.PYTHON != sys.executable
    server.kill()
    engine.wait(60)


def test_service_and_worker_say_in_one_line_that_they_cannot_run(model):
    for command in [["service", "install"], ["worker"]]:
        done = fireside(*command)
        assert (done.returncode, done.stderr.count("\n"), "Windows" in done.stderr) == (1, 1, True)


def test_the_chat_takes_an_emoji_and_uses_the_clipboard_and_the_editor(model, tmp_path):
    import win32clipboard

    editor = tmp_path / "my editor"
    write_program(editor, "import sys; open(sys.argv[2], 'w', encoding='utf-8').write('Édité')")
    env = {"EDITOR": f'"{editor}" --wait', "SSH_TTY": "", "SSH_CONNECTION": ""}
    with Terminal([FIRESIDE, "chat", model], env=env) as terminal:
        assert "東京" in terminal.say("é😀").replace(" ", "")
        terminal.say("/copy")
        win32clipboard.OpenClipboard()
        try:
            assert win32clipboard.GetClipboardData() == REPLY.replace("\n", "\r\n")
        finally:
            win32clipboard.CloseClipboard()
        terminal.say("/edit")
    assert [message.text for message in chats.last().messages[::2]] == ["é😀", "Édité"]


def test_npx_serves_a_tool_that_is_approved_between_two_pipes(home, tmp_path):
    template, cues = real_template("Qwen-Qwen2.5-7B-Instruct"), {"<tool_response>": ["Done"]}
    model = install(scripted_model(tmp_path / "m.gguf", CALL, template, cues=cues), "t/m")
    write_program(tmp_path / "npx", Path(mcp_wire.__file__).read_text())
    settings = tmp_path / "R&D.json"
    settings.write_text(json.dumps({"tools": [mcp_wire.tool("work")], "log": "calls.log"}))
    command = [FIRESIDE, "chat", model, "--mcp", f'npx "{settings}"']
    env = {"PATH": f"{tmp_path};{os.environ['PATH']}"}
    with Terminal(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as terminal:
        terminal.process.stdin.write(b"go")
        terminal.process.stdin.close()
        terminal.expect("Run work?")
        terminal.type("y\r")
        assert (terminal.wait(), terminal.process.stdout.read()) == (0, b"Done\n")
    assert Path("calls.log").read_text().split() == ["work"]


def test_the_checkouts_script_passes_on_its_arguments_input_and_status(home, tmp_path):
    scripts = shutil.copytree(Path(__file__).parents[2] / "scripts", tmp_path / "scripts")
    (scripts / "bootstrap.py").write_text("import sys; print('set-up', repr(sys.stdin.read()))")
    (tmp_path / ".venv/Scripts").mkdir(parents=True)
    shutil.copy(FIRESIDE, tmp_path / ".venv/Scripts")
    line = r'scripts\fireside show "a b & c.gguf"'
    done = subprocess.run(line, shell=True, input="piped", capture_output=True, text=True)
    assert done.stderr.startswith("set-up ''\nerror: ") and "a b & c.gguf" in done.stderr
    assert (done.returncode, done.stdout) == (1, "")
    version = subprocess.check_output(r"scripts\fireside --version", shell=True, text=True)
    assert version.startswith("fireside ")
