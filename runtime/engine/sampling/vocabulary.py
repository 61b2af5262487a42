"""What sampling needs of a model's vocabulary, so that a fake one can test it."""

from typing import Protocol

import llguidance


class SamplingVocabulary(Protocol):
    # Stop tokens, tokens that the model's metadata suppresses, and special tokens.
    stop_tokens: frozenset[int]
    suppressed_tokens: list[int]
    special: frozenset[int]

    def piece(self, token: int) -> bytes: ...

    def encode(self, text: str) -> list[int]:
        """Tokenize text in the middle of a reply, with special tokens parsed."""

    def tokenize_literal(self, text: str, *, spaced: bool = True) -> list[int]:
        """Tokenize a user's text, with no special tokens parsed."""

    def tokens_with_prefix(self, text: bytes) -> list[int]:
        """Return the tokens whose bytes start with `text`."""

    def grammar_tokenizer(self) -> llguidance.LLTokenizer: ...
