"""Allocate a context's KV cache and recurrent state in RAM that is taken only as it is written.

llama.cpp fills those buffers with zeros, which makes every page resident. New anonymous pages read
as zeros already. So while a context opens, we stand in for the CPU's allocator and skip the fill.

That takes ggml's private tables of functions. With any other ggml than the one described here they
are left alone, and a cache is resident from the start.
"""

import contextlib
import ctypes
import functools
import mmap
import re
from collections.abc import Callable, Iterator
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_int64, c_size_t, c_uint8, c_void_p
from dataclasses import dataclass, field
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from fireside.runtime.core.system.pages import Pages
from fireside.runtime.kernels import build
from fireside.runtime.llama.graph import call
from fireside.runtime.llama.library import BINDINGS_VERSION, address, array_at, ggml

# The tables with which a buffer type and a buffer begin (ggml-backend-impl.h): each function, and
# whether the CPU's has it.
BUFFER_TYPE_TABLE = {
    "get_name": True,
    "alloc_buffer": True,
    "alloc_buffer_n": False,
    "get_alignment": True,
    "get_max_size": False,
    "get_alloc_size": False,
    "get_alloc_size_n": False,
    "is_host": True,
}
BUFFER_TABLE = {
    "free_buffer": True,
    "get_base": True,
    "init_tensor": False,
    "memset_tensor": True,
    "set_tensor": True,
    "get_tensor": True,
    "set_tensor_2d": False,
    "get_tensor_2d": False,
    "cpy_tensor": True,
    "clear": True,
    "reset": False,
    "set_tensor_n": False,
    "get_tensor_n": False,
    "cpy_tensor_n": False,
}
# The name of the first tensor of a KV cache (k) or a recurrent state (r).
FIRST_TENSOR = re.compile(rb"cache_(?:idx_)?([kr])_l\d+")

# A start and an end address in each row.
Ranges = NDArray[np.int64]
NO_RANGES: Ranges = np.empty((0, 2), np.int64)

_AllocBuffer = CFUNCTYPE(c_void_p, c_void_p, c_size_t)
_AllocBufferN = CFUNCTYPE(c_void_p, c_void_p, POINTER(c_void_p), c_int)
_GetTensorN = CFUNCTYPE(None, c_void_p, c_void_p, c_void_p, c_void_p, c_void_p, c_size_t)

_tensor_data = ggml("ggml_get_data", c_void_p, c_void_p)


class LazyBuffer:
    """A ggml buffer in `Pages`. Until `restore_clear`, it ignores the call that would fill it."""

    def __init__(self, num_bytes: int, num_rows: int, *, recurrent: bool) -> None:
        self.pages, self.num_bytes = Pages(num_bytes), num_bytes
        # A row holds one cell of a KV cache, or one copy of a slot's recurrent state.
        self.row_bytes, self.recurrent = num_bytes // num_rows, recurrent
        self.start: int = ctypes.addressof(address(self.pages.data).contents)
        self.pointer: int = call("backend_cpu_buffer_from_ptr", self.start, num_bytes)
        self.on_free: Callable[[], object] = lambda: None
        self._clear = _replace(self.pointer, "clear", _skip_clear)
        _replace(self.pointer, "free_buffer", _free_buffer)
        _buffers[self.pointer] = self

    def restore_clear(self) -> None:
        # A context that failed to open has freed its buffers.
        if _buffers.get(self.pointer) is self:
            _replace(self.pointer, "clear", self._clear)

    def release_except(self, ranges: Ranges) -> int:
        """Release each page that none of `ranges` touches, and return the bytes that are kept."""
        page, offsets = mmap.PAGESIZE, ranges - self.start
        offsets = offsets[(offsets[:, 0] >= 0) & (offsets[:, 0] < self.num_bytes)]
        # A gap lies between the nth end and the next start, even if some ranges overlap.
        starts, ends = np.sort(offsets, axis=0).T
        gap_starts = np.append(0, -(-ends // page) * page)
        gap_sizes = np.append(starts // page * page, self.num_bytes) - gap_starts
        gaps = np.column_stack([gap_starts, gap_sizes])[gap_sizes > 0]
        for offset, size in gaps.tolist():
            self.pages.release(offset, size)
        return self.num_bytes - int(gaps[:, 1].sum())


@dataclass
class Allocation:
    """What a context allocated on the CPU for its cache."""

    buffers: list[LazyBuffer] = field(default_factory=list)
    # Whether it has buffers of a kind that we do not know, as DeepSeek V4's does.
    has_unknown_buffers: bool = False


# By ggml's pointer. Each keeps its pages until ggml frees the buffer.
_buffers: dict[int, LazyBuffer] = {}
_free_buffer = CFUNCTYPE(None, c_void_p)(lambda pointer: _buffers.pop(pointer).on_free())
_skip_clear = CFUNCTYPE(None, c_void_p, c_uint8)(lambda buffer, value: None)


@functools.cache
def is_supported() -> bool:
    """Whether ggml's tables are as described. Its version seldom changes, so they are read too."""
    versions = (BINDINGS_VERSION, call("version", result=c_char_p).decode())
    if versions != (build.BINDINGS_VERSION, build.GGML_VERSION):
        return False
    buffer_type = call("backend_cpu_buffer_type")
    buffer = call("backend_buft_alloc_buffer", buffer_type, 64)
    matches = all(
        bool(_entry(table, name).value) == is_set
        for table, functions in [(buffer_type, BUFFER_TYPE_TABLE), (buffer, BUFFER_TABLE)]
        for name, is_set in functions.items()
    )
    call("backend_buffer_free", buffer)
    return matches


@contextlib.contextmanager
def allocate_lazily() -> Iterator[Allocation]:
    """Give lazy buffers to the context that is opened within, and collect them."""
    allocation = Allocation()
    if not is_supported():
        yield allocation
        return

    def alloc_buffer_n(buffer_type: int, tensors: Any, num_tensors: int) -> Any:
        cache = FIRST_TENSOR.fullmatch(call("get_name", tensors[0], result=c_char_p))
        if not cache:
            allocation.has_unknown_buffers = True

        def alloc_buffer(_: int, num_bytes: int) -> int | None:
            assert cache
            num_rows = call("nrows", tensors[0], result=c_int64)
            try:
                buffer = LazyBuffer(num_bytes, num_rows, recurrent=cache[1] == b"r")
            except OSError:
                return None
            allocation.buffers.append(buffer)
            return buffer.pointer

        # Without this function, ggml asks `alloc_buffer` for one buffer and lays the tensors out.
        with (
            _replaced([buffer_type], "alloc_buffer_n", None),
            _replaced([buffer_type] if cache else [], "alloc_buffer", _AllocBuffer(alloc_buffer)),
        ):
            return call("backend_buft_alloc_buffer_n", buffer_type, tensors, c_int(num_tensors))

    cpu_buffer_type = call("backend_cpu_buffer_type")
    with _replaced([cpu_buffer_type], "alloc_buffer_n", _AllocBufferN(alloc_buffer_n)):
        yield allocation
    for buffer in allocation.buffers:
        buffer.restore_clear()


def find_live_ranges(context: Any, buffers: list[LazyBuffer]) -> Ranges | None:
    """Find the ranges of `buffers` that the slots need, of which some must hold tokens.

    llama.cpp does not tell which cells are in use, but to save a context it reads just those. So
    this saves one, with a reader that notes each range and copies nothing. Any other buffer, such
    as a GPU's, really is copied. Returns None unless every range was noted.
    """
    # ctypes swallows a callback's exception, which leaves a None here.
    parts: list[Any] = []

    def get_tensor_n(_: int, tensors: int, __: int, offsets: int, sizes: int, count: int) -> None:
        parts.append(None)
        unique, indexes = np.unique(array_at(tensors, np.int64, count), return_inverse=True)
        bases = np.array([_tensor_data(tensor) for tensor in unique.tolist()], np.int64)
        starts = bases[indexes] + array_at(offsets, np.int64, count)
        parts[-1] = np.column_stack([starts, starts + array_at(sizes, np.int64, count)])

    size = llama_cpp.llama_state_get_size(context)
    try:
        # Only the cells' positions are written here, so few of these pages become resident.
        state = Pages(size)
    except OSError:
        return None
    pointers = [buffer.pointer for buffer in buffers]
    with _replaced(pointers, "get_tensor_n", _GetTensorN(get_tensor_n)):
        num_written = llama_cpp.llama_state_get_data(context, address(state.data), size)
    if num_written != size or not parts or any(part is None for part in parts):
        return None
    return np.concatenate(parts)


def _entry(table: int, name: str) -> c_void_p:
    names = BUFFER_TABLE if name in BUFFER_TABLE else BUFFER_TYPE_TABLE
    return c_void_p.from_address(table + list(names).index(name) * ctypes.sizeof(c_void_p))


def _replace(table: int, name: str, function: Any) -> int | None:
    """Put a function in one of ggml's tables, and return the one that was there."""
    entry = _entry(table, name)
    previous, entry.value = entry.value, ctypes.cast(function, c_void_p).value
    return previous


@contextlib.contextmanager
def _replaced(tables: list[int], name: str, function: Any) -> Iterator[None]:
    """Replace a function in these tables for a while, and keep it alive for as long."""
    originals = [_replace(table, name, function) for table in tables]
    try:
        yield
    finally:
        for table, original in zip(tables, originals, strict=True):
            _replace(table, name, original)
