"""What sampling needs of a model's vocabulary, so that a fake one can test it."""

from typing import Protocol

import llguidance


class ReplyVocabulary(Protocol):
    # Tokens that end a reply, and tokens that the model's makers ban.
    ends: frozenset[int]
    banned: list[int]
    special: frozenset[int]

    def piece(self, token: int) -> bytes: ...

    def encode(self, text: str) -> list[int]:
        """Tokens for text in the middle of a reply, with special tokens parsed."""

    def literal(self, text: str, *, spaced: bool = True) -> list[int]:
        """Tokens for a user's text, in which none is special."""

    def starting_with(self, text: bytes) -> list[int]:
        """The tokens whose bytes start with `text`."""

    def grammar_tokenizer(self) -> llguidance.LLTokenizer: ...
