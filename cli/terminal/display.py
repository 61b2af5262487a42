"""A reply drawn on a terminal as it arrives: the wait, the thought, then the answer."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Literal

from rich.text import Text as Row

from fireside.cli.terminal import progress
from fireside.cli.terminal.calls import call_line, result_lines
from fireside.cli.terminal.markdown import Markdown
from fireside.cli.terminal.output import show_notice
from fireside.cli.terminal.screen import Screen
from fireside.runtime.core.text import printable
from fireside.templates.conversation import Call, Message
from fireside.templates.events import Event, Notice, Progress, Text, Thinking

FRAME_INTERVAL_S = 0.04
MAX_THOUGHT_ROWS = 4

# A thought stays on the screen, shows its last rows until it ends, or shows only that it goes on.
ThoughtDisplay = Literal["show", "fold", "hide"]


def draw_reply(
    events: Iterable[Event],
    thoughts: ThoughtDisplay = "fold",
    status_bar: Callable[[], list[str]] = list,
    poll_tab: Callable[[], None] | None = None,
) -> None:
    """Draw a reply. If it breaks off, what came stays on the screen and the error is raised.

    `poll_tab` is called for each frame of a thought, which Tab may end.
    """
    renderer = ReplyRenderer(thoughts, " (Tab: answer now)" if poll_tab else "")
    received: list[Event] = []
    ended = threading.Event()

    # Painting has its own thread, so the spinner turns between events and Ctrl-C cuts no frame.
    def paint() -> None:
        num_rendered = 0
        while True:
            is_last_frame = ended.wait(FRAME_INTERVAL_S)
            for event in received[num_rendered:]:
                renderer.feed(event)
                num_rendered += 1
            if is_last_frame:
                renderer.finish()
                return
            if poll_tab and renderer.thought:
                poll_tab()
            renderer.draw(status_bar())

    with renderer.screen.drawing(), ThreadPoolExecutor(1) as thread:
        try:
            painter = thread.submit(paint)
            for event in events:
                received.append(event)
        finally:
            ended.set()
    painter.result()


def draw_messages(
    messages: Iterable[Message], show_thinking: bool, max_lines: int | None = None
) -> None:
    """Draw saved messages as the chat did. A user's message is shortened to `max_lines`."""
    screen = Screen()
    calls: Iterator[Call] = iter([])
    for message in messages:
        if message.role == "assistant":
            thought = Markdown(screen.console, indent=2)
            answer = Markdown(screen.console)
            rows = thought.feed(message.thinking) + thought.finish() if show_thinking else []
            rows = [*_thought_style(rows), Row()] if rows else []
            rows += answer.feed(message.text) + answer.finish()
            calls = iter(message.calls)
        elif message.role == "tool":
            # Results come in the order of their calls, and each is drawn under its own.
            rows = [Row(call_line(call), "cyan") for call in islice(calls, 1)]
            rows += [Row(line, "dim") for line in result_lines(message.text)]
        else:
            rows = _user_rows(message, max_lines)
        if rows:
            screen.draw([*rows, Row()])


class ReplyRenderer:
    """Turns events into rows: those that are final, and those that will still change."""

    def __init__(self, thoughts: ThoughtDisplay, hotkey_hint: str) -> None:
        self.screen = Screen()
        self.thoughts, self.hotkey_hint = thoughts, hotkey_hint
        self.final_rows: list[Row] = []
        self.started_at = time.perf_counter()
        self.progress: Progress | None = None
        self.spinner = progress.make_bar(self.screen.console, None)
        self.meter = progress.make_bar(self.screen.console, 1)
        self.thought: Markdown | None = None
        self.thought_rows: deque[Row] = deque(maxlen=MAX_THOUGHT_ROWS)
        self.answer: Markdown | None = None

    def feed(self, event: Event) -> None:
        match event:
            case Progress():
                self.progress = event if event.fraction < 1 else None
            case Notice():
                self.screen.draw(self.final_rows)
                show_notice(event)
                self.final_rows = [Row()]
            case Thinking():
                if not self.thought:
                    self._end_answer()
                    self.thought = Markdown(self.screen.console, indent=2)
                    self.started_at = time.perf_counter()
                self._keep_thought(self.thought.feed(event.text))
            case Text():
                if self.thought:
                    self._end_thought()
                    self.final_rows.append(Row())
                self.answer = self.answer or Markdown(self.screen.console)
                self.final_rows += self.answer.feed(event.text)

    def draw(self, status_bar: list[str]) -> None:
        self.screen.draw(self.final_rows, self._live_rows(), status_bar)
        self.final_rows = []

    def finish(self) -> None:
        self._end_thought()
        self._end_answer()
        self.screen.draw(self.final_rows)

    def _live_rows(self) -> list[Row]:
        if self.answer:
            return self.answer.pending()
        seconds = time.perf_counter() - self.started_at
        if self.thought:
            rows = [*self.thought_rows, *self.thought.pending()]
            if self.thoughts != "show":
                rows = rows[-MAX_THOUGHT_ROWS:] if self.thoughts == "fold" else []
            label = f"Thinking… {seconds:.0f} s{self.hotkey_hint}"
            return [*_thought_style(rows), self._progress_row(label)]
        if seconds < progress.SHOW_DELAY_S:
            return []
        if self.progress is None:
            return [self._progress_row("")]
        return [
            self._progress_row(progress.STAGE_LABELS[self.progress.stage], self.progress.fraction)
        ]

    def _progress_row(self, label: str, fraction: float | None = None) -> Row:
        meter = self.spinner if fraction is None else self.meter
        meter.update(meter.task_ids[0], description=label, completed=fraction)
        return self.screen.row(meter)

    def _keep_thought(self, rows: list[Row]) -> None:
        if self.thoughts == "show":
            self.final_rows += _thought_style(rows)
        else:
            self.thought_rows += rows

    def _end_thought(self) -> None:
        if self.thought:
            self._keep_thought(self.thought.finish())
            self.final_rows.append(
                Row(f"▸ Thought for {time.perf_counter() - self.started_at:.1f} s", "dim")
            )
            self.thought = None
            self.thought_rows.clear()

    def _end_answer(self) -> None:
        if self.answer:
            self.final_rows += self.answer.finish()
            self.answer = None


def _thought_style(rows: Iterable[Row]) -> list[Row]:
    return [Row(f"│ {row.plain}", "dim") for row in rows]


def _user_rows(message: Message, max_lines: int | None) -> list[Row]:
    lines = []
    for part in message.content:
        part_lines = (
            printable(part).expandtabs(4).split("\n") if isinstance(part, str) else ["[image]"]
        )
        if max_lines and len(part_lines) > max_lines:
            part_lines[max_lines - 2 : -1] = [f"… {len(part_lines) - max_lines + 1:,} more lines"]
        lines += part_lines
    mark = "> " if message.role == "user" else "system: "
    return [
        Row.assemble(("  " if number else mark, "bold green"), (line, "bold"))
        for number, line in enumerate(lines)
    ]
