"""Checks that a server writes what the model says, since wrong text can be fast.

Correct servers round differently, so their greedy replies part ways at a near tie. Each reply is
therefore scored as it stands, on ggml's kernels: how far is each token below the likeliest one?
"""

import asyncio
import math
import sys
from collections.abc import Mapping
from statistics import mean

from bench.backend_process import StepClient, start_backend
from bench.models import GENERATED
from bench.prompts import DEFAULT_SYSTEM, render, tokenize, vocabulary
from bench.results import FIRESIDE
from bench.servers import Server, ServerConfig
from fireside.runtime.core.errors import FiresideError
from fireside.runtime.ipc.plan import MAX_DRAFT_ROWS

# Sent at once, with replies of different lengths, so that batched and single steps both run.
MAX_TOKENS = {"Why is the sky blue?": 12, "Explain how bread is made.": 24}
# The mean gap between a reply's log-probabilities and the likeliest tokens'.
MAX_GAP_NATS = 0.5


class TextCheck:
    def __init__(self, config: ServerConfig) -> None:
        self._config = config
        # By question and reply. Correct servers often give the same one.
        self._gaps: dict[tuple[str, str], float] = {}

    async def faults(self, servers: Mapping[str, Server]) -> dict[str, str]:
        """Describe the worst reply of each server that fails, by the server's name.

        If fireside fails there is nothing to compare, so that is an error.
        """
        # Synthetic weights have no right text.
        if self._config.name in GENERATED:
            return {}
        replies = {name: await _greedy_replies(server) for name, server in servers.items()}
        if unscored := {pair for pairs in replies.values() for pair in pairs} - set(self._gaps):
            async with start_backend(self._config, use_kernels=False) as backend:
                for pair in unscored:
                    self._gaps[pair] = await self._gap_nats(backend, *pair)
        faults = {}
        for name, pairs in replies.items():
            gap_nats, text = max((self._gaps[pair], pair[1]) for pair in pairs)
            gap = f"{gap_nats:.2f} nats a token below the likeliest"
            print(f"text: {name} {gap}", file=sys.stderr)
            if gap_nats > MAX_GAP_NATS:
                faults[name] = f"{name} writes wrong text, {gap}: {text[:60]!r}"
        if FIRESIDE in faults:
            raise FiresideError(faults[FIRESIDE], "see whether it does with FIRESIDE_KERNELS=off")
        return faults

    async def _gap_nats(self, backend: StepClient, question: str, text: str) -> float:
        model = self._config.model
        if not text:
            return math.inf
        prompt = tokenize(model, render(model, DEFAULT_SYSTEM, question))
        reply = vocabulary(model).tokenize(text.encode(), add_bos=False)
        # Nonsense can take more tokens than were generated, and a step has only so many rows.
        reply = reply[:MAX_DRAFT_ROWS]
        gaps: list[float] = await backend.call("logit_gaps", prompt, reply)
        return mean(gaps)


async def _greedy_replies(server: Server) -> list[tuple[str, str]]:
    requests = [server.chat(question, n, temperature=0) for question, n in MAX_TOKENS.items()]
    replies = await asyncio.gather(*requests)
    await server.wait_idle()
    # Some servers repeat the line break that ends the prompt.
    return list(zip(MAX_TOKENS, (reply.text.lstrip() for reply in replies), strict=True))
