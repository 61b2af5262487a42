"""Turn a row into the messages that the model is sent."""

from typing import Literal

from msgspec import Struct, ValidationError, convert

from fireside.cli.inputs import compose
from fireside.cli.inputs.pattern import RowPattern, cell_text
from fireside.cli.inputs.row import Row, folded
from fireside.cli.inputs.rows import Rows
from fireside.cli.turn.settings import ChatSettings
from fireside.runtime.core.errors import InvalidRequest
from fireside.templates.conversation import Image, Message

# A row with one of these is a whole question.
KEYS = ("prompt", "messages")
# In such a row, these would be parts of the question in an API's request.
UNSUPPORTED_KEYS = ("images", "tools", "response_format")


class RowText(Struct):
    type: Literal["text"]
    text: str


class RowTurn(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[RowText]
    images: object = None
    tool_calls: object = None

    def message(self) -> Message:
        if self.images or self.tool_calls:
            raise InvalidRequest("a message can hold only text", "drop its images and tool_calls")
        texts = [self.content] if isinstance(self.content, str) else [p.text for p in self.content]
        return Message("system" if self.role == "developer" else self.role, [*texts])


class Question(Struct):
    prompt: str | None = None
    messages: list[RowTurn] | None = None
    system: str | None = None


class Questions:
    """What all rows share: the settings, the attachments and the -p prompt."""

    def __init__(self, settings: ChatSettings, prompt: str, rows: Rows) -> None:
        self.settings, self.prompt = settings, prompt
        self.attached: list[str | Image] = []
        self._is_table = rows.is_table
        # A table's cell cannot hold a list of messages.
        self._keys = KEYS[:1] if rows.is_table else KEYS
        stand_alone = any(map(rows.has, self._keys))
        self._pattern = RowPattern(prompt, rows)
        # Rows that are data and not questions are shown whole, unless the prompt picks from them.
        self._shown_whole = not stand_alone and (rows.is_table or bool(prompt))

    def messages(self, row: Row) -> list[Message]:
        after = self._pattern.filled(row)
        named = set(map(folded, self._pattern.names))
        if named and self._pattern.is_blank_for(row):
            raise InvalidRequest("the cells that the prompt names are empty")
        if named and (self._is_table or not self._own(row)):
            system = row.get("system") if "prompt" in named and "system" not in named else None
            question, after = Question(after, system=cell_text(system) or None), ""
        else:
            question = self._question(row)
            if named.intersection(KEYS):
                question, after = Question(after, system=question.system), ""
        turns = question.messages or [RowTurn("user", question.prompt or "")]
        if question.system is not None:
            turns = [RowTurn("system", question.system), *turns]
        return self._complete([turn.message() for turn in turns], after)

    def sample_messages(self) -> list[Message]:
        """Return all that the rows share, with a placeholder for the row."""
        return self._complete([Message("user", ["?"])], self.prompt)

    def _complete(self, messages: list[Message], after: str) -> list[Message]:
        """Add the attachments and the -p prompt to a row's last message."""
        if not messages[-1].text.strip():
            raise InvalidRequest("the prompt is empty")
        if messages[-1].role != "user" and (after or self.attached):
            messages.append(Message("user", []))
        messages[-1].content = compose.content(*self.attached, messages[-1].text, after)
        return messages

    def _own(self, row: Row) -> dict[str, object]:
        return {key: row.get(key) for key in self._keys if row.get(key) is not None}

    def _question(self, row: Row) -> Question:
        own = self._own(row)
        if self._shown_whole and not own:
            cells = {name: cell_text(value) for name, value in row.fields.items()}
            lines = cells.values() if len(cells) == 1 else map(": ".join, cells.items())
            return Question("\n".join(lines))
        if len(own) != 1:
            raise InvalidRequest(
                'a JSON row needs exactly one of "prompt" or "messages"',
                "" if own else "or name its keys, as in -p 'Summarise {body}'",
            )
        if not self._is_table and (found := next(filter(row.get, UNSUPPORTED_KEYS), None)):
            raise InvalidRequest(
                f'a row cannot have its own "{found}"', "if that is only your data, rename the key"
            )
        system = row.get("system")
        # An empty cell leaves the system prompt to the flag.
        if self._is_table and not system:
            system = None
        try:
            return convert(own | {"system": system}, Question)
        except ValidationError as error:
            raise InvalidRequest(str(error)) from None
