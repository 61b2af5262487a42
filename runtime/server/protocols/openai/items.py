"""OpenAI's Responses API: encoding a reply as output items and their events."""

import itertools
import time
from collections.abc import Callable

from fireside.runtime.core.errors import FiresideError
from fireside.runtime.server.http.answer import Encoder
from fireside.runtime.server.http.body import Json
from fireside.runtime.server.http.stream import named_event
from fireside.runtime.server.protocols.common import (
    arguments_object,
    logprob_entry,
    new_id,
    warnings_of,
)
from fireside.runtime.server.protocols.openai.errors import error_body
from fireside.runtime.server.protocols.openai.tools import Origin, custom_input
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

# What each kind of item calls the text that it streams. A summary is a kind of reasoning item.
STREAMED = {
    "reasoning": "reasoning_text",
    "summary": "reasoning_summary_text",
    "message": "output_text",
    "function_call": "function_call_arguments",
    "custom_tool_call": "custom_tool_call_input",
}
# Starts the `encrypted_content` of a thought. There is nothing to hide from the client, but some
# send a thought back only if it has that field.
PLAIN_THOUGHT = "fireside:"


class ItemsEncoder(Encoder):
    def __init__(
        self,
        echoed: Json,
        origins: dict[str, Origin],
        keep: Callable[[Json], None],
        *,
        with_summary: bool,
        with_encrypted: bool,
    ) -> None:
        """`keep` gets the response as it ends, before the client can learn of that and go on."""
        self._origins = origins
        self._keep = keep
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
        self._numbers = itertools.count()
        # The item being written: its kind, its text so far, and the fields that point at it.
        self._kind = ""
        self._pieces: list[str] = []
        self._place: Json = {}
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
                opening = b"" if self._kind in ("reasoning", "summary") else self._open_thought()
                return opening + self._delta(event.text)
            case CallStarted():
                return self._open_call(event)
            case CallArguments() if self._kind == "function_call":
                return self._delta(event.text)
            case CallArguments():
                # Other calls are sent only when whole. An empty delta shows that work goes on.
                self._pieces.append(event.text)
                return self._delta("") if self._kind in STREAMED else b""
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
        sent = self._close("incomplete")
        # OpenAI's SDKs raise on this event, and Codex reads the next.
        number = next(self._numbers)
        sent += named_event("error", sequence_number=number, param=None, error=problem, **fields)
        return sent + self._end("failed", {"error": fields})

    def cancel(self) -> None:
        """Keep what was said before the client left, since its next turn may refer to that."""
        if self._output and self._response["status"] == "in_progress":
            self._close("incomplete")
            self._end("cancelled", {})

    def whole(self, choices: list[list[Event]]) -> Json:
        for event in choices[0]:
            self.event(0, event)
        return self._response

    def _emit(self, kind: str, **fields: object) -> bytes:
        return named_event(f"response.{kind}", sequence_number=next(self._numbers), **fields)

    def _open_message(self) -> bytes:
        part = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
        return self._open("message", "msg_", {"role": "assistant", "content": []}, part)

    def _open_thought(self) -> bytes:
        fields: Json = {"summary": [], "content": []}
        if not self._with_summary:
            return self._open("reasoning", "rs_", fields, {"type": "reasoning_text", "text": ""})
        sent = self._open("reasoning", "rs_", fields)
        self._kind, self._place["summary_index"] = "summary", 0
        part = {"type": "summary_text", "text": ""}
        return sent + self._emit("reasoning_summary_part.added", **self._place, part=part)

    def _open_call(self, call: CallStarted) -> bytes:
        kind, name, namespace = self._origins.get(call.name) or Origin("function_call", call.name)
        fields: Json = {"call_id": call.id}
        if kind == "tool_search_call":
            return self._open(kind, "tsc_", fields | {"execution": "client", "arguments": {}})
        fields |= {"name": name} | ({"namespace": namespace} if namespace else {})
        if kind == "custom_tool_call":
            return self._open(kind, "ctc_", fields | {"input": ""})
        return self._open(kind, "fc_", fields | {"arguments": ""})

    def _open(self, kind: str, prefix: str, fields: Json, part: Json | None = None) -> bytes:
        sent = self._close("completed")
        item = {"id": new_id(prefix), "type": kind, "status": "in_progress", **fields}
        self._kind, self._pieces = kind, []
        self._place = {"item_id": item["id"], "output_index": len(self._output)}
        sent += self._emit("output_item.added", output_index=len(self._output), item=item)
        self._output.append(item)
        if part:
            item["content"].append(part)
            self._place["content_index"] = 0
            sent += self._emit("content_part.added", **self._place, part=part)
        return sent

    def _delta(self, text: str, **fields: object) -> bytes:
        self._pieces.append(text)
        return self._emit(f"{STREAMED[self._kind]}.delta", **self._place, delta=text, **fields)

    def _close(self, status: str) -> bytes:
        if not self._kind:
            return b""
        item, text = self._output[-1], "".join(self._pieces)
        item["status"], done = status, f"{STREAMED.get(self._kind)}.done"
        if item["type"] == "reasoning" and self._with_encrypted:
            item["encrypted_content"] = PLAIN_THOUGHT + text
        if self._kind == "tool_search_call":
            item["arguments"], sent = arguments_object(text), b""
        elif self._kind == "custom_tool_call":
            item["input"] = text = custom_input(text)
            sent = self._delta(text) + self._emit(done, **self._place, input=text)
        elif self._kind == "function_call":
            item["arguments"] = text
            sent = self._emit(done, **self._place, name=item["name"], arguments=text)
        elif self._kind == "summary":
            # The item holds the thought in both places. Streamed in both, it would be shown twice.
            part = {"type": "summary_text", "text": text}
            item |= {"summary": [part], "content": [part | {"type": "reasoning_text"}]}
            sent = self._emit(done, **self._place, text=text)
            sent += self._emit("reasoning_summary_part.done", **self._place, part=part)
        else:
            result: Json = {"text": text}
            if self._kind == "message":
                result["logprobs"] = self._logprobs
            item["content"][0] |= result
            sent = self._emit(done, **self._place, **result)
            sent += self._emit("content_part.done", **self._place, part=item["content"][0])
        self._kind, self._logprobs, self._logprobs_sent = "", [], 0
        return sent + self._emit("output_item.done", output_index=len(self._output) - 1, item=item)

    def _finish(self, done: Done) -> bytes:
        status = "incomplete" if done.finish == "length" else "completed"
        fields = {"usage": _usage(done.usage)} | thinking_cut(done) | warnings_of(done)
        if done.finish == "length":
            fields["incomplete_details"] = {"reason": "max_output_tokens"}
        return self._close(status) + self._end(status, fields)

    def _end(self, status: str, fields: Json) -> bytes:
        self._response |= {"status": status} | fields
        self._keep(self._response)
        return self._emit(status, response=self._response)


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.thinking_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
