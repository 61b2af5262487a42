"""What `chat` and `batch` ask of a model apart from the messages, and the options that say so."""

from pathlib import Path
from typing import Annotated

from msgspec import DecodeError, Raw, Struct, json, structs

from fireside.cli.options import DiskCache, Group, Load, Sample, Template, option, split_list
from fireside.cli.output import read_text, warn
from fireside.runtime.errors import InvalidRequest
from fireside.runtime.request import ChatRequest, Target
from fireside.runtime.settings import LoadOptions
from fireside.templates.messages import Conversation, Message
from fireside.templates.prompt import Grammar

INPUT = "Input"
REPLY = "Reply"
OUTPUT = "Output"
EXAMPLE = 'a schema looks like {"type": "object", "properties": {"name": {"type": "string"}}}'


class Asking(Struct):
    system: str | None
    think: bool | None
    load: LoadOptions
    # Whole but for its target and input.
    blank: ChatRequest

    def request(self, model: str, messages: list[Message]) -> ChatRequest:
        """The request for a reply to `messages`, whose own system prompt beats `--system`."""
        if self.system is not None and not (messages and messages[0].role == "system"):
            messages = [Message("system", [self.system]), *messages]
        conversation = Conversation(messages, think=self.think)
        return structs.replace(self.blank, target=Target(model, self.load), input=conversation)


def _asking(
    *,
    system: Annotated[str | None, option(INPUT, "-s --system TEXT", "The system prompt.")] = None,
    think: Annotated[
        bool | None, option(REPLY, "--think/--no-think", "Turn the model's thinking on or off.")
    ] = None,
    think_budget: Annotated[
        int | None,
        option(REPLY, "--think-budget N", "End the thought after N tokens.", min=0),
    ] = None,
    max_tokens: Annotated[
        int | None,
        option(REPLY, "-n --max-tokens N", "Cut the reply, thought included, at N tokens.", min=1),
    ] = None,
    stop: Annotated[
        list[str] | None, option(REPLY, "--stop TEXT", "End the answer before TEXT. Repeatable.")
    ] = None,
    schema: Annotated[
        str | None, option(REPLY, "--schema FILE|JSON", "Make the answer fit a JSON schema.")
    ] = None,
    choices: Annotated[
        str | None, option(REPLY, "--choices A,B,C", "Make the answer exactly one of these.")
    ] = None,
    sampling: Sample,
    load: Load,
    template: Template,
    disk_cache: DiskCache,
) -> Asking:
    if schema is not None and choices is not None:
        raise InvalidRequest("--schema and --choices both shape the answer", "give one of them")
    blank = ChatRequest(
        Target(""),
        "",
        sampling,
        max_tokens=max_tokens,
        think_budget=think_budget,
        stop=stop or [],
        grammar=_schema(schema) or _choices(choices),
        template=template,
        disk_cache=disk_cache,
    )
    return Asking(system, think, load, blank)


def _schema(given: str | None) -> Grammar | None:
    if given is None:
        return None
    inline = not given.strip() or given.lstrip().startswith("{")
    source = given if inline else read_text(Path(given))
    try:
        keys = json.decode(source, type=dict[str, Raw])
    except (DecodeError, RecursionError, UnicodeError) as error:
        raise InvalidRequest(
            f"{'--schema' if inline else given} is not a JSON object: {error}",
            EXAMPLE,
        ) from None
    # An example of the answer, or a schema inside an API's wrapper, is a schema that says nothing.
    if keys and keys.keys().isdisjoint(
        ["type", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"]
    ):
        warn(f'the schema has no "type" at its top, so other JSON fits it too; {EXAMPLE}')
    return Grammar("schema", source)


def _choices(given: str | None) -> Grammar | None:
    if given is None:
        return None
    choices = split_list(given)
    if len(choices) < 2:
        raise InvalidRequest("--choices needs two or more answers", "write --choices yes,no")
    from json import dumps

    # Lark's strings are JSON's.
    return Grammar("grammar", "start: " + " | ".join(dumps(c, ensure_ascii=False) for c in choices))


Ask = Annotated[Asking, Group(_asking)]
Files = Annotated[
    list[Path] | None, option(INPUT, "-f --file PATH", "A text file to include. Repeatable.")
]
Images = Annotated[
    list[Path] | None, option(INPUT, "-i --image PATH", "A picture to include. Repeatable.")
]
Extract = Annotated[bool, option(OUTPUT, "-x --extract", "Keep only the first code block.")]
Stats = Annotated[bool, option(OUTPUT, "--stats", "Print token counts and speeds on stderr.")]
