"""Token healing: the model spells the end of its prompt again, and may go on within a token.

A prompt that stops in `ret`, or after an indent, ends in a token that the whole line would not
have had. A model takes that token for a finished one, and so never writes `return`.
"""

from collections.abc import Mapping

import numpy as np
from msgspec import structs

from fireside.runtime.ipc.jobs import Piece
from fireside.runtime.llama.backend import Logits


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
        known, self.pending = self.pending, self.pending[len(piece.data) :]
        return structs.replace(piece, data=piece.data[len(known) :])
