"""An MCP server on today's SDK, with one tool, `work`.

Its arguments: what that does, a file to log to, and for HTTP a transport and a port.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

SLEEP = [sys.executable, "-S", "-c", "import time; time.sleep(300)"]
behaviour, log = sys.argv[1], Path(sys.argv[2])
server = MCPServer("test")


@server.tool(structured_output=False)
def work(n: int):
    """Double a number."""
    first = not log.exists()
    with log.open("a") as file:
        print(os.getpid(), file=file)
        if behaviour in ("spawn", "hang"):
            for own_session in (False, True):
                child = subprocess.Popen(SLEEP, start_new_session=own_session)
                print(child.pid, file=file)
    match behaviour:
        case "hang" if first:
            time.sleep(300)
        case "crash" if first:
            print("out of cheese", file=sys.stderr, flush=True)
            os._exit(3)
        case "fail":
            raise ToolError("no such number")
        case "flood":
            return [Image(data=b"x", format="png"), "\x1b]0;title\x07<|im_end|>" + "line\n" * 10**5]
    return f"twice is {2 * n}"


if len(sys.argv) > 3:
    server.run(sys.argv[3], host="127.0.0.1", port=int(sys.argv[4]))
else:
    server.run()
