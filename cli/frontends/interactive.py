"""How an interactive chat draws a turn, and the figures that it keeps for the status bar."""

import time
from collections.abc import Callable, Iterator

from prompt_toolkit.application import get_app_session
from prompt_toolkit.input.typeahead import store_typeahead
from prompt_toolkit.keys import Keys

from fireside.cli.frontends.terminal import TerminalFrontend
from fireside.cli.terminal.display import ThoughtDisplay, draw_reply
from fireside.templates.conversation import Message
from fireside.templates.events import Done, Event, Text, Thinking

# A speed that is measured over fewer tokens jumps about.
MIN_TOKENS_FOR_SPEED = 8


class InteractiveFrontend(TerminalFrontend):
    def __init__(
        self, status_bar: Callable[[], list[str]], end_thought: Callable[[], None]
    ) -> None:
        self.thoughts: ThoughtDisplay = "fold"
        self.context_tokens = 0
        self.tokens_per_s = 0.0
        self._status_bar, self._end_thought = status_bar, end_thought
        self._follows_calls = False
        # The prompt's own input, so that a paste that is half read is finished there.
        self._keyboard = get_app_session().input

    def begin_turn(self) -> None:
        self._follows_calls = False

    def show_reply(self, events: Iterator[Event]) -> None:
        if self._follows_calls:
            print()
        draw_reply(self._measure(events), self.thoughts, self._status_bar, self._poll_tab)

    def show_prompt_size(self, num_tokens: int) -> None:
        self.context_tokens = num_tokens

    def begin_calls(self, reply: Message) -> None:
        self._follows_calls = True
        if reply.text.strip() or reply.thinking:
            print()

    def _poll_tab(self) -> None:
        """End the thought if Tab was pressed. Enter or Esc could be a message typed ahead."""
        keys = self._keyboard.read_keys()
        others = [key for key in keys if key.key != Keys.Tab]
        store_typeahead(self._keyboard, others)
        if len(others) < len(keys):
            self._end_thought()

    def _measure(self, events: Iterator[Event]) -> Iterator[Event]:
        """Count each piece of text as one token, until `Done` brings the exact figures."""
        num_tokens, first_token_at = 0, 0.0
        for event in events:
            if isinstance(event, Thinking | Text):
                first_token_at = first_token_at or time.perf_counter()
                if num_tokens >= MIN_TOKENS_FOR_SPEED:
                    self.tokens_per_s = num_tokens / (time.perf_counter() - first_token_at)
                num_tokens += 1
                self.context_tokens += 1
            elif isinstance(event, Done):
                self.context_tokens = event.usage.prompt_tokens + event.usage.completion_tokens
                self.tokens_per_s = event.usage.completion_speed
            yield event
