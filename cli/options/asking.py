"""What `chat` and `batch` ask of a model apart from the messages, and the options that say so."""

import csv
import os
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from msgspec import DecodeError, Struct, json, structs

from fireside.cli.inputs.files import read_text, utf8
from fireside.cli.inputs.schema import read_schema
from fireside.cli.options.groups import DiskCache, Group, Load, Sample, Template, option
from fireside.cli.options.names import preset_of
from fireside.runtime.core import config
from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.core.paths import config_file
from fireside.runtime.core.requests import ChatRequest, Target
from fireside.runtime.core.settings import LoadOptions
from fireside.templates.conversation import EFFORTS, Conversation, Effort, Message
from fireside.templates.prompt import Grammar

INPUT = "Input"
REPLY = "Reply"
OUTPUT = "Output"


class Asking(Struct):
    system: str | None
    think: bool | None
    effort: Effort | None
    load: LoadOptions
    # Every other setting. `request` copies it, and fills in the model and the messages.
    settings: ChatRequest
    preset: config.Preset = config.Preset()

    def under(self, model: str) -> "Asking":
        """These flags, and for what they leave out, the preset of that name or the defaults."""
        preset = preset_of(model)
        settings = preset.limit(self.settings)
        settings.grammar = settings.grammar or preset_grammar(preset)
        return structs.replace(self, settings=settings, preset=preset)

    def request(self, model: str, messages: list[Message]) -> ChatRequest:
        """The request for a reply to `messages`, whose own system prompt beats `--system`."""
        if self.system is not None and not (messages and messages[0].role == "system"):
            messages = [Message("system", [self.system]), *messages]
        conversation = Conversation(messages, think=self.think, effort=self.effort)
        return structs.replace(self.settings, target=Target(model, self.load), input=conversation)


def _asking(
    *,
    system: Annotated[str | None, option(INPUT, "-s --system TEXT", "The system prompt.")] = None,
    think: Annotated[
        bool | None, option(REPLY, "--think/--no-think", "Turn the model's thinking on or off.")
    ] = None,
    effort: Annotated[
        Effort | None,
        option(
            REPLY,
            "--effort LEVEL",
            "How much to think: none, minimal, low, medium or high.",
            case_sensitive=False,
        ),
    ] = None,
    think_budget: Annotated[
        int | None,
        option(REPLY, "--think-budget N", "End the thought after N tokens.", min=0),
    ] = None,
    think_for: Annotated[
        str | None, option(REPLY, "--think-for TIME", "End the thought after a time, such as 10s.")
    ] = None,
    max_tokens: Annotated[
        int | None,
        option(REPLY, "-n --max-tokens N", "Cut the reply, thought included, at N tokens.", min=1),
    ] = None,
    stop: Annotated[
        list[str] | None, option(REPLY, "--stop TEXT", "End the answer before TEXT. Repeatable.")
    ] = None,
    schema: Annotated[
        str | None,
        option(
            REPLY,
            "--schema FILE|JSON|FIELDS",
            "Make the answer fit a JSON schema, or 'name, age int'.",
        ),
    ] = None,
    choices: Annotated[
        str | None,
        option(REPLY, "--choices A,B,C|FILE", "Make the answer one of these, or of the lines."),
    ] = None,
    sampling: Sample,
    load: Load,
    template: Template,
    disk_cache: DiskCache,
) -> Asking:
    if schema is not None and choices is not None:
        raise InvalidRequest("--schema and --choices both shape the answer", "give one of them")
    if think is not None and effort is not None and think != (effort in EFFORTS):
        switch = "--think" if think else "--no-think"
        raise InvalidRequest(f"{switch} and --effort {effort} disagree", "give one of them")
    seconds = None if think_for is None else config.think_seconds(think_for, "--think-for")
    settings = ChatRequest(
        Target(""),
        "",
        sampling,
        max_tokens=max_tokens,
        think_budget=think_budget,
        think_seconds=seconds,
        stop=stop or [],
        grammar=_grammar(schema, choices, Path()),
        template=template,
        disk_cache=disk_cache,
    )
    return Asking(system, think, effort, load, settings)


def preset_grammar(preset: config.Preset) -> Grammar | None:
    return _grammar(preset.command.schema, preset.command.choices, config_file().parent)


def _grammar(
    schema: str | dict[str, Any] | None, choices: str | list[str] | None, folder: Path
) -> Grammar | None:
    """The shape that the answer must have. Files are looked for in `folder`."""
    if isinstance(schema, dict):
        schema = json.encode(schema).decode()
    if schema is not None:
        return Grammar("schema", read_schema(schema, folder), greedy=True)
    if isinstance(choices, str):
        choices = _listed(choices, folder)
    return None if choices is None else _one_of(choices)


def _listed(choices: str, folder: Path) -> list[str]:
    # A file holds more answers than the system lets one argument have.
    file = folder / os.path.expanduser(choices)  # noqa: PTH111 (Path's raises for ~nobody)
    is_file = choices and "," not in choices and os.path.exists(file)  # noqa: PTH110 (or too long)
    if is_file and file.suffix.lower() in (".csv", ".tsv"):
        raise InvalidRequest(
            f"{choices} is a table, which may have a header and several columns",
            "give --choices a .txt file with one answer on each line",
        )
    text = read_text(file) if is_file else utf8(choices, "--choices")
    with suppress(DecodeError):
        return json.decode(text, type=list[str])
    if is_file:
        answers = text.split("\n")
    else:
        answers = next(csv.reader([text.replace("\n", " ")], skipinitialspace=True), [])
    return [answer.strip() for answer in answers if answer.strip()]


def _one_of(choices: list[str]) -> Grammar:
    if len(choices) < 2:
        raise InvalidRequest(
            "--choices needs two or more answers",
            "write --choices yes,no, or name a file that has one on each line",
        )
    return Grammar("choices", json.encode(choices).decode(), greedy=True)


Ask = Annotated[Asking, Group(_asking)]
Files = Annotated[
    list[Path] | None,
    option(INPUT, "-f --file PATH...", "Files, globs or folders: text, documents, pictures."),
]
Encoding = Annotated[
    str | None, option(INPUT, "--encoding NAME", "That of the input, such as windows-1250.")
]
Partial = Annotated[
    bool, option(INPUT, "--truncate", "Go on without what cannot be read, or does not fit.")
]
Images = Annotated[list[Path] | None, option(INPUT, "-i --image PATH...", "Pictures to include.")]
Extract = Annotated[bool, option(OUTPUT, "-x --extract", "Keep only the first code block.")]
Stats = Annotated[bool, option(OUTPUT, "--stats", "Print token counts and speeds on stderr.")]
