"""The tools that one chat has: their servers, their names, and their approvals."""

import re
from collections.abc import Container, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from msgspec import DecodeError, json, structs

from fireside.cli.terminal import progress
from fireside.cli.terminal.output import warn
from fireside.cli.tools.approvals import ALL, Approval, OfferedTool, approvals_for
from fireside.cli.tools.sources import ToolSource, sources
from fireside.runtime.core.config import ToolOptions
from fireside.runtime.core.errors import FiresideError, InvalidRequest
from fireside.templates.conversation import Call, Tool

if TYPE_CHECKING:
    from fireside.cli.tools.connection import Connection

MAX_STEPS = 10
TIMEOUT_SECONDS = 120
NO_TOOLS = ToolOptions()


class Toolbox:
    """Its servers run from the moment it is made until `close`. With none, the SDK is not imported.

    The flags add to the preset's sources, and replace its numbers. `flag_approvals` are those that
    `approve` gave in the toolbox that this one replaces.
    """

    def __init__(
        self,
        flags: ToolOptions,
        preset: ToolOptions = NO_TOOLS,
        flag_approvals: Sequence[Approval] = (),
    ) -> None:
        self.options = (flags, preset)
        self.max_steps = flags.max_steps or preset.max_steps or MAX_STEPS
        self._timeout_s = flags.tool_timeout or preset.tool_timeout or TIMEOUT_SECONDS
        # By the name that the model knows.
        self.offered: dict[str, OfferedTool] = {}
        # By their prefixes.
        self._connections: dict[str, Connection] = {}
        # Every name given so far, by prefix and the server's name. No other tool ever gets it.
        self._names: dict[tuple[str, str], str] = {}
        self.flag_approvals = list(flag_approvals)
        self._answered_approvals: list[Approval] = []
        with ExitStack() as running:
            own = sources(preset)
            if wanted := [*own, *sources(flags)]:
                self._start(wanted, running)
            tools = [each for each in self.offered.values() if each.source in own]
            self._preset_approvals = [
                approval
                for name in preset.approve
                for approval in approvals_for(name, tools, "`approve` in config.toml")
            ]
            self._running = running.pop_all()

    def close(self) -> None:
        self._running.close()

    @property
    def tools(self) -> list[Tool]:
        return [structs.replace(each.tool, name=name) for name, each in self.offered.items()]

    def refresh(self) -> None:
        """Take in the tools that the servers have added, changed or removed."""
        for connection in self._connections.values():
            with progress.waiting(f"Asking {connection.source.label} for its tools"):
                connection.refresh()
        self._offer()

    def approve(self, names: list[str]) -> None:
        """Bind the names of `--approve` to the tools that are offered now."""
        for name in names:
            approvals = approvals_for(name, list(self.offered.values()), "--approve")
            if not approvals and name != ALL:
                raise InvalidRequest(
                    f"--approve {name} names no tool",
                    f"the tools are {', '.join(self.offered)}"
                    if self.offered
                    else "give some with --mcp or --functions",
                )
            self.flag_approvals += approvals

    def approve_always(self, name: str) -> None:
        offered = self.offered[name]
        self._answered_approvals.append(Approval(offered.source, offered.tool))

    def forget_approvals(self) -> None:
        """Forget every answer of "always"."""
        self._answered_approvals.clear()

    def is_approved(self, name: str) -> bool:
        approvals = [*self._preset_approvals, *self.flag_approvals, *self._answered_approvals]
        return any(approval.covers(self.offered[name]) for approval in approvals)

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
        offered = self.offered[name]
        with progress.waiting(f"Running {name} (Ctrl-C stops it)"):
            return self._connections[offered.prefix].call(offered.tool, arguments, self._timeout_s)

    def _start(self, wanted: list[ToolSource], running: ExitStack) -> None:
        with progress.waiting("Starting the tools"):
            from anyio.from_thread import start_blocking_portal

            from fireside.cli.tools.connection import Connection

            portal = running.enter_context(start_blocking_portal())
            # This cancels every connection at once, and leaving the portal waits for them.
            running.callback(portal.call, portal.stop, True)
            for index, source in enumerate(wanted):
                if source not in wanted[:index]:
                    prefix = _unused(re.sub(r"\W+", "_", source.label), self._connections)
                    self._connections[prefix] = Connection(source, portal)
            for connection in self._connections.values():
                connection.wait()
        for connection in self._connections.values():
            source = connection.source
            for line in connection.printed() if source.is_functions else []:
                warn(line)
            if not connection.tools:
                hint = "a tool is a function with a docstring, and a type for each parameter"
                raise FiresideError(
                    f"{source.label} offers no tools", hint if source.is_functions else ""
                )
        self._offer()

    def _offer(self) -> None:
        listed = {}
        for prefix, connection in self._connections.items():
            for tool in connection.tools:
                key = (prefix, tool.name)
                if key not in self._names:
                    self._names[key] = self._new_name(tool.name, prefix)
                listed[key] = OfferedTool(connection.source, tool, self._names[key], prefix)
        # A server may list them in any order, and a new order would miss the prompt cache.
        self.offered = {name: listed[key] for key, name in self._names.items() if key in listed}

    def _new_name(self, name: str, prefix: str) -> str:
        taken = self._names.values()
        if name not in taken:
            return name
        renamed = _unused(f"{prefix}_{name}", taken)
        label = self._connections[prefix].source.label
        warn(f"two tools are called {name}, so that of {label} is {renamed}")
        return renamed


def _unused(name: str, taken: Container[str]) -> str:
    """`name`, with a number after it if it is taken."""
    unused, number = name, 1
    while unused in taken:
        number += 1
        unused = f"{name}_{number}"
    return unused
