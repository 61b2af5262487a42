"""Turn a row into the messages that the model is sent."""

from typing import Literal

from msgspec import Struct, ValidationError, convert

from fireside.cli.inputs import compose
from fireside.cli.inputs.pattern import RowPattern, cell_text
from fireside.cli.inputs.row import Row, normalize_name
from fireside.cli.inputs.rows import Rows
from fireside.cli.turn.settings import ChatSettings
from fireside.runtime.core.errors import InvalidRequest
from fireside.templates.conversation import Image, Message

# A row with one of these keys is a question by itself, and not data for the -p prompt.
QUESTION_KEYS = ("prompt", "messages")
# An API would obey these keys of such a row, so ignoring them would give wrong answers.
UNSUPPORTED_KEYS = ("images", "tools", "response_format")


class RowText(Struct):
    type: Literal["text"]
    text: str


class RowMessage(Struct):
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
    messages: list[RowMessage] | None = None
    system: str | None = None


class Questions:
    """What all rows share: the settings, the attachments and the -p prompt."""

    def __init__(self, settings: ChatSettings, prompt: str, rows: Rows) -> None:
        self.settings, self.prompt = settings, prompt
        self.attached: list[str | Image] = []
        self._is_table = rows.is_table
        # A table's cell cannot hold a list of messages.
        self._keys = QUESTION_KEYS[:1] if rows.is_table else QUESTION_KEYS
        has_question_key = any(map(rows.has, self._keys))
        self._pattern = RowPattern(prompt, rows)
        # A row of data is sent with all its cells, unless the prompt names some of them.
        self._sends_all_cells = not has_question_key and (rows.is_table or bool(prompt))

    def messages(self, row: Row) -> list[Message]:
        suffix = self._pattern.render(row)
        named_columns = set(map(normalize_name, self._pattern.names))
        if named_columns and self._pattern.is_blank_for(row):
            raise InvalidRequest("the cells that the prompt names are empty")
        if named_columns and (self._is_table or not self._question_fields(row)):
            # The row's own system prompt goes with its {prompt}, unless -p places that too.
            keeps_system = "prompt" in named_columns and "system" not in named_columns
            system = row.get("system") if keeps_system else None
            question, suffix = Question(suffix, system=cell_text(system) or None), ""
        else:
            question = self._question(row)
            if named_columns.intersection(QUESTION_KEYS):
                question, suffix = Question(suffix, system=question.system), ""
        messages = question.messages or [RowMessage("user", question.prompt or "")]
        if question.system is not None:
            messages = [RowMessage("system", question.system), *messages]
        return self._complete([each.message() for each in messages], suffix)

    def sample_messages(self) -> list[Message]:
        """Return all that the rows share, with a placeholder for the row."""
        return self._complete([Message("user", ["?"])], self.prompt)

    def _complete(self, messages: list[Message], suffix: str) -> list[Message]:
        """Add the attachments and the -p prompt to a row's last message."""
        if not messages[-1].text.strip():
            raise InvalidRequest("the prompt is empty")
        if messages[-1].role != "user" and (suffix or self.attached):
            messages.append(Message("user", []))
        messages[-1].content = compose.build_content(*self.attached, messages[-1].text, suffix)
        return messages

    def _question_fields(self, row: Row) -> dict[str, object]:
        return {key: row.get(key) for key in self._keys if row.get(key) is not None}

    def _question(self, row: Row) -> Question:
        fields = self._question_fields(row)
        if self._sends_all_cells and not fields:
            cells = {name: cell_text(value) for name, value in row.fields.items()}
            lines = cells.values() if len(cells) == 1 else map(": ".join, cells.items())
            return Question("\n".join(lines))
        if len(fields) != 1:
            raise InvalidRequest(
                'a JSON row needs exactly one of "prompt" or "messages"',
                "" if fields else "or name its keys, as in -p 'Summarise {body}'",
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
            return convert(fields | {"system": system}, Question)
        except ValidationError as error:
            raise InvalidRequest(str(error)) from None
