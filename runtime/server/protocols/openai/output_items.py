"""OpenAI's Responses API: encoding a reply as output items and their events."""

import itertools
import time
from collections.abc import Callable

from fireside.runtime.core.errors import FiresideError
from fireside.runtime.server.http.answer import Encoder
from fireside.runtime.server.http.body import Json
from fireside.runtime.server.http.stream import sse_event
from fireside.runtime.server.protocols.common import (
    arguments_object,
    logprob_entry,
    new_id,
    reply_warnings,
)
from fireside.runtime.server.protocols.openai.errors import error_body
from fireside.runtime.server.protocols.openai.tools import ToolOrigin, custom_input
from fireside.runtime.server.protocols.thinking import thinking_cut
from fireside.templates.events import (
    CallArguments,
    CallStarted,
    Done,
    Event,
    Logprob,
    Progress,
    Text,
    Thinking,
    Usage,
)

# For each kind of item, the name of the events that stream its text. A summary is a kind of
# reasoning item.
DELTA_EVENTS = {
    "reasoning": "reasoning_text",
    "summary": "reasoning_summary_text",
    "message": "output_text",
    "function_call": "function_call_arguments",
    "custom_tool_call": "custom_tool_call_input",
}
# Starts a reasoning item's `encrypted_content`, which is plain text. Some clients send reasoning
# back only if it has that field.
PLAINTEXT_PREFIX = "fireside:"


class ResponsesEncoder(Encoder):
    def __init__(
        self,
        echoed: Json,
        origins: dict[str, ToolOrigin],
        store: Callable[[Json], None],
        *,
        with_summary: bool,
        with_encrypted: bool,
    ) -> None:
        """`store` gets the final response before it is sent, so the client can refer to it."""
        self._origins = origins
        self._store = store
        self._with_summary = with_summary
        self._with_encrypted = with_encrypted
        self._output: list[Json] = []
        self._response = echoed | {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._output,
        }
        self._sequence_numbers = itertools.count()
        # The open item: its kind, its text so far, and the fields by which events refer to it.
        self._kind = ""
        self._deltas: list[str] = []
        self._item_ref: Json = {}
        self._logprobs: list[Json] = []
        self._logprobs_sent = 0

    def start(self, prompt_tokens: int) -> bytes:
        created = self._emit("created", response=self._response)
        return created + self._emit("in_progress", response=self._response)

    def event(self, choice: int, event: Event) -> bytes:
        match event:
            case Text():
                opening = b"" if self._kind == "message" else self._open_message()
                unsent = self._logprobs[self._logprobs_sent :]
                self._logprobs_sent = len(self._logprobs)
                return opening + self._delta(event.text, logprobs=unsent)
            case Thinking():
                opening = b"" if self._kind in ("reasoning", "summary") else self._open_reasoning()
                return opening + self._delta(event.text)
            case CallStarted():
                return self._open_call(event)
            case CallArguments() if self._kind == "function_call":
                return self._delta(event.text)
            case CallArguments():
                # Other calls are sent only when complete. An empty delta keeps the stream alive.
                self._deltas.append(event.text)
                return self._delta("") if self._kind in DELTA_EVENTS else b""
            case Progress():
                # Codex times out on a stream without events, even if keep-alive comments come.
                return self._emit("in_progress", response=self._response)
            case Logprob():
                self._logprobs.append(logprob_entry(event))
            case Done():
                return self._finish(event)
        return b""

    def failure(self, error: FiresideError) -> bytes:
        problem = error_body(error)["error"]
        fields = {"code": problem["code"] or "server_error", "message": problem["message"]}
        out = self._close_item("incomplete")
        # OpenAI's SDKs raise on this event, and Codex reads the next.
        number = next(self._sequence_numbers)
        out += sse_event("error", sequence_number=number, param=None, error=problem, **fields)
        return out + self._end("failed", {"error": fields})

    def cancel(self) -> None:
        """Store the partial response of a client that left, since its next turn may refer to it."""
        if self._output and self._response["status"] == "in_progress":
            self._close_item("incomplete")
            self._end("cancelled", {})

    def encode_whole(self, choices: list[list[Event]]) -> Json:
        for event in choices[0]:
            self.event(0, event)
        return self._response

    def _emit(self, kind: str, **fields: object) -> bytes:
        return sse_event(f"response.{kind}", sequence_number=next(self._sequence_numbers), **fields)

    def _open_message(self) -> bytes:
        part = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
        return self._open_item("message", "msg_", {"role": "assistant", "content": []}, part)

    def _open_reasoning(self) -> bytes:
        fields: Json = {"summary": [], "content": []}
        if not self._with_summary:
            return self._open_item(
                "reasoning", "rs_", fields, {"type": "reasoning_text", "text": ""}
            )
        out = self._open_item("reasoning", "rs_", fields)
        self._kind, self._item_ref["summary_index"] = "summary", 0
        part = {"type": "summary_text", "text": ""}
        return out + self._emit("reasoning_summary_part.added", **self._item_ref, part=part)

    def _open_call(self, call: CallStarted) -> bytes:
        origin = self._origins.get(call.name) or ToolOrigin("function_call", call.name)
        kind, name, namespace = origin
        fields: Json = {"call_id": call.id}
        if kind == "tool_search_call":
            return self._open_item(kind, "tsc_", fields | {"execution": "client", "arguments": {}})
        fields |= {"name": name} | ({"namespace": namespace} if namespace else {})
        if kind == "custom_tool_call":
            return self._open_item(kind, "ctc_", fields | {"input": ""})
        return self._open_item(kind, "fc_", fields | {"arguments": ""})

    def _open_item(self, kind: str, prefix: str, fields: Json, part: Json | None = None) -> bytes:
        out = self._close_item("completed")
        item = {"id": new_id(prefix), "type": kind, "status": "in_progress", **fields}
        self._kind, self._deltas = kind, []
        self._item_ref = {"item_id": item["id"], "output_index": len(self._output)}
        out += self._emit("output_item.added", output_index=len(self._output), item=item)
        self._output.append(item)
        if part:
            item["content"].append(part)
            self._item_ref["content_index"] = 0
            out += self._emit("content_part.added", **self._item_ref, part=part)
        return out

    def _delta(self, text: str, **fields: object) -> bytes:
        self._deltas.append(text)
        return self._emit(
            f"{DELTA_EVENTS[self._kind]}.delta", **self._item_ref, delta=text, **fields
        )

    def _close_item(self, status: str) -> bytes:
        if not self._kind:
            return b""
        item, text = self._output[-1], "".join(self._deltas)
        item["status"], done = status, f"{DELTA_EVENTS.get(self._kind)}.done"
        if item["type"] == "reasoning" and self._with_encrypted:
            item["encrypted_content"] = PLAINTEXT_PREFIX + text
        if self._kind == "tool_search_call":
            item["arguments"], out = arguments_object(text), b""
        elif self._kind == "custom_tool_call":
            item["input"] = text = custom_input(text)
            out = self._delta(text) + self._emit(done, **self._item_ref, input=text)
        elif self._kind == "function_call":
            item["arguments"] = text
            out = self._emit(done, **self._item_ref, name=item["name"], arguments=text)
        elif self._kind == "summary":
            # The item has the text as summary and as content. Streamed as both, it would show
            # twice.
            part = {"type": "summary_text", "text": text}
            item |= {"summary": [part], "content": [part | {"type": "reasoning_text"}]}
            out = self._emit(done, **self._item_ref, text=text)
            out += self._emit("reasoning_summary_part.done", **self._item_ref, part=part)
        else:
            result: Json = {"text": text}
            if self._kind == "message":
                result["logprobs"] = self._logprobs
            item["content"][0] |= result
            out = self._emit(done, **self._item_ref, **result)
            out += self._emit("content_part.done", **self._item_ref, part=item["content"][0])
        self._kind, self._logprobs, self._logprobs_sent = "", [], 0
        return out + self._emit("output_item.done", output_index=len(self._output) - 1, item=item)

    def _finish(self, done: Done) -> bytes:
        status = "incomplete" if done.finish == "length" else "completed"
        fields = {"usage": _usage(done.usage)} | thinking_cut(done) | reply_warnings(done)
        if done.finish == "length":
            fields["incomplete_details"] = {"reason": "max_output_tokens"}
        return self._close_item(status) + self._end(status, fields)

    def _end(self, status: str, fields: Json) -> bytes:
        self._response |= {"status": status} | fields
        self._store(self._response)
        return self._emit(status, response=self._response)


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.thinking_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
