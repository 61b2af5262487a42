"""Turn the files that a request carries, such as PDFs, into text for the model."""

import asyncio
import hashlib
import sys
from asyncio.subprocess import DEVNULL, PIPE
from contextlib import suppress

from msgspec import msgpack

from fireside.runtime.core.errors import Failure, InvalidRequest
from fireside.runtime.core.requests import ChatRequest
from fireside.runtime.server.http import document_reader
from fireside.runtime.server.http.body import bytes_from_base64, bytes_from_url
from fireside.runtime.server.http.document_reader import MAX_CHARACTERS, MAX_MEMORY, MAX_SECONDS
from fireside.runtime.server.http.service import log
from fireside.templates.conversation import Conversation, Image

MAX_DOCUMENTS = 100

# A client sends its documents again with every turn. These are the last ones read, by digest.
_texts: dict[bytes, str] = {}
_readers = asyncio.Semaphore(2)


class Document(Image, frozen=True):
    """A file, which stands where an image could until `read_documents` puts its text there."""

    title: str


def document_from(encoded: str | None, title: str | None) -> Document:
    """A file given as base64 or as a data: URL."""
    if encoded and encoded[:5].lower() != "data:":
        return Document(bytes_from_base64(encoded, "a document"), title or "")
    return Document(bytes_from_url(encoded or "", "a document", "application/pdf"), title or "")


def framed(title: str | None, text: str) -> str:
    """A document's text, set apart from the message around it."""
    heading = f"{title}\n\n" if title else ""
    return f"<document>\n{heading}{text}\n</document>"


async def read_documents(chat: ChatRequest) -> None:
    """Replace each `Document` in the request by its text."""
    places = [
        (message.content, index, part)
        for message in (chat.input.messages if isinstance(chat.input, Conversation) else [])
        for index, part in enumerate(message.content)
        if isinstance(part, Document)
    ]
    if len(places) > MAX_DOCUMENTS:
        raise InvalidRequest(
            f"the request has {len(places):,} documents", f"send at most {MAX_DOCUMENTS}"
        )
    total = 0
    for content, index, document in places:
        text = await _text(document.data)
        if (total := total + len(text)) > MAX_CHARACTERS:
            raise InvalidRequest(
                f"the documents hold more than {MAX_CHARACTERS:,} characters", "send fewer pages"
            )
        content[index] = framed(document.title, text)


async def _text(data: bytes) -> str:
    digest = await asyncio.to_thread(lambda: hashlib.sha256(data).digest())
    if (text := _texts.pop(digest, None)) is None:
        async with _readers:
            result = await _read(data)
        if isinstance(result, Failure):
            # A refusal would end the conversation for good, since every turn repeats the file.
            log.warning("warning: a note stands in for a document: %s", result.message)
            result = f"[This could not be read: {result}.]"
        text = result
    _texts[digest] = text
    while len(_texts) > MAX_DOCUMENTS or sum(map(len, _texts.values())) > MAX_CHARACTERS:
        del _texts[next(iter(_texts))]
    return text


async def _read(data: bytes) -> str | Failure:
    command = [sys.executable, "-P", "-m", document_reader.__name__]
    reader = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL)
    try:
        output, _ = await reader.communicate(data)
    finally:
        with suppress(ProcessLookupError):
            reader.kill()
    if reader.returncode:
        limits = f"{MAX_SECONDS} s or {MAX_MEMORY // 2**30} GiB"
        return Failure.of(
            InvalidRequest(f"the file is damaged, or takes more than {limits} to read")
        )
    result: str | Failure = msgpack.decode(output, type=str | Failure)
    return result
