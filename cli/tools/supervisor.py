"""Run an MCP server on POSIX, and kill its whole process tree once its stdin is closed.

The SDK alone leaves processes behind in three cases: the server exits by itself, a child has its
own session, or fireside is killed. In each the pipe closes, and this process, which shares it with
the server, sees that.
"""

import os
import select
import signal
import subprocess
import sys
from contextlib import suppress

import psutil

assert sys.platform != "win32"

# The time for the server to exit by itself, and then to obey SIGTERM. The sum is less than the 2 s
# after which the SDK would kill this process.
EXIT_TIMEOUT_S = 0.5
SIGTERM_TIMEOUT_S = 1.0
# The server's variables come under this prefix, so that it gets none of those that this Python
# needs or sets, and a PYTHONPATH that is meant for it does not act here.
SERVER_VARIABLE_PREFIX = "FIRESIDE_MCP_ENV_"


def main(command: list[str]) -> int:
    env = {
        name.removeprefix(SERVER_VARIABLE_PREFIX): value
        for name, value in os.environ.items()
        if name.startswith(SERVER_VARIABLE_PREFIX)
    }
    try:
        server = subprocess.Popen(command, env=env, start_new_session=True)
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 1
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # Polling only for the hang-up leaves the data on stdin to the server.
    stdin = select.poll()
    stdin.register(0, select.POLLHUP)
    while server.poll() is None and not stdin.poll(100):
        pass
    # The process group covers orphans, and this list covers children with a group of their own.
    descendants = psutil.Process().children(recursive=True)
    psutil.wait_procs(descendants, EXIT_TIMEOUT_S)
    for signal_number in (signal.SIGTERM, signal.SIGKILL):
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(server.pid, signal_number)
        for process in descendants:
            with suppress(psutil.Error):
                process.send_signal(signal_number)
        psutil.wait_procs(descendants, SIGTERM_TIMEOUT_S if signal_number == signal.SIGTERM else 0)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
