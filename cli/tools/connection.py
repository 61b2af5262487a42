"""A blocking connection to one MCP server, which restarts it or renews its session as needed."""

import logging
import os
import sys
import tempfile
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

import anyio
import httpx2
from anyio.from_thread import BlockingPortal
from mcp import Client, MCPError
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from fireside.cli.tools.client import call_tool, list_tools, open_client, root_cause
from fireside.cli.tools.sources import ToolSource
from fireside.cli.tools.transports import HttpTransports, withheld_network_variables
from fireside.cli.tools.variables import mask
from fireside.runtime.core import waiting
from fireside.runtime.core.errors import FiresideError
from fireside.templates.conversation import Tool

T = TypeVar("T")

# The first run of `npx` or `uvx` downloads the server.
START_TIMEOUT_S = 120
LIST_TIMEOUT_S = 5
STDERR_TAIL_BYTES = 4000
# The protocol says 404 for a session that has ended, but many servers say 400.
LOST_SESSION_STATUSES = (400, 404, 410)
# What the SDK says of an HTTP error that has no JSON-RPC error in its body.
SDK_PLACEHOLDERS = ("Server returned an error response", "Not Found", "Connection closed")

# The SDK would log tracebacks over the chat. Every failure is raised too.
for name in ("mcp", "client"):
    logging.getLogger(name).setLevel(logging.CRITICAL + 1)


class Connection:
    def __init__(self, source: ToolSource, portal: BlockingPortal) -> None:
        self.source = source
        # The tools as the server last listed them.
        self.tools: list[Tool] = []
        self._portal = portal
        # The server's stderr, which is kept off the screen.
        self._log = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        self._http = HttpTransports(source.server)
        self._start()

    def wait(self) -> Client:
        """Wait until the server is ready."""
        try:
            return waiting.result(self._ready, START_TIMEOUT_S)
        except Exception as error:
            self.close()
            raise self._start_error(error) from None

    def refresh(self) -> None:
        """Bring `tools` up to date. A server that has ended is left until its next call."""
        if not self._ended.done():
            with suppress(FiresideError):
                self._refresh_client()

    def call(self, tool: Tool, arguments: dict[str, Any], timeout_s: float) -> tuple[str, bool]:
        """Call a tool, and return its result as text and whether it failed."""
        for is_retry in (False, True):
            client = self._refresh_client()
            if tool not in self.tools:
                raise FiresideError(
                    f"{tool.name} was not run: its server has changed or removed it",
                    "read the list of tools again",
                )
            try:
                text, failed = self._run(timeout_s, call_tool, client, tool.name, arguments)
                break
            except (TimeoutError, KeyboardInterrupt) as stop:
                # Servers may ignore a cancellation, so a local one is stopped until the next call.
                if not self.source.server.url:
                    self.close()
                if isinstance(stop, KeyboardInterrupt):
                    raise
                raise FiresideError(
                    f"it was stopped after {timeout_s:g} s (--tool-timeout)"
                ) from None
            except Exception as error:
                if self._is_lost(error):
                    self.close()
                # Only a call that was refused for its session is sure not to have run.
                if is_retry or not isinstance(error, SessionNotFoundError):
                    raise self._call_error(error) from None
        if failed:
            text = mask(text, self.source.secrets)
        return text, failed

    def close(self) -> None:
        """Stop the server, and wait until it has exited."""
        self._task.cancel()
        self._ended.result()

    def stderr_tail(self) -> list[str]:
        """Return the last lines of the server's stderr, with secrets masked."""
        log = self._log.fileno()
        # This moves the offset that the server shares, and reading puts it back at the end.
        os.lseek(log, max(os.fstat(log).st_size - STDERR_TAIL_BYTES, 0), os.SEEK_SET)
        tail = os.read(log, STDERR_TAIL_BYTES).decode(errors="replace")
        lines = mask(tail, self.source.secrets).splitlines()
        return [line.strip() for line in lines if line.strip()]

    def _refresh_client(self) -> Client:
        """Refresh the list of tools and return the client, reconnecting if need be.

        Polling beats waiting for `tools/list_changed`, which may come after the result that caused
        it, or have no stream to come on. It also finds a lost session before a call is at stake.
        """
        if not self._ended.done():
            client = self.wait()
            try:
                self.tools = self._run(LIST_TIMEOUT_S, list_tools, client)
                return client
            except Exception as error:
                if not self._is_lost(error):
                    return client
                self.close()
        self._start()
        return self.wait()

    def _is_lost(self, error: Exception) -> bool:
        is_closed = isinstance(error, ConnectionClosedError) or self._ended.done()
        return is_closed or self._http.error_status in LOST_SESSION_STATUSES

    def _run(self, timeout_s: float, request: Callable[..., Awaitable[T]], *args: Any) -> T:
        self._http.error_status = None
        future = self._portal.start_task_soon(request, *args)
        try:
            return waiting.result(future, timeout_s)
        finally:
            future.cancel()

    def _start(self) -> None:
        # On Windows a child does not inherit append mode, and writes at the offset.
        self._log.seek(0)
        self._log.truncate()
        self._ready = Future[Client]()
        self._ended = Future[None]()
        self._task, _ = self._portal.start_task(self._keep_open, self._ready, self._ended)

    async def _keep_open(
        self, ready: Future[Client], ended: Future[None], *, task_status: Any
    ) -> None:
        """Keep the client open until cancelled. It must be closed by the task that opened it."""
        try:
            task_status.started()
            async with open_client(self.source, self._http, self._log) as client:
                self.tools = await list_tools(client)
                ready.set_result(client)
                await anyio.sleep_forever()
        except Exception as error:
            if not ready.done():
                ready.set_exception(error)
        finally:
            ended.set_result(None)

    def _start_error(self, error: Exception) -> FiresideError:
        label, server = self.source.label, self.source.server
        reason = self._describe_with_stderr(error)
        if self.source.is_functions:
            return FiresideError(f"cannot load {label}: {reason}", f"it runs in {sys.executable}")
        if server.url:
            hint = "check that it runs, and that the URL is its MCP endpoint (often /mcp or /sse)"
            return FiresideError(
                f"cannot use the MCP server {label}: {reason}", self._token_hint() or hint
            )
        hint = (
            "--mcp takes a command that speaks MCP on stdio, a URL, or the NAME of an [mcp.NAME]. "
            "To give a server a variable, write --mcp 'NAME=${NAME} COMMAND', or name it in `env`"
        )
        if withheld := withheld_network_variables(server):
            hint += f". If it must download, it may need {', '.join(withheld)}"
        return FiresideError(f"the MCP server {label} did not start: {reason}", hint)

    def _call_error(self, error: Exception) -> FiresideError:
        if isinstance(error, ConnectionClosedError) and not self._http.error_status:
            return FiresideError(
                f"its server ended: {self._describe_with_stderr(error)}", "the call may have run"
            )
        return FiresideError(self._describe(error), self._token_hint())

    def _token_hint(self) -> str:
        if self._http.error_status not in (401, 403):
            return ""
        if self.source.server.headers:
            return "check that the token in its `headers`, in config.toml, is valid for this"
        return (
            "a token goes in config.toml, in an [mcp.NAME] table with its `url` and "
            'headers = { Authorization = "Bearer ${TOKEN}" }'
        )

    def _describe_with_stderr(self, error: Exception) -> str:
        """Describe the error, with the last lines of the server's stderr."""
        num_lines = 1 if self.source.is_functions else 8
        last_lines = self.stderr_tail()[-num_lines:]
        if isinstance(error, TimeoutError):
            return "\n  ".join([f"no answer came in {START_TIMEOUT_S} s", *last_lines])
        if len(last_lines) == 1 and isinstance(root_cause(error), ConnectionClosedError):
            return last_lines[0]
        return "\n  ".join([self._describe(error), *last_lines])

    def _describe(self, error: Exception) -> str:
        cause = root_cause(error)
        if isinstance(cause, ConnectionClosedError):
            cause = cause.__cause__ or cause
        text = mask(str(cause), self.source.secrets) or type(cause).__name__
        if not (status := self._http.error_status):
            return text
        answer = f"it answered HTTP {status} {httpx2.codes.get_reason_phrase(status)}".strip()
        # The HTTP library's own text has the whole URL.
        is_explained = isinstance(cause, MCPError) and text not in SDK_PLACEHOLDERS
        return f"{answer}: {text}" if is_explained else answer
