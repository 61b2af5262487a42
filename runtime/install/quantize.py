"""Quantizes a GGUF file with llama.cpp, in a child process, since the library aborts on errors."""

import subprocess
from pathlib import Path
from tempfile import TemporaryFile

from fireside.runtime.core import bindings
from fireside.runtime.core.child import python_command
from fireside.runtime.core.errors import EngineError
from fireside.runtime.install.probe import describe_exit
from fireside.runtime.store.header import read_header
from fireside.runtime.store.reporter import Reporter


def quantize(source: Path, target: Path, quant: str, reporter: Reporter) -> None:
    bindings.require()
    tensor_bytes = read_header(source).tensor_bytes
    label, total_bytes = f"quantising to {quant}", sum(tensor_bytes.values())
    reporter.progress(label, 0, total_bytes)
    command, environment = python_command(
        "fireside.runtime.llama.quantize", PYTHONIOENCODING="utf-8"
    )
    with (
        TemporaryFile("w+", encoding="utf-8", errors="replace") as log,
        subprocess.Popen(
            [*command, str(source), str(target), quant],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            encoding="utf-8",
            env=environment,
        ) as child,
    ):
        try:
            done_bytes = 0
            # The child prints each tensor's name as it starts on that tensor.
            for line in child.stdout or []:
                reporter.progress(label, done_bytes, total_bytes)
                done_bytes += tensor_bytes.get(line.strip(), 0)
            child.wait()
        finally:
            child.kill()
        if child.returncode:
            log.seek(0)
            raise EngineError(
                f"the engine could not quantise the model to {quant}: "
                + describe_exit(child.returncode, log.read().strip().splitlines()),
                "check the free disk space and memory, then pull again; the download is kept",
            )
    reporter.progress(label, total_bytes, total_bytes)
