"""Asks the hub for the GGUF repositories whose names hold some words."""

import re
from contextlib import suppress

import huggingface_hub as hf
import msgspec
from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.store.header import HEADS, OTHER_HEADS
from fireside.runtime.store.hub.failures import check_settings, explained
from fireside.runtime.store.reference import Reference, parse

MOST = 20
# Nobody waits long for a search, so it is not tried again either.
SECONDS = 5
# An answer holds a chat template for each repository, and so takes some 200 kB.
MAX_ANSWER = 10_000_000
# The hub describes a repository by one of its files, which may be one of these and not the model.
_NO_MODELS = {"clip", *OTHER_HEADS, *(name for name, kind in HEADS.items() if kind != "mtp")}


class Hit(msgspec.Struct):
    repo: str
    # The hub's word for its task, such as text-generation.
    task: str
    downloads: int
    parameters: int | None


class _Gguf(msgspec.Struct):
    total: int = 0
    architecture: str = ""


class _Listed(msgspec.Struct):
    id: str
    downloads: int = 0
    pipeline_tag: str | None = None
    gguf: _Gguf | None = None


def search(words: list[str]) -> list[Hit]:
    """The most downloaded first."""
    check_settings()
    query: dict[str, str | int | list[str]] = {
        "search": " ".join(words),
        "filter": "gguf",
        "sort": "downloads",
        "limit": MOST,
        "expand": ["downloads", "pipeline_tag", "gguf"],
    }
    body = bytearray()
    # The library's own `list_models` has no time limit, and retries for half a minute if offline.
    with explained("the search"):
        with hf.get_session().stream(
            "GET",
            f"{constants.ENDPOINT}/api/models",
            params=query,
            headers=build_hf_headers(),
            timeout=SECONDS,
        ) as response:
            hf.hf_raise_for_status(response)
            for chunk in response.iter_bytes():
                body += chunk
                if len(body) > MAX_ANSWER:
                    raise ValueError
        rows = msgspec.json.decode(body, type=list[msgspec.Raw])
    return [hit for row in rows[:MOST] if (hit := _hit(row))]


def _hit(row: msgspec.Raw) -> Hit | None:
    """None for a row that is not as the hub writes them. Its name is going into a command line."""
    with suppress(msgspec.DecodeError, InvalidRequest):
        listed = msgspec.json.decode(row, type=_Listed)
        if parse(listed.id) == Reference(listed.id):
            gguf, task = listed.gguf or _Gguf(), listed.pipeline_tag or ""
            is_known = 0 < gguf.total < 10**14 and gguf.architecture not in _NO_MODELS
            return Hit(
                listed.id,
                task if re.fullmatch("[a-z0-9-]{1,40}", task) else "",
                listed.downloads,
                gguf.total if is_known else None,
            )
    return None
