"""The interactive chat's loop: read a message or a command, act on it, and survive its failure."""

from contextlib import suppress

from fireside.cli import chats, slash
from fireside.cli.completion import SlashCompleter
from fireside.cli.display import replay
from fireside.cli.editor import Editor, Entry
from fireside.cli.output import note, printable, report
from fireside.cli.screen import keys_held
from fireside.cli.session import Session
from fireside.runtime.errors import FiresideError
from fireside.templates.messages import Message

TURNS_SHOWN = 3


def run(session: Session) -> None:
    """Chat until the user leaves."""
    chat = session.chat
    with keys_held():
        session.load(session.request.target)
        if chat.messages:
            earlier = len(chat.messages) // 2 - TURNS_SHOWN
            if earlier > 0:
                note(f"… {earlier} earlier; all turns: fireside history show {chat.id}\n")
            replay(chat.messages[-2 * TURNS_SHOWN :], session.thoughts == "show", most_lines=10)
            session.refit()
        if chat.dropped or not chat.messages:
            # tmux takes a prompt erased on the top row for a cleared screen, and keeps a copy.
            print()
    editor = Editor(_earlier_questions(), SlashCompleter(), session.bar)
    with suppress(EOFError):
        while True:
            with suppress(KeyboardInterrupt):
                entry = editor.read()
                with keys_held():
                    _act(session, entry)
    if session.unsaved:
        session.save()
    if session.chat.rows and session.saving and not session.unsaved:
        note(f"to go on with this chat: fireside chat --resume {session.chat.id}")


def _act(session: Session, entry: Entry) -> None:
    try:
        if entry.is_command:
            print(f"> {printable(entry.text)}")
            slash.run(session, entry.text)
        elif entry.text.strip():
            replay([Message("user", [entry.text])], False)
            session.send(entry.text)
    except FiresideError as error:
        report(error)
    print()


def _earlier_questions() -> list[str]:
    """The input history is the saved chats, so deleting a chat leaves no copy of it."""
    try:
        return chats.questions(1000)
    except FiresideError:
        # The first save reports what is wrong.
        return []
