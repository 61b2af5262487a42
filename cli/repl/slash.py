"""The commands that start with a slash in an interactive chat."""

import difflib
import os
import shlex
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct, ValidationError, convert
from msgspec.structs import replace
from rich.console import Console
from rich.table import Table

from fireside.cli import choose
from fireside.cli.chats import Chat
from fireside.cli.display import replay
from fireside.cli.editor import in_editor, unquoted
from fireside.cli.inputs import quote_file, read_image
from fireside.cli.models import ensure
from fireside.cli.output import note, warn
from fireside.cli.session import Session
from fireside.cli.transcript import transcript
from fireside.runtime.errors import FiresideError, InvalidRequest
from fireside.runtime.request import Target
from fireside.runtime.settings import Count, Positive, Sampling, checked
from fireside.templates.messages import Message

KEYS = {
    "Alt-Enter": 'Start a new line; text between """ and """ may also span lines',
    "Tab": "Complete a command, a model or a path",
    "Up, Ctrl-R": "Recall or search earlier messages",
    "Ctrl-C": "Stop the reply, or clear the line",
}


class Command(Struct, frozen=True):
    """`run`'s docstring is the help."""

    usage: str
    run: Callable[[Session, str], None]


COMMANDS: dict[str, Command] = {}
ALIASES = {"/?": "/help", "/bye": "/exit", "/quit": "/exit", "/load": "/model"}


def run(session: Session, line: str) -> None:
    name, *rest = line.split(maxsplit=1)
    name = ALIASES.get(name.lower(), name.lower())
    if name not in COMMANDS:
        nearest = difflib.get_close_matches(name, COMMANDS, n=1)
        raise InvalidRequest(
            f"there is no command {name}",
            f"did you mean {nearest[0]}?"
            if nearest
            else "/help lists them; to send this as a message, put a space before it",
        )
    COMMANDS[name].run(session, "".join(rest).strip())


def command(usage: str) -> Callable[[Callable[[Session, str], None]], None]:
    def add(function: Callable[[Session, str], None]) -> None:
        COMMANDS[usage.split()[0]] = Command(usage, function)

    return add


@command("/help")
def _help(session: Session, _: str) -> None:
    """Show this list"""
    table = Table.grid(padding=(0, 2))
    table.add_column(style="cyan", overflow="fold")
    table.add_column(overflow="fold")
    for entry in COMMANDS.values():
        table.add_row(entry.usage, entry.run.__doc__)
    table.add_row()
    for key, effect in KEYS.items():
        table.add_row(key, effect)
    Console(markup=False).print(table)


@command("/retry")
def _retry(session: Session, _: str) -> None:
    """Answer the last message again"""
    session.ask_again(session.last_question())


@command("/undo")
def _undo(session: Session, _: str) -> None:
    """Take back the attachments, or else the last message and its answer"""
    if session.attached:
        session.attached = []
        note("took back the attachments")
        return
    typed = session.last_question().content[-1]
    words = " ".join(typed.split()) if isinstance(typed, str) else "an image"
    session.undo()
    note(f"took back: {words[:50]}{'…' * (len(words) > 50)}")
    session.recount()


@command("/edit [last]")
def _edit(session: Session, argument: str) -> None:
    """Write a message in $EDITOR, or rewrite the last one"""
    if argument not in ("", "last"):
        raise InvalidRequest(f"/edit does not take {argument!r}", "use /edit or /edit last")
    *attached, before = session.last_question().content if argument else [""]
    if not isinstance(before, str):
        attached, before = [*attached, before], ""
    if not (text := in_editor(before)):
        note("the message is empty, so nothing was sent")
        return
    replay([Message("user", [text])], False, most_lines=10)
    if argument:
        session.ask_again(Message("user", [*attached, text]))
    else:
        session.send(text)


@command("/file PATH")
def _file(session: Session, argument: str) -> None:
    """Attach a text file to the next message"""
    path = _path(argument, "/file")
    session.attached.append(quote_file(path))
    note(f"{path.name} goes with your next message")


@command("/image PATH")
def _image(session: Session, argument: str) -> None:
    """Attach a picture to the next message"""
    path = _path(argument, "/image")
    if session.status and not session.status.vision:
        raise InvalidRequest(
            f"{session.chat.model} cannot see images", "switch to one that can: /model smolvlm"
        )
    session.attached.append(read_image(path))
    note(f"{path.name} goes with your next message")


@command("/think on|off|show|hide|fold")
def _think(session: Session, argument: str) -> None:
    """Switch thinking, or choose how thoughts are shown"""
    match argument.lower():
        case "on" | "off" as switch:
            session.conversation.think = switch == "on"
            note(f"thinking is {switch}")
        case "show":
            session.thoughts = "show"
            if session.chat.messages and (thought := session.chat.messages[-1].thinking):
                replay([Message("assistant", thinking=thought)], True)
            note("thoughts stay on the screen")
        case "hide":
            session.thoughts = "hide"
            note("thoughts are hidden")
        case "fold":
            session.thoughts = "fold"
            note("thoughts show as they come, then fold")
        case _:
            raise InvalidRequest("/think takes on, off, show, hide or fold")
    if session.status and not session.status.thinks:
        warn(f"{session.chat.model} is not a thinking model")


@command("/system [TEXT|off]")
def _system(session: Session, argument: str) -> None:
    """Show, set or remove the system prompt"""
    if not argument:
        note(session.chat.system or session.preset.system or "there is no system prompt")
        return
    session.chat.system = None if argument == "off" else unquoted(argument)
    session.save()
    session.recount()
    note("the system prompt is " + ("removed" if argument == "off" else "set"))


class Limits(Struct):
    max_tokens: Positive | None = None
    think_budget: Count | None = None


SETTINGS = [*Sampling.__struct_fields__, *Limits.__struct_fields__, "ctx"]
OLLAMA_NAMES = {"num_ctx": "ctx", "num_predict": "max_tokens"}


@command("/set [NAME VALUE]")
def _set(session: Session, argument: str) -> None:
    """List the settings, or change one"""
    request = session.request
    name, _, value = argument.removeprefix("parameter ").replace("=", " ", 1).partition(" ")
    name = OLLAMA_NAMES.get(name, name.lower().replace("-", "_"))
    # The other forms that Ollama's /set takes.
    if name in ("system", "think", "nothink"):
        forms = {"system": argument, "think": "think on", "nothink": "think off"}
        run(session, "/" + forms[name])
        return
    if name and name not in SETTINGS:
        nearest = difflib.get_close_matches(name, SETTINGS, n=1)
        hint = (f"did you mean {nearest[0]}? " if nearest else "") + "/set lists them"
        raise InvalidRequest(f"there is no setting {name}", hint)
    if value := value.strip():
        change = {name: _number(name, value)}
        if name == "ctx":
            load = checked(replace(request.target.load, **change))
            session.load(replace(request.target, load=load))
            session.refit()
        elif name in Limits.__struct_fields__:
            checked(replace(Limits(), **change))
            session.request = replace(request, **change)
        else:
            request.sampling = checked(replace(request.sampling, **change))
    layers = [session.request, session.request.sampling, session.request.target.load]
    for setting in [name] if name else SETTINGS:
        now = next(getattr(layer, setting) for layer in layers if hasattr(layer, setting))
        note(f"{setting} = {'default' if now is None else now}")


@command("/model [NAME]")
def _model(session: Session, argument: str) -> None:
    """Go on with another model"""
    if argument:
        target = session.request.target
        name = ensure(argument)
        if name.partition("+")[0] == target.name.partition("+")[0]:
            session.load(Target(name, target.load))
        else:
            # These belong to the model that they were given with.
            session.load(Target(name, replace(target.load, mmproj=None, lora=None, draft=None)))
            session.request.template = None
        session.speed = 0
        choose.remember(name)
        session.refit()
        session.save()
    note(f"talking to {session.chat.model}")


@command("/clear")
def _clear(session: Session, _: str) -> None:
    """Start a new chat with the same settings"""
    if session.unsaved:
        session.save()
    old = session.chat
    session.chat = Chat(old.model, old.system)
    session.attached, session.unanswered, session.used = [], None, 0
    note("new chat" + (f"; the last one is saved as {old.id}" if old.rows else ""))


@command("/export [PATH]")
def _export(session: Session, argument: str) -> None:
    """Write the chat to a Markdown file"""
    path = _path(argument or f"chat-{session.chat.id}.md", "/export")
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(transcript(session.chat))
    except OSError as error:
        raise FiresideError(f"cannot write {path}: {error.strerror}", "give another path") from None
    note(f"wrote {path}")


@command("/exit")
def _exit(session: Session, _: str) -> None:
    """Leave; so do /bye and Ctrl-D"""
    raise EOFError


def _number(name: str, text: str) -> int | float | None:
    try:
        number: int | float | None = convert(
            None if text == "default" else text, int | float | None, strict=False
        )
    except ValidationError:
        raise InvalidRequest(f"{name} takes a number or `default`, not {text!r}") from None
    return number


def _path(typed: str, name: str) -> Path:
    """A path as it is typed, or as a terminal quotes a file that is dropped on it."""
    if not typed:
        raise InvalidRequest(f"{name} needs a path", "Tab completes one")
    with suppress(ValueError):
        (typed,) = shlex.split(typed)
    return Path(os.path.expanduser(typed))  # noqa: PTH111 (Path's own raises for ~nobody)
