"""The service as a unit of the user's own systemd."""

import os
import re
from pathlib import Path

from fireside.cli.service.manager import MARKER, STOP_TIMEOUT_S, Manager, call

UNIT = "fireside.service"
TEMPLATE = """\
# {mark}
[Unit]
Description=fireside, a server of local language models

[Service]
ExecStart={command}
{environment}
Restart=on-failure
RestartSec=5
# Only the server gets SIGTERM, since it needs its engines to finish the running requests.
KillMode=mixed
TimeoutStopSec={stop_seconds}
# The server outlives an engine that is killed for its memory.
OOMPolicy=continue

[Install]
WantedBy=default.target
"""


class Systemd(Manager):
    lifetime = "it starts when you log in; `loginctl enable-linger` keeps it running from boot"

    def __init__(self) -> None:
        folder = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
        self.file = Path(folder, "systemd/user", UNIT)

    def render(self, command: list[str], variables: dict[str, str]) -> bytes:
        # systemd expands $NAME in a command's arguments, but not in its program or its variables.
        words = [command[0], *(word.replace("$", "$$") for word in command[1:])]
        lines = [f"Environment={_quote(f'{name}={value}')}" for name, value in variables.items()]
        text = TEMPLATE.format(
            mark=MARKER,
            command=" ".join(map(_quote, words)),
            environment="\n".join(lines),
            stop_seconds=STOP_TIMEOUT_S,
        )
        return text.encode()

    def parse(self, content: bytes) -> tuple[list[str], dict[str, str]]:
        settings = re.findall(r"^\s*(ExecStart|Environment\w*)\s*=(.*)", content.decode(), re.M)
        [(program, *arguments)] = [
            _unquote_words(text) for name, text in settings if name == "ExecStart"
        ]
        pairs = [
            word for name, text in settings if name != "ExecStart" for word in _unquote_words(text)
        ]
        variables = dict(pair.split("=", 1) for pair in pairs)
        return [program, *(word.replace("$$", "$") for word in arguments)], variables

    def start(self) -> None:
        _systemctl("daemon-reload")
        _systemctl("enable", UNIT)
        _systemctl("restart", UNIT)

    def remove(self) -> None:
        _systemctl("disable", "--now", UNIT)
        self.file.unlink()
        _systemctl("daemon-reload")

    def pid(self) -> int | None:
        return int(_systemctl("show", "--property=MainPID", "--value", UNIT)) or None


def _systemctl(*words: str) -> str:
    return call("systemctl", "--user", *words)


def _quote(word: str) -> str:
    """One word of a unit file, in which `%` begins a specifier and escapes are those of C."""
    escaped = (
        char if char.isprintable() and char not in '"\\' else _escape(char)
        for char in word.replace("%", "%%")
    )
    return f'"{"".join(escaped)}"'


def _unquote_words(text: str) -> list[str]:
    """The reverse of `_quote`, for the words of one line."""
    if not re.fullmatch(r'(?:"(?:[^"\\]|\\x[0-9a-f]{2})*"\s*)+', text):
        raise ValueError
    words = re.findall(rb'"([^"]*)"', text.replace("%%", "%").encode())
    return [os.fsdecode(re.sub(rb"\\x(..)", _unescape, word)) for word in words]


def _unescape(escape: re.Match[bytes]) -> bytes:
    return bytes([int(escape[1], 16)])


def _escape(char: str) -> str:
    return "".join(f"\\x{byte:02x}" for byte in os.fsencode(char))
