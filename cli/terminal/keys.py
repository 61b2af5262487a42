"""Watching for a key while a reply is drawn, without losing what the user types ahead."""

import sys
from collections.abc import Callable

from prompt_toolkit.input import create_input
from prompt_toolkit.input.typeahead import store_typeahead
from prompt_toolkit.keys import Keys


class Hotkey:
    """Tab, since Enter and Esc begin keys of a message that is being typed ahead."""

    NAME = "Tab"

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action
        self._keyboard = create_input(sys.stdin)

    def poll(self) -> None:
        """Act if the key has been pressed. Any other waits for the next prompt."""
        keys = self._keyboard.read_keys()
        others = [key for key in keys if key.key != Keys.Tab]
        store_typeahead(self._keyboard, others)
        if len(others) < len(keys):
            self._action()
