"""OpenAI's Responses API: its kinds of tool, each offered to the model as a plain function."""

import json
from contextlib import suppress
from typing import Literal, NamedTuple

from msgspec import Struct

from fireside.runtime.errors import InvalidRequest
from fireside.runtime.server.body import Json, convert
from fireside.runtime.server.protocols.common import Function, Name, is_supported
from fireside.templates.messages import Tool

CallKind = Literal["function_call", "custom_tool_call", "tool_search_call"]

SEARCH = "tool_search"


class Origin(NamedTuple):
    """How the client knows a function, and the kind of item that a call of it becomes."""

    kind: CallKind
    name: str
    namespace: str | None = None


class Format(Struct):
    syntax: str = ""
    definition: str = ""


class Custom(Function):
    """A tool that takes free text."""

    format: Format | None = None

    def tool(self) -> Tool:
        about = "The tool's whole input, as raw text."
        if self.format and self.format.definition:
            about += f" It must fit this {self.format.syntax} grammar:\n{self.format.definition}"
        properties = {"input": {"type": "string", "description": about}}
        parameters = {"type": "object", "properties": properties, "required": ["input"]}
        return Tool(self.name, self.description or "", parameters)


class Namespace(Struct):
    name: Name
    tools: list[Json]
    description: str | None = None


class Toolbox:
    """The tools of one request, by the names that the model sees."""

    def __init__(self) -> None:
        self.tools: dict[str, Tool] = {}
        self.origins: dict[str, Origin] = {}

    def add(self, entries: list[Json], namespace: Namespace | None = None) -> list[str]:
        """Offer these tools, and return their functions' names."""
        names: list[str] = []
        for entry in entries:
            if entry.get("type") == "namespace" and not namespace:
                inner = convert(entry, Namespace)
                names += self.add(inner.tools, inner)
            elif found := _function(entry):
                kind, tool = found
                origin = Origin(kind, tool.name, namespace.name if namespace else None)
                tool.name = flat_name(origin.name, origin.namespace)
                if self.origins.setdefault(tool.name, origin) != origin:
                    raise InvalidRequest(f"two tools are named {tool.name!r}", "rename one")
                if namespace and namespace.description and not names:
                    tool.description += f"\n\nAbout {namespace.name}: {namespace.description}"
                self.tools[tool.name] = tool
                names.append(tool.name)
        return names


def _function(entry: Json) -> tuple[CallKind, Tool] | None:
    if entry.get("type") == "custom":
        return "custom_tool_call", convert(entry, Custom).tool()
    if entry.get("type") == SEARCH and entry.get("execution") == "client":
        return "tool_search_call", convert(entry | {"name": SEARCH}, Function).tool()
    if is_supported(entry, "function"):
        return "function_call", convert(entry, Function).tool()
    return None


def flat_name(name: str, namespace: str | None) -> str:
    """No dot joins them, since some forms of call end a name at one."""
    return name if namespace in (None, "", "functions") else f"{namespace}__{name}"


def custom_input(arguments: str) -> str:
    """The text for a custom tool. Broken arguments go as they are, so as not to pass for whole."""
    with suppress(ValueError, RecursionError):
        # Models often leave the line breaks of a long text unescaped.
        match json.loads(arguments, strict=False):
            case {"input": str(text)}:
                return text.encode(errors="replace").decode()
    return arguments
