"""Print the folder of an engine that has RPC, which the tests and the benchmark need.

That is the one in use if it has, and else one that is compiled here. No index is asked, and the
user's own engine stays the one that it was.
"""

import sys

from fireside.cli.terminal.reporters import SetupReporter
from fireside.runtime.core import bindings
from fireside.runtime.core.errors import FiresideError
from fireside.runtime.install import toolchains
from fireside.runtime.install.setup import Installer, Route
from fireside.runtime.install.site import Site


def compiled(backend):
    with SetupReporter() as reporter, (site := Site(reporter)).locked():
        return Installer(site).unpacked(Route("compiled", backend))


def with_rpc():
    if (folder := bindings.find()) and any(folder.glob("llama_cpp/lib/libggml-rpc*")):
        return folder
    backend = toolchains.choose(None)
    return compiled("cpu" if toolchains.missing(backend) else backend)


if __name__ == "__main__":
    try:
        print(with_rpc())
    except FiresideError as error:
        sys.exit(f"error: {error}")
