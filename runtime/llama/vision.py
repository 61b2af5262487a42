"""A projector, through libmtmd: an image's pixels become tokens and tiles of a prompt."""

import ctypes
import hashlib
import os
import threading
import weakref
from pathlib import Path
from typing import Any

import llama_cpp
from llama_cpp import mtmd_cpp as mtmd

from fireside.runtime.core.errors import EngineError, InvalidRequest, NoRoom
from fireside.runtime.documents.images import pixels
from fireside.runtime.ipc.plan import Plan
from fireside.runtime.llama.library import address, captured_log, device_named, log_callback
from fireside.runtime.llama.model import Model, cause, is_out_of_memory

OWN_FILE = "pull the model again, or pass --mmproj the file that was published with it"


class ImageTile:
    """One of the pieces into which a projector cuts an image."""

    def __init__(self, projector: Any, chunk: Any, name: bytes, width: int) -> None:
        self._projector = projector
        self._width = width
        # Kept while the pool is full, so that a second try does not encode again.
        self._vectors: Any = None
        self._chunk: Any = mtmd.mtmd_input_chunk_copy(chunk)
        weakref.finalize(self, mtmd.mtmd_input_chunk_free, self._chunk)
        # Under M-RoPE a tile takes more cells than positions.
        self.length: int = mtmd.mtmd_input_chunk_get_n_pos(chunk)
        self.cells: int = mtmd.mtmd_input_chunk_get_n_tokens(chunk)
        # It stands in the prompt as a token made from its content, so that the prefix cache finds
        # the same image again and never mistakes another for it.
        self.token = -1 - (int.from_bytes(hashlib.sha256(name).digest()[:8]) >> 1)

    def decode(self, context: Any, slot: int, position: int, batch: int) -> int:
        vectors, self._vectors = self._vectors or self._encode(), None
        end: Any = ctypes.pointer(ctypes.c_int32())
        no_callback: Any = (mtmd.mtmd_helper_post_decode_callback(), None)
        status: int = mtmd.mtmd_helper_decode_image_chunk(
            self._projector, context, self._chunk, vectors, position, slot, batch, end, *no_callback
        )
        if status:
            self._vectors = vectors
        return status

    def _encode(self) -> Any:
        with captured_log() as log:
            if mtmd.mtmd_encode_chunk(self._projector, self._chunk):
                raise NoRoom(
                    "an image could not be encoded",
                    "if memory is short, scale it down or pass a smaller --ctx",
                    private=cause(log),
                )
        vectors = (ctypes.c_float * (self.cells * self._width))()
        output: Any = mtmd.mtmd_get_output_embd(self._projector)
        ctypes.memmove(vectors, output, ctypes.sizeof(vectors))
        return vectors


class Projector:
    def __init__(self, path: str, model: Model, plan: Plan, device: str | None) -> None:
        """It goes on `device`, or else on the CPU."""
        mtmd.mtmd_helper_log_set(log_callback, ctypes.c_void_p())
        params = mtmd.mtmd_context_params_default()
        params.use_gpu = device is not None
        params.device = device_named(device.encode()) if device else None
        params.n_threads = plan.threads
        params.print_timings = params.warmup = False
        self._pointer = _open(path, model, params)
        if mtmd.mtmd_decode_use_non_causal(self._pointer, None):
            # Attention that looks both ways needs each image whole in one batch.
            mtmd.mtmd_free(self._pointer)
            params.image_max_tokens = plan.batch
            self._pointer = _open(path, model, params)
        self._width: int = llama_cpp.llama_model_n_embd_inp(model.pointer)
        self._batch = plan.batch
        # One image at a time, which bounds the memory that decoding takes.
        self._lock = threading.Lock()

    def read(self, data: bytes) -> list[int | ImageTile]:
        """An image file as the model reads it: its tiles, among the tokens that frame them."""
        with self._lock:
            picture = pixels(data)
            rgb = address(memoryview(picture.tobytes()))
            bitmap: Any = mtmd.mtmd_bitmap_init(picture.width, picture.height, rgb)
            chunks: Any = mtmd.mtmd_input_chunks_init()
            try:
                parts: Any = ctypes.pointer(ctypes.pointer(mtmd.mtmd_input_part(None, bitmap)))
                if mtmd.mtmd_tokenize_from_parts(self._pointer, chunks, parts, 1, False):
                    raise InvalidRequest(
                        f"the model cannot read an image of {picture.width} × {picture.height}",
                        "crop or scale it to a more usual shape",
                    )
                return self._items(chunks, hashlib.sha256(data).digest())
            finally:
                mtmd.mtmd_input_chunks_free(chunks)
                mtmd.mtmd_bitmap_free(bitmap)

    def close(self) -> None:
        mtmd.mtmd_free(self._pointer)

    def _items(self, chunks: Any, digest: bytes) -> list[int | ImageTile]:
        items: list[int | ImageTile] = []
        for index in range(mtmd.mtmd_input_chunks_size(chunks)):
            chunk: Any = mtmd.mtmd_input_chunks_get(chunks, index)
            if mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT:
                count = ctypes.c_size_t()
                tokens: Any = mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.pointer(count))
                # The library gives -1 for a marker that the model lacks, and a step would fail.
                if -1 in (markers := tokens[: count.value]):
                    raise EngineError(
                        "the image projector was made for a model with another vocabulary", OWN_FILE
                    )
                items += markers
                continue
            tile = ImageTile(self._pointer, chunk, digest + index.to_bytes(4), self._width)
            # The library would abort.
            if tile.cells > self._batch and mtmd.mtmd_decode_use_non_causal(self._pointer, chunk):
                raise InvalidRequest(
                    f"an image takes {tile.cells:,} tokens at once, and a step holds {self._batch}",
                    "scale it down",
                )
            items.append(tile)
        return items


def _open(path: str, model: Model, params: Any) -> Any:
    with captured_log() as log:
        pointer = mtmd.mtmd_init_from_file(os.fsencode(path), model.pointer, params)
    if not pointer and is_out_of_memory(log):
        raise NoRoom(
            "there is not enough memory for the image projector",
            "close other programs, or pass a smaller --ctx",
            private=cause(log),
        )
    if not pointer or not mtmd.mtmd_support_vision(pointer):
        raise EngineError(
            f"{Path(path).name} is no image projector for {model.name}",
            OWN_FILE,
            private=cause(log),
        )
    return pointer
