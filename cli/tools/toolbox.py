"""The tools that one chat has: their servers, and which of them may run without a question."""

import re
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from msgspec import DecodeError, Struct, json, structs

from fireside.cli.terminal import progress
from fireside.cli.terminal.output import warn
from fireside.runtime.core.config import ToolOptions
from fireside.runtime.core.errors import FiresideError, InvalidRequest
from fireside.templates.conversation import Call, Tool

if TYPE_CHECKING:
    from fireside.cli.tools.connection import Connection

MAX_STEPS = 10
TIMEOUT_SECONDS = 120


class OfferedTool(Struct, frozen=True):
    # As its server names it.
    tool: Tool
    connection: "Connection"


class Toolbox:
    """Its servers run from the moment it is made until `close`. With none, nothing is imported."""

    def __init__(self, options: ToolOptions) -> None:
        self.options = options
        self.max_steps = options.max_steps or MAX_STEPS
        self.approved = set(options.approve)
        # By the name that the model knows.
        self.offered: dict[str, OfferedTool] = {}
        with ExitStack() as running:
            if options.offered:
                self._start(running)
            self._running = running.pop_all()

    def close(self) -> None:
        self._running.close()

    @property
    def tools(self) -> list[Tool]:
        return [structs.replace(each.tool, name=name) for name, each in self.offered.items()]

    def check_names(self, names: list[str]) -> None:
        """A mistyped `--approve` would otherwise show only once the model had made its call."""
        for name in names:
            if name != "all" and name not in self.offered:
                raise InvalidRequest(
                    f"--approve {name} names no tool",
                    f"the tools are {', '.join(self.offered)}"
                    if self.offered
                    else "give some with --mcp or --functions",
                )

    def forget_approvals(self) -> None:
        self.approved = set(self.options.approve)

    def is_approved(self, name: str) -> bool:
        return not self.approved.isdisjoint([name, "all"])

    def arguments(self, call: Call) -> dict[str, Any]:
        """The call's arguments, once checked. The errors are for the model to read."""
        from fireside.cli.tools.arguments import check_arguments

        if call.name not in self.offered:
            raise FiresideError(
                f"there is no tool {call.name}", f"the tools are {', '.join(self.offered)}"
            )
        try:
            arguments = json.decode(call.arguments.strip() or "{}", type=dict[str, Any])
        except (DecodeError, RecursionError) as error:
            raise FiresideError(f"the arguments are not a JSON object: {error}") from None
        check_arguments(call.name, arguments, self.offered[call.name].tool.parameters)
        return arguments

    def run(self, name: str, arguments: dict[str, Any]) -> tuple[str, bool]:
        """A tool's result, and whether it is a failure."""
        offered, seconds = self.offered[name], self.options.tool_timeout or TIMEOUT_SECONDS
        with progress.waiting(f"Running {name} (Ctrl-C stops it)"):
            return offered.connection.call(offered.tool.name, arguments, seconds)

    def _start(self, running: ExitStack) -> None:
        with progress.waiting("Starting the tools"):
            from anyio.from_thread import start_blocking_portal

            from fireside.cli.tools.connection import Connection
            from fireside.cli.tools.sources import sources

            portal = running.enter_context(start_blocking_portal())
            # This cancels every connection at once, and leaving the portal waits for them.
            running.callback(portal.call, portal.stop, True)
            connections = [Connection(source, portal) for source in sources(self.options)]
            listed = [connection.tools() for connection in connections]
        for connection, tools in zip(connections, listed, strict=True):
            self._add(connection, tools)

    def _add(self, connection: "Connection", tools: list[Tool]) -> None:
        source = connection.source
        for line in connection.printed() if source.is_functions else []:
            warn(line)
        if not tools:
            hint = "a tool is a function with a docstring, and a type for each parameter"
            raise FiresideError(f"{source.label} offers no tools", hint * source.is_functions)
        for tool in tools:
            name = tool.name
            while name in self.offered:
                name = re.sub(r"\W+", "_", source.label) + "_" + name
            if name != tool.name:
                warn(f"two tools are called {tool.name}, so that of {source.label} is {name}")
            self.offered[name] = OfferedTool(tool, connection)
