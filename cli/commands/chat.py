"""`fireside chat`: one reply for a prompt or piped input, and otherwise a conversation."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Annotated

import typer

from fireside.cli import answer, chats, choose, client, inputs, room
from fireside.cli.asking import INPUT, OUTPUT, Ask, Extract, Files, Images, Stats
from fireside.cli.models import complete_model, ensure
from fireside.cli.options import grouped, option
from fireside.cli.output import note, print_json, printable, warn
from fireside.runtime.errors import InvalidRequest, NotFound
from fireside.runtime.request import ChatRequest
from fireside.runtime.status import ModelStatus
from fireside.templates.events import Event
from fireside.templates.messages import Message
from fireside.templates.reply import Reply, fold

SAVED = "Saved chats"

commands = typer.Typer()


@commands.command("run", hidden=True)
@commands.command()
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
    resume: Annotated[str | None, option(SAVED, "--resume ID", "Go on with this chat.")] = None,
    save: Annotated[
        bool | None,
        option(SAVED, "--save/--no-save", "Save a single reply too, or keep nothing on disk."),
    ] = None,
    asking: Ask,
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
      fireside chat -c 'Shorter, please'
    """
    earlier = chats.load(resume) if resume is not None else chats.last() if go_on else None
    given = [] if model is None else [model, *(words or [])]
    name, prompt = _model_and_prompt(given, named, prompt, earlier)
    attached = inputs.attachments(files, images)
    if save is False:
        asking.blank.disk_cache = False
    saved = earlier or chats.Chat(name)
    saved.model = name
    if asking.system is not None:
        saved.system = asking.system
    request = asking.request(name, [])

    on_screen = sys.stdout.isatty() and not (as_json or extract)
    if prompt is None and inputs.stdin_is_terminal() and not no_stdin:
        if on_screen:
            from fireside.cli import repl
            from fireside.cli.session import Session

            choose.remember(name)
            session = Session(request, saved, save is not False, show_thinking, stats)
            session.attached = attached
            repl.run(session)
            return
        if not attached:
            raise _nothing_to_ask("--json, --extract and redirected output need a prompt")

    piped = "" if no_stdin else inputs.piped_text(bool(prompt or attached))
    message = Message("user", inputs.content(*attached, piped, prompt or ""))
    if not message.content:
        raise _nothing_to_ask("there is nothing to ask: the input is empty")
    saved.messages.append(message)
    if earlier:
        _make_room(saved, request)
    request = room.request_for(saved, request)
    if save is None:
        save = earlier is not None
    if save:
        request.chat_id = saved.id
    reply = _reply(request, extract, as_json, show_thinking)
    assert reply.done
    if stats:
        note(answer.stats(reply.done.usage))
    if save:
        saved.messages.append(reply.message)
        saved.save()
    if problem := answer.cut_short(reply, request):
        if request.grammar:
            raise problem
        warn(str(problem))


def _model_and_prompt(
    given: list[str], named: str | None, prompt: str | None, earlier: chats.Chat | None
) -> tuple[str, str | None]:
    """The first argument is the model, unless `-m` or the chat that goes on has given one."""
    if named is not None:
        name = ensure(named)
    elif earlier and not (given and choose.is_at_hand(given[0])):
        name = ensure(earlier.model)
    elif given:
        name, given = _first_argument(given, prompt), given[1:]
    else:
        name = ensure(choose.usual_model())
    if given and prompt is not None:
        raise InvalidRequest(
            f"there are two prompts: {prompt[:30]!r} and {given[0][:30]!r}",
            "put quotes around a prompt of several words",
        )
    return name, " ".join(given) if given else prompt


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


def _make_room(chat: chats.Chat, request: ChatRequest) -> None:
    # Counting would load the model too, but without a word of how that goes.
    fold(answer.narrated(client.load(request.target), False))
    room.bring_back(chat, request)
    count = room.make(chat, request)
    # A message that is too long by itself is about to be refused.
    if chat.dropped and count.tokens < count.ctx:
        warn(room.left_out(chat, count.ctx, "--ctx N"))


def _reply(request: ChatRequest, extract: bool, as_json: bool, show_thinking: bool) -> Reply:
    """Get the reply, and print it in the form that was asked for."""
    with closing(client.chat(request)) as stream:
        events = _remembering(stream, request.target.name)
        if not (extract or as_json):
            if request.grammar or not sys.stdout.isatty():
                return fold(answer.printed(answer.narrated(events, show_thinking)))
            from fireside.cli.display import show

            return show(events, show_thinking)
        reply = fold(answer.narrated(events, show_thinking))
    text = reply.message.text
    if extract:
        if (code := answer.first_code_block(text)) is None:
            warn("the reply has no code block, so this is all of it")
        else:
            text = code
    if as_json:
        print_json(answer.as_json(reply, text))
    else:
        print(printable(text))
    return reply


def _remembering(events: Iterable[Event | ModelStatus], name: str) -> Iterator[Event | ModelStatus]:
    """A model becomes the last one used only once it has accepted a request."""
    for event in events:
        if isinstance(event, ModelStatus):
            choose.remember(name)
        yield event
