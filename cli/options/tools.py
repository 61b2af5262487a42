"""The options that give a chat its tools."""

from pathlib import Path
from typing import Annotated

from fireside.cli.options.groups import Group, existing_file, option, split_list
from fireside.cli.tools.toolset import DEFAULT_MAX_STEPS, DEFAULT_TIMEOUT_S
from fireside.runtime.core.presets import ToolOptions
from fireside.runtime.core.settings import validate

TOOLS = "Tools"


def _tools(
    mcp: Annotated[
        list[str] | None,
        option(TOOLS, "--mcp COMMAND|URL|NAME", "Offer an MCP server's tools. Repeatable."),
    ] = None,
    functions: Annotated[
        list[Path] | None,
        option(TOOLS, "--functions FILE", "Offer a Python file's functions. Repeatable."),
    ] = None,
    approve: Annotated[
        list[str] | None,
        option(TOOLS, "--approve NAMES|all", "Run these tools without asking. Repeatable."),
    ] = None,
    max_steps: Annotated[
        int | None,
        option(
            TOOLS,
            "--max-steps N",
            f"Rounds of calls for one answer; {DEFAULT_MAX_STEPS} if not given.",
        ),
    ] = None,
    tool_timeout: Annotated[
        float | None,
        option(
            TOOLS, "--tool-timeout S", f"Seconds for one call; {DEFAULT_TIMEOUT_S} if not given."
        ),
    ] = None,
) -> ToolOptions:
    files = [existing_file(path) for path in functions or []]
    names = split_list(",".join(approve or []))
    return validate(ToolOptions(mcp or [], files, names, max_steps, tool_timeout))


Tools = Annotated[ToolOptions, Group(_tools)]
