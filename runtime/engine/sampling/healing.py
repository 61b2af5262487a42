"""Token healing: remove the prompt's last tokens, and make the model generate their text again.

A prompt that stops in `ret`, or after an indent, ends in a token that the whole line would not
have had. A model takes that token for a finished one, and so never writes `return`.
"""

from collections.abc import Mapping
from itertools import takewhile

import numpy as np
from msgspec import structs

from fireside.runtime.engine.sampling.vocabulary import SamplingVocabulary
from fireside.runtime.ipc.jobs import Piece
from fireside.runtime.llama.backend import Logits

MAX_REMOVED_TOKENS = 16


class TokenHealer:
    """Forces the reply to start with the removed text, and hides that text from the client."""

    def __init__(self, removed: bytes = b"", allowed: Mapping[bytes, list[int]] = {}) -> None:
        """`allowed` has the tokens that may come next, by the bytes that are still pending."""
        self.pending = removed
        self._allowed = allowed

    def mask_logits(self, row: Logits) -> None:
        """Mask the tokens that disagree with the removed text, in place."""
        if self.pending:
            allowed = self._allowed[self.pending]
            logits = row[allowed]
            row[:] = -np.inf
            row[allowed] = logits

    def trim(self, piece: Piece) -> Piece:
        """Record a generated token, and return only what it adds to the client's text."""
        if not self.pending:
            return piece
        added, rest = piece.data[len(self.pending) :], self.pending[len(piece.data) :]
        # With NaN logits even a masked token can be sampled, and healing then stops.
        self.pending = rest if rest in self._allowed else b""
        logprob = structs.replace(piece.logprob, token=added) if piece.logprob and added else None
        return structs.replace(piece, data=added, logprob=logprob)


def heal(
    vocabulary: SamplingVocabulary, prompt: list[int], line: str
) -> tuple[list[int], TokenHealer]:
    """Remove the last tokens of `prompt`, which ends in `line`, if more text could change them."""
    tokens = vocabulary.tokenize_literal(line, spaced=False)
    # Most tokenizers give the last of several spaces to the word after them.
    before_word = (
        vocabulary.tokenize_literal(line + "x", spaced=False) if line[-1:].isspace() else tokens
    )

    def is_text(token: int) -> bool:
        return token not in vocabulary.special and token not in vocabulary.suppressed_tokens

    num_kept, removed, tail = len(tokens), b"", b""
    for count, token in enumerate(takewhile(is_text, tokens[::-1][:MAX_REMOVED_TOKENS]), 1):
        start, tail = len(tokens) - count, vocabulary.piece(token) + tail
        if tokens[:start] == before_word[:start] and (
            before_word[start : start + 1] != [token] or _has_longer_token(vocabulary, tail)
        ):
            num_kept, removed = start, tail

    # A token that ends inside the removed text must be the tokenizer's own. Any other, such as a
    # lone space, would nearly always lead to a spelling that the model has never seen.
    allowed: dict[bytes, list[int]] = {}
    for spelling in (tokens, before_word):
        rest = removed
        for token in spelling[num_kept:]:
            if not rest:
                break
            if rest not in allowed:
                allowed[rest] = vocabulary.tokens_with_prefix(rest)
            if not rest.startswith(piece := vocabulary.piece(token)):
                break
            allowed[rest].append(token)
            rest = rest[len(piece) :]
    return prompt[: len(prompt) - len(tokens) + num_kept], TokenHealer(removed, allowed)


def _has_longer_token(vocabulary: SamplingVocabulary, text: bytes) -> bool:
    return any(vocabulary.piece(token) != text for token in vocabulary.tokens_with_prefix(text))
