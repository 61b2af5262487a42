"""Records a model's full thought once, and gets the answer that cutting it anywhere would give."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.prompts import vocabulary
from bench.servers import Server
from fireside.runtime.engine.sampling.early_exit import (
    MAX_TRIAL_TOKENS,
    TRIAL_PROMPT,
    TrialAnswer,
    is_pause,
)
from fireside.runtime.engine.sampling.thought import closing_text
from fireside.runtime.engine.sampling.thought_limits import EFFORT_LIMITS
from fireside.templates.conversation import Conversation, Message
from fireside.templates.prompt import SpecialTokens
from fireside.templates.rendering.template import ChatTemplate

# A thought that is longer is closed here, as `max_tokens` would close it.
MAX_THOUGHT_TOKENS = 2560
MAX_ANSWER_TOKENS = 768


class ReplyCache:
    """Stores every reply in a file, so that a long run can resume."""

    def __init__(self, path: Path) -> None:
        self._path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        lines = path.read_text().splitlines() if path.exists() else []
        self._replies = dict(map(json.loads, lines))

    async def post(self, server: Server, route: str, **body: Any) -> Any:
        request = json.dumps([type(server).__name__, route, body])
        key = hashlib.sha256(request.encode()).hexdigest()
        if key not in self._replies:
            self._replies[key] = await server.post(route, body)
            with self._path.open("a") as file:
                print(json.dumps([key, self._replies[key]]), file=file)
        return self._replies[key]


@dataclass
class Recording:
    prompt: list[int]
    thought: list[int]
    pieces: list[str]
    # Whether the model closed the thought itself.
    ended: bool


@dataclass
class Answer:
    text: str
    thinking_tokens: int
    # Of the thought and the answer together.
    tokens: int


class Recorder:
    """Replays thoughts through raw completions, and closes them as the engine would."""

    def __init__(self, server: Server, reply_cache: ReplyCache, sampling: dict[str, Any]) -> None:
        self._server, self._reply_cache, self._sampling = server, reply_cache, sampling
        self._tokenizer = vocabulary(server.config.model)
        template = ChatTemplate(
            self._tokenizer.metadata["tokenizer.chat_template"], SpecialTokens()
        )
        self._thought = template.render(Conversation([Message("user", ["?"])], think=True)).thought

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.tokenize(text.encode(), add_bos=False, special=True)

    async def complete(self, tokens: list[int], max_tokens: int, **options: Any) -> Any:
        body = self._sampling | {"prompt": tokens, "max_tokens": max_tokens} | options
        return await self._reply_cache.post(self._server, "/v1/completions", **body)

    async def record(self, question: str) -> Recording:
        messages = [{"role": "user", "content": question}]
        rendered = await self._reply_cache.post(
            self._server, "/apply-template", messages=messages, enable_thinking=True
        )
        prompt = rendered["tokens"]
        reply = await self.complete(prompt, MAX_THOUGHT_TOKENS, stop=self._thought.style.closer)
        [choice] = reply["choices"]
        thought = self.encode(choice["text"])
        pieces = [self._tokenizer.detokenize([token]).decode(errors="replace") for token in thought]
        return Recording(prompt, thought, pieces, choice["finish_reason"] == "stop")

    async def length_at(self, recording: Recording, effort: str) -> int:
        """Return the length at which the engine would end this thought, at this effort."""
        limit, min_confidence = EFFORT_LIMITS[effort]
        length, last_trial = int(min(limit, len(recording.thought))), 0
        for position in range(1, length):
            if min_confidence and is_pause(
                "".join(recording.pieces[:position][-2:]), position - last_trial
            ):
                last_trial = position
                if await self._is_confident(
                    recording.prompt + recording.thought[:position], min_confidence
                ):
                    return position
        return length

    async def _is_confident(self, tokens: list[int], min_confidence: float) -> bool:
        tokens, trial = tokens + self.encode(TRIAL_PROMPT), TrialAnswer(min_confidence)
        reply = await self.complete(tokens, MAX_TRIAL_TOKENS, temperature=0, logprobs=0, stop="\n")
        logprobs = reply["choices"][0]["logprobs"] or {"tokens": [], "token_logprobs": []}
        verdicts = map(trial.add, logprobs["tokens"], logprobs["token_logprobs"])
        return next((verdict for verdict in verdicts if verdict is not None), False)

    async def answer(self, recording: Recording, length: int) -> Answer:
        """Generate the answer after at most `length` tokens of the thought."""
        thought = recording.thought[:length]
        ending = closing_text(self._thought, "".join(recording.pieces[:length]))
        if recording.ended and thought == recording.thought:
            ending = self._thought.style.closer
        closed_thought = thought + self.encode(ending)
        reply = await self.complete(recording.prompt + closed_thought, MAX_ANSWER_TOKENS)
        tokens = len(closed_thought) + reply["usage"]["completion_tokens"]
        return Answer(reply["choices"][0]["text"], len(closed_thought), tokens)
