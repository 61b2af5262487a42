"""BERT's segment embeddings, by which a cross-encoder tells the document from the query.

llama.cpp adds the first segment's embedding to every token. So we look the tokens up ourselves,
add the difference between the segments to the document's, and feed those rows in place of tokens.
"""

import numpy as np
from numpy.typing import NDArray

from fireside.runtime.core import system
from fireside.runtime.store.header import Header

TOKEN_TABLE, SEGMENT_TABLE = "token_embd.weight", "token_types.weight"
NUM_SEGMENTS_KEY = "tokenizer.ggml.token_type_count"


class SegmentEmbeddings:
    def __init__(self, header: Header) -> None:
        self._header = header
        self._tables = {name: _map_tensor(header, name) for name in (TOKEN_TABLE, SEGMENT_TABLE)}
        first, second = self._look_up(SEGMENT_TABLE, [0, 1])
        self._difference = second - first

    @classmethod
    def from_header(cls, header: Header) -> "SegmentEmbeddings | None":
        """None for a model that reads single texts, or was trained with one segment."""
        has_two = header.get_int(NUM_SEGMENTS_KEY) > 1 and SEGMENT_TABLE in header.tensor_bytes
        return cls(header) if header.reranks and has_two else None

    def embed(self, tokens: list[int], num_second: int) -> NDArray[np.float32]:
        """Embed `tokens`, of which the last `num_second` are in the second segment."""
        rows = self._look_up(TOKEN_TABLE, tokens)
        rows[len(tokens) - num_second :] += self._difference
        return rows

    def _look_up(self, name: str, indexes: list[int]) -> NDArray[np.float32]:
        from gguf import GGMLQuantizationType, dequantize, quant_shape_to_byte_shape

        ggml_type = GGMLQuantizationType(self._header.tensor_types[name])
        [row_bytes] = quant_shape_to_byte_shape([self._header.hidden_size], ggml_type)
        return np.array(dequantize(self._tables[name].reshape(-1, row_bytes)[indexes], ggml_type))


def _map_tensor(header: Header, name: str) -> NDArray[np.uint8]:
    path, start = header.tensor_offsets[name]
    with open(path, "rb", opener=system.open_file) as file:
        return np.memmap(file, np.uint8, "r", start, header.tensor_bytes[name])
