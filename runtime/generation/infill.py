"""Parses a fill-in-the-middle reply, and ends it at the limits that the editor set."""

import re
import time

from fireside.runtime.core.requests import Infill
from fireside.runtime.generation.suffix import SuffixFilter
from fireside.templates.events import Event, Text
from fireside.templates.parsing.parser import ReplyFormat, ReplyParser

# A line break, a run of blanks, or a run of other text.
_RUNS = re.compile(r"\r?\n|[ \t]+|[^ \t\r\n]+|\r")


class InfillParser(ReplyParser):
    """Ends a reply at a stop string, at an `Infill`'s limits, or where it repeats the suffix."""

    def __init__(self, infill: Infill, stop: list[str]) -> None:
        super().__init__(ReplyFormat(in_answer=True), stop)
        self._infill = infill
        self._suffix = SuffixFilter(infill.prefix, infill.suffix)
        self._started_at: float | None = None
        # The current line's indentation, until other text follows it. None on the first line,
        # which began in the prefix.
        self._pending_indent: str | None = None

    def feed(self, text: str, special: bool) -> list[Event]:
        self._started_at = self._started_at or time.perf_counter()
        # No special token belongs in a file: the model has gone on to another gap or file.
        kept, is_over = ("", True) if special else self._within_limits(text, self._started_at)
        events = super().feed(kept, False)
        if is_over and self.stop is None:
            self._pending_indent = None
            events += super().finish(False)
            self.stop = ""
        passed = self._before_suffix(events)
        if self._suffix.found:
            self.stop = ""
        return [Text(passed)] if passed else []

    def finish(self, truncated: bool) -> list[Event]:
        if self._suffix.found:
            return []
        indent = [Text(self._pending_indent)] if self._pending_indent and self.stop is None else []
        passed = self._before_suffix([*super().finish(truncated), *indent]) + self._suffix.finish()
        return [Text(passed)] if passed else []

    def _before_suffix(self, events: list[Event]) -> str:
        return self._suffix.feed("".join(event.text for event in events if isinstance(event, Text)))

    def _within_limits(self, text: str, started_at: float) -> tuple[str, bool]:
        """The text to pass on, and whether a limit ends the reply there."""
        indent, seconds = self._infill.indent, self._infill.seconds
        kept = ""
        for run in _RUNS.findall(text):
            if self._pending_indent is not None and run[0] in " \t\r" and run[-1] != "\n":
                self._pending_indent += run
                continue
            ends_line = run[-1] == "\n"
            if (
                self._pending_indent is not None
                and not ends_line
                and len(self._pending_indent) < indent
            ):
                return kept, True
            kept += (self._pending_indent or "") + run
            self._pending_indent = "" if ends_line else None
            if ends_line and seconds and time.perf_counter() - started_at > seconds:
                return kept, True
        return kept, False
