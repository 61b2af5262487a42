"""Carries images and special tokens' text through a template, which must see neither."""

import re
import secrets
from collections.abc import Iterable
from itertools import groupby
from typing import Any

from fireside.templates.prompt import Part, Rendered, Verbatim


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of `texts`. Shaped as a tree, since a vocabulary can have thousands."""

    def tree(words: list[str]) -> str:
        if len(words) == 1:
            return re.escape(words[0])
        branches = [
            re.escape(first) + tree([word[1:] for word in group])
            for first, group in groupby(words, key=lambda word: word[:1])
        ]
        # A word that ends here sorts first. Reversing tries the longer words before it.
        return f"(?:{'|'.join(reversed(branches))})"

    words = sorted({text for text in texts if text})
    return re.compile(tree(words) if words else "(?!)")


class Placeholders:
    """The placeholders of one prompt: letters and digits, which no filter changes."""

    def __init__(self, hidden: re.Pattern[str], tokens: frozenset[str]) -> None:
        self._hidden = hidden
        self._tokens = tokens
        self._key = "z" + secrets.token_hex(8)
        self._numbers: dict[Part, int] = {}

    def hold(self, part: Part) -> str:
        return f"{self._key}{self._numbers.setdefault(part, len(self._numbers))}z"

    def hide(self, value: Any) -> Any:
        """A copy of a text or of JSON data, with a placeholder for each marker in it."""
        if isinstance(value, str):
            return self._hidden.sub(self._hold_marker, value)
        if isinstance(value, dict):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.hide(item) for item in value]
        return value

    def restore(self, text: str) -> list[Part]:
        held = {str(number): part for part, number in self._numbers.items()}
        pieces = re.split(f"{self._key}([0-9]+)z", text) if held else [text]
        found = [held[piece] if n % 2 else Rendered(piece) for n, piece in enumerate(pieces)]
        parts: list[Part] = []
        for rendered, group in groupby(found, key=lambda part: isinstance(part, Rendered)):
            if not rendered:
                parts += group
            elif joined := "".join(part.text for part in group if isinstance(part, Rendered)):
                parts.append(Rendered(joined))
        return parts

    def _hold_marker(self, match: re.Match[str]) -> str:
        # A special token's text must reach the tokenizer as plain text. Any other marker is hidden
        # only from the template, which might cut the message at it.
        return self.hold(Verbatim(match[0]) if match[0] in self._tokens else Rendered(match[0]))
