"""Detects fill-in-the-middle (FIM) support from a model's file, as llama.cpp does."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path

from fireside.runtime.models.resolver import ResolvedTarget
from fireside.runtime.store.details import TOKENS
from fireside.runtime.store.header import read_header
from fireside.runtime.store.stored import FileStamp

# A file may name the middle token under one of these keys. Otherwise it is known by its text.
MIDDLE_TOKEN_KEYS = {"tokenizer.ggml.fim_mid_token_id", "tokenizer.ggml.middle_token_id"}
MIDDLE_TOKENS = {
    "<|fim_middle|>",
    "<fim-middle>",
    "<fim_middle>",
    "<\uff5cfim\u2581end\uff5c>",
    "<MID>",
    "\u2581<MID>",
    "<|code_middle|>",
    "<|middle|>",
    "<|plamo:fim_middle|>",
}

_thread = ThreadPoolExecutor(1)


async def has_fim_tokens(resolved: ResolvedTarget) -> bool:
    path, stamp = resolved.stored.path, resolved.stamp
    return await asyncio.wrap_future(_thread.submit(_has_middle_token, path, stamp))


# Cached, since an editor asks at every keystroke. `stamp` is in the key so that a replaced file is
# read again.
@lru_cache(64)
def _has_middle_token(path: Path, stamp: FileStamp | None) -> bool:
    header = read_header(path, arrays=[TOKENS])
    tokens = header.arrays.get(TOKENS, [])
    return not (MIDDLE_TOKEN_KEYS.isdisjoint(header.metadata) and MIDDLE_TOKENS.isdisjoint(tokens))
