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


class SearchHit(msgspec.Struct):
    repo: str
    # The hub's pipeline tag, such as text-generation.
    task: str
    downloads: int
    parameters: int | None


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
            )
    return None
