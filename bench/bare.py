"""The engine with no server, in a process of its own, since each process has one set of kernels."""

import asyncio
import json
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from random import Random
from subprocess import PIPE
from typing import Any

import llama_cpp
import numpy as np

from bench.processes import environment
from bench.servers import Load
from fireside.runtime.core.errors import FiresideError
from fireside.runtime.ipc.plan import MAX_DRAFT_ROWS, Plan
from fireside.runtime.llama.backend import Feed
from fireside.runtime.llama.context import Context
from fireside.runtime.llama.model import Model

STREAMS, LONGEST = 8, 512


class Bare:
    """The child's side. Each method is a call that the parent can make."""

    def __init__(self, path: str, threads: int, ctx: int, plain: bool) -> None:
        # A paged model's weights stay in the file's layout, which takes ggml's plainest kernels.
        plan = Plan(ctx, ctx + 2 * LONGEST, STREAMS + 1, threads, paged=plain)
        self._context = Context(Model(Path(path), plan), plan)
        self._context.warm_up()
        self._random = Random(0)
        self._depth = 0

    def step(self, streams: int, tokens: int) -> float:
        """Milliseconds for a step in which each stream feeds `tokens`."""
        context = self._context
        feeds = [Feed(slot, self._depth, self._noise(tokens), 1) for slot in range(streams)]
        for slot in range(streams):
            context.truncate(slot, 0)
            if self._depth:
                context.resume(STREAMS, slot, self._depth, None)
        began = time.perf_counter()
        assert context.decode(feeds) is not None
        return 1000 * (time.perf_counter() - began)

    def deepen(self, depth: int) -> None:
        """Give later steps a context of this length, made of copies, which take no prefill."""
        context, piece = self._context, 50
        memory = llama_cpp.llama_get_memory(context.pointer)
        for slot in range(STREAMS):
            context.truncate(slot, 0)
        context.decode([Feed(0, 0, self._noise(piece), 0)])
        state = context.save(0)
        while self._depth < depth:
            context.truncate(0, 0)
            assert context.restore(0, state)
            llama_cpp.llama_memory_seq_add(memory, 0, -1, -1, self._depth)
            llama_cpp.llama_memory_seq_cp(memory, 0, STREAMS, -1, -1)
            self._depth += piece
        # The first step turns the keys to their new positions.
        self.step(1, 1)

    def predict(self, tokens: list[int], file: str) -> None:
        """Save the logits after each token."""
        self._context.truncate(0, 0)
        pieces = [
            (at, tokens[at : at + MAX_DRAFT_ROWS]) for at in range(0, len(tokens), MAX_DRAFT_ROWS)
        ]
        rows = [np.array(self._context.decode([Feed(0, *p, len(p[1]))])) for p in pieces]
        np.save(file, np.concatenate(rows))

    def _noise(self, count: int) -> list[int]:
        return [self._random.randrange(300, 1000) for _ in range(count)]


class Child:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self._process = process

    async def call(self, *message: object) -> Any:
        assert self._process.stdin and self._process.stdout
        self._process.stdin.write(json.dumps(message).encode() + b"\n")
        if not (answer := await self._process.stdout.readline()):
            raise FiresideError("the engine ended, as it says above")
        return json.loads(answer)


@asynccontextmanager
async def bare(load: Load, *, ours: bool, plain: bool = False) -> AsyncIterator[Child]:
    variables = environment({} if ours else {"FIRESIDE_KERNELS": "off"})
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", __name__, stdin=PIPE, stdout=PIPE, env=variables
    )
    try:
        child = Child(process)
        await child.call(str(load.model), load.threads, load.ctx, plain)
        yield child
    finally:
        with suppress(ProcessLookupError):
            process.terminate()
        await process.wait()


if __name__ == "__main__":
    engine = Bare(*json.loads(input()))
    print("null", flush=True)
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(engine, method)(*arguments)), flush=True)
