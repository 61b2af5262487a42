"""Watching for a key while a reply is drawn, without losing what the user types ahead."""

from collections.abc import Callable

from prompt_toolkit.application import get_app_session
from prompt_toolkit.input.typeahead import store_typeahead
from prompt_toolkit.keys import Keys


class Hotkey:
    """Tab, since Enter and Esc begin keys of a message that is being typed ahead."""

    NAME = "Tab"

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action
        # The prompt's own, so that a paste that is half read is finished there.
        self._keyboard = get_app_session().input

    def poll(self) -> None:
        """Act if the key has been pressed. Any other waits for the next prompt."""
        keys = self._keyboard.read_keys()
        others = [key for key in keys if key.key != Keys.Tab]
        store_typeahead(self._keyboard, others)
        if len(others) < len(keys):
            self._action()
