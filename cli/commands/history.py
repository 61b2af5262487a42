"""`fireside history`: list, search, show, export, rename and delete the saved chats."""

import shutil
import sys
import time
from pathlib import PurePath
from typing import Annotated

import typer

from fireside.cli import client
from fireside.cli.history import chats
from fireside.cli.history.transcript import transcript
from fireside.cli.options.groups import AsJson
from fireside.cli.terminal.output import note, print_json, table
from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.core.text import printable
from fireside.runtime.core.units import plural

commands = typer.Typer()

Id = Annotated[
    str | None, typer.Argument(help="A chat's id, or its start. Left out, the last chat.")
]
Limit = Annotated[int | None, typer.Option("--limit", "-n", min=1, help="Only the newest N.")]


@commands.callback(invoke_without_command=True)
def list_by_default(context: typer.Context, limit: Limit = None, json: AsJson = False) -> None:
    """List, search, show, export, rename and delete saved chats."""
    if context.invoked_subcommand is None:
        list_chats(limit, json)


@commands.command("list")
def list_chats(limit: Limit = None, json: AsJson = False) -> None:
    """List the saved chats, newest first."""
    _print_summaries(chats.summaries(limit=limit), json, "there is no saved chat yet")


@commands.command()
def search(
    text: Annotated[list[str], typer.Argument(help="The text to find, in any letter case.")],
    limit: Limit = None,
    json: AsJson = False,
) -> None:
    """List the chats that hold some text."""
    query = " ".join(text)
    _print_summaries(chats.summaries(query, limit), json, f"no saved chat holds {query!r}")


@commands.command()
def show(
    chat_id: Id = None,
    show_thinking: Annotated[bool, typer.Option("--show-thinking", help="With thoughts.")] = False,
) -> None:
    """Show a chat."""
    chat = chats.load(chat_id) if chat_id else chats.last()
    if sys.stdout.isatty():
        from fireside.cli.terminal.display import draw_messages

        system = [message for message in chat.prompt_messages() if message.role == "system"]
        draw_messages(system + chat.messages, show_thinking)
    else:
        print(printable(transcript(chat, thoughts=show_thinking, images=False)), end="")


@commands.command()
def export(chat_id: Id = None, json: AsJson = False) -> None:
    """Print a whole chat as Markdown, with its thoughts and images."""
    chat = chats.load(chat_id) if chat_id else chats.last()
    if json:
        fields = {"id": chat.id, "title": chat.title, "model": chat.model, "system": chat.system}
        print_json(fields | {"messages": chat.messages})
    else:
        text = transcript(chat)
        print(printable(text) if sys.stdout.isatty() else text, end="")


@commands.command()
def rename(
    chat_id: Annotated[str, typer.Argument(help="A chat's id, or its start.")],
    title: Annotated[list[str], typer.Argument(help="Its title. An empty one removes it.")],
) -> None:
    """Give a chat a title, which lists show and searches find."""
    chat = chats.load(chat_id)
    chat.rename(" ".join(title))
    note(f"{chat.id} is now {chat.title or 'untitled'}")


@commands.command("rm", hidden=True)
@commands.command()
def delete(
    chat_ids: Annotated[list[str] | None, typer.Argument(help="The chats' ids.")] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Delete every chat, and empty the prompt cache.")
    ] = False,
) -> None:
    """Delete chats, and their cached prompts."""
    if everything == bool(chat_ids):
        raise InvalidRequest("give either chat ids or --all", "list them with: fireside history")
    deleted = chats.delete(None if everything else chat_ids)
    client.forget(None if everything else deleted)
    count = plural(len(deleted), "chat")
    note(f"deleted {count}, and emptied the prompt cache" if everything else f"deleted {count}")


def _print_summaries(found: list[chats.ChatSummary], json: bool, empty_note: str) -> None:
    if json:
        print_json(found)
        return
    if not found:
        note(empty_note)
        return
    rows = [["ID", "WHEN", "MODEL", "TURNS", "TEXT"]]
    for chat in found:
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(chat.updated))
        rows.append([chat.id, when, PurePath(chat.model).name, str(chat.turns), chat.label])
    for line in table(rows):
        if sys.stdout.isatty():
            from rich.cells import set_cell_size

            line = set_cell_size(line, shutil.get_terminal_size().columns - 1).rstrip()
        print(line)
