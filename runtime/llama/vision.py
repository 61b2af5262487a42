"""Turn an image into chunks of embeddings for a prompt, with a projector run by libmtmd."""

import ctypes
import hashlib
import os
import threading
import weakref
from pathlib import Path
from typing import Any

import llama_cpp
from llama_cpp import mtmd_cpp as mtmd

from fireside.runtime.core.errors import EngineError, InvalidRequest, OutOfMemory
from fireside.runtime.documents.images import decode_image
from fireside.runtime.ipc.plan import Plan
from fireside.runtime.llama.library import address, capture_log, device_by_name, log_callback
from fireside.runtime.llama.model import Model, first_error, is_out_of_memory

WRONG_PROJECTOR_HINT = "pull the model again, or pass --mmproj the file that was published with it"


class MtmdImageChunk:
    """The backend's `ImageChunk`: one of the pieces into which a projector cuts an image."""

    def __init__(self, projector: Any, chunk: Any, identity: bytes, hidden_size: int) -> None:
        self._projector = projector
        self._hidden_size = hidden_size
        # Kept while the KV cache is full, so that a second try does not encode again.
        self._embeddings: Any = None
        self._chunk: Any = mtmd.mtmd_input_chunk_copy(chunk)
        weakref.finalize(self, mtmd.mtmd_input_chunk_free, self._chunk)
        # Under M-RoPE a chunk takes more KV cells than positions.
        self.num_positions: int = mtmd.mtmd_input_chunk_get_n_pos(chunk)
        self.num_cells: int = mtmd.mtmd_input_chunk_get_n_tokens(chunk)
        # It stands in the prompt as a token made from its content, so that the prefix cache finds
        # the same image again and never mistakes another for it.
        self.token = -1 - (int.from_bytes(hashlib.sha256(identity).digest()[:8]) >> 1)

    def decode(self, context: Any, slot: int, position: int, batch_size: int) -> int:
        """Add the chunk to a slot, and return llama.cpp's decode status."""
        embeddings, self._embeddings = self._embeddings or self._encode(), None
        end: Any = ctypes.pointer(ctypes.c_int32())
        no_callback: Any = (mtmd.mtmd_helper_post_decode_callback(), None)
        status: int = mtmd.mtmd_helper_decode_image_chunk(
            self._projector,
            context,
            self._chunk,
            embeddings,
            position,
            slot,
            batch_size,
            end,
            *no_callback,
        )
        if status:
            self._embeddings = embeddings
        return status

    def _encode(self) -> Any:
        with capture_log() as log:
            if mtmd.mtmd_encode_chunk(self._projector, self._chunk):
                raise OutOfMemory(
                    "an image could not be encoded",
                    "if memory is short, scale it down or pass a smaller --ctx",
                    private=first_error(log),
                )
        embeddings = (ctypes.c_float * (self.num_cells * self._hidden_size))()
        output: Any = mtmd.mtmd_get_output_embd(self._projector)
        ctypes.memmove(embeddings, output, ctypes.sizeof(embeddings))
        return embeddings


class Projector:
    def __init__(self, path: str, model: Model, plan: Plan, device: str | None) -> None:
        """Load a projector on `device`, or else on the CPU."""
        mtmd.mtmd_helper_log_set(log_callback, ctypes.c_void_p())
        params = mtmd.mtmd_context_params_default()
        params.use_gpu = device is not None
        params.device = device_by_name(device.encode()) if device else None
        params.n_threads = plan.threads
        params.print_timings = params.warmup = False
        self._pointer = _open(path, model, params)
        if mtmd.mtmd_decode_use_non_causal(self._pointer, None):
            # Non-causal attention needs each image whole in one batch.
            mtmd.mtmd_free(self._pointer)
            params.image_max_tokens = plan.max_batch_tokens
            self._pointer = _open(path, model, params)
        self._hidden_size: int = llama_cpp.llama_model_n_embd_inp(model.pointer)
        self._batch_size = plan.max_batch_tokens
        # One image at a time, which bounds the memory that decoding takes.
        self._lock = threading.Lock()

    def tokenize(self, data: bytes) -> list[int | MtmdImageChunk]:
        """Tokenize an image file into its chunks, among the tokens that frame them."""
        with self._lock:
            image = decode_image(data)
            rgb = address(memoryview(image.tobytes()))
            bitmap: Any = mtmd.mtmd_bitmap_init(image.width, image.height, rgb)
            chunks: Any = mtmd.mtmd_input_chunks_init()
            try:
                parts: Any = ctypes.pointer(ctypes.pointer(mtmd.mtmd_input_part(None, bitmap)))
                if mtmd.mtmd_tokenize_from_parts(self._pointer, chunks, parts, 1, False):
                    raise InvalidRequest(
                        f"the model cannot read an image of {image.width} × {image.height}",
                        "crop or scale it to a more usual shape",
                    )
                return self._parse_chunks(chunks, hashlib.sha256(data).digest())
            finally:
                mtmd.mtmd_input_chunks_free(chunks)
                mtmd.mtmd_bitmap_free(bitmap)

    def close(self) -> None:
        mtmd.mtmd_free(self._pointer)

    def _parse_chunks(self, chunks: Any, digest: bytes) -> list[int | MtmdImageChunk]:
        items: list[int | MtmdImageChunk] = []
        for index in range(mtmd.mtmd_input_chunks_size(chunks)):
            chunk: Any = mtmd.mtmd_input_chunks_get(chunks, index)
            if mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT:
                count = ctypes.c_size_t()
                tokens: Any = mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.pointer(count))
                # llama.cpp gives -1 for a marker that the model lacks, and a step would fail.
                if -1 in (markers := tokens[: count.value]):
                    raise EngineError(
                        "the image projector was made for a model with another vocabulary",
                        WRONG_PROJECTOR_HINT,
                    )
                items += markers
                continue
            image_chunk = MtmdImageChunk(
                self._pointer, chunk, digest + index.to_bytes(4), self._hidden_size
            )
            # llama.cpp aborts on a non-causal chunk that does not fit one batch.
            is_split = image_chunk.num_cells > self._batch_size
            if is_split and mtmd.mtmd_decode_use_non_causal(self._pointer, chunk):
                raise InvalidRequest(
                    f"an image takes {image_chunk.num_cells:,} tokens at once, "
                    f"and a step holds {self._batch_size}",
                    "scale it down",
                )
            items.append(image_chunk)
        return items


def _open(path: str, model: Model, params: Any) -> Any:
    with capture_log() as log:
        pointer = mtmd.mtmd_init_from_file(os.fsencode(path), model.pointer, params)
    if not pointer and is_out_of_memory(log):
        raise OutOfMemory(
            "there is not enough memory for the image projector",
            "close other programs, or pass a smaller --ctx",
            private=first_error(log),
        )
    if not pointer or not mtmd.mtmd_support_vision(pointer):
        raise EngineError(
            f"{Path(path).name} is no image projector for {model.name}",
            WRONG_PROJECTOR_HINT,
            private=first_error(log),
        )
    return pointer
