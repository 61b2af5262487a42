"""Turn the values of `--mcp` and `--functions` into the servers to start."""

import os
import re
import sys
from base64 import b64encode
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

from msgspec import Struct, structs

from fireside.cli.tools.variables import expand, referenced_values
from fireside.runtime.core import config, system
from fireside.runtime.core.config import McpServer
from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.core.presets import ToolOptions

# In `npx -y server-x` or `python x.py`, the first word is a poor label.
LAUNCHER = re.compile(r"npx|bunx|uvx|node|python[\d.]*")
ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
# Some hosts put the key in the URL's path.
MIN_PATH_KEY_CHARACTERS = 16
USAGE_HINT = "write --mcp 'PROGRAM ARGUMENTS', or give a URL or the NAME of an [mcp.NAME] table"


class ToolSource(Struct, frozen=True):
    # The source's name in messages. It holds no argument or query, since those may be secrets.
    label: str
    # Its `command` is one word, and its variables are filled in.
    server: McpServer
    is_functions: bool = False
    # The values that its errors must not show.
    secrets: list[str] = []


def resolve_sources(options: ToolOptions) -> list[ToolSource]:
    """List the sources, functions first, so that the user's own tool wins a clash of names."""
    return [*map(_functions_source, options.functions), *map(_mcp_source, options.mcp)]


def _functions_source(path: str) -> ToolSource:
    # -P keeps the working folder's files from standing in for modules.
    args = ["-P", "-m", "fireside.cli.tools.functions", path]
    return ToolSource(Path(path).name, McpServer(sys.executable, args), is_functions=True)


def _mcp_source(argument: str) -> ToolSource:
    if server := config.read().mcp.get(argument):
        return _remote_source(server, argument) if server.url else _local_source(server, argument)
    if argument.lower().startswith(("http://", "https://")):
        return _remote_source(McpServer(url=argument), "")
    return _local_source(McpServer(argument), "")


def _remote_source(configured: McpServer, name: str) -> ToolSource:
    origin = f"[mcp.{name}]" if name else "--mcp"
    url = expand(configured.url, f"the URL of {origin}").strip()
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not url.isprintable():
        raise InvalidRequest(
            f"the URL of {origin} is not valid",
            "write http://HOST:PORT/PATH or https://HOST/PATH, and percent-encode a password",
        )
    headers = {}
    for key, value in configured.headers.items():
        headers[key] = expand(value, f"`{key}` in the headers of {origin}").strip()
        if not (headers[key].isascii() and headers[key].isprintable()):
            raise InvalidRequest(
                f"`{key}` in the headers of {origin} has a line break or a character beyond ASCII",
                "copy the value again",
            )
    user, password = unquote(parts.username or ""), unquote(parts.password or "")
    secrets = [
        *referenced_values(" ".join([configured.url, *configured.headers.values()])),
        # The token, without the `Bearer` before it.
        *(value.rpartition(" ")[2] for value in headers.values()),
        password or user,
        # As it is sent, and as a server may quote it.
        b64encode(f"{user}:{password}".encode()).decode(),
        parts.query,
        *(value for _, value in parse_qsl(parts.query)),
        *(part for part in parts.path.split("/") if len(part) >= MIN_PATH_KEY_CHARACTERS),
    ]
    label = name or parts.netloc.rpartition("@")[2]
    return ToolSource(label, McpServer(url=url, headers=headers), secrets=secrets)


def _local_source(configured: McpServer, name: str) -> ToolSource:
    server = _split_command(configured)
    label = name or _program_name(server)
    env = {
        key: expand(value, f"`{key}` in the env of {label}") for key, value in server.env.items()
    }
    values = [*env.values(), *referenced_values(" ".join(server.env.values()))]
    # A file's path is no secret, and an error about the file needs it.
    secrets = [value.strip() for value in values if not os.path.exists(value)]  # noqa: PTH110
    return ToolSource(label, structs.replace(server, env=env), secrets=secrets)


def _split_command(server: McpServer) -> McpServer:
    """Split the command into `NAME=VALUE`s and words, as a shell would. No shell runs it."""
    if os.path.isfile(server.command):  # noqa: PTH113 (Path's raises for a long name)
        return server
    env = dict(server.env)
    try:
        words = system.split_command(server.command)
        while words and ASSIGNMENT.match(words[0]):
            key, _, env[key] = words.pop(0).partition("=")
        command, *args = map(os.path.expanduser, words)
    except ValueError:
        raise InvalidRequest(
            "an MCP server's command is empty, or has a quote that is not closed", USAGE_HINT
        ) from None
    if "://" in command or "?" in command:
        raise InvalidRequest("an MCP server's URL must begin with http:// or https://", USAGE_HINT)
    return structs.replace(server, command=command, args=[*args, *server.args], env=env)


def _program_name(server: McpServer) -> str:
    name = re.sub(r"(?i)\.(exe|cmd)$", "", Path(server.command).name)
    if not LAUNCHER.fullmatch(name):
        return name
    operands = (word for word in server.args if word[:1] != "-" and "://" not in word)
    return f"{name} {Path(next(operands, '')).name}".strip()
