"""OpenAI's text completions, which continue a prompt as it is, or up to a suffix."""

from collections import Counter

from aiohttp import web
from msgspec import structs

from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.core.requests import ChatRequest, Infill, NumLogprobs
from fireside.runtime.server.http.answer import answer
from fireside.runtime.server.http.body import Json, convert, decode_body
from fireside.runtime.server.protocols.common import (
    Inputs,
    logprob_entry,
    reply_model_name,
    split_inputs,
)
from fireside.runtime.server.protocols.fields import apply_sampling_options
from fireside.runtime.server.protocols.openai.choices import (
    MAX_CHOICES,
    ChoicesBody,
    ChoicesEncoder,
)
from fireside.templates.conversation import Message
from fireside.templates.events import Done, Event, Logprob, Text

routes = web.RouteTableDef()


class CompletionBody(ChoicesBody, kw_only=True):
    prompt: Inputs
    suffix: str = ""
    logprobs: NumLogprobs | None = None


@routes.post("/v1/completions")
async def completions(request: web.Request) -> web.StreamResponse:
    body, chats = await decode_body(request, _decode)
    encoder = CompletionEncoder(body, reply_model_name(request, body.model))
    return await answer(request, chats, encoder, body.stream)


def _decode(fields: Json) -> tuple[CompletionBody, list[ChatRequest]]:
    body = convert(fields, CompletionBody)
    prompts = split_inputs(body.prompt, "prompt")
    if len(prompts) * body.n > MAX_CHOICES:
        raise InvalidRequest(
            f"the request asks for {len(prompts) * body.n:,} choices",
            f"ask for at most {MAX_CHOICES} at once",
        )
    shared = apply_sampling_options(body.request(), fields, body.__struct_fields__)
    chats = []
    for prompt in prompts:
        chat = structs.replace(shared, input=prompt, logprobs=body.logprobs)
        if body.suffix:
            if not isinstance(prompt, str):
                raise InvalidRequest(
                    "a prompt of tokens takes no `suffix`", "send the prompt as text"
                )
            chat = structs.replace(chat, input=[], infill=Infill(prompt, body.suffix))
        chats += body.choices(chat)
    return body, chats


class CompletionEncoder(ChoicesEncoder):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, body: ChoicesBody, model: str) -> None:
        super().__init__(body, model)
        self._offsets: Counter[int] = Counter()

    def delta_fields(self, choice: int, event: Event) -> Json | None:
        match event:
            case Text():
                return {"text": event.text}
            case Done():
                return {"text": ""}
        return None

    def message_fields(self, message: Message) -> Json:
        return {"text": message.text}

    def _logprobs(self, choice: int, events: list[Logprob]) -> Json:
        entries = [logprob_entry(event) for event in events]
        offsets = []
        for entry in entries:
            offsets.append(self._offsets[choice])
            self._offsets[choice] += len(entry["token"])
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [
                {top["token"]: top["logprob"] for top in entry["top_logprobs"]} for entry in entries
            ],
            "text_offset": offsets,
        }
