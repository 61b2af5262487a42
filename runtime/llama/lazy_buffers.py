"""Allocate a context's KV cache and recurrent state in RAM that is taken only as it is written.

llama.cpp fills those buffers with zeros, which makes every page resident. New anonymous pages read
as zeros already. So while a context opens, we stand in for the CPU's allocator and skip the fill.
"""

import contextlib
import ctypes
import mmap
import re
from collections.abc import Callable, Iterator
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_int64, c_size_t, c_uint8, c_void_p
from dataclasses import dataclass
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from fireside.runtime.core.system.pages import Pages
from fireside.runtime.llama.library import address, array_at, ggml

# The indexes of the functions that we replace, in the tables with which ggml's private structs
# begin: `ggml_backend_buffer_type_i`, and then `ggml_backend_buffer_i`.
ALLOC_BUFFER, ALLOC_BUFFER_N = 1, 2
FREE_BUFFER, CLEAR, GET_TENSOR_N = 0, 9, 12
# The name of the first tensor of a KV cache (k) or a recurrent state (r).
FIRST_TENSOR = re.compile(rb"cache_([kr])_l\d+")

_cpu_buffer_type: int = ggml("ggml_backend_cpu_buffer_type", c_void_p)()
_alloc_buffer_n = ggml("ggml_backend_buft_alloc_buffer_n", c_void_p, c_void_p, c_void_p, c_int)
_buffer_from_pointer = ggml("ggml_backend_cpu_buffer_from_ptr", c_void_p, c_void_p, c_size_t)
_tensor_name = ggml("ggml_get_name", c_char_p, c_void_p)
_tensor_rows = ggml("ggml_nrows", c_int64, c_void_p)
_tensor_data = ggml("ggml_get_data", c_void_p, c_void_p)


@dataclass(eq=False)
class LazyBuffer:
    pages: Pages
    # A row holds one cell of a KV cache, or one copy of a slot's recurrent state.
    num_rows: int
    recurrent: bool
    on_free: Callable[[], object] = lambda: None

    def __post_init__(self) -> None:
        self.num_bytes = len(self.pages.data)
        self.start: int = ctypes.addressof(address(self.pages.data).contents)
        self.pointer: int = _buffer_from_pointer(self.start, self.num_bytes)

    def release_except(self, ranges: NDArray[np.int64]) -> int:
        """Release each page that none of `ranges` touches, and return the bytes that are kept.

        `ranges` has a start and an end address in each row, and may include other buffers'.
        """
        page, offsets = mmap.PAGESIZE, ranges - self.start
        offsets = offsets[(offsets[:, 0] >= 0) & (offsets[:, 0] < self.num_bytes)]
        # The ranges do not overlap, so their starts and their ends sort alike.
        starts, ends = np.sort(offsets, axis=0).T
        gap_starts = np.append(0, -(-ends // page) * page)
        gap_sizes = np.append(starts // page * page, self.num_bytes) - gap_starts
        gaps = np.column_stack([gap_starts, gap_sizes])[gap_sizes > 0]
        for offset, size in gaps.tolist():
            self.pages.release(offset, size)
        return self.num_bytes - int(gaps[:, 1].sum())


# By ggml's pointer. Each keeps its pages until ggml frees the buffer.
_buffers: dict[int, LazyBuffer] = {}
_free_buffer = CFUNCTYPE(None, c_void_p)(lambda pointer: _buffers.pop(pointer).on_free())
_skip_clear = CFUNCTYPE(None, c_void_p, c_uint8)(lambda buffer, value: None)


@contextlib.contextmanager
def allocate_lazily() -> Iterator[list[LazyBuffer]]:
    """Give lazy buffers to the context that is opened within, and collect them."""
    made: list[LazyBuffer] = []

    @CFUNCTYPE(c_void_p, c_void_p, POINTER(c_void_p), c_int)
    def alloc_buffer_n(buffer_type: int, tensors: Any, num_tensors: int) -> Any:
        name = FIRST_TENSOR.fullmatch(_tensor_name(tensors[0]))

        @CFUNCTYPE(c_void_p, c_void_p, c_size_t)
        def alloc_buffer(_: int, num_bytes: int) -> int | None:
            assert name
            try:
                pages = Pages(num_bytes)
            except OSError:
                return None
            buffer = LazyBuffer(pages, _tensor_rows(tensors[0]), recurrent=name[1] == b"r")
            _replace(buffer.pointer, FREE_BUFFER, _free_buffer)
            clears[buffer] = _replace(buffer.pointer, CLEAR, _skip_clear)
            _buffers[buffer.pointer] = buffer
            made.append(buffer)
            return buffer.pointer

        # Without this function, ggml asks `alloc_buffer` for one buffer and lays the tensors out.
        with (
            _replaced([buffer_type], ALLOC_BUFFER_N, None),
            _replaced([buffer_type] if name else [], ALLOC_BUFFER, alloc_buffer),
        ):
            return _alloc_buffer_n(buffer_type, tensors, num_tensors)

    clears: dict[LazyBuffer, int | None] = {}
    with _replaced([_cpu_buffer_type], ALLOC_BUFFER_N, alloc_buffer_n):
        yield made
    for buffer, clear in clears.items():
        # A context that failed to open has freed its buffers.
        if buffer.pointer in _buffers:
            _replace(buffer.pointer, CLEAR, clear)


def find_live_ranges(context: Any, buffers: list[LazyBuffer]) -> NDArray[np.int64] | None:
    """Find the start and end address of each range of `buffers` that some slot needs.

    llama.cpp does not tell which cells are in use, but to save a context it reads just those. So
    this saves one, with a reader that notes each range and copies nothing. Any other buffer, such
    as a GPU's, really is copied. Returns None if the context could not be saved.
    """
    ranges = [np.empty((0, 2), np.int64)]

    @CFUNCTYPE(None, c_void_p, c_void_p, c_void_p, c_void_p, c_void_p, c_size_t)
    def get_tensor_n(_: int, tensors: int, __: int, offsets: int, sizes: int, count: int) -> None:
        unique, indexes = np.unique(array_at(tensors, np.int64, count), return_inverse=True)
        bases = np.array([_tensor_data(tensor) for tensor in unique.tolist()], np.int64)
        starts = bases[indexes] + array_at(offsets, np.int64, count)
        ranges.append(np.column_stack([starts, starts + array_at(sizes, np.int64, count)]))

    size = llama_cpp.llama_state_get_size(context)
    try:
        # Only the cells' positions are written here, so few of these pages become resident.
        state = Pages(size)
    except OSError:
        return None
    with _replaced([buffer.pointer for buffer in buffers], GET_TENSOR_N, get_tensor_n):
        num_written = llama_cpp.llama_state_get_data(context, address(state.data), size)
    return np.concatenate(ranges) if num_written else None


def _replace(table: int, index: int, function: Any) -> int | None:
    """Put a function in one of ggml's tables, and return the one that was there."""
    entry = c_void_p.from_address(table + index * ctypes.sizeof(c_void_p))
    previous, entry.value = entry.value, ctypes.cast(function, c_void_p).value
    return previous


@contextlib.contextmanager
def _replaced(tables: list[int], index: int, function: Any) -> Iterator[None]:
    originals = [_replace(table, index, function) for table in tables]
    try:
        yield
    finally:
        for table, original in zip(tables, originals, strict=True):
            _replace(table, index, original)
