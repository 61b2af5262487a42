"""Cuts a fill-in-the-middle reply where it goes on to repeat the suffix."""

import re
from typing import NamedTuple

# A reply ends once it has repeated this many of the suffix's lines that hold a word. Fewer are
# often boilerplate that the gap needs too, such as Go's `if err != nil {` and `return err`.
REPEATED_LINES = 3
# Text with fewer characters than this besides blanks, such as `}` or `end`, recurs by chance.
MIN_CHARACTERS = 8
_WORD = re.compile(r"\w")


class Match(NamedTuple):
    """How a text agrees with the start of the suffix."""

    # The suffix's lines that it has in full.
    lines: list[str]
    # Whether the text ends before any difference, so that more of it may still match.
    may_continue: bool


class SuffixFilter:
    """Passes a reply on, but holds back text for as long as it may be the suffix.

    Lines are compared with their indentation, and blank lines do not count. The result is the same
    however the reply is split.
    """

    def __init__(self, prefix: str, suffix: str) -> None:
        self.found = False
        cursor_line, rest_of_line = prefix.rpartition("\n")[2], suffix.partition("\n")[0]
        at_line_start = not cursor_line.strip()
        # What a repeat of the suffix starts with.
        self._start = re.compile(r"\r?\n|\r\Z")
        # The indentation that the middle must end in, if the suffix has no line break before it.
        self._indent: str | None = None
        if rest_of_line.strip():
            if rest_of_line.startswith(("  ", "\t")):
                self._indent = ""
            elif at_line_start:
                self._indent = cursor_line
            else:
                self._start = re.compile(re.escape(suffix[0]))
        self._lines = _first_lines((self._indent or "") + suffix)
        # The cursor's own line may turn out to be the suffix's first, so it is read too.
        self._buffer = "\n" + cursor_line if at_line_start and self._lines else ""
        self._num_prefix_chars = len(self._buffer)
        # Brackets left open by the prefix and suffix together, and by the reply so far.
        self._open_around = _open_brackets(prefix) + _open_brackets(suffix)
        self._open_in_reply = 0

    def feed(self, text: str) -> str:
        """Add a piece of the reply, and return the text that can no longer be a repeat."""
        if self.found:
            return ""
        if not self._lines:
            return text
        self._buffer += text
        for start in self._starts():
            match = self._match(self._buffer[start:])
            if match.lines == self._lines and _is_distinctive(match.lines):
                return self._release(start) + self._stop()
            # Only the reply's end shows whether it opens those brackets again.
            if match.may_continue or self._closes_twice(start, "".join(match.lines)):
                return self._release(start)
        return self._release(len(self._buffer))

    def finish(self) -> str:
        """Flush the buffer, up to any repeat of whole lines that the reply's end confirms."""
        if self.found:
            return ""
        for start in self._starts():
            rest = self._buffer[start:]
            lines = self._match(rest + "\n").lines
            ends_in_repeat = lines == self._lines or self._match(rest).may_continue
            if lines and (
                (ends_in_repeat and _is_distinctive(lines))
                or (self._closes_twice(start, "".join(lines)) and _open_brackets(rest) < 0)
            ):
                return self._release(start) + self._stop()
        return self._release(len(self._buffer))

    def _starts(self) -> list[int]:
        return [found.start() for found in self._start.finditer(self._buffer)]

    def _match(self, text: str) -> Match:
        *ended, last = text.split("\n")
        lines: list[str] = []
        for line in filter(None, map(str.rstrip, ended)):
            if self._lines[len(lines) : len(lines) + 1] != [line]:
                return Match(lines, may_continue=False)
            lines.append(line)
        expected = self._lines[len(lines)] if len(lines) < len(self._lines) else ""
        return Match(lines, expected.startswith(last) or last.rstrip() in ("", expected))

    def _closes_twice(self, start: int, repeat: str) -> bool:
        """Whether `repeat`, at `start` in the buffer, closes brackets that the suffix closes."""
        if _open_brackets(repeat) >= 0:
            return False
        open_in_reply = self._open_in_reply + _open_brackets(self._buffer[:start])
        return open_in_reply <= 0 and self._open_around + open_in_reply == 0

    def _release(self, length: int) -> str:
        text, self._buffer = self._buffer[self._num_prefix_chars : length], self._buffer[length:]
        self._num_prefix_chars = max(0, self._num_prefix_chars - length)
        self._open_in_reply += _open_brackets(text)
        return text

    def _stop(self) -> str:
        """End the reply here. Of the buffer, only the blanks that the suffix lacks are kept."""
        self.found = True
        if self._indent is None:
            return ""
        blanks = self._buffer.removesuffix(self._buffer.lstrip())
        return self._release(blanks.rfind("\n") + 1 + len(self._indent))


def _first_lines(text: str) -> list[str]:
    lines: list[str] = []
    with_words = 0
    for line in filter(None, map(str.rstrip, text.split("\n"))):
        lines.append(line)
        if _WORD.search(line):
            with_words += 1
        if with_words >= REPEATED_LINES and _is_distinctive(lines):
            break
    return lines


def _is_distinctive(lines: list[str]) -> bool:
    characters = "".join("".join(lines).split())
    return len(characters) >= MIN_CHARACTERS and bool(_WORD.search(characters))


def _open_brackets(text: str) -> int:
    return sum(map(text.count, "([{")) - sum(map(text.count, ")]}"))
