"""BERT's segment embeddings, by which a cross-encoder tells the document from the query.

llama.cpp adds the first segment's embedding to every token. So we look the tokens up ourselves,
add the difference between the segments to the document's, and feed those rows in place of tokens.
"""

import numpy as np
from numpy.typing import NDArray

from fireside.runtime.store.header import Header

WORDS, SEGMENTS = "token_embd.weight", "token_types.weight"
COUNT = "tokenizer.ggml.token_type_count"


class Segments:
    def __init__(self, header: Header) -> None:
        self._header = header
        self._tables = {name: _mapped(header, name) for name in (WORDS, SEGMENTS)}
        first, second = self._look_up(SEGMENTS, [0, 1])
        self._difference = second - first

    @classmethod
    def of(cls, header: Header) -> "Segments | None":
        """None for a model that reads single texts, or was trained with one segment."""
        has_two = header.number(COUNT) > 1 and SEGMENTS in header.tensors
        return cls(header) if header.reranks and has_two else None

    def rows(self, tokens: list[int], second: int) -> NDArray[np.float32]:
        """The input for `tokens`, of which the last `second` are in the second segment."""
        rows = self._look_up(WORDS, tokens)
        rows[len(tokens) - second :] += self._difference
        return rows

    def _look_up(self, name: str, indexes: list[int]) -> NDArray[np.float32]:
        from gguf import GGMLQuantizationType, dequantize, quant_shape_to_byte_shape

        kind = GGMLQuantizationType(self._header.types[name])
        [row_bytes] = quant_shape_to_byte_shape([self._header.width], kind)
        return np.array(dequantize(self._tables[name].reshape(-1, row_bytes)[indexes], kind))


def _mapped(header: Header, name: str) -> NDArray[np.uint8]:
    path, start = header.places[name]
    return np.memmap(path, np.uint8, "r", start, header.tensors[name])
