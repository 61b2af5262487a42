"""Windows' side of the system calls. `scripts/test --windows` runs these."""

import asyncio
import ctypes
import json
import os
import random
import signal
import socket
import struct
import subprocess
import threading

import pytest

from fireside.runtime.core import hardware, logfile, system
from fireside.runtime.core.encoding import decode
from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.core.files import atomic_write
from fireside.runtime.core.model_name import ModelName
from fireside.runtime.store.reference import is_safe_path
from tests.support.processes import write_program

pytestmark = pytest.mark.windows


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            r"C:\tools\server.exe --root D:\notes\\",
            [r"C:\tools\server.exe", "--root", r"D:\notes\\"],
        ),
        (r'"C:\Program Files\x.exe" "\\nas\a b\"', [r"C:\Program Files\x.exe", "\\\\nas\\a b\\"]),
        (r"python 'C:\my notes\s.py' --dir=''", ["python", r"C:\my notes\s.py", "--dir=''"]),
        (r"python C:\Users\O'Brien\s.py", ["python", r"C:\Users\O'Brien\s.py"]),
        ('KEY="a b" npx ""', ["KEY=a b", "npx", ""]),
    ],
)
def test_a_command_keeps_its_backslashes(text, words):
    assert system.split_command(text) == words


def test_quoted_words_are_split_back_and_an_open_quote_is_refused():
    rng = random.Random(0)
    for _ in range(300):
        words = ["".join(rng.choices("a \\'&é%:", k=rng.randrange(6))) for _ in range(3)]
        assert system.split_command(" ".join(map(system.quote, words))) == words
    with pytest.raises(ValueError):
        system.split_command('server "a b')


def test_a_batch_file_gets_its_arguments_as_text(tmp_path):
    (folder := tmp_path / "node é").mkdir()
    write_program(folder / "npx", "import json, sys; print(json.dumps(sys.argv[1:]))")
    words = ["-y", "db?a=1&b=2", "a | b > c", '{"k": "a & b"}', "^!", "", "C:\\a b\\"]
    # Unlike Windows', Wine's cmd.exe expands what a variable has expanded to.
    if not hasattr(ctypes.windll.ntdll, "wine_get_version"):
        words += ["%OS%", "50%"]
    command, variables = system.program_command(["npx", *words], str(folder))
    assert json.loads(subprocess.check_output(command, env=os.environ | variables)) == words
    with pytest.raises(InvalidRequest, match="line break"):
        system.program_command(["npx", "a\nb"], str(folder))


def test_a_program_in_the_working_folder_is_found_only_by_its_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "git.exe").touch()
    assert system.find_program("git", "C:\\absent;") is None
    with pytest.raises(FileNotFoundError):
        system.program_command(["git"], "C:\\absent")
    assert system.find_program(".\\git") == str(tmp_path / "git.exe")


def test_a_private_file_inherits_nothing_from_its_folder(tmp_path):
    for mode in (0o600, 0o644):
        with atomic_write(tmp_path / f"{mode:o}", mode):
            pass
    assert [system.is_private(tmp_path / name) for name in ("600", "644")] == [True, False]


def test_a_file_is_replaced_once_its_reader_has_finished(tmp_path):
    (path := tmp_path / "record").write_text("old")
    threading.Timer(0.2, path.open().close).start()
    with atomic_write(path) as file:
        file.write(b"new")
    assert path.read_text() == "new"


def test_an_open_log_can_be_rotated_and_removed(home, monkeypatch):
    monkeypatch.setattr(logfile, "MAX_BYTES", 100)
    with logfile.open_for_append(logfile.path()):
        for letter in "ab":
            logfile.append(letter * 60)
        assert "aaa" in logfile.backup_path().read_text()
        logfile.backup_path().unlink()
    assert not logfile.backup_path().exists() and "bbb" in logfile.path().read_text()


@pytest.mark.parametrize(
    "text", [r"C:\m\blob", "C:/a/b/m.gguf", r".\blob", r"\\nas\m\blob", r"\blob"]
)
def test_a_models_path_may_have_a_drive_and_backslashes(tmp_path, text):
    name = ModelName.parse(f"{text}+sql", tmp_path)
    assert name.is_path and (name.model, name.adapter) == (str(tmp_path / text), "sql")
    assert ModelName.parse(r"C:\c++\blob") == ModelName(r"C:\c++\blob")


def test_a_file_on_the_hub_cannot_name_a_drive_or_a_stream():
    assert not any(map(is_safe_path, ["D:m.gguf", "a/manifest.json:m.gguf", r"..\m.gguf"]))


def test_what_cmd_echoes_is_read_in_its_code_page():
    question = "Où est la bibliothèque ?"
    assert decode(question.encode("oem")) == decode(question.encode("cp1252")) == question


def test_only_a_hybrid_processors_fastest_cores_count():
    from fireside.runtime.core.system.windows.processor import count_cores

    def cpu_set(core, efficiency_class):
        return struct.pack("<IIIHBBBBB13x", 32, 0, 256, 0, 0, core, 0, 0, efficiency_class)

    records = b"".join([cpu_set(0, 1), cpu_set(0, 1), cpu_set(2, 1), cpu_set(4, 0), cpu_set(5, 0)])
    assert [count_cores(records, only_fastest) for only_fastest in (True, False)] == [2, 4]
    assert 1 <= hardware.num_cores() <= os.cpu_count()
    assert "sse4_2" in hardware.processor_features()


def test_a_client_that_leaves_before_it_is_accepted_does_not_close_the_port(monkeypatch):
    accept, errors = asyncio.IocpProactor.accept, [OSError(None, "gone", None, 64)]

    def fail_once(proactor, listener):
        if not errors:
            return accept(proactor, listener)
        (future := asyncio.Future()).set_exception(errors.pop())
        return future

    async def connect():
        accepted = asyncio.Event()
        listener = socket.create_server(("127.0.0.1", 0))
        async with await asyncio.start_server(
            lambda _, writer: (writer.close(), accepted.set()), sock=listener
        ):
            await asyncio.sleep(0.1)
            with socket.create_connection(listener.getsockname()):
                await accepted.wait()

    monkeypatch.setattr(asyncio.IocpProactor, "accept", fail_once)
    with asyncio.Runner(loop_factory=system.new_event_loop) as runner:
        runner.run(connect())
    assert not errors


def test_ctrl_break_drains_a_server_and_ctrl_c_aborts_it():
    async def main():
        calls = asyncio.Queue()
        handlers = {name: lambda name=name: calls.put_nowait(name) for name in ("drain", "abort")}
        system.handle_stop_signals(asyncio.get_running_loop(), **handlers)
        for number in (signal.SIGBREAK, signal.SIGINT):
            signal.raise_signal(number)
        return [await calls.get(), await calls.get()]

    try:
        assert asyncio.run(main()) == ["drain", "abort"]
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGBREAK, signal.SIG_DFL)
