"""The Windows console, pipes and clipboard."""

import msvcrt
import os
import stat
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any, TextIO

assert sys.platform == "win32"

ENABLE_VIRTUAL_TERMINAL_INPUT, ENABLE_VIRTUAL_TERMINAL_PROCESSING = 0x200, 0x4
UTF8_CODE_PAGE = 65001
POLL_INTERVAL_S = 0.005


def prepare_streams() -> None:
    # A pipe or a file would otherwise get the ANSI code page, and a CR before each LF.
    streams: list[Any] = [sys.stdin, sys.stdout, sys.stderr]
    outputs = streams[1:]
    for stream in outputs:
        stream.reconfigure(encoding="utf-8", errors=stream.errors, newline="\n")
    for stream in streams:
        if not (stream and stream.isatty()):
            continue
        import pywintypes

        try:
            console = _console(stream)
            mode = console.GetConsoleMode()
        except pywintypes.error:
            # NUL passes for a terminal, as any character device does.
            stream.isatty = lambda: False
            continue
        if stream in outputs:
            try:
                console.SetConsoleMode(mode | ENABLE_VIRTUAL_TERMINAL_PROCESSING)
            except pywintypes.error:
                # The legacy console knows no escape codes.
                os.environ["TERM"] = "dumb"


def console_encodings() -> list[str]:
    import ctypes

    # cmd.exe's `echo` and `dir` write the DOS code page, unless the system is set to UTF-8.
    code_page = ctypes.windll.kernel32.GetOEMCP()
    return [] if code_page == UTF8_CODE_PAGE else [f"cp{code_page}"]


def wait_for_stdin(timeout_s: float) -> bool:
    if not stat.S_ISFIFO(os.fstat(0).st_mode):
        return True
    import pywintypes
    import win32pipe

    deadline = time.perf_counter() + timeout_s
    # An error means that the writer has closed the pipe.
    with suppress(pywintypes.error):
        while not win32pipe.PeekNamedPipe(msvcrt.get_osfhandle(0), 0)[1]:
            if time.perf_counter() > deadline:
                return False
            time.sleep(POLL_INTERVAL_S)
    return True


@contextmanager
def open_terminal() -> Iterator[TextIO]:
    import win32api

    devices = {win32api.STD_INPUT_HANDLE: "CONIN$", win32api.STD_OUTPUT_HANDLE: "CONOUT$"}
    # prompt_toolkit takes the console from the standard handles, whichever file it is given.
    with ExitStack() as stack:
        for slot, name in devices.items():
            stack.callback(os.close, descriptor := os.open(name, os.O_RDWR))
            stack.callback(win32api.SetStdHandle, slot, win32api.GetStdHandle(slot))
            win32api.SetStdHandle(slot, msvcrt.get_osfhandle(descriptor))
        yield sys.stdin


@contextmanager
def cbreak_mode() -> Iterator[None]:
    # The console echoes only during a read. Keys must be encoded as the prompt reads them.
    console = _console(sys.stdin)
    previous = console.GetConsoleMode()
    try:
        console.SetConsoleMode(previous | ENABLE_VIRTUAL_TERMINAL_INPUT)
        yield
    finally:
        console.SetConsoleMode(previous)


def discard_typeahead() -> None:
    if sys.stdin and sys.stdin.isatty():
        _console(sys.stdin).FlushConsoleInputBuffer()


def uninterrupted_output() -> AbstractContextManager[None]:
    """No key echoes during a write, or discards it."""
    return nullcontext()


def handle_suspend(
    before: Callable[[], None], after: Callable[[], None]
) -> AbstractContextManager[None]:
    """Ctrl-Z suspends nothing here."""
    return nullcontext()


def copy_to_clipboard(text: str) -> bool:
    import pywintypes
    import win32clipboard as api

    try:
        api.OpenClipboard()
    except pywintypes.error:
        # Another program has it open.
        return False
    try:
        api.EmptyClipboard()
        api.SetClipboardData(api.CF_UNICODETEXT, text.replace("\r\n", "\n").replace("\n", "\r\n"))
    finally:
        api.CloseClipboard()
    return True


def _console(stream: TextIO) -> Any:
    import win32console

    return win32console.PyConsoleScreenBufferType(msvcrt.get_osfhandle(stream.fileno()))
