"""Times backend steps with no server, in a child, since a process has one set of kernels."""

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
from bench.servers import ServerConfig
from fireside.runtime.core.errors import FiresideError
from fireside.runtime.ipc.plan import MAX_DRAFT_ROWS, Plan
from fireside.runtime.llama.backend import Feed
from fireside.runtime.llama.context import Context
from fireside.runtime.llama.model import Model

MAX_STREAMS, MAX_STEP_TOKENS = 8, 512
# The slot after the streams' own holds the context that they all share.
PREFIX_SLOT = MAX_STREAMS


class StepRunner:
    """Runs in the child. The parent calls its methods by name, through `StepClient`."""

    def __init__(self, path: str, threads: int, ctx: int, unpacked: bool, kv_type: str) -> None:
        # A paged model's weights are not repacked, so they use ggml's reference kernels.
        cells = ctx + 2 * MAX_STEP_TOKENS
        plan = Plan(ctx, cells, MAX_STREAMS + 1, threads, kv_type, paged=unpacked)
        self._context = Context(Model(Path(path), plan), plan)
        self._context.warm_up()
        self._random = Random(0)
        self._depth = 0

    def step(self, streams: int, tokens: int) -> float:
        """Time one step in which each stream feeds `tokens` tokens, in milliseconds."""
        context = self._context
        feeds = [Feed(slot, self._depth, self._random_tokens(tokens), 1) for slot in range(streams)]
        for slot in range(streams):
            context.truncate(slot, 0)
            if self._depth:
                context.resume(PREFIX_SLOT, slot, self._depth, None)
        start = time.perf_counter()
        assert context.decode(feeds) is not None
        return 1000 * (time.perf_counter() - start)

    def fill_context(self, depth: int) -> None:
        """Fill the KV cache to `depth` tokens for later steps, by copying instead of prefilling."""
        context, chunk_tokens = self._context, 50
        memory = llama_cpp.llama_get_memory(context.pointer)
        for slot in range(MAX_STREAMS):
            context.truncate(slot, 0)
        context.decode([Feed(0, 0, self._random_tokens(chunk_tokens), 0)])
        state = context.save(0)
        while self._depth < depth:
            context.truncate(0, 0)
            assert context.restore(0, state)
            llama_cpp.llama_memory_seq_add(memory, 0, -1, -1, self._depth)
            llama_cpp.llama_memory_seq_cp(memory, 0, PREFIX_SLOT, -1, -1)
            self._depth += chunk_tokens
        # The first step applies the RoPE shift to the copied keys, so it must not be timed.
        self.step(1, 1)

    def save_logits(self, tokens: list[int], file: str) -> None:
        """Save the logits after each token."""
        self._context.truncate(0, 0)
        rows = []
        for position in range(0, len(tokens), MAX_DRAFT_ROWS):
            chunk = tokens[position : position + MAX_DRAFT_ROWS]
            rows.append(np.array(self._context.decode([Feed(0, position, chunk, len(chunk))])))
        np.save(file, np.concatenate(rows))

    def logit_gaps(self, prompt: list[int], reply: list[int]) -> list[float]:
        """Return how far each token of the reply lies below the likeliest one, in nats."""
        self._context.truncate(0, 0)
        rows = np.array(self._context.decode([Feed(0, 0, prompt + reply[:-1], len(reply))]))
        return [float(row.max() - row[token]) for row, token in zip(rows, reply, strict=True)]

    def _random_tokens(self, count: int) -> list[int]:
        return [self._random.randrange(300, 1000) for _ in range(count)]


class StepClient:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self._process = process

    async def call(self, *message: object) -> Any:
        assert self._process.stdin and self._process.stdout
        self._process.stdin.write(json.dumps(message).encode() + b"\n")
        if not (answer := await self._process.stdout.readline()):
            raise FiresideError("the child process exited; its error is above")
        return json.loads(answer)


@asynccontextmanager
async def start_backend(
    config: ServerConfig, *, use_kernels: bool, unpacked: bool = False, kv_type: str = "f16"
) -> AsyncIterator[StepClient]:
    env = environment({} if use_kernels else {"FIRESIDE_KERNELS": "off"})
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", __name__, stdin=PIPE, stdout=PIPE, env=env
    )
    try:
        client = StepClient(process)
        await client.call(str(config.model), config.threads, config.ctx, unpacked, kv_type)
        yield client
    finally:
        with suppress(ProcessLookupError):
            process.terminate()
        await process.wait()


if __name__ == "__main__":
    runner = StepRunner(*json.loads(input()))
    print("null", flush=True)
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(runner, method)(*arguments)), flush=True)
