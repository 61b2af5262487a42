"""The ways to reach an MCP server: stdio, Streamable HTTP, and the older HTTP with SSE."""

import os
import re
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import httpx2
from mcp import StdioServerParameters, stdio_client
from mcp.client.sse import sse_client
from mcp.client.stdio import get_default_environment
from mcp.client.streamable_http import streamable_http_client

from fireside.cli.tools.sources import ToolSource
from fireside.runtime.core import system
from fireside.runtime.core.config import McpServer

# What our own Python may need in order to start the supervisor.
PYTHON_VARIABLES = ("PYTHONHOME", "PYTHONPATH", "PYTHONUSERBASE", "LD_LIBRARY_PATH")
# What `npx` and `uvx` need behind a proxy or a mirror. These may hold passwords too.
NETWORK_VARIABLE = re.compile(
    r"(HTTPS?|ALL|NO)_PROXY|SSL_CERT_(FILE|DIR)|NODE_EXTRA_CA_CERTS|REQUESTS_CA_BUNDLE"
    r"|NPM_CONFIG_REGISTRY|(UV|PIP)_(DEFAULT_|EXTRA_)?INDEX(_URL)?",
    re.IGNORECASE,
)
# The SDK's limit of 1 MiB would fail a result that has a screenshot beside its text.
MAX_EVENT_BYTES = 64 * 2**20


def stdio(source: ToolSource, log: Any) -> Any:
    """Start a server with the SDK's short list of variables and its own `env`."""
    server = source.server
    # Functions are the user's own code, so they get the environment that a script would.
    env = dict(os.environ) if source.is_functions else get_default_environment() | server.env
    command = [server.command, *server.args]
    if sys.platform == "win32":
        # There the SDK uses a job object, which ends the whole tree however fireside exits.
        if server.cwd and Path(server.command).name != server.command:
            command[0] = str(Path(server.cwd, server.command))
        command, variables = system.program_command(command, env.get("PATH"))
        env |= variables
    else:
        from fireside.cli.tools import supervisor

        command = [sys.executable, "-P", "-m", supervisor.__name__, *command]
        env = {supervisor.SERVER_VARIABLE_PREFIX + name: value for name, value in env.items()}
        env |= {name: os.environ[name] for name in PYTHON_VARIABLES if name in os.environ}
    parameters = StdioServerParameters(
        command=command[0], args=command[1:], env=env, cwd=server.cwd
    )
    return stdio_client(parameters, log)


def withheld_network_variables(server: McpServer) -> list[str]:
    return sorted(filter(NETWORK_VARIABLE.fullmatch, os.environ.keys() - server.env.keys()))


class HttpTransports:
    """Both transports for one URL. They record the HTTP status, which the SDK's errors lack."""

    def __init__(self, server: McpServer) -> None:
        self._server = server
        # The HTTP status of the last message, if it was an error.
        self.error_status: int | None = None

    @asynccontextmanager
    async def streamable(self) -> AsyncIterator[Any]:
        async def record(response: httpx2.Response) -> None:
            # A server may refuse the GET for notifications, and the DELETE at the end.
            if response.request.method == "POST":
                self._record(response)

        async with (
            self._client(record) as http,
            streamable_http_client(
                self._server.url,
                http_client=http,
                max_sse_event_size=MAX_EVENT_BYTES,
                keep_open_on_network_error=True,
            ) as streams,
        ):
            yield streams

    def sse(self) -> Any:
        event_streams: list[httpx2.Response] = []

        async def record(response: httpx2.Response) -> None:
            self._record(response)
            if response.request.method == "GET":
                event_streams.append(response)
            elif response.is_error:
                # The SDK would go on waiting on the stream for the refused message's answer.
                await event_streams[-1].aclose()

        return sse_client(
            self._server.url,
            httpx_client_factory=lambda *_, **__: self._client(record),
            max_sse_event_size=MAX_EVENT_BYTES,
        )

    def _client(self, on_response: Any) -> httpx2.AsyncClient:
        self.error_status = None
        return httpx2.AsyncClient(
            headers=self._server.headers,
            timeout=httpx2.Timeout(30, read=None),
            event_hooks={"response": [on_response]},
        )

    def _record(self, response: httpx2.Response) -> None:
        self.error_status = response.status_code if response.is_error else None
