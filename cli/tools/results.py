"""Convert a tool call's result to the text that the model gets."""

from base64 import b64decode
from contextlib import suppress
from typing import Any

from msgspec import DecodeError, json


def result_text(result: dict[str, Any]) -> str:
    """Join the content blocks, and then `structuredContent` unless they repeat it."""
    blocks = result.get("content") or []
    if not isinstance(blocks, list):
        blocks = [blocks]
    texts = [_block_text(block) for block in blocks]
    # Servers of the first protocol drafts answer with `toolResult`.
    data = result.get("structuredContent", None if blocks else result.get("toolResult"))
    if data is not None and not (blocks and _content_repeats(data, blocks, texts)):
        texts.append(json.encode(data).decode())
    return "\n".join(texts)


def _block_text(block: Any) -> str:
    match block:
        case str(text) | {"text": str(text)}:
            return text
        case {"type": "resource", "resource": {"uri": str(uri), **resource}}:
            return f"[resource {uri}]\n{_resource_text(resource)}"
        case {"type": "resource_link", "uri": str(uri)}:
            about = [block.get(key) for key in ("name", "description")]
            return " ".join([f"[link {uri}]", ": ".join(map(str, filter(None, about)))]).strip()
        case {"type": "image" | "audio"}:
            return _placeholder(block)
    return json.encode(block).decode()


def _resource_text(resource: dict[Any, Any]) -> str:
    match resource:
        case {"text": str(text)}:
            return text
        case {"blob": str(blob), "mimeType": str(kind)} if _is_text_type(kind):
            with suppress(ValueError):
                return b64decode(blob).decode()
    return _placeholder(resource)


def _is_text_type(mime_type: str) -> bool:
    essence = mime_type.partition(";")[0].strip()
    return essence.startswith("text/") or essence.endswith(("json", "xml", "yaml"))


def _placeholder(block: dict[Any, Any]) -> str:
    return f"[{block.get('mimeType') or 'binary data'} is left out: only text is passed on]"


def _content_repeats(data: Any, blocks: list[Any], texts: list[str]) -> bool:
    """Whether the content holds `data` already, whole or as one block for each item."""
    decoded = [_try_decode(text) for text in texts]
    forms = [*texts, *decoded, texts, decoded, blocks]
    # SDKs wrap a value that is not an object, as in {"result": 42}.
    is_wrapped = isinstance(data, dict) and len(data) == 1
    return data in forms or (is_wrapped and next(iter(data.values())) in forms)


def _try_decode(text: str) -> Any:
    """Parse text as JSON, or return it unchanged if it is not JSON."""
    try:
        return json.decode(text)
    except (DecodeError, RecursionError):
        return text
