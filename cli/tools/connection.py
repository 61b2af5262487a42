"""One MCP server, as blocking calls on the official SDK's client."""

import logging
import os
import sys
import tempfile
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import asynccontextmanager
from typing import Any

import anyio
import httpx2
from anyio.from_thread import BlockingPortal
from mcp import Client, StdioServerParameters, stdio_client, types
from mcp.client.streamable_http import streamable_http_client
from msgspec import json

from fireside.cli.tools.sources import ToolSource
from fireside.runtime.core.errors import FiresideError
from fireside.templates.conversation import Tool

# The first run of `npx` or `uvx` downloads the server.
START_SECONDS = 120
MAX_TOOLS = 1000

# The SDK would log tracebacks over the chat. Every failure is raised too.
for name in ("mcp", "client"):
    logging.getLogger(name).setLevel(logging.CRITICAL + 1)


class Connection:
    def __init__(self, source: ToolSource, portal: BlockingPortal) -> None:
        self.source = source
        self._portal = portal
        # The server's stderr, which is kept off the screen.
        self._log = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        self._start()

    def tools(self) -> list[Tool]:
        """Wait until the server is ready."""
        return self._connected()[1]

    def call(self, name: str, arguments: dict[str, Any], seconds: float) -> tuple[str, bool]:
        """A call's result as text, and whether it is a failure."""
        if self._task.done():
            self._start()
        client, _ = self._connected()
        running = self._portal.start_task_soon(client.call_tool, name, arguments)
        try:
            result = running.result(seconds)
        except (TimeoutError, KeyboardInterrupt) as stop:
            # Servers may ignore a cancellation, so ours is ended. The next call starts it again.
            running.cancel()
            if not self.source.server.url:
                self.close()
            if isinstance(stop, KeyboardInterrupt):
                raise
            raise FiresideError(f"it was stopped after {seconds:g} s (--tool-timeout)") from None
        except Exception as error:
            if getattr(error, "code", None) == types.CONNECTION_CLOSED:
                self.close()
                raise FiresideError(f"its server ended: {self._why(error)}") from None
            raise FiresideError(_cause(error)) from None
        return _as_text(result), result.is_error

    def close(self) -> None:
        """End the server, and wait until it has gone."""
        self._task.cancel()
        self._ended.result()

    def printed(self) -> list[str]:
        """The last lines on the server's stderr."""
        size = os.fstat(self._log.fileno()).st_size
        tail = os.pread(self._log.fileno(), 4000, max(size - 4000, 0)).decode(errors="replace")
        return [line.strip() for line in tail.splitlines() if line.strip()]

    def _start(self) -> None:
        self._log.truncate(0)
        self._ready = Future[tuple[Client, list[Tool]]]()
        self._ended = Future[None]()
        self._task, _ = self._portal.start_task(self._hold, self._ready, self._ended)

    async def _hold(self, ready: Future[Any], ended: Future[None], *, task_status: Any) -> None:
        """Keep the client open until cancelled. It must be closed by the task that opened it."""
        try:
            task_status.started()
            async with self._transport() as transport, Client(transport) as client:
                ready.set_result((client, await _listed(client)))
                await anyio.sleep_forever()
        except Exception as error:
            if not ready.done():
                ready.set_exception(error)
        finally:
            ended.set_result(None)

    @asynccontextmanager
    async def _transport(self) -> AsyncIterator[Any]:
        server = self.source.server
        if server.url:
            timeout = httpx2.Timeout(30, read=None)
            async with httpx2.AsyncClient(headers=server.headers, timeout=timeout) as http:
                yield streamable_http_client(server.url, http_client=http)
            return
        parameters = StdioServerParameters(
            command=sys.executable,
            args=["-P", "-m", "fireside.cli.tools.keeper", server.command, *server.args],
            env=os.environ | server.env,
            cwd=server.cwd,
        )
        yield stdio_client(parameters, self._log)

    def _connected(self) -> tuple[Client, list[Tool]]:
        label, server = self.source.label, self.source.server
        try:
            return self._ready.result(START_SECONDS)
        except Exception as error:
            self.close()
            why = self._why(error)
        if self.source.is_functions:
            raise FiresideError(f"cannot load {label}: {why}", f"it runs in {sys.executable}")
        if server.url:
            raise FiresideError(
                f"cannot use the MCP server {label}: {why}",
                "check that it runs, and that the URL is its Streamable HTTP endpoint (often /mcp)",
            )
        raise FiresideError(
            f"the MCP server {label} did not start: {why}",
            "--mcp takes a command that speaks MCP on stdio, a URL, or the NAME of an [mcp.NAME]",
        )

    def _why(self, error: Exception) -> str:
        if isinstance(error, TimeoutError):
            return f"no answer came in {START_SECONDS} s"
        last = self.printed()[-1 if self.source.is_functions else -8 :]
        return "\n  ".join(last if len(last) == 1 else [_cause(error), *last])


async def _listed(client: Client) -> list[Tool]:
    tools: list[Tool] = []
    cursor = None
    while client.server_capabilities.tools:
        page = await client.list_tools(cursor=cursor)
        tools += [Tool(t.name, (t.description or "").strip(), t.input_schema) for t in page.tools]
        if len(tools) > MAX_TOOLS:
            raise FiresideError(f"it has more than {MAX_TOOLS:,} tools")
        if not (cursor := page.next_cursor):
            break
    return tools


def _as_text(result: types.CallToolResult) -> str:
    texts = []
    for block in result.content:
        held = block.resource if isinstance(block, types.EmbeddedResource) else block
        if isinstance(held, types.TextContent | types.TextResourceContents):
            texts.append(held.text)
        elif isinstance(held, types.ResourceLink):
            texts.append(f"{held.name}: {held.uri}")
        else:
            texts.append(f"[{held.mime_type or 'binary data'} is left out: only text is passed on]")
    if not texts and result.structured_content is not None:
        return json.encode(result.structured_content).decode()
    return "\n".join(texts)


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(error) or type(error).__name__
