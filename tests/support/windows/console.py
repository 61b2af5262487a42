"""Runs fireside in a Windows console whose keys and output pass through a socket.

Keys, modes, Ctrl-C and the cursor are the real console's. But Wine's console shows escape codes as
text, so the output goes to pyte instead, here and in the test's `Terminal`.

Its arguments are the socket's port, the columns, the lines, and then fireside's own.
"""

import codecs
import io
import msvcrt
import os
import socket
import sys
import threading

import pyte
import win32console as api

from fireside.cli.app import main

VK_RETURN = 0x0D

port, columns, lines = map(int, sys.argv[1:4])
del sys.argv[1:4]
connection = socket.create_connection(("127.0.0.1", port))
keyboard, console = (
    api.PyConsoleScreenBufferType(msvcrt.get_osfhandle(os.open(name, os.O_RDWR)))
    for name in ("CONIN$", "CONOUT$")
)
screen, lock = pyte.Screen(columns, lines), threading.Lock()
parser = pyte.ByteStream(screen)


class Output(io.RawIOBase):
    def __init__(self, descriptor):
        self.fileno = lambda: descriptor

    def as_text(self):
        return io.TextIOWrapper(io.BufferedWriter(self), "utf-8", "replace", line_buffering=True)

    def writable(self):
        return True

    def isatty(self):
        return True

    def write(self, data):
        shown = bytes(data).replace(b"\n", b"\r\n")
        with lock:
            parser.feed(shown)
            cursor = api.PyCOORDType(min(screen.cursor.x, columns - 1), screen.cursor.y)
            console.SetConsoleCursorPosition(cursor)
            connection.sendall(shown)
        return len(data)


def key_event(code_unit):
    event = api.PyINPUT_RECORDType(api.KEY_EVENT)
    event.KeyDown, event.RepeatCount, event.Char = True, 1, chr(code_unit)
    # A read of a whole line ends at the key, and not at its character.
    event.VirtualKeyCode = VK_RETURN if event.Char == "\r" else 0
    return event


def press_keys():
    for text in codecs.iterdecode(iter(lambda: connection.recv(65536), b""), "utf-8"):
        if text == "\x03" and keyboard.GetConsoleMode() & api.ENABLE_PROCESSED_INPUT:
            api.GenerateConsoleCtrlEvent(api.CTRL_C_EVENT, 0)
        else:
            code_units = memoryview(text.encode("utf-16-le")).cast("H")
            keyboard.WriteConsoleInput([*map(key_event, code_units)])


console.SetConsoleWindowInfo(True, api.PySMALL_RECTType(0, 0, 1, 1))
console.SetConsoleScreenBufferSize(api.PyCOORDType(columns, lines))
console.SetConsoleWindowInfo(True, api.PySMALL_RECTType(0, 0, columns - 1, lines - 1))
sys.stderr = Output(os.open("CONOUT$", os.O_RDWR)).as_text()
# A test may have sent stdout elsewhere.
if sys.stdout.isatty():
    sys.stdout = Output(1).as_text()
threading.Thread(target=press_keys, daemon=True).start()
main()
