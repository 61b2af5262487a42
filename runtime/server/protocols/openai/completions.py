"""OpenAI's text completions, which continue a prompt as it is."""

from collections import Counter

from aiohttp import web

from fireside.runtime.errors import InvalidRequest
from fireside.runtime.server.answer import answer
from fireside.runtime.server.body import Json, read
from fireside.runtime.server.protocols import openai_choices
from fireside.runtime.server.protocols.common import Alternatives, logprob_entry
from fireside.runtime.server.protocols.openai import Inputs, each_input
from fireside.runtime.server.protocols.openai_choices import (
    MAX_CHOICES,
    ChoicesBody,
    ChoicesEncoder,
)
from fireside.runtime.server.service import SERVICE
from fireside.templates.events import Done, Event, Logprob, Text
from fireside.templates.reply import Reply

routes = web.RouteTableDef()

UNSUPPORTED = openai_choices.UNSUPPORTED | {"suffix": ""}


class CompletionBody(ChoicesBody, kw_only=True):
    prompt: Inputs
    logprobs: Alternatives | None = None


@routes.post("/v1/completions")
async def completions(request: web.Request) -> web.StreamResponse:
    service, body = request.app[SERVICE], await read(request, CompletionBody, UNSUPPORTED)
    target, prompts = service.target(body.model), each_input(body.prompt, "prompt")
    if len(prompts) * body.n > MAX_CHOICES:
        raise InvalidRequest(
            f"the request asks for {len(prompts) * body.n:,} choices",
            f"ask for at most {MAX_CHOICES} at once",
        )
    chats = [chat for prompt in prompts for chat in body.choices(target, prompt, body.logprobs)]
    encoder = CompletionEncoder(body, body.model or service.default_name)
    return await answer(request, chats, encoder, body.stream)


class CompletionEncoder(ChoicesEncoder):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, body: ChoicesBody, model: str) -> None:
        super().__init__(body, model)
        self._offsets: Counter[int] = Counter()

    def piece(self, choice: int, event: Event) -> Json | None:
        match event:
            case Text():
                return {"text": event.text}
            case Logprob():
                return {"text": "", "logprobs": self._logprobs(choice, [event])}
            case Done():
                return {"text": ""}
        return None

    def content(self, choice: int, reply: Reply) -> Json:
        logprobs = self._logprobs(choice, reply.logprobs) if reply.logprobs else None
        return {"text": reply.message.text, "logprobs": logprobs}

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
