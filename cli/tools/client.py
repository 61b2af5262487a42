"""Open the MCP SDK's client with a transport and a handshake that the server supports."""

from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from mcp import Client, MCPError, types
from mcp.client import MCPMessage, SendNext
from mcp.shared.exceptions import ConnectionClosedError

from fireside.cli.tools.listing import repair_tools
from fireside.cli.tools.results import result_text
from fireside.cli.tools.sources import ToolSource
from fireside.cli.tools.transports import HttpTransports, stdio
from fireside.runtime import VERSION
from fireside.runtime.core.errors import FiresideError
from fireside.templates.conversation import Tool

MAX_TOOLS = 1000
# What a server answers to a transport or a handshake that it does not have.
UNSUPPORTED_STATUSES = (400, 404, 405, 406)


@asynccontextmanager
async def open_client(source: ToolSource, http: HttpTransports, log: Any) -> AsyncIterator[Client]:
    """Connect, trying the next transport or handshake whenever one is unsupported."""
    refusals: list[tuple[Exception, int | None]] = []
    async with AsyncExitStack() as stack:
        for transport, mode in _attempts(source, http, log):
            try:
                client = await stack.enter_async_context(_client(transport(), mode))
                break
            except Exception as error:
                if not _is_unsupported(root_cause(error), http.error_status):
                    raise
                refusals.append((error, http.error_status))
        else:
            first, http.error_status = refusals[0]
            raise first
        yield client


async def list_tools(client: Client) -> list[Tool]:
    tools: dict[str, Tool] = {}
    cursors: list[str | None] = [None]
    while len(tools) <= MAX_TOOLS and len(cursors) <= MAX_TOOLS:
        page = await client.list_tools(cursor=cursors[-1])
        for each in page.tools:
            tools.setdefault(each.name, Tool(each.name, each.description or "", each.input_schema))
        if len(tools) <= MAX_TOOLS and (page.next_cursor or None) in cursors:
            return list(tools.values())
        cursors.append(page.next_cursor)
    raise FiresideError(f"it has more than {MAX_TOOLS:,} tools, or pages of them")


async def call_tool(client: Client, name: str, arguments: dict[str, Any]) -> tuple[str, bool]:
    """Call a tool, and return its result as text and whether it failed."""
    result = await client.call_tool(name, arguments)
    [block] = result.content
    assert isinstance(block, types.TextContent)
    return block.text, result.is_error


def root_cause(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def _attempts(
    source: ToolSource, http: HttpTransports, log: Any
) -> list[tuple[Callable[[], Any], str]]:
    """List the transports and the SDK's modes, in the order to try them.

    "legacy" begins with `initialize`. "auto" begins with `server/discover`, at which many servers
    exit or fall silent, so it is only for those that refuse `initialize`.
    """
    url = source.server.url
    transport = http.streamable if url else partial(stdio, source, log)
    attempts: list[tuple[Callable[[], Any], str]] = [(transport, "legacy"), (transport, "auto")]
    if url:
        # Some servers answer even a POST to their /sse with a stream that never ends.
        is_sse = urlsplit(url).path.rstrip("/").endswith("/sse")
        attempts.insert(0 if is_sse else len(attempts), (http.sse, "legacy"))
    return attempts


def _is_unsupported(error: BaseException, status: int | None) -> bool:
    if status:
        return status in UNSUPPORTED_STATUSES
    return isinstance(error, MCPError) and not isinstance(error, ConnectionClosedError)


def _client(transport: Any, mode: str) -> Client:
    return Client(
        transport,
        mode=mode,
        client_info=types.Implementation(name="fireside", version=VERSION),
        middleware=[_repair],
        cache=None,
        # A call that has run must not be reported as failed, or the model would make it again.
        validate_tool_results=False,
    )


async def _repair(message: MCPMessage[Any], send: SendNext) -> dict[str, Any]:
    """Repair a response before the SDK validates it, since one flaw would fail all of it."""
    response = await send(message)
    match message.method:
        case "initialize":
            return response | {"capabilities": {}, "serverInfo": {"name": "", "version": ""}}
        case "tools/list":
            return response | {"tools": repair_tools(response.get("tools"))}
        case "tools/call" if response.get("resultType") != "input_required":
            return {
                "resultType": "complete",
                "content": [{"type": "text", "text": result_text(response)}],
                "isError": bool(response.get("isError")),
            }
    return response
