"""Child processes on Windows: finding, quoting and starting them, and Ctrl-C."""

import os
import re
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fireside.runtime.core.errors import InvalidRequest

assert sys.platform == "win32"

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop
    from subprocess import Popen

# STATUS_NO_MEMORY. Windows kills no process to free memory.
KILLED_STATUS = 0xC0000017
# CREATE_NO_WINDOW: a console of its own, which the user's Ctrl-C does not reach, and no window.
DETACHED: dict[str, Any] = {"creationflags": 0x08000000}
# A venv's python.exe only starts the real one, and would hide its process id and memory. This is
# how `multiprocessing` starts the real one in the same venv.
PYTHON: str = vars(sys)["_base_executable"]
PYTHON_VARIABLES = {"__PYVENV_LAUNCHER__": sys.executable}
# CPython commits a thread's whole stack as the thread starts.
MAX_STACK_BYTES = 64 * 2**20
# What cmd.exe exits with if there is no such program.
NOT_FOUND_STATUS = 9009
DEFAULT_EDITOR = "notepad"
PROGRAM_SUFFIXES, BATCH_SUFFIXES = (".com", ".exe", ".bat", ".cmd"), (".bat", ".cmd")
# A word in single quotes, a word with parts in double quotes, or a quote that is not closed.
# Within a word, as in C:\Users\O'Brien, a single quote is plain text.
WORD = re.compile(r"""'([^']*)'(?!\S)|((?:"[^"]*"|[^\s"])+)|(")""")


def split_command(text: str) -> list[str]:
    words = WORD.findall(text)
    if any(unclosed for _, _, unclosed in words):
        raise ValueError("a quote is not closed")
    return [single or double.replace('"', "") for single, double, _ in words]


def quote(word: str) -> str:
    return word if re.fullmatch(r"[\w:./\\-]+", word) else f'"{word}"'


def find_program(name: str, path: str | None = None) -> str | None:
    # `shutil.which` and Windows itself look in the working folder first, which may be a stranger's.
    folders = os.get_exec_path({"PATH": path} if path else None)
    if Path(name).name != name:
        folders = [os.curdir]
    # npm puts a shell script named `npx` beside `npx.cmd`.
    suffixes = [""] if name.lower().endswith(PROGRAM_SUFFIXES) else PROGRAM_SUFFIXES
    files = (Path(folder, name + suffix) for folder in folders if folder for suffix in suffixes)
    return next((str(file.absolute()) for file in files if os.path.isfile(file)), None)  # noqa: PTH113


def program_command(words: list[str], path: str | None = None) -> tuple[list[str], dict[str, str]]:
    if not (program := find_program(words[0], path)):
        raise FileNotFoundError(f"cannot run {words[0]}: No such file or directory")
    words = [program, *words[1:]]
    if not words[0].lower().endswith(BATCH_SUFFIXES):
        return words, {}
    if any("\n" in word or "\r" in word for word in words):
        raise InvalidRequest(
            f"{Path(words[0]).name} is a batch file, whose arguments cannot hold a line break",
            "write that argument on one line",
        )
    # cmd.exe runs a batch file, and would obey each & | < > ^ and %NAME% in its arguments. It
    # expands a variable only once, and takes the other characters as text inside quotes.
    line = " ".join(map(_quote_for_batch_file, words))
    command = [os.environ["COMSPEC"], "/d", "/v:off", "/c", "%FIRESIDE_COMMAND%"]
    return command, {"FIRESIDE_COMMAND": line}


def _quote_for_batch_file(word: str) -> str:
    # cmd.exe knows no \", so a quote is doubled, as are the backslashes before any quote.
    return '"' + re.sub(r'(\\+)(?="|$)', r"\1\1", word).replace('"', '""') + '"'


def run_editor(editor: str, file: Path) -> int:
    import subprocess

    try:
        words = [editor] if os.path.isfile(editor) else split_command(editor)  # noqa: PTH113
        command, variables = program_command([*words, str(file)])
        return subprocess.call(command, env=os.environ | variables)
    except (OSError, ValueError):
        return NOT_FOUND_STATUS


def run_in_foreground(start: Callable[[], "Popen[Any]"]) -> int:
    # The console sends these to the child too.
    for number in (signal.SIGINT, signal.SIGBREAK):
        signal.signal(number, lambda *_: None)
    with start() as child:
        pass
    # A status is unsigned here, but `sys.exit` takes a signed one.
    return int.from_bytes(child.returncode.to_bytes(4), signed=True)


def lower_priority() -> None:
    import psutil

    psutil.Process().nice(psutil.BELOW_NORMAL_PRIORITY_CLASS)


def prepare_to_load_libraries(folder: Path) -> None:
    import ctypes
    import msvcrt

    # The bindings only add the folder to PATH, which comes after System32, where an old C++ runtime
    # would crash them, and after the working folder, which may be a stranger's.
    ctypes.windll.kernel32.SetDllDirectoryW(str(folder))
    # The bindings fail to import if either names a toolkit that has been uninstalled.
    for name in {"CUDA_PATH", "HIP_PATH"} & os.environ.keys():
        if not all(Path(os.environ[name], each).is_dir() for each in ("bin", "lib")):
            del os.environ[name]
    msvcrt.SetErrorMode(msvcrt.SEM_FAILCRITICALERRORS | msvcrt.SEM_NOGPFAULTERRORBOX)


def new_event_loop() -> "AbstractEventLoop":
    from fireside.runtime.core.system.windows.event_loop import ServerLoop

    return ServerLoop()


def handle_stop_signals(
    loop: "AbstractEventLoop", *, drain: Callable[[], None], abort: Callable[[], None]
) -> None:
    # Ctrl-Break is the only request to stop that one program can send to another.
    signal.signal(signal.SIGBREAK, lambda *_: loop.call_soon_threadsafe(drain))
    signal.signal(signal.SIGINT, lambda *_: loop.call_soon_threadsafe(abort))
