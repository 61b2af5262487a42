"""Which calls run without a question. An approval belongs to one tool of one source."""

from msgspec import Struct

from fireside.cli.tools.sources import ToolSource
from fireside.runtime.core.errors import InvalidRequest
from fireside.templates.conversation import Tool

ALL = "all"


class OfferedTool(Struct, frozen=True):
    source: ToolSource
    # As its server lists it.
    tool: Tool
    # What the model calls it.
    name: str
    # The source's label as one word, which no other source of the chat has.
    prefix: str

    @property
    def full_name(self) -> str:
        return f"{self.prefix}:{self.tool.name}"

    def answers_to(self, name: str) -> bool:
        """Whether a user who writes `name` could mean this tool."""
        if self.name == self.tool.name:
            return name == self.name
        return name in (self.name, self.tool.name, f"{self.prefix}_{self.tool.name}")


class Approval(Struct, frozen=True):
    source: ToolSource
    # With its description and schema, so a tool that changes is asked about again.
    # None stands for every tool of the source.
    tool: Tool | None

    def covers(self, offered: OfferedTool) -> bool:
        return self.source == offered.source and self.tool in (None, offered.tool)


def approvals_for(name: str, tools: list[OfferedTool], where: str) -> list[Approval]:
    """What `name` approves among `tools`: nothing, one tool, or with `all` their sources."""
    if name == ALL:
        return [Approval(each.source, None) for each in tools]
    meant = _meant_by(name, tools)
    if len(meant) > 1:
        raise InvalidRequest(
            f"{where} names {name}, which could mean {len(meant)} tools",
            f"write {' or '.join(each.full_name for each in meant)}",
        )
    return [Approval(each.source, each.tool) for each in meant]


def name_to_approve(offered: OfferedTool, tools: list[OfferedTool]) -> str:
    """The shortest name that approves this tool alone."""
    is_clear = offered.name != ALL and _meant_by(offered.name, tools) == [offered]
    return offered.name if is_clear else offered.full_name


def _meant_by(name: str, tools: list[OfferedTool]) -> list[OfferedTool]:
    exact = [each for each in tools if each.full_name == name]
    return exact or [each for each in tools if each.answers_to(name)]
