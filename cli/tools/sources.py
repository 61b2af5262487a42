"""From what the user names with `--mcp` and `--functions` to the servers that are started."""

import os
import re
import shlex
import sys
from pathlib import Path

from msgspec import Struct, structs

from fireside.runtime.core import config
from fireside.runtime.core.config import McpServer, ToolOptions
from fireside.runtime.core.errors import InvalidRequest

# In `npx -y server-x` or `python x.py`, the first word says little.
LAUNCHER = re.compile(r"npx|bunx|uvx|node|python[\d.]*")


class ToolSource(Struct, frozen=True):
    # What messages call it. It holds no argument or query, since those may be secrets.
    label: str
    # Its `command` is one word.
    server: McpServer
    is_functions: bool = False


def sources(options: ToolOptions) -> list[ToolSource]:
    return [
        *map(_mcp, dict.fromkeys(options.mcp)),
        *map(_functions, dict.fromkeys(options.functions)),
    ]


def _mcp(given: str) -> ToolSource:
    named = config.read().mcp
    if given in named:
        return ToolSource(given, _split(named[given]))
    if given.lower().startswith(("http://", "https://")):
        host = given.split("/")[2].partition("?")[0].rpartition("@")[2]
        return ToolSource(host, McpServer(url=given))
    server = _split(McpServer(given))
    label = Path(server.command).name
    if LAUNCHER.fullmatch(label):
        label += " " + Path(next((word for word in server.args if word[:1] != "-"), "")).name
    return ToolSource(label.strip(), server)


def _split(server: McpServer) -> McpServer:
    """Split the command into words as a shell does. No shell runs it."""
    if server.url or Path(server.command).is_file():
        return server
    try:
        command, *args = map(os.path.expanduser, shlex.split(server.command))
    except ValueError:
        raise InvalidRequest(
            "an MCP server's command is empty, or has a quote that is not closed",
            "write --mcp 'PROGRAM ARGUMENTS', or give a URL or the NAME of an [mcp.NAME] table",
        ) from None
    return structs.replace(server, command=command, args=[*args, *server.args])


def _functions(path: str) -> ToolSource:
    # -P keeps the working folder's files from standing in for modules.
    args = ["-P", "-m", "fireside.cli.tools.functions", path]
    return ToolSource(Path(path).name, McpServer(sys.executable, args), is_functions=True)
