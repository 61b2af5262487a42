"""A question to the user in the middle of a command, on the terminal even if stdin is a pipe."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from prompt_toolkit import PromptSession
from prompt_toolkit.input import Input, create_input
from prompt_toolkit.input.typeahead import get_typeahead, store_typeahead
from prompt_toolkit.output import create_output

from fireside.runtime.core import system


def choose_answer(question: str, answers: list[str]) -> str | None:
    """Return the answer whose start the user types, or None if there is no terminal."""
    listed = ", ".join(f"[{answer[0]}]{answer[1:]}" for answer in answers)
    with _keyboard() as keyboard:
        if keyboard is None:
            return None
        prompt: PromptSession[str] = PromptSession(
            f"{question} {listed}: ",
            input=keyboard,
            output=create_output(sys.stderr),
            erase_when_done=True,
        )
        while True:
            try:
                typed = prompt.prompt().strip().lower()
            except EOFError:
                raise KeyboardInterrupt from None
            for answer in answers:
                if typed and answer.startswith(typed):
                    return answer


@contextmanager
def _keyboard() -> Iterator[Input | None]:
    """Open the terminal's input, setting aside what was typed before the question was shown."""
    with ExitStack() as stack:
        tty = None
        with suppress(OSError):
            tty = stack.enter_context(system.open_terminal())
        if tty is None or not sys.stderr.isatty():
            yield None
            return
        keyboard = create_input(tty)
        typeahead = get_typeahead(keyboard)
        with keyboard.raw_mode():
            while keys := keyboard.read_keys():
                typeahead += keys
        try:
            yield keyboard
        finally:
            store_typeahead(keyboard, typeahead + get_typeahead(keyboard))
