"""The options that `chat` and `batch` share."""

from pathlib import Path
from typing import Annotated

from fireside.cli.inputs.grammar import read_grammar
from fireside.cli.options.groups import (
    INPUT,
    OUTPUT,
    Group,
    Load,
    NoDiskCache,
    SamplingFlags,
    Template,
    option,
)
from fireside.cli.turn.settings import Flags
from fireside.runtime.core import config
from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.core.presets import ReplyLimits
from fireside.templates.conversation import EFFORTS, Effort

REPLY = "Reply"


def _flags(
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
    sampling: SamplingFlags,
    load: Load,
    template: Template,
    no_disk_cache: NoDiskCache = False,
) -> Flags:
    if schema is not None and choices is not None:
        raise InvalidRequest("--schema and --choices both shape the answer", "give one of them")
    if think is not None and effort is not None and think != (effort in EFFORTS):
        switch = "--think" if think else "--no-think"
        raise InvalidRequest(f"{switch} and --effort {effort} disagree", "give one of them")
    seconds = None if think_for is None else config.parse_think_time(think_for, "--think-for")
    return Flags(
        system=system,
        think=think,
        effort=effort,
        sampling=sampling,
        limits=ReplyLimits(max_tokens, think_budget, seconds, stop or None),
        load=load,
        grammar=read_grammar(schema, choices, Path()),
        template=template,
        disk_cache=not no_disk_cache,
    )


ChatFlags = Annotated[Flags, Group(_flags)]
Files = Annotated[
    list[Path] | None,
    option(INPUT, "-f --file PATH...", "Files, globs or folders: text, documents, pictures."),
]
Truncate = Annotated[
    bool, option(INPUT, "--truncate", "Go on without what cannot be read, or does not fit.")
]
Images = Annotated[list[Path] | None, option(INPUT, "-i --image PATH...", "Pictures to include.")]
Extract = Annotated[bool, option(OUTPUT, "-x --extract", "Keep only the first code block.")]
Stats = Annotated[bool, option(OUTPUT, "--stats", "Print token counts and speeds on stderr.")]
