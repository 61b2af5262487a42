"""llama-server's /infill, which editor plug-ins such as llama.vim call."""

from typing import Annotated

from aiohttp import web
from msgspec import Meta, structs

from fireside.runtime.core.errors import FiresideError
from fireside.runtime.core.requests import ChatRequest, Infill, Snippet
from fireside.runtime.core.settings import Count
from fireside.runtime.server.http.answer import Encoder, answer
from fireside.runtime.server.http.body import Json, convert, decode_body
from fireside.runtime.server.http.stream import sse_data
from fireside.runtime.server.protocols.common import Name, reply_model_name, reply_warnings
from fireside.runtime.server.protocols.fields import apply_sampling_options
from fireside.runtime.server.protocols.openai import choices
from fireside.runtime.server.protocols.openai.errors import error_body
from fireside.templates.events import Done, Event, Text
from fireside.templates.reply import fold

routes = web.RouteTableDef()

UNSUPPORTED = {"n": 1}


class InfillBody(choices.ChoicesBody, kw_only=True):
    input_prefix: str
    input_suffix: str
    input_extra: Annotated[list[Snippet], Meta(max_length=1000)] = []
    # The text of the cursor's line before the cursor.
    prompt: str = ""
    n_indent: Count = 0
    t_max_predict_ms: float = 0
    response_fields: Annotated[list[Name], Meta(max_length=100)] = []


@routes.post("/infill")
async def infill(request: web.Request) -> web.StreamResponse:
    body, chat = await decode_body(request, _decode, UNSUPPORTED)
    name = reply_model_name(request, body.model)
    return await answer(request, [chat], InfillEncoder(name, body.response_fields), body.stream)


def _decode(fields: Json) -> tuple[InfillBody, ChatRequest]:
    body = convert(fields, InfillBody)
    infill_input = Infill(
        body.input_prefix + body.prompt,
        body.input_suffix,
        body.input_extra,
        truncate=True,
        indent=body.n_indent,
        seconds=max(0, body.t_max_predict_ms / 1000),
    )
    chat = structs.replace(body.request(), infill=infill_input)
    return body, apply_sampling_options(chat, fields, body.__struct_fields__)


class InfillEncoder(Encoder):
    def __init__(self, model: str, response_fields: list[str]) -> None:
        self._model = model
        self._response_fields = response_fields

    def event(self, choice: int, event: Event) -> bytes:
        match event:
            case Text():
                return sse_data({"index": 0, "content": event.text, "stop": False})
            case Done():
                return sse_data(self._final_body("", event))
        return b""

    def failure(self, error: FiresideError) -> bytes:
        return sse_data(error_body(error))

    def encode_whole(self, choices: list[list[Event]]) -> Json:
        reply = fold(choices[0])
        assert reply.done
        return self._final_body(reply.message.text, reply.done)

    def _final_body(self, content: str, done: Done) -> Json:
        usage, timings = done.usage, choices.timings(done.usage)
        for stage in ("prompt", "predicted"):
            timings[f"{stage}_per_token_ms"] = timings[f"{stage}_ms"] / (timings[f"{stage}_n"] or 1)
        body = {
            "index": 0,
            "content": content,
            "stop": True,
            "model": self._model,
            "tokens_predicted": usage.completion_tokens,
            "tokens_evaluated": usage.prompt_tokens,
            "tokens_cached": usage.cached_tokens,
            "truncated": done.truncated,
            "stop_type": _stop_type(done),
            "stopping_word": done.stop or "",
            "timings": timings,
        }
        if not self._response_fields:
            return body | reply_warnings(done)
        paths = body | {f"timings/{name}": value for name, value in timings.items()}
        return {
            path: paths[path] for path in self._response_fields if path in paths
        } | reply_warnings(done)


def _stop_type(done: Done) -> str:
    if done.stop:
        return "word"
    return "limit" if done.finish == "length" else "eos"
