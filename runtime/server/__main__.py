"""The background server's entry point."""

import asyncio

from fireside.runtime.server.run import serve_in_background

asyncio.run(serve_in_background())
