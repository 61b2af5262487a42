"""A program that quantizes a GGUF file, and prints the name of each tensor as it begins it."""

import ctypes
import os
import re
import signal
import sys

import llama_cpp

from fireside.runtime.core import hardware
from fireside.runtime.llama.library import ERROR

_TENSOR_BEGUN = re.compile(rb"\[ *\d+/ *\d+\] (\S+)")


def _log(level: int, text: bytes, _: object) -> None:
    if level == ERROR:
        sys.stderr.write(text.decode(errors="replace"))
    elif begun := _TENSOR_BEGUN.match(text):
        try:
            print(begun[1].decode(), flush=True)
        except OSError:
            # The command was killed, and a later pull may write the same file.
            os._exit(1)


def main(source: str, target: str, quant: str) -> int:
    # Python would hold Ctrl-C back until the library returns.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    callback = llama_cpp.llama_log_callback(_log)
    llama_cpp.llama_log_set(callback, ctypes.c_void_p())
    params = llama_cpp.llama_model_quantize_default_params()
    params.nthread = hardware.cores()
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{quant}")
    return int(llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(target), params))


if __name__ == "__main__":
    # The library may log as the process ends, when the callback is gone.
    os._exit(main(*sys.argv[1:]))
