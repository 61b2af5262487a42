"""The CPU threads that a model's contexts share.

Where ggml has no OpenMP and is given no pool, it starts and joins its threads for every graph.
"""

import ctypes
import functools
from ctypes import POINTER, c_bool, c_char_p, c_int, c_uint32, c_void_p
from typing import Any

from fireside.runtime.llama.library import device_by_name, ggml

# After a graph, threads spin for 131,072 rounds times this before they sleep. Level 1 is a few
# milliseconds, which spans the gap between two steps. ggml's default is 50.
POLL_LEVEL = 1


class _ThreadPoolParams(ctypes.Structure):
    _fields_ = (
        ("cpu_mask", c_bool * 512),
        ("threads", c_int),
        ("priority", c_int),
        ("poll", c_uint32),
        ("strict_cpu", c_bool),
        ("paused", c_bool),
    )


def attach_threads(context: Any, threads: int) -> None:
    pool = _thread_pool(threads)
    ggml("llama_attach_threadpool", None, c_void_p, c_void_p, c_void_p)(context, pool, pool)


def new_cpu_backend(threads: int) -> int:
    """Create a ggml backend that runs graphs on the contexts' threads."""
    init = ggml("ggml_backend_dev_init", c_void_p, c_void_p, c_char_p)
    backend = int(init(device_by_name(b"CPU"), None))
    _cpu_function("ggml_backend_set_n_threads", None, c_void_p, c_int)(backend, threads)
    set_pool = _cpu_function("ggml_backend_cpu_set_threadpool", None, c_void_p, c_void_p)
    set_pool(backend, _thread_pool(threads))
    return backend


@functools.cache
def _thread_pool(threads: int) -> int:
    """Create the process's one pool. Its model, head and draft model take turns in using it.

    With a pool each, one's spinning threads would hold the cores that the next one needs.
    """
    create = _cpu_function("ggml_threadpool_new", c_void_p, POINTER(_ThreadPoolParams))
    return int(create(_ThreadPoolParams(threads=threads, poll=POLL_LEVEL)))


def _cpu_function(name: str, result: Any, *arguments: Any) -> Any:
    """Ask the CPU backend for a function, since it may be a library that was loaded at run time."""
    cpu = ggml("ggml_backend_reg_by_name", c_void_p, c_char_p)(b"CPU")
    find = ggml("ggml_backend_reg_get_proc_address", c_void_p, c_void_p, c_char_p)
    return ctypes.CFUNCTYPE(result, *arguments)(find(cpu, name.encode()))
