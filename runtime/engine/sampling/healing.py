"""Token healing: the model spells the end of its prompt again, and may go on within a token.

A prompt that stops in `ret`, or after an indent, ends in a token that the whole line would not
have had. A model takes that token for a finished one, and so never writes `return`.
"""

from collections.abc import Mapping
from itertools import takewhile

import numpy as np
from msgspec import structs

from fireside.runtime.engine.sampling.vocabulary import ReplyVocabulary
from fireside.runtime.ipc.jobs import Piece
from fireside.runtime.llama.backend import Logits

MAX_REMOVED_TOKENS = 16


class Healing:
    """The end that was removed from a prompt, which the reply must spell and the client has."""

    def __init__(self, removed: bytes = b"", allowed: Mapping[bytes, list[int]] = {}) -> None:
        """`allowed` has the tokens that may come next, by the bytes that are yet to be spelt."""
        self.pending = removed
        self._allowed = allowed

    def restrict(self, row: Logits) -> None:
        """Rule out, in place, the tokens that disagree with the removed text."""
        if self.pending:
            allowed = self._allowed[self.pending]
            logits = row[allowed]
            row[:] = -np.inf
            row[allowed] = logits

    def trim(self, piece: Piece) -> Piece:
        """Note a generated token, and return what it adds to the text that the client sent."""
        if not self.pending:
            return piece
        added, rest = piece.data[len(self.pending) :], self.pending[len(piece.data) :]
        # Logits that are not numbers can yield any token.
        self.pending = rest if rest in self._allowed else b""
        logprob = structs.replace(piece.logprob, token=added) if piece.logprob and added else None
        return structs.replace(piece, data=added, logprob=logprob)


def heal(vocabulary: ReplyVocabulary, prompt: list[int], line: str) -> tuple[list[int], Healing]:
    """Remove the last tokens of `prompt` that more text could change. It ends in `line`."""
    tokens = vocabulary.literal(line, spaced=False)
    # Most tokenizers give the last of several blanks to the word after them.
    before_word = vocabulary.literal(line + "x", spaced=False) if line[-1:].isspace() else tokens

    def is_text(token: int) -> bool:
        return token not in vocabulary.special and token not in vocabulary.banned

    kept, removed, tail = len(tokens), b"", b""
    for count, token in enumerate(takewhile(is_text, tokens[::-1][:MAX_REMOVED_TOKENS]), 1):
        start, tail = len(tokens) - count, vocabulary.piece(token) + tail
        if tokens[:start] == before_word[:start] and (
            before_word[start : start + 1] != [token] or _can_grow(vocabulary, tail)
        ):
            kept, removed = start, tail

    # A token that ends inside the removed text must be the tokenizer's own. Any other, such as a
    # lone space, would nearly always lead to a spelling that the model has never seen.
    allowed: dict[bytes, list[int]] = {}
    for spelling in (tokens, before_word):
        rest = removed
        for token in spelling[kept:]:
            if not rest:
                break
            if rest not in allowed:
                allowed[rest] = vocabulary.starting_with(rest)
            if not rest.startswith(piece := vocabulary.piece(token)):
                break
            allowed[rest].append(token)
            rest = rest[len(piece) :]
    return prompt[: len(prompt) - len(tokens) + kept], Healing(removed, allowed)


def _can_grow(vocabulary: ReplyVocabulary, text: bytes) -> bool:
    return any(vocabulary.piece(token) != text for token in vocabulary.starting_with(text))
