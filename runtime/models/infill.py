"""Reading what a model writes into a gap, and ending it where an editor wants it ended."""

import re
import time

from fireside.runtime.core.requests import Infill
from fireside.runtime.models.suffix import SuffixFilter
from fireside.templates.events import Event, Text
from fireside.templates.parsing.parser import ReplyFormat, ReplyParser

_RUNS = re.compile(r"\r?\n|[ \t]+|[^ \t\r\n]+|\r")


class InfillParser(ReplyParser):
    """Knows stop strings, as a plain parser does, the limits of an `Infill`, and its suffix."""

    def __init__(self, infill: Infill, stop: list[str]) -> None:
        super().__init__(ReplyFormat(in_answer=True), stop)
        self._infill = infill
        self._suffix = SuffixFilter(infill.prefix, infill.suffix)
        self._began: float | None = None
        # The indentation of a line that has nothing else yet. The first line began in the prefix.
        self._margin: str | None = None

    def feed(self, text: str, special: bool) -> list[Event]:
        self._began = self._began or time.monotonic()
        # No special token belongs in a file: the model has gone on to another gap or file.
        kept, is_over = ("", True) if special else self._within_limits(text, self._began)
        events = super().feed(kept, False)
        if is_over and self.stop is None:
            self._margin = None
            events += super().finish(False)
            self.stop = ""
        passed = self._before_suffix(events)
        if self._suffix.found:
            self.stop = ""
        return [Text(passed)] if passed else []

    def finish(self, cut: bool) -> list[Event]:
        if self._suffix.found:
            return []
        margin = [Text(self._margin)] if self._margin and self.stop is None else []
        passed = self._before_suffix([*super().finish(cut), *margin]) + self._suffix.finish()
        return [Text(passed)] if passed else []

    def _before_suffix(self, events: list[Event]) -> str:
        return self._suffix.feed("".join(event.text for event in events if isinstance(event, Text)))

    def _within_limits(self, text: str, began: float) -> tuple[str, bool]:
        """The text to pass on, and whether a limit ends the reply there."""
        indent, seconds = self._infill.indent, self._infill.seconds
        kept = ""
        for run in _RUNS.findall(text):
            if self._margin is not None and run[0] in " \t\r" and run[-1] != "\n":
                self._margin += run
                continue
            ends_line = run[-1] == "\n"
            if self._margin is not None and not ends_line and len(self._margin) < indent:
                return kept, True
            kept += (self._margin or "") + run
            self._margin = "" if ends_line else None
            if ends_line and seconds and time.monotonic() - began > seconds:
                return kept, True
        return kept, False
