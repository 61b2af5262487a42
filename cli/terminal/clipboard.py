"""Copy text to the user's clipboard, also over SSH."""

import os
import subprocess
from binascii import b2a_base64
from contextlib import suppress

from fireside.runtime.core import system


def copy(text: str) -> bool:
    """Copy `text`. False means that it went to the terminal, which does not confirm a copy."""
    data = text.encode(errors="replace")
    # Apple's Terminal and GNOME's ignore OSC 52, so a desktop's own program comes first.
    over_ssh = os.environ.get("SSH_CONNECTION") or os.environ.get("SSH_TTY")
    if not over_ssh and any(_pipe_to(program, data) for program in system.clipboard_commands()):
        return True
    # OSC 52 travels with the screen's text, so it works over SSH.
    print(f"\x1b]52;c;{b2a_base64(data, newline=False).decode()}\x07", end="", flush=True)
    # By default tmux drops that sequence from a program, but sends it on for a buffer of its own.
    if os.environ.get("TMUX"):
        _pipe_to(["tmux", "load-buffer", "-w", "-"], data)
    return False


def _pipe_to(program: list[str], data: bytes) -> bool:
    # These programs stay on to serve the clipboard: they must hold no pipe, and get no Ctrl-C.
    with suppress(OSError, subprocess.SubprocessError):
        quiet = subprocess.DEVNULL
        done = subprocess.run(
            program, input=data, stdout=quiet, stderr=quiet, timeout=5, **system.DETACHED
        )
        return done.returncode == 0
    return False
