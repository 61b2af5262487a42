"""Copy text to the user's clipboard, also over SSH."""

import os
import subprocess
from binascii import b2a_base64
from contextlib import suppress

from fireside.runtime.core import system


def copy(text: str) -> bool:
    """Copy `text`. False means that it went to the terminal, which does not confirm a copy."""
    # Apple's Terminal and GNOME's ignore OSC 52, so a desktop's own clipboard comes first.
    over_ssh = os.environ.get("SSH_CONNECTION") or os.environ.get("SSH_TTY")
    if not over_ssh and system.copy_to_clipboard(text):
        return True
    # OSC 52 travels with the screen's text, so it works over SSH.
    data = text.encode(errors="replace")
    print(f"\x1b]52;c;{b2a_base64(data, newline=False).decode()}\x07", end="", flush=True)
    # By default tmux drops that sequence from a program, but sends it on for a buffer of its own.
    if os.environ.get("TMUX"):
        with suppress(OSError, subprocess.SubprocessError):
            load_buffer = ["tmux", "load-buffer", "-w", "-"]
            subprocess.run(load_buffer, input=data, capture_output=True, timeout=5)
    return False
