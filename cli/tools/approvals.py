"""Decide which tool calls run without asking. An approval belongs to one tool of one source."""

from msgspec import Struct

from fireside.cli.tools.sources import ToolSource
from fireside.runtime.core.errors import InvalidRequest
from fireside.templates.conversation import Tool

ALL = "all"


class OfferedTool(Struct, frozen=True):
    source: ToolSource
    # The tool as its server lists it.
    tool: Tool
    # The name that the model sees.
    name: str
    # The source's label as one word, which no other source of the chat has.
    prefix: str

    @property
    def full_name(self) -> str:
        return f"{self.prefix}:{self.tool.name}"

    def matches(self, name: str) -> bool:
        """Whether a user who writes `name` could mean this tool."""
        if self.name == self.tool.name:
            return name == self.name
        return name in (self.name, self.tool.name, f"{self.prefix}_{self.tool.name}")


class Approval(Struct, frozen=True):
    source: ToolSource
    # This includes the description and schema, so a tool that changes needs approval again.
    # None stands for every tool of the source.
    tool: Tool | None

    def covers(self, offered: OfferedTool) -> bool:
        return self.source == offered.source and self.tool in (None, offered.tool)


def approvals_for(name: str, tools: list[OfferedTool], origin: str) -> list[Approval]:
    """Resolve `name` to approvals: none, one tool's, or for `all` every source's."""
    if name == ALL:
        return [Approval(each.source, None) for each in tools]
    matches = _find_matches(name, tools)
    if len(matches) > 1:
        raise InvalidRequest(
            f"{origin} names {name}, which could mean {len(matches)} tools",
            f"write {' or '.join(each.full_name for each in matches)}",
        )
    return [Approval(each.source, each.tool) for each in matches]


def name_to_approve(offered: OfferedTool, tools: list[OfferedTool]) -> str:
    """Find the shortest name that approves this tool alone."""
    is_unambiguous = offered.name != ALL and _find_matches(offered.name, tools) == [offered]
    return offered.name if is_unambiguous else offered.full_name


def _find_matches(name: str, tools: list[OfferedTool]) -> list[OfferedTool]:
    exact = [each for each in tools if each.full_name == name]
    return exact or [each for each in tools if each.matches(name)]
