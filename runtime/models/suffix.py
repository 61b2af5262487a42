"""Finding where a model that fills a gap has gone on to repeat the text after the gap."""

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
    # Whether it stops before it differs.
    open: bool


class SuffixFilter:
    """Passes a reply on, but holds back text for as long as it may be the suffix.

    Lines are compared with their indentation, and blank lines do not count. The result is the same
    however the reply is split.
    """

    def __init__(self, prefix: str, suffix: str) -> None:
        self.found = False
        cursor_line, rest_of_line = prefix.rpartition("\n")[2], suffix.partition("\n")[0]
        at_margin = not cursor_line.strip()
        # What a repeat starts with; and, if the suffix has no line break of its own to follow the
        # middle, the indentation that the middle must end in.
        self._start = re.compile(r"\r?\n|\r\Z")
        self._indent: str | None = None
        if rest_of_line.strip():
            if rest_of_line.startswith(("  ", "\t")):
                self._indent = ""
            elif at_margin:
                self._indent = cursor_line
            else:
                self._start = re.compile(re.escape(suffix[0]))
        self._lines = _first_lines((self._indent or "") + suffix)
        # The cursor's own line may turn out to be the suffix's first, so it is read too.
        self._held = "\n" + cursor_line if at_margin and self._lines else ""
        self._num_known = len(self._held)
        self._open_around = _open_brackets(prefix) + _open_brackets(suffix)
        self._open_in_reply = 0

    def feed(self, text: str) -> str:
        if self.found or not self._lines:
            return "" if self.found else text
        self._held += text
        for start in self._starts():
            match = self._match(self._held[start:])
            if match.lines == self._lines and _is_distinctive(match.lines):
                return self._release(start) + self._drop()
            # Only the reply's end shows whether it opens those brackets again.
            if match.open or self._closes_twice(start, "".join(match.lines)):
                return self._release(start)
        return self._release(len(self._held))

    def finish(self) -> str:
        """The text that is held, up to any repeat of whole lines that the reply's end confirms."""
        for start in [] if self.found else self._starts():
            rest = self._held[start:]
            lines = self._match(rest + "\n").lines
            ends_in_repeat = lines == self._lines or self._match(rest).open
            if lines and (
                (ends_in_repeat and _is_distinctive(lines))
                or (self._closes_twice(start, "".join(lines)) and _open_brackets(rest) < 0)
            ):
                return self._release(start) + self._drop()
        return "" if self.found else self._release(len(self._held))

    def _starts(self) -> list[int]:
        return [found.start() for found in self._start.finditer(self._held)]

    def _match(self, text: str) -> Match:
        *ended, last = text.split("\n")
        lines: list[str] = []
        for line in filter(None, map(str.rstrip, ended)):
            if self._lines[len(lines) : len(lines) + 1] != [line]:
                return Match(lines, open=False)
            lines.append(line)
        expected = self._lines[len(lines)] if len(lines) < len(self._lines) else ""
        return Match(lines, expected.startswith(last) or last.rstrip() in ("", expected))

    def _closes_twice(self, start: int, repeat: str) -> bool:
        """Whether `repeat`, at `start` in the held text, closes brackets that the suffix closes."""
        if _open_brackets(repeat) >= 0:
            return False
        open_in_reply = self._open_in_reply + _open_brackets(self._held[:start])
        return open_in_reply <= 0 and self._open_around + open_in_reply == 0

    def _release(self, length: int) -> str:
        text, self._held = self._held[self._num_known : length], self._held[length:]
        self._num_known = max(0, self._num_known - length)
        self._open_in_reply += _open_brackets(text)
        return text

    def _drop(self) -> str:
        """End the reply at the held text, of which only blanks that the suffix lacks are kept."""
        self.found = True
        if self._indent is None:
            return ""
        blanks = self._held.removesuffix(self._held.lstrip())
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
