"""The interactive chat, typed into through a pseudo-terminal."""

import asyncio
import os
import subprocess
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import BinaryIO

from bench.models import HEADLINE
from bench.processes import FIRESIDE_PROGRAM, TIMEOUT_S, environment
from bench.prompts import Prompts
from bench.results import FIRESIDE, Comparison, Result, Row
from bench.runner import Contender, Run
from bench.servers import Fireside, Server

ALONE = "the question alone"
AT_ENTER = "attached at Enter"
DOCUMENT_TOKENS = 1000

ATTACHED = Row(
    "attached",
    "First token after Enter, with a file attached before",
    "s",
    3,
    (Comparison((ALONE,), as_difference=True), Comparison((AT_ENTER,))),
)
ROWS = [ATTACHED]


async def measure(run: Run, rows: list[Row]) -> AsyncIterator[Result]:
    async with Fireside(run.all_cores_config(HEADLINE)) as server:
        contenders = {
            name: Contender(server, partial(_first_token_s, name))
            for name in (FIRESIDE, ALONE, AT_ENTER)
        }
        yield await run.run_rounds(ATTACHED, contenders)


async def _first_token_s(contender: str, server: Server, prompts: Prompts) -> float:
    # The contenders share a server. Each has its own first words, so that none finds them cached.
    file = server.home / "notes.txt"
    file.write_text(f"{contender}\n{prompts.document(DOCUMENT_TOKENS)}", encoding="utf-8")
    attach, question = f"/file {file.name}\r", f"{prompts.task()}\r"
    async with _chat(server) as terminal:
        await _wait_for(b"Send a message", terminal)
        if contender == FIRESIDE:
            terminal.write(attach.encode())
            await _wait_for(b"with your next message", terminal)
        await server.wait_idle()
        began = time.perf_counter()
        terminal.write((attach + question if contender == AT_ENTER else question).encode())
        # The reply has one token, and its figures follow at once.
        await _wait_for(b"reply: ", terminal)
        return time.perf_counter() - began


@asynccontextmanager
async def _chat(server: Server) -> AsyncIterator[BinaryIO]:
    """Start a chat with the server's model, and yield the other end of its terminal."""
    controller, device = os.openpty()
    command = [FIRESIDE_PROGRAM, "chat", server.config.model, "--stats", "-n", "1"]
    chat = subprocess.Popen(
        command,
        stdin=device,
        stdout=device,
        stderr=device,
        cwd=server.home,
        # Nothing here answers a query for the cursor's position.
        env=environment(server.process.env | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}),
    )
    os.close(device)
    with os.fdopen(controller, "r+b", buffering=0) as terminal:
        try:
            yield terminal
        finally:
            chat.terminate()
            chat.wait()


async def _wait_for(text: bytes, terminal: BinaryIO) -> None:
    output = b""
    async with asyncio.timeout(TIMEOUT_S):
        while text not in output:
            if not (data := await asyncio.to_thread(terminal.read, 4096)):
                raise EOFError(f"the chat ended after {output[-500:]!r}")
            output += data
