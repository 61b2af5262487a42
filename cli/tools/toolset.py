"""The tools that one chat has: their servers, their names, and their approvals."""

import re
from collections.abc import Container, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from msgspec import DecodeError, json, structs

from fireside.cli.terminal import progress
from fireside.cli.terminal.output import warn
from fireside.cli.tools.approvals import ALL, Approval, OfferedTool, approvals_for
from fireside.cli.tools.sources import ToolSource, resolve_sources
from fireside.runtime.core.errors import FiresideError, InvalidRequest
from fireside.runtime.core.presets import ToolOptions
from fireside.templates.conversation import Call, Tool

if TYPE_CHECKING:
    from fireside.cli.tools.connection import Connection

DEFAULT_MAX_STEPS = 10
DEFAULT_TIMEOUT_S = 120
NO_TOOLS = ToolOptions()


class Toolset:
    """A chat's tools, whose servers run until `close`. With none, the SDK is not imported.

    The flags add to the preset's sources, and override its limits. `flag_approvals` carries over
    what `--approve` granted in the toolset that this one replaces.
    """

    def __init__(
        self,
        flags: ToolOptions,
        preset: ToolOptions = NO_TOOLS,
        flag_approvals: Sequence[Approval] = (),
    ) -> None:
        self.options = (flags, preset)
        self.max_steps = flags.max_steps or preset.max_steps or DEFAULT_MAX_STEPS
        self._timeout_s = flags.tool_timeout or preset.tool_timeout or DEFAULT_TIMEOUT_S
        # Keyed by the name that the model sees.
        self.offered: dict[str, OfferedTool] = {}
        # Keyed by each source's prefix.
        self._connections: dict[str, Connection] = {}
        # The name assigned to each (prefix, server's name). A name is never reused.
        self._names: dict[tuple[str, str], str] = {}
        self.flag_approvals = list(flag_approvals)
        self._interactive_approvals: list[Approval] = []
        with ExitStack() as stack:
            preset_sources = resolve_sources(preset)
            if sources := [*preset_sources, *resolve_sources(flags)]:
                self._start(sources, stack)
            tools = [each for each in self.offered.values() if each.source in preset_sources]
            self._preset_approvals = [
                approval
                for name in preset.approve
                for approval in approvals_for(name, tools, "`approve` in config.toml")
            ]
            self._exit_stack = stack.pop_all()

    def close(self) -> None:
        self._exit_stack.close()

    @property
    def tools(self) -> list[Tool]:
        return [structs.replace(each.tool, name=name) for name, each in self.offered.items()]

    def refresh(self) -> None:
        """Pick up the tools that the servers have added, changed or removed."""
        for connection in self._connections.values():
            with progress.spinner(f"Asking {connection.source.label} for its tools"):
                connection.refresh()
        self._update_offered()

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
        self._interactive_approvals.append(Approval(offered.source, offered.tool))

    def forget_approvals(self) -> None:
        """Forget every answer of "always"."""
        self._interactive_approvals.clear()

    def is_approved(self, name: str) -> bool:
        approvals = [*self._preset_approvals, *self.flag_approvals, *self._interactive_approvals]
        return any(approval.covers(self.offered[name]) for approval in approvals)

    def parse_arguments(self, call: Call) -> dict[str, Any]:
        """Parse and check a call's arguments. The errors are for the model to read."""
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
        """Call a tool, and return its result and whether it failed."""
        offered = self.offered[name]
        with progress.spinner(f"Running {name} (Ctrl-C stops it)"):
            return self._connections[offered.prefix].call(offered.tool, arguments, self._timeout_s)

    def _start(self, sources: list[ToolSource], stack: ExitStack) -> None:
        with progress.spinner("Starting the tools"):
            from anyio.from_thread import start_blocking_portal

            from fireside.cli.tools.connection import Connection

            portal = stack.enter_context(start_blocking_portal())
            # This cancels every connection at once, and leaving the portal waits for them.
            stack.callback(portal.call, portal.stop, True)
            for index, source in enumerate(sources):
                if source not in sources[:index]:
                    prefix = _unique_name(re.sub(r"\W+", "_", source.label), self._connections)
                    self._connections[prefix] = Connection(source, portal)
            for connection in self._connections.values():
                connection.wait()
        for connection in self._connections.values():
            source = connection.source
            for line in connection.stderr_tail() if source.is_functions else []:
                warn(line)
            if not connection.tools:
                hint = "a tool is a function with a docstring, and a type for each parameter"
                raise FiresideError(
                    f"{source.label} offers no tools", hint if source.is_functions else ""
                )
        self._update_offered()

    def _update_offered(self) -> None:
        """Rebuild `offered` from the servers' lists."""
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
        renamed = _unique_name(f"{prefix}_{name}", taken)
        label = self._connections[prefix].source.label
        warn(f"two tools are called {name}, so that of {label} is {renamed}")
        return renamed


def _unique_name(name: str, taken: Container[str]) -> str:
    """Return `name`, with a number after it if it is taken."""
    candidate, number = name, 1
    while candidate in taken:
        number += 1
        candidate = f"{name}_{number}"
    return candidate
