"""Putting text on the clipboard of the machine that the user sits at."""

import os
import subprocess
import sys
from binascii import b2a_base64
from contextlib import suppress


def copy(text: str) -> bool:
    """Whether a program took the text. If none did, it is up to the terminal, which never says."""
    data = text.encode(errors="replace")
    if any(_takes(program, data) for program in _programs()):
        return True
    # OSC 52 travels with the screen's text, so it works over SSH.
    print(f"\x1b]52;c;{b2a_base64(data, newline=False).decode()}\x07", end="", flush=True)
    # By default tmux drops that sequence from a program, but sends it on for a buffer of its own.
    if os.environ.get("TMUX"):
        _takes(["tmux", "load-buffer", "-w", "-"], data)
    return False


def _programs() -> list[list[str]]:
    """Apple's Terminal and GNOME's ignore OSC 52, so a desktop's own program comes first."""
    if os.environ.get("SSH_CONNECTION") or os.environ.get("SSH_TTY"):
        return []
    if sys.platform == "darwin":
        return [["pbcopy"]]
    wayland = [["wl-copy"]] if os.environ.get("WAYLAND_DISPLAY") else []
    x11 = [["xclip", "-selection", "clipboard"], ["xsel", "-ib"]]
    return wayland + (x11 if os.environ.get("DISPLAY") else [])


def _takes(program: list[str], data: bytes) -> bool:
    # These programs stay on to serve the clipboard: they must hold no pipe, and get no Ctrl-C.
    with suppress(OSError, subprocess.SubprocessError):
        quiet = subprocess.DEVNULL
        done = subprocess.run(
            program, input=data, stdout=quiet, stderr=quiet, timeout=5, start_new_session=True
        )
        return done.returncode == 0
    return False
