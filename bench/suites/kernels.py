"""Our kernels against ggml's in the bare engine, and against what the machine allows."""

import sys
from collections.abc import AsyncIterator
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np

from bench import models
from bench.bare import bare
from bench.processes import call
from bench.race import Run
from bench.results import FIRESIDE, Comparison, Result, Row
from bench.servers import Load
from bench.texts import Texts
from fireside.runtime.kernels import build
from fireside.runtime.store.header import read_header
from fireside.runtime.store.quants import BLOCK_SIZES

GGML, PLAIN, LIMIT = "ggml", "ggml, not repacked", "limit"
TEXT_TOKENS = 512


class Step(NamedTuple):
    model: str
    depth: int
    streams: int
    tokens: int


VS_GGML = (Comparison((GGML,)),)
VS_LIMIT = (*VS_GGML, Comparison((LIMIT,)))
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
    Row("hybrid-1", "Decode step, 1 stream", "ms", 5, VS_GGML): Step(models.HYBRID, 0, 1, 1),
    Row("hybrid-8", "Decode step, 8 streams", "ms", 5, VS_GGML): Step(models.HYBRID, 0, 8, 1),
    Row("hybrid-256", "Prefill step, 256 tokens", "ms", 3, VS_GGML): Step(models.HYBRID, 0, 1, 256),
}
BANDWIDTH = Row("bandwidth", "Reading memory", "GB/s", 3)
PRODUCTS = Row("products", "Summing 8-bit products", "G products/s", 3)
PERPLEXITY = Row("perplexity", "Real text", "perplexity", 1, (Comparison((PLAIN,)),))
DIVERGENCE = Row("kl", f"KL from {PLAIN}", "millinats", 1, VS_GGML)
ROWS = [BANDWIDTH, PRODUCTS, *STEPS, PERPLEXITY, DIVERGENCE]


async def measure(run: Run, rows: list[Row]) -> AsyncIterator[Result]:
    try:
        instructions = build.ensure_built().instructions
    except build.KernelsUnavailable as error:
        print(f"the kernels are not measured: {error}", file=sys.stderr)
        return
    note, load = f"kernels for {instructions}", run.full_size(models.HEADLINE)
    program = load.scratch / "limits"
    await call([*build.command(instructions, source="limits.cpp"), "-o", program], {})

    for column, row in enumerate([BANDWIDTH, PRODUCTS]):
        if row in rows:
            rates = [
                (await _limits(program, load))[column] for _ in range(run.rounds or row.rounds)
            ]
            yield run.result(row, {LIMIT: [round(rate / 1e9, 1) for rate in rates]}, load, note)
    for model in (models.HEADLINE, models.HYBRID):
        if chosen := [row for row in STEPS if row in rows and STEPS[row].model == model]:
            async for result in _steps(run, chosen, run.full_size(model), program, note):
                yield result
    if chosen := [row for row in (PERPLEXITY, DIVERGENCE) if row in rows]:
        figures = await _accuracy(load, run.seed)
        for row in chosen:
            yield run.result(row, figures[row], load, note)


async def _limits(program: Path, load: Load) -> list[float]:
    return [float(word) for word in (await call([program, load.threads], {})).split()]


async def _steps(
    run: Run, rows: list[Row], load: Load, program: Path, note: str
) -> AsyncIterator[Result]:
    async with bare(load, ours=True) as ours, bare(load, ours=False) as theirs:
        engines = {FIRESIDE: ours, GGML: theirs}
        for row in rows:
            step, limited = STEPS[row], row.comparisons == VS_LIMIT
            values: dict[str, list[float]] = {FIRESIDE: [], GGML: []} | (
                {LIMIT: []} if limited else {}
            )
            for engine in engines.values() if step.depth else ():
                await engine.call("deepen", step.depth)
            for _ in range(run.rounds or row.rounds):
                for name, engine in engines.items():
                    repeats = range(5 if step.tokens == 1 else 1)
                    times = [await engine.call("step", step.streams, step.tokens) for _ in repeats]
                    values[name].append(round(median(times), 1))
                if limited:
                    values[LIMIT].append(_least(load, step.tokens, *await _limits(program, load)))
            yield run.result(row, values, load, note)


def _least(load: Load, tokens: int, bandwidth: float, products: float) -> float:
    """Milliseconds to read the weights, or to multiply by them, whichever takes longer."""
    header = read_header(load.model)
    reading = sum(header.tensor_bytes.values()) / bandwidth
    # Only a prompt's last token goes through the output layer, so the layers alone are counted.
    blocks = {
        name: BLOCK_SIZES[kind]
        for name, kind in header.tensor_types.items()
        if name.startswith("blk.")
    }
    weights = sum(
        header.tensor_bytes[name] // size * count for name, (count, size) in blocks.items()
    )
    return round(1000 * max(reading, tokens * weights / products), 1)


async def _accuracy(load: Load, seed: int) -> dict[Row, dict[str, list[float]]]:
    texts = Texts(load.model, str(seed))
    tokens = texts.vocabulary.tokenize(texts.document(TEXT_TOKENS).encode())
    logs, file = {}, load.scratch / "logits.npy"
    for name in (FIRESIDE, GGML, PLAIN):
        async with bare(load, ours=name == FIRESIDE, plain=name == PLAIN) as engine:
            await engine.call("predict", tokens[:-1], str(file))
        logits = np.load(file).astype(np.float64)
        logs[name] = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    places, plain = np.arange(len(tokens) - 1), logs[PLAIN]
    perplexities = {name: np.exp(-log[places, tokens[1:]].mean()) for name, log in logs.items()}
    gaps = {name: (np.exp(plain) * (plain - logs[name])).sum(1).mean() for name in (FIRESIDE, GGML)}
    return {
        PERPLEXITY: {name: [round(float(value), 4)] for name, value in perplexities.items()},
        DIVERGENCE: {name: [round(1000 * float(gap), 3)] for name, gap in gaps.items()},
    }
