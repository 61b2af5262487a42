"""Single steps with fireside's kernels, against ggml's and against the machine's limits."""

import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from bench import models
from bench.backend_process import start_backend
from bench.processes import run_command
from bench.prompts import Prompts
from bench.results import FIRESIDE, Comparison, Result, Row
from bench.runner import Run
from bench.servers import ServerConfig
from fireside.runtime.kernels import build
from fireside.runtime.store.header import read_header
from fireside.runtime.store.quants import BLOCK_SIZES

GGML, UNPACKED, LIMIT = "ggml", "ggml, not repacked", "limit"
CACHE_8, CACHE_16 = "q8_0 cache", "f16 cache"
# The options of each contender's backend.
BACKENDS: dict[str, dict[str, Any]] = {
    FIRESIDE: {"use_kernels": True},
    GGML: {"use_kernels": False},
    UNPACKED: {"use_kernels": False, "unpacked": True},
    CACHE_8: {"use_kernels": True, "kv_type": "q8_0"},
    CACHE_16: {"use_kernels": True, "kv_type": "f16"},
}
TEXT_TOKENS = 512


class Step(NamedTuple):
    model: str
    # Tokens already in the KV cache.
    depth: int
    streams: int
    tokens: int


class Setup(NamedTuple):
    """Rows with the same setup run on the same backends."""

    model: str
    depth: int
    contenders: tuple[str, ...]


VS_GGML = (Comparison((GGML,)),)
VS_LIMIT = (*VS_GGML, Comparison((LIMIT,)))
VS_F16 = (Comparison((CACHE_16,), CACHE_8),)
STEPS = {
    Row("step-1", "Decode step, 1 stream", "ms", 5, VS_LIMIT): Step(models.HEADLINE, 0, 1, 1),
    Row("step-3", "Decode step, 3 streams", "ms", 5, VS_GGML): Step(models.HEADLINE, 0, 3, 1),
    Row("step-8", "Decode step, 8 streams", "ms", 5, VS_GGML): Step(models.HEADLINE, 0, 8, 1),
    Row("step-48", "Prefill step, 48 tokens", "ms", 3, VS_LIMIT): Step(models.HEADLINE, 0, 1, 48),
    Row("step-256", "Prefill step, 256 tokens", "ms", 3, VS_LIMIT): Step(
        models.HEADLINE, 0, 1, 256
    ),
    Row("deep-1", "1 token after 8,000", "ms", 3, VS_GGML): Step(models.HEADLINE, 8000, 1, 1),
    Row("deep-64", "64 tokens after 8,000", "ms", 2, VS_GGML): Step(models.HEADLINE, 8000, 1, 64),
    Row("deep-q8", "1 token after 8,000", "ms", 5, VS_F16): Step(models.HEADLINE, 8000, 1, 1),
    Row("deep-256", "256 tokens after 20,000", "ms", 2, VS_GGML): Step(
        models.HEADLINE, 20_000, 1, 256
    ),
    Row("hybrid-1", "Decode step, 1 stream", "ms", 5, VS_GGML): Step(models.HYBRID, 0, 1, 1),
    Row("hybrid-8", "Decode step, 8 streams", "ms", 5, VS_GGML): Step(models.HYBRID, 0, 8, 1),
    Row("hybrid-256", "Prefill step, 256 tokens", "ms", 3, VS_GGML): Step(models.HYBRID, 0, 1, 256),
}
BANDWIDTH = Row("bandwidth", "Reading memory", "GB/s", 3)
PRODUCTS = Row("products", "Summing 8-bit products", "G products/s", 3)
PERPLEXITY = Row("perplexity", "Real text", "perplexity", 1, (Comparison((UNPACKED,)),))
DIVERGENCE = Row("kl", f"KL from {UNPACKED}", "millinats", 1, VS_GGML)
ROWS = [BANDWIDTH, PRODUCTS, *STEPS, PERPLEXITY, DIVERGENCE]


async def measure(run: Run, rows: list[Row]) -> AsyncIterator[Result]:
    try:
        instructions = build.ensure_built().instructions
    except build.KernelsUnavailable as error:
        print(f"the kernels are not measured: {error}", file=sys.stderr)
        return
    note, config = f"kernels for {instructions}", run.all_cores_config(models.HEADLINE)
    program = config.scratch / "limits"
    await run_command([*build.command(instructions, source="limits.cpp"), "-o", program], {})

    for column, row in enumerate([BANDWIDTH, PRODUCTS]):
        if row in rows:
            rates = [
                (await _limits(program, config))[column] for _ in range(run.rounds or row.rounds)
            ]
            yield run.result(row, {LIMIT: [round(rate / 1e9, 1) for rate in rates]}, config, note)
    for setup, group in groupby([row for row in rows if row in STEPS], _setup):
        async for result in _steps(run, list(group), setup, program, note):
            yield result
    if selected := [row for row in (PERPLEXITY, DIVERGENCE) if row in rows]:
        figures = await _accuracy(config, run.seed)
        for row in selected:
            yield run.result(row, figures[row], config, note)


async def _limits(program: Path, config: ServerConfig) -> list[float]:
    """Measure the bytes that the machine can read, and the products it can sum, per second."""
    return [float(word) for word in (await run_command([program, config.threads], {})).split()]


def _setup(row: Row) -> Setup:
    comparison = row.comparisons[0]
    return Setup(STEPS[row].model, STEPS[row].depth, (comparison.subject, *comparison.baselines))


async def _steps(
    run: Run, rows: list[Row], setup: Setup, program: Path, note: str
) -> AsyncIterator[Result]:
    config = replace(run.all_cores_config(setup.model), ctx=max(run.config.ctx, setup.depth))
    async with AsyncExitStack() as stack:
        backends = {
            name: await stack.enter_async_context(start_backend(config, **BACKENDS[name]))
            for name in setup.contenders
        }
        if setup.depth:
            for backend in backends.values():
                await backend.call("fill_context", setup.depth)
        for row in rows:
            step, has_limit = STEPS[row], row.comparisons == VS_LIMIT
            values: dict[str, list[float]] = {name: [] for name in backends}
            if has_limit:
                values[LIMIT] = []
            for _ in range(run.rounds or row.rounds):
                for name, backend in backends.items():
                    repeats = range(5 if step.tokens == 1 else 1)
                    times = [await backend.call("step", step.streams, step.tokens) for _ in repeats]
                    values[name].append(round(median(times), 1))
                if has_limit:
                    values[LIMIT].append(
                        _limit_ms(config, step.tokens, *await _limits(program, config))
                    )
            yield run.result(row, values, config, note)


def _limit_ms(config: ServerConfig, tokens: int, bandwidth: float, products: float) -> float:
    """Return the time to read the weights or to multiply by them, whichever is longer."""
    header = read_header(config.model)
    read_s = sum(header.tensor_bytes.values()) / bandwidth
    # Only a prompt's last token goes through the output layer, so the layers alone are counted.
    blocks = {
        name: BLOCK_SIZES[kind]
        for name, kind in header.tensor_types.items()
        if name.startswith("blk.")
    }
    weights = sum(
        header.tensor_bytes[name] // size * count for name, (count, size) in blocks.items()
    )
    return round(1000 * max(read_s, tokens * weights / products), 1)


async def _accuracy(config: ServerConfig, seed: int) -> dict[Row, dict[str, list[float]]]:
    prompts = Prompts(config.model, str(seed))
    tokens = prompts.vocabulary.tokenize(prompts.document(TEXT_TOKENS).encode())
    logprobs, file = {}, config.scratch / "logits.npy"
    for name in (FIRESIDE, GGML, UNPACKED):
        async with start_backend(config, **BACKENDS[name]) as backend:
            await backend.call("save_logits", tokens[:-1], str(file))
        logits = np.load(file).astype(np.float64)
        logprobs[name] = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    positions, reference = np.arange(len(tokens) - 1), logprobs[UNPACKED]
    perplexities = {
        name: np.exp(-rows[positions, tokens[1:]].mean()) for name, rows in logprobs.items()
    }
    divergences = {
        name: (np.exp(reference) * (reference - logprobs[name])).sum(1).mean()
        for name in (FIRESIDE, GGML)
    }
    return {
        PERPLEXITY: {name: [round(float(value), 4)] for name, value in perplexities.items()},
        DIVERGENCE: {
            name: [round(1000 * float(divergence), 3)] for name, divergence in divergences.items()
        },
    }
