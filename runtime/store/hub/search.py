"""Searches the hub for GGUF repositories by name."""

import re
from contextlib import suppress
from urllib.parse import urlencode

import msgspec
from huggingface_hub import constants

from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.store.header import HEAD_KINDS, UNSUPPORTED_HEADS
from fireside.runtime.store.hub.errors import check_settings, translate_errors
from fireside.runtime.store.hub.repository import get, read_at_most
from fireside.runtime.store.reference import Reference, parse

MAX_RESULTS = 20
# A search is interactive, so it has a short timeout and no retries.
TIMEOUT_S = 5
# A response holds a chat template for each repository, and so takes some 200 kB.
MAX_RESPONSE_BYTES = 10_000_000
# The hub describes a repository by one of its files, which may be a projector or a draft head.
_AUXILIARY_ARCHITECTURES = {
    "clip",
    *UNSUPPORTED_HEADS,
    *(name for name, kind in HEAD_KINDS.items() if kind != "mtp"),
}
# Architectures whose models have no experts, unless a model's name says so.
_DENSE_ARCHITECTURES = r"llama|qwen(2|3|35|2vl|3vl)|gemma[234]?|phi3|granite|mistral3|smollm3|lfm2"
_TEXT_TASKS = ("", "text-generation", "image-text-to-text", "any-to-any")


class SearchHit(msgspec.Struct):
    repo: str
    # The hub's pipeline tag, such as text-generation.
    task: str
    downloads: int
    parameters: int | None
    # Those that a generated token uses. None if that is not known, or the model writes no text.
    active_parameters: float | None = None


class _Gguf(msgspec.Struct):
    total: int = 0
    architecture: str = ""


class _ModelInfo(msgspec.Struct):
    id: str
    downloads: int = 0
    pipeline_tag: str | None = None
    gguf: _Gguf | None = None


def search(words: list[str]) -> list[SearchHit]:
    """Return the matching repositories, the most downloaded first."""
    check_settings()
    query = {
        "search": " ".join(words),
        "filter": "gguf",
        "sort": "downloads",
        "limit": MAX_RESULTS,
        "expand": ["downloads", "pipeline_tag", "gguf"],
    }
    url = f"{constants.ENDPOINT}/api/models?{urlencode(query, doseq=True)}"
    # The library's own `list_models` has no time limit, and retries for half a minute if offline.
    with translate_errors("the search"), get(url, {}, TIMEOUT_S) as response:
        rows = msgspec.json.decode(
            read_at_most(response, MAX_RESPONSE_BYTES), type=list[msgspec.Raw]
        )
    return [hit for row in rows[:MAX_RESULTS] if (hit := _parse_row(row))]


def _parse_row(row: msgspec.Raw) -> SearchHit | None:
    """Return None for a malformed row. The name is checked, since users paste it into a shell."""
    with suppress(msgspec.DecodeError, InvalidRequest):
        info = msgspec.json.decode(row, type=_ModelInfo)
        if parse(info.id) == Reference(info.id):
            gguf, task = info.gguf or _Gguf(), info.pipeline_tag or ""
            is_known = 0 < gguf.total < 10**14 and gguf.architecture not in _AUXILIARY_ARCHITECTURES
            return SearchHit(
                info.id,
                task if re.fullmatch("[a-z0-9-]{1,40}", task) else "",
                info.downloads,
                gguf.total if is_known else None,
                _active_parameters(info.id, gguf) if is_known and task in _TEXT_TASKS else None,
            )
    return None


def _active_parameters(repo: str, gguf: _Gguf) -> float | None:
    """The hub does not count experts, but a name such as 30B-A3B or E4B gives what is active."""
    name = repo.partition("/")[2].lower()
    if (match := re.search(r"[-_][ae](\d+(?:\.\d+)?)([bm])(?![a-z])", name)) and float(match[1]):
        return min(gguf.total, float(match[1]) * (1e9 if match[2] == "b" else 1e6))
    is_dense = re.fullmatch(_DENSE_ARCHITECTURES, gguf.architecture)
    return gguf.total if is_dense and not re.search(r"moe|\dx\d|embed|rerank", name) else None
