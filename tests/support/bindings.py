"""Print the folder of bindings that have RPC, which the tests and the benchmark need.

These are the bindings in use if they have it, and else a build that is compiled here. No index is
asked, and the user's selection does not change.
"""

import sys

from fireside.cli.terminal.reporters import SetupReporter
from fireside.runtime.core import bindings
from fireside.runtime.core.errors import FiresideError
from fireside.runtime.install import toolchains
from fireside.runtime.install.candidates import Candidate
from fireside.runtime.install.context import BuildContext
from fireside.runtime.install.setup import Installer


def compile_bindings(backend):
    with SetupReporter() as reporter, (context := BuildContext(reporter)).lock():
        return Installer(context).prepare(Candidate("compiled", backend))


def with_rpc():
    if (folder := bindings.find()) and any(folder.glob("llama_cpp/lib/libggml-rpc*")):
        return folder
    backend = toolchains.choose_backend(None)
    return compile_bindings("cpu" if toolchains.missing_package(backend) else backend)


if __name__ == "__main__":
    try:
        print(with_rpc())
    except FiresideError as error:
        sys.exit(f"error: {error}")
