"""OpenAI's kinds of tool, each offered to the model as a plain function."""

import json
from contextlib import suppress
from typing import Literal, NamedTuple

from msgspec import Struct

from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.server.http.body import Json, convert
from fireside.runtime.server.protocols.common import Function, Name, json_text, skipped_tool_warning
from fireside.templates.conversation import Tool, ToolChoice
from fireside.templates.parsing.literals import replace_lone_surrogates

CallKind = Literal["function_call", "custom_tool_call", "tool_search_call"]

TOOL_SEARCH = "tool_search"


class ToolOrigin(NamedTuple):
    """The client's name for a function, and the kind of item that a call of it becomes."""

    kind: CallKind
    name: str
    namespace: str | None = None


class CustomFormat(Struct):
    syntax: str = ""
    definition: str = ""
    # Chat completions put those two one level down.
    grammar: "CustomFormat | None" = None


class CustomTool(Function):
    """A tool that takes free text."""

    format: CustomFormat | None = None

    def grammar(self) -> CustomFormat | None:
        spec = self.format and (self.format.grammar or self.format)
        return spec if spec and spec.definition else None

    def tool(self) -> Tool:
        description = "The tool's whole input, as raw text."
        if grammar := self.grammar():
            description += f" It must fit this {grammar.syntax} grammar:\n{grammar.definition}"
        properties = {"input": {"type": "string", "description": description}}
        parameters = {"type": "object", "properties": properties, "required": ["input"]}
        return Tool(self.name, self.description or "", parameters)


class Namespace(Struct):
    name: Name
    tools: list[Json]
    description: str | None = None


class NamedTool(Struct):
    name: str
    type: Literal["function", "custom", "namespace"] = "function"
    namespace: str | None = None


class AllowedTools(Struct):
    tools: list[Json]
    mode: Literal["auto", "required"] = "auto"


class RequestTools:
    """The tools of one request, by the names that the model sees."""

    def __init__(self) -> None:
        self.tools: dict[str, Tool] = {}
        self.origins: dict[str, ToolOrigin] = {}
        # Warnings about tools that were skipped, or whose grammar is not enforced.
        self.warnings: list[str] = []

    def add(self, entries: list[Json], namespace: Namespace | None = None) -> list[str]:
        """Add these tools, and return the names that the model sees."""
        names: list[str] = []
        for entry in entries:
            if entry.get("type") == "namespace" and not namespace:
                inner = convert(entry, Namespace)
                names += self.add(inner.tools, inner)
            elif found := _function(entry):
                kind, tool = found
                origin = ToolOrigin(kind, tool.name, namespace.name if namespace else None)
                tool.name = flat_name(origin.name, origin.namespace)
                if self.origins.setdefault(tool.name, origin) != origin:
                    raise InvalidRequest(
                        "two tools have the same name", "rename one", private=repr(tool.name)
                    )
                if namespace and namespace.description and not names:
                    tool.description += f"\n\nAbout {namespace.name}: {namespace.description}"
                if kind == "custom_tool_call" and convert(entry, CustomTool).grammar():
                    self.warnings.append(
                        f"the grammar of the tool {tool.name!r} is shown to the model, not enforced"
                    )
                self.tools[tool.name] = tool
                names.append(tool.name)
            else:
                self.warnings.append(skipped_tool_warning(entry))
        return names

    def choose(self, choice: ToolChoice | Json) -> tuple[list[Tool], ToolChoice, str | None]:
        """Convert `tool_choice` to a conversation's `tools`, `tool_choice` and `tool_name`."""
        if isinstance(choice, str):
            return list(self.tools.values()), choice, None
        if choice.get("type") != "allowed_tools":
            named = convert(flatten_tool(choice), NamedTool)
            return list(self.tools.values()), "required", flat_name(named.name, named.namespace)
        allowed = convert(flatten_tool(choice), AllowedTools)
        # A function may be allowed by its own name, or by its namespace's.
        aliases: dict[str | None, set[str]] = {}
        for name, origin in self.origins.items():
            for alias in (name, origin.name, origin.namespace):
                aliases.setdefault(alias, set()).add(name)
        allowed_names = set(filter(None, map(_allowed_name, allowed.tools)))
        if unknown := allowed_names - aliases.keys():
            raise InvalidRequest(
                "`allowed_tools` names a function that is not among the tools",
                "add it to `tools`",
                private=repr(min(unknown)[:100]),
            )
        names = {name for alias in allowed_names for name in aliases[alias]}
        return [tool for name, tool in self.tools.items() if name in names], allowed.mode, None


def flatten_tool(entry: Json) -> Json:
    """Flatten a tool or a choice, which chat completions nest under the name of its type."""
    inner = entry.get(str(entry.get("type") or "function"))
    return inner | {"type": entry.get("type")} if isinstance(inner, dict) else entry


def _allowed_name(entry: Json) -> str | None:
    if entry.get("type") == TOOL_SEARCH:
        return TOOL_SEARCH
    if (entry.get("type") or "function") in ("function", "custom", "namespace"):
        named = convert(flatten_tool(entry), NamedTool)
        return flat_name(named.name, named.namespace)
    return None


def _function(entry: Json) -> tuple[CallKind, Tool] | None:
    if entry.get("type") == "custom":
        return "custom_tool_call", convert(entry, CustomTool).tool()
    if entry.get("type") == TOOL_SEARCH and entry.get("execution") == "client":
        return "tool_search_call", convert(entry | {"name": TOOL_SEARCH}, Function).tool()
    if (entry.get("type") or "function") == "function":
        return "function_call", convert(entry, Function).tool()
    return None


def flat_name(name: str, namespace: str | None) -> str:
    """A tool's name with its namespace. A dot would end the name in some models' call syntax."""
    return name if namespace in (None, "", "functions") else f"{namespace}__{name}"


def custom_arguments(text: str) -> str:
    return json_text({"input": text})


def custom_input(arguments: str) -> str:
    """Extract a custom tool's text. Invalid arguments are returned raw, so they look invalid."""
    with suppress(ValueError, RecursionError):
        # Models often leave the line breaks of a long text unescaped.
        match json.loads(arguments, strict=False):
            case {"input": str(text)}:
                return replace_lone_surrogates(text)
    return arguments
