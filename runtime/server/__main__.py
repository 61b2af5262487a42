"""The background server's entry point; its argument is the descriptor of a listening socket."""

import asyncio
import socket
import sys

from fireside.runtime.server.run import serve_in_background

asyncio.run(serve_in_background(socket.socket(fileno=int(sys.argv[1]))))
