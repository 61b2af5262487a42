"""Carries images and special tokens' text through a template as opaque placeholders."""

import re
import secrets
from collections.abc import Iterable
from itertools import groupby
from typing import Any

from fireside.templates.prompt import Part, Rendered, Verbatim


def longest_match_pattern(texts: Iterable[str]) -> re.Pattern[str]:
    """Compile a regex for the longest of `texts`, as a trie, since there can be thousands."""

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
    """The placeholders of one prompt. They are alphanumeric, so no Jinja filter changes them."""

    def __init__(self, markers: re.Pattern[str], tokens: frozenset[str]) -> None:
        self._markers = markers
        self._tokens = tokens
        self._nonce = "z" + secrets.token_hex(8)
        self._numbers: dict[Part, int] = {}

    def add(self, part: Part) -> str:
        """Return the placeholder that stands for `part`."""
        return f"{self._nonce}{self._numbers.setdefault(part, len(self._numbers))}z"

    def mask(self, value: Any) -> Any:
        """Copy a text or JSON data, replacing each marker in it with a placeholder."""
        if isinstance(value, str):
            return self._markers.sub(self._mask_marker, value)
        if isinstance(value, dict):
            return {self.mask(key): self.mask(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.mask(item) for item in value]
        return value

    def restore(self, text: str) -> list[Part]:
        """Split a rendered prompt into parts, putting back what each placeholder stands for."""
        by_number = {str(number): part for part, number in self._numbers.items()}
        pieces = re.split(f"{self._nonce}([0-9]+)z", text) if by_number else [text]
        found = [by_number[piece] if n % 2 else Rendered(piece) for n, piece in enumerate(pieces)]
        parts: list[Part] = []
        for rendered, group in groupby(found, key=lambda part: isinstance(part, Rendered)):
            if not rendered:
                parts += group
            elif joined := "".join(part.text for part in group if isinstance(part, Rendered)):
                parts.append(Rendered(joined))
        return parts

    def _mask_marker(self, match: re.Match[str]) -> str:
        # A special token's text must reach the tokenizer as plain text. Any other marker is masked
        # only from the template, which might split the message at it.
        return self.add(Verbatim(match[0]) if match[0] in self._tokens else Rendered(match[0]))
