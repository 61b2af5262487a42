"""A loaded model as the server sees it: its engine, its template and its settings."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from msgspec import ValidationError, convert

from fireside.runtime.engine.process import Engine, task_ids
from fireside.runtime.engine.wire import Answer, Detokenize, Embed, Loaded, Tokenize, Tokens
from fireside.runtime.request import Embeddings
from fireside.runtime.settings import LoadOptions, Sampling, given, merged
from fireside.runtime.status import ModelStatus
from fireside.runtime.store.header import Header
from fireside.runtime.store.stored import StoredModel
from fireside.templates.environment import TemplateError
from fireside.templates.prompt import Part
from fireside.templates.render import ChatTemplate

DEFAULT_SAMPLING = Sampling(temperature=0.8, top_p=0.95, top_k=40, min_p=0.05)
# Our names for the settings that a GGUF file can recommend under `general.sampling`.
RECOMMENDED = {
    "temperature": "temp",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repeat_penalty": "penalty_repeat",
}

Result = TypeVar("Result")


class Model:
    def __init__(
        self,
        stored: StoredModel,
        header: Header,
        options: LoadOptions,
        engine: Engine,
        loaded: Loaded,
    ) -> None:
        self.stored = stored
        self.options = options
        self.engine = engine
        self.plan = loaded.plan
        self.sampling = merged(_recommended(header), DEFAULT_SAMPLING)
        self._own_template = header.template
        self._tool_template = header.tool_template
        self._compiled = functools.lru_cache(8)(lambda text: ChatTemplate(text, loaded.specials))
        self._threads = ThreadPoolExecutor(4)
        # The requests that are using it.
        self.users = 0
        self.idle = asyncio.Event()
        self.idle.set()
        self.last_used = time.monotonic()
        self._thinks = False

    async def probe(self) -> None:
        """Compile the model's own template. If that is broken, a request may still bring one."""
        with contextlib.suppress(TemplateError):
            self._thinks = (await self.on_thread(lambda: self.template(None))).thinks

    async def on_thread(self, work: Callable[[], Result]) -> Result:
        """A template is a stranger's program. If it is slow, other models must not wait for it."""
        return await asyncio.wrap_future(self._threads.submit(work))

    def template(self, override: str | None, tools: bool = False) -> ChatTemplate:
        """This can take a while, so call it through `on_thread`."""
        own = self._tool_template if tools else self._own_template
        return self._compiled(own if override is None else override)

    def conflicts(self, wanted: LoadOptions) -> list[str]:
        """The options in `wanted` that this load does not meet."""
        plan, adapters = self.plan, self.options.lora or {}
        chosen = LoadOptions(ctx=plan.ctx, threads=plan.threads, parallel=plan.parallel)
        present = {"kv_type": plan.kv_type} | given(merged(self.options, chosen))
        if wanted.lora and wanted.lora.items() <= adapters.items():
            present["lora"] = wanted.lora
        return [name for name, value in given(wanted).items() if present.get(name) != value]

    def status(self) -> ModelStatus:
        shares = list(self.plan.shares)
        return ModelStatus(
            name=self.stored.name,
            device="+".join(share.device for share in shares if share.layers) or "CPU",
            shares=shares,
            ctx=self.plan.ctx,
            parallel=self.plan.parallel,
            thinks=self._thinks,
            vision=self.options.mmproj is not None,
            adapters=list(self.options.lora or {}),
            activity=self.engine.activity,
            idle_seconds=0.0 if self.users else time.monotonic() - self.last_used,
        )

    async def tokenize(self, parts: list[Part], add_special: bool) -> list[int]:
        return (await self._ask(Tokenize(next(task_ids), parts, add_special), Tokens)).tokens

    async def detokenize(self, tokens: list[int]) -> str:
        return await self._ask(Detokenize(next(task_ids), tokens), str)

    async def embed(self, inputs: list[str | list[int]], truncate: bool) -> Embeddings:
        return await self._ask(Embed(next(task_ids), inputs, truncate), Embeddings)

    async def _ask(self, task: Tokenize | Detokenize | Embed, kind: type[Result]) -> Result:
        with self.engine.run(task) as channel:
            _, answer = await channel.get()
        assert isinstance(answer, Answer) and isinstance(answer.value, kind)
        return answer.value


def _recommended(header: Header) -> Sampling:
    sampling = Sampling()
    for name, key in RECOMMENDED.items():
        value = header.metadata.get(f"general.sampling.{key}")
        # Files hold these as 32-bit floats, and write "off" as a negative number.
        value = max(0, round(value, 6)) if isinstance(value, int | float) else None
        with contextlib.suppress(ValidationError):
            sampling = merged(sampling, convert({name: value}, Sampling))
    return sampling
