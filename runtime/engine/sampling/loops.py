"""Detect a thought that is stuck in a loop, repeating itself exactly or nearly."""

import re
from collections import Counter, deque

# A token is a repeat if the n-gram that it ends has come this many times before. Writing a poem or
# a function three times over is not yet a loop.
NGRAM_TOKENS = 8
MIN_EARLIER_COUNT = 3
# Repeats add to a score and other tokens take from it, as in a CUSUM test. This much is a loop.
LOOP_SCORE = 160
# Tables, lists, code and figures repeat by nature, so their repeats count for less.
STRUCTURED_WEIGHT = 1 / 10

_STRUCTURED_LINE = re.compile(r"\s\s|\t| ?([|\[{(]|[-*+•] |\d+[.)] )")
_LINE_START_CHARS = 12


class LoopDetector:
    def __init__(self) -> None:
        self._recent: deque[int] = deque(maxlen=NGRAM_TOKENS)
        self._counts: Counter[int] = Counter()
        self._line_start = ""
        self._in_code = False
        self.score = 0.0

    @property
    def is_looping(self) -> bool:
        return self.score >= LOOP_SCORE

    def add(self, token: int, text: str) -> None:
        self._recent.append(token)
        ngram = hash(tuple(self._recent))
        self._counts[ngram] += 1
        if self._counts[ngram] <= MIN_EARLIER_COUNT:
            self.score = max(0.0, self.score - 1)
        elif self._is_prose(text):
            self.score += 1
        else:
            self.score += STRUCTURED_WEIGHT
        *finished_lines, last = (self._line_start + text).split("\n")
        for line in finished_lines:
            self._in_code ^= line.lstrip().startswith("```")
        self._line_start = last[:_LINE_START_CHARS]

    def _is_prose(self, text: str) -> bool:
        is_structured = self._in_code or _STRUCTURED_LINE.match(self._line_start)
        return not is_structured and any(map(str.isalpha, text))
