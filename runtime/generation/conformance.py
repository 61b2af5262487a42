"""Check a finished reply against its whole schemas, since a grammar enforces only a part.

A schema can make the check take any time at all, so it runs in a child process, under limits.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from msgspec import json

from fireside.runtime.core.errors import FiresideError
from fireside.runtime.core.limited_process import LimitedProcess, Limits
from fireside.runtime.core.requests import ChatRequest
from fireside.templates.conversation import Conversation, Message, Tool
from fireside.templates.prompt import Prompt

TIMEOUT_S = 10
MAX_MEMORY_BYTES = 10**9
# A process is added only while all the others are busy, so a slow check holds up no other.
MAX_PROCESSES, MAX_IDLE_PROCESSES = 8, 2

_threads = ThreadPoolExecutor(MAX_PROCESSES)
_idle_processes: list[LimitedProcess] = []


class Schemas(NamedTuple):
    """The schemas that a reply must fit."""

    answer: str | None
    # The start of the answer, where the client has written it.
    answer_prefix: str
    tools: dict[str, Tool]
    # A request's choices share this lock, so that together they use only one process.
    lock: asyncio.Lock

    @classmethod
    def from_request(
        cls, request: ChatRequest, prompt: Prompt, lock: asyncio.Lock
    ) -> "Schemas | None":
        grammar, tools = request.grammar, {}
        answer = grammar.source if grammar and grammar.kind == "schema" else None
        if isinstance(conversation := request.input, Conversation):
            required = conversation.tool_choice == "required"
            tools = {tool.name: tool for tool in conversation.tools if tool.strict or required}
        prefix = prompt.grammar.prefill if prompt.grammar else ""
        return cls(answer, prefix, tools, lock) if answer or tools else None

    async def find_violation(self, reply: Message) -> str | None:
        """Describe the first way in which the reply breaks a schema, if it does."""
        if self.answer and not reply.calls:
            return await self._check(self.answer_prefix + reply.text, "the answer", self.answer)
        for call in reply.calls:
            if tool := self.tools.get(call.name):
                schema = json.encode(tool.parameters).decode()
                if found := await self._check(call.arguments, f"the call of {call.name}", schema):
                    return found
        return None

    async def _check(self, text: str, subject: str, schema: str) -> str | None:
        async with self.lock:
            return await asyncio.wrap_future(
                _threads.submit(_check_in_child, text, subject, schema)
            )


def _check_in_child(text: str, subject: str, schema: str) -> str | None:
    from fireside.runtime.generation.validation import first_violation

    try:
        process = _idle_processes.pop()
    except IndexError:
        process = LimitedProcess()
    limits = Limits(TIMEOUT_S, max_memory_bytes=MAX_MEMORY_BYTES)
    try:
        return process.run(limits, first_violation, text.encode(), subject, schema)
    except (TimeoutError, MemoryError, ChildProcessError, FiresideError):
        return f"{subject} could not be checked against its schema within {TIMEOUT_S} s"
    finally:
        if len(_idle_processes) < MAX_IDLE_PROCESSES:
            _idle_processes.append(process)
        else:
            process.close()
