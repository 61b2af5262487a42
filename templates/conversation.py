"""A conversation, in the one form that every protocol decodes into."""

from typing import Any, Literal, get_args

from msgspec import Struct

Role = Literal["system", "user", "assistant", "tool"]
ToolChoice = Literal["auto", "none", "required"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
# The reasoning efforts at which a model thinks, lowest first.
EFFORTS: tuple[str, ...] = get_args(Effort)[1:]


class Image(Struct, frozen=True):
    """The bytes of an image file."""

    data: bytes


class Call(Struct, frozen=True):
    """A tool call that the model made. `arguments` is JSON text, perhaps cut short."""

    id: str
    name: str
    arguments: str


class Message(Struct, omit_defaults=True):
    """One message of a conversation. Adjacent texts in `content` are joined by a newline."""

    role: Role
    content: list[str | Image] = []
    thinking: str = ""
    calls: list[Call] = []
    # For the tool role: the id of the call that it answers, and the tool's name, if known.
    call_id: str = ""
    name: str = ""

    @property
    def text(self) -> str:
        return "\n".join(part for part in self.content if isinstance(part, str))


class Tool(Struct, omit_defaults=True):
    """A function that the model may call. `strict` constrains its arguments to `parameters`."""

    name: str
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False


class Conversation(Struct, omit_defaults=True):
    """The messages, tools and options from which a prompt is rendered."""

    messages: list[Message]
    tools: list[Tool] = []
    tool_choice: ToolChoice = "auto"
    # The one function that must be called; `tool_choice` is then "required".
    tool_name: str | None = None
    parallel_calls: bool = True
    # None leaves thinking to the template's default.
    think: bool | None = None
    effort: str | None = None
    # Extra template variables (`chat_template_kwargs`); `think` and `effort` win over them.
    variables: dict[str, Any] = {}

    @property
    def thinking_enabled(self) -> bool | None:
        """Whether the request turns thinking on or off. None leaves it to the template."""
        if self.think is not None:
            return self.think
        if self.effort:
            return self.effort != "none"
        switches = [self.variables.get(name) for name in ("enable_thinking", "thinking")]
        return next((switch for switch in switches if isinstance(switch, bool)), None)

    def is_in_current_turn(self, index: int) -> bool:
        """Whether a message is part of the user's latest turn, which the user can still change.

        Earlier turns and tool results are resent as they are, so refusing one would fail every
        later request too.
        """
        # A final assistant message without calls is a prefill of the reply, not a turn.
        last = self.messages[-1]
        end = len(self.messages) - 1 if last.role == "assistant" and not last.calls else None
        roles = [message.role for message in self.messages[:end]]
        start = len(roles)
        while start and roles[start - 1] in ("user", "system"):
            start -= 1
        # Agents wrap a tool's image or file in user messages, right after the tool's result.
        follows_tool = start > 0 and roles[start - 1] == "tool"
        return start <= index < len(roles) and not follows_tool
