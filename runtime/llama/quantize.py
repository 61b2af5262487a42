"""A program that quantizes a GGUF file, and prints the name of each tensor as it begins it."""

import ctypes
import os
import re
import signal
import sys
from pathlib import Path

import llama_cpp

from fireside.runtime.core import hardware
from fireside.runtime.llama.library import LOG_LEVEL_ERROR

_TENSOR_LOG_LINE = re.compile(rb"\[ *\d+/ *\d+\] (\S+)")


def _log(level: int, text: bytes, _: object) -> None:
    if level == LOG_LEVEL_ERROR:
        sys.stderr.write(text.decode(errors="replace"))
    elif match := _TENSOR_LOG_LINE.match(text):
        try:
            print(match[1].decode(), flush=True)
        except OSError:
            # The command was killed, and a later pull may write the same file.
            os._exit(1)


def main(source: Path, target: Path, quant: str) -> int:
    # Python would hold Ctrl-C back until llama.cpp returns.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    callback = llama_cpp.llama_log_callback(_log)
    llama_cpp.llama_log_set(callback, ctypes.c_void_p())
    params = llama_cpp.llama_model_quantize_default_params()
    params.nthread = hardware.num_cores()
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{quant}")
    # On Windows llama.cpp reads the target's path as ANSI, and the folder's name may be beyond it.
    os.chdir(target.parent)
    paths = os.fsencode(source), os.fsencode(target.name)
    return int(llama_cpp.llama_model_quantize(*paths, params))


if __name__ == "__main__":
    # llama.cpp may log as the process ends, when the callback is gone.
    source, target, quant = sys.argv[1:]
    os._exit(main(Path(source).absolute(), Path(target).absolute(), quant))
