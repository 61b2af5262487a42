"""`fireside chat`: one reply for a prompt or piped input, and otherwise a conversation."""

import sys
from contextlib import closing
from typing import Annotated, Any

import typer
from msgspec import structs

from fireside.cli.history import chats
from fireside.cli.history.retention import Retention, clear_cache
from fireside.cli.inputs import compose
from fireside.cli.options import choose
from fireside.cli.options.asking import (
    INPUT,
    OUTPUT,
    Ask,
    Asking,
    Encoding,
    Extract,
    Files,
    Images,
    Partial,
    Stats,
)
from fireside.cli.options.attach import attach
from fireside.cli.options.dropped import attach_named, pictures_named
from fireside.cli.options.groups import grouped, option
from fireside.cli.options.names import complete_model, ensure
from fireside.cli.options.several import SeveralPaths
from fireside.cli.options.tools import Tools
from fireside.cli.repl.once import SingleTurn, loaded
from fireside.cli.tools.toolbox import Toolbox
from fireside.runtime.core import config
from fireside.runtime.core.config import CommandOptions, ToolOptions
from fireside.runtime.core.errors import ContextOverflow, InvalidRequest, NotFound
from fireside.templates.conversation import Image, Message

SAVED = "Saved chats"

commands = typer.Typer()


class ChatCommand(SeveralPaths):
    """Gives a `--resume` that has no id an empty one, since typer has no optional values."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        for at, word in enumerate(args[: args.index("--") if "--" in args else None]):
            if word == "--resume" and (at + 1 == len(args) or args[at + 1].startswith("-")):
                args = [*args[: at + 1], "", *args[at + 1 :]]
                break
        return super().parse_args(ctx, args)


@commands.command("run", cls=ChatCommand, hidden=True)
@commands.command(cls=ChatCommand)
@grouped
def chat(
    model: Annotated[
        str | None,
        typer.Argument(
            metavar="MODEL",
            help="A model, a preset or a GGUF file. Left out, the last one used.",
            autocompletion=complete_model,
        ),
    ] = None,
    words: Annotated[
        list[str] | None, typer.Argument(metavar="PROMPT", help="What to ask.")
    ] = None,
    *,
    named: Annotated[
        str | None,
        option(
            INPUT, "-m --model MODEL", "The model, as an option.", autocompletion=complete_model
        ),
    ] = None,
    prompt: Annotated[
        str | None, option(INPUT, "-p --prompt TEXT", "The prompt, as an option.")
    ] = None,
    files: Files = None,
    images: Images = None,
    encoding: Encoding = None,
    truncate: Partial = False,
    in_parts: Annotated[
        bool,
        option(INPUT, "--in-parts", "Ask each part of a long input, then combine the answers."),
    ] = False,
    no_stdin: Annotated[bool, option(INPUT, "--no-stdin", "Leave stdin alone.")] = False,
    extract: Extract = False,
    as_json: Annotated[
        bool, option(OUTPUT, "--json", "Print answer, thought, finish reason and usage as JSON.")
    ] = False,
    show_thinking: Annotated[
        bool, option(OUTPUT, "--show-thinking", "Show the thought (on stderr when redirected).")
    ] = False,
    stats: Stats = False,
    go_on: Annotated[bool, option(SAVED, "-c --continue", "Go on with the last chat.")] = False,
    resume: Annotated[
        str | None, option(SAVED, "--resume [ID]", "Go on with this chat, or pick one from a list.")
    ] = None,
    save: Annotated[
        bool | None,
        option(SAVED, "--save/--no-save", "Save a single reply too, or keep nothing on disk."),
    ] = None,
    asking: Ask,
    tools: Tools,
) -> None:
    """Chat with a model, or get one reply to a prompt or to piped input. `run` does the same.

    A missing model is pulled first. Files come first in the message, then piped input, then the
    prompt. Redirected output holds the answer alone.

    Examples:
      fireside chat smollm2
      fireside chat smollm2 'Name three rivers'
      cat notes.md | fireside chat smollm2 'Summarise this'
      fireside chat -f main.py -p 'Add type hints' -x > typed.py
      fireside chat smolvlm -i photo.jpg 'What is this?'
      fireside chat qwen3:4b --mcp 'uvx mcp-server-time' --functions tools.py
      fireside chat -c 'Shorter, please'
    """
    earlier = _earlier(resume, go_on)
    name, typed = _model_and_words(
        [] if model is None else [model, *(words or [])], named, prompt, earlier
    )
    flags = CommandOptions(
        prompt=prompt,
        file=list(map(str, files or [])),
        image=list(map(str, images or [])),
        encoding=encoding,
        truncate=truncate,
        in_parts=in_parts,
        no_stdin=no_stdin,
        extract=extract,
        json=as_json,
        show_thinking=show_thinking,
        stats=stats,
        save=save,
    )
    options = _over(flags, config.preset(name).command, typed, goes_on=earlier is not None)
    saved = earlier or chats.Chat(name)
    saved.model = name
    if asking.system is not None:
        if earlier and earlier.system not in (None, asking.system):
            clear_cache(earlier)
        saved.system = asking.system
    request = asking.request(name, [])
    Retention.of(request, save).restrict(saved)
    attached = attach(options, request)

    if options.prompt is None and compose.stdin_is_terminal() and not options.no_stdin:
        if sys.stdout.isatty() and not (options.json or options.extract or options.in_parts):
            from fireside.cli.repl import loop
            from fireside.cli.repl.session import Session

            session = Session(request, tools, saved, structs.replace(options, save=save))
            session.attached = attached
            loop.run(session)
            return
        if not attached:
            raise _nothing_to_ask(
                "--json, --extract, --in-parts and redirected output need a prompt"
            )
    if pictures := pictures_named(typed or prompt or ""):
        seen = attach_named(pictures, name, loaded(request.target).vision)
        attached += [image for image in seen if image not in attached]
    if options.save is None:
        options = structs.replace(options, save=earlier is not None)
    _ask_once(saved, asking.under(name), attached, options, tools)


def _earlier(resume: str | None, go_on: bool) -> chats.Chat | None:
    if resume != "":
        return chats.load(resume) if resume else chats.last() if go_on else None
    from fireside.cli.repl.picker import pick_chat

    if (chosen := pick_chat()) is None:
        raise KeyboardInterrupt
    return chosen


def _over(
    flags: CommandOptions, preset: CommandOptions, typed: str | None, goes_on: bool
) -> CommandOptions:
    """The flags over the preset's. Words on the command line are input to a preset's prompt."""
    if goes_on:
        preset = structs.replace(preset, prompt=None, file=[], image=[])
    asked = [text for text in (typed, preset.prompt) if text is not None]
    switches = {name: True for name, value in structs.asdict(flags).items() if value is True}
    return structs.replace(
        preset,
        prompt="\n\n".join(asked) if asked and flags.prompt is None else flags.prompt,
        file=preset.file + flags.file,
        image=preset.image + flags.image,
        encoding=flags.encoding or preset.encoding,
        **{"save": preset.save if flags.save is None else flags.save} | switches,
    )


def _ask_once(
    chat: chats.Chat,
    asking: Asking,
    attached: list[str | Image],
    options: CommandOptions,
    tools: ToolOptions,
) -> None:
    request, prompt = asking.request(chat.model, []), options.prompt or ""
    request.disk_cache = chat.disk_cache
    inputs = [*attached]
    if not options.no_stdin:
        has_prompt = bool(prompt or attached)
        inputs.append(compose.piped_text(has_prompt, options.encoding, partial=options.truncate))
    message = Message("user", compose.content(*inputs, prompt))
    if not message.content:
        raise _nothing_to_ask("there is nothing to ask: the input is empty")
    with closing(Toolbox(tools, asking.preset.tools)) as toolbox:
        toolbox.approve(tools.approve)
        if options.in_parts:
            from fireside.cli.batch.parts import condensed

            message = condensed(request, inputs, prompt, options.truncate)
        chat.messages.append(message)
        try:
            SingleTurn(chat, request, options, toolbox).run()
        except ContextOverflow as error:
            has_text = any(part and isinstance(part, str) for part in inputs)
            if has_text and not options.in_parts and chat.messages[-1] is message:
                advice = "pass --in-parts to put the question to each part"
                error.hint = f"{error.hint}; or {advice}" if error.hint else advice
            raise


def _model_and_words(
    given: list[str], named: str | None, prompt: str | None, earlier: chats.Chat | None
) -> tuple[str, str | None]:
    """The first argument is the model, unless it is a sentence or the model is known already."""
    if named is not None:
        name = ensure(named)
    elif earlier and not (given and choose.is_known_model(given[0])):
        name = ensure(earlier.model)
    elif given and not choose.is_prompt(given[0]):
        name, given = _first_argument(given, prompt), given[1:]
    else:
        name = ensure(choose.usual_model())
    if given and prompt is not None:
        raise InvalidRequest(
            f"there are two prompts: {prompt[:30]!r} and {given[0][:30]!r}",
            "put quotes around a prompt of several words",
        )
    return name, " ".join(given) if given else None


def _first_argument(given: list[str], prompt: str | None) -> str:
    try:
        return ensure(given[0])
    except (NotFound, InvalidRequest) as error:
        if prompt is None:
            advice = "if that was the prompt, give it with -p"
            error.hint = f"{error.hint}; {advice}" if error.hint else advice
        raise


def _nothing_to_ask(message: str) -> InvalidRequest:
    return InvalidRequest(message, "give a prompt after the model or with -p, or pipe some text in")
